"""Makes identifiers that are safe in Python, C++ and Triton at once."""

import builtins
import keyword
import re
from collections.abc import Iterable

_CPP = """alignas alignof asm auto bitand bitor case catch char compl concept const consteval constexpr constinit
decltype default delete do double enum explicit export extern false friend goto inline long mutable namespace new
noexcept nullptr operator private protected public register requires short signed sizeof static struct switch
template this throw true typedef typeid typename typeof union unsigned using virtual void volatile xor errno linux
unix stdin stdout stderr major minor"""
_OURS = """self args kwargs torch triton tl libdevice covered lanes lane u tile end threads load load_if load_one store
stream drain gather splat select convert iota vec vf vi vl bf16 f16 flag non_negative at_least at_most maximum minimum
check_bounds failed each for_lanes carry inf std int32_t int64_t program start
down across first group within matrix steps left right total left2 right2 total2
left_tiles right_tiles left2_tiles right2_tiles row_start col_start
part block low high last inner_first inner_last earliest key_at key_ok key_down depth_at depth_ok query_block key_block
sample channel line begin values finish weigh scores weights multiply attend convolve
given arena frozen math call for_vectors for_short fetch load_some u8 i8 i16 pack e4m3 e5m2 scatter
bits bucket load_near
inverse expected is_finite probabilities d_probabilities d_logits d_scores logit_block upstream_block
query_total key_total value_total"""
_RESERVED = frozenset([*keyword.kwlist, *dir(builtins), *_CPP.split(), *_OURS.split()])
# Loop variables, temporaries and accumulators, and the v-prefixed vector functions.
_GENERATED = re.compile(
    r"([ijt]|sum|prod|max|min|nest|run|row|col)\d*(_run|_ok|_[ij]\d*)?|.*_v\d+"
    r"|(exp_sum|spread|arg|top|edge|place|aligned|head|body)\d+(_.*)?"
    r"|v(exp(m1|2|_small|_large)?|rint|fma|fmod|log(1p|2|10)?|tanh|erfc?|ndtr|abs|r?sqrt|pow|floor|ceil|trunc)"
    r"|v(high|low|bits|from_bits)|v(a?(sin|cos|tan)h?|atan2|hypot|erfinv|lgamma|copysign)"
)


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken, self._counts = set(taken), dict[str, int]()

    @staticmethod
    def is_free(name: str) -> bool:
        plain = re.fullmatch(r"[a-z][a-z0-9_]*", name)
        return bool(plain) and name not in _RESERVED and not _GENERATED.fullmatch(name)

    @staticmethod
    def is_safe_in_python(name: str) -> bool:
        """Returns whether a parameter of `forward` can have this name and hide nothing that its body uses."""
        used = r"_.*|self|torch|covered|batch\d*|super|len|type|list|tuple|dict|int|float|isinstance|getattr|globals"
        used += "|max|locals|str|vars|hasattr|repr|set"
        return not re.fullmatch(used, name)

    def new(self, hint: str) -> str:
        stem = re.sub(r"[^a-z0-9]+", "_", hint.lower()).strip("_")
        stem = stem if self.is_free(stem) else f"{stem if stem[:1].isalpha() else 'x' + stem}_of"
        name, count = stem, self._counts.get(stem, 1)
        while name in self._taken:
            count += 1
            name = f"{stem}_{count}"
        self._taken.add(name)
        self._counts[stem] = count
        return name
