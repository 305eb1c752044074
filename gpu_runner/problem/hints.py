"""Shape hints: comments that say which sizes one kernel must serve, such as `# @hint: n in range(16, 65536)`."""

import ast
import io
import itertools
import math
import random
import re
import tokenize
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from agent_runtime.errors import InputError
from gpu_runner.problem.source import parse, quoted_line, settable, whole_number, with_overrides

LIST_FUNCTION = "get_inputs_dyn_list"
MOST_HINTS, MOST_ENUMERATED, LARGEST = 6, 12, 2**40
_MARK = re.compile(r"(?:^|#)\s*@hint\b\s*:?(.*)", re.IGNORECASE)
_FORMS = "`n in range(16, 4096)`, `n in [64, 128]`, `n in pow2(3, 6)` or `n = 4`"
Sizes = dict[str, int]


@dataclass(frozen=True)
class Hint:
    name: str
    text: str
    values: Sequence[int]
    """The sizes that the hint allows, in ascending order."""

    @property
    def unit(self) -> int:
        """The greatest common divisor of the sizes."""
        return math.gcd(*(self.values[:2] if isinstance(self.values, range) else self.values))


def read_hints(source: str, filename: str) -> list[Hint]:
    hints: dict[str, Hint] = {}
    known = [name for _, names in settable(parse(source, filename)) for name in names]
    for line, text in _marked(source):
        try:
            hint = _hint(text)
            if hint.name not in known:
                raise ValueError(f"neither the module nor get_inputs() sets `{hint.name}`")
            if hints.setdefault(hint.name, hint).values != hint.values:
                raise ValueError(f"`{hint.name}` already has another hint")
        except ValueError as error:
            raise InputError(f"{filename}, line {line}: bad hint: {error}{quoted_line(source, line)}") from None
    if len(varying := [hint for hint in hints.values() if len(hint.values) > 1]) > MOST_HINTS:
        raise InputError(f"{filename} lets {len(varying)} sizes vary, and the limit is {MOST_HINTS}")
    return list(hints.values())


def fixed_sizes(source: str, filename: str, overrides: dict[str, str]) -> dict[str, str]:
    """Returns `overrides`, with the sizes that hints like `n = 4` set."""
    fixed = {hint.name: str(hint.values[0]) for hint in read_hints(source, filename) if len(hint.values) == 1}
    for name, value in fixed.items():
        if overrides.get(name, value) != value:
            raise InputError(f"{name}={overrides[name]} contradicts the hint `{name} = {value}` in {filename}")
    return overrides | fixed


def _marked(source: str) -> Iterator[tuple[int, str]]:
    """Yields each hint's line number and text, from comments and from lines of their own in docstrings."""
    for token in tokenize.generate_tokens(io.StringIO(source).readline) if "@hint" in source.lower() else ():
        is_long = token.type == tokenize.STRING and token.string.endswith(('"""', "'''"))
        if token.type == tokenize.COMMENT or is_long:
            for k, line in enumerate(token.string.strip("\"'").split("\n")):
                if found := _MARK.search(line):
                    yield token.start[0] + k, found[1].partition("#")[0].strip().rstrip(".;")


def _hint(text: str) -> Hint:
    try:
        (statement,) = ast.parse(text).body
    except (SyntaxError, ValueError):
        raise ValueError(f"write it like {_FORMS}") from None
    values: Sequence[int]
    match statement:
        case ast.Assign([ast.Name(name)], value):
            values = [_size(value)]
        case ast.Expr(ast.Compare(ast.Name(name), [ast.In()], [ast.List(given) | ast.Set(given) | ast.Tuple(given)])):
            values = sorted(set(map(_size, given)))
        case ast.Expr(
            ast.Compare(ast.Name(name), [ast.In()], [ast.Call(ast.Name("range"), [low, high, *step], named)])
        ):
            steps = [*step, *(keyword.value for keyword in named if keyword.arg == "step")]
            if len(step) + len(named) != len(steps) or len(steps) > 1:
                raise ValueError("a range takes its two ends, and optionally a step")
            values = range(_size(low), _size(high) + 1, _size(steps[0]) if steps else 1)
        case ast.Expr(ast.Compare(ast.Name(name), [ast.In()], [ast.Call(ast.Name("pow2"), [low, high], [])])):
            if _size(high, least=0) > math.log2(LARGEST):
                raise ValueError("pow2 takes exponents: pow2(3, 6) is 8, 16, 32 and 64")
            values = [2**power for power in range(_size(low, least=0), _size(high, least=0) + 1)]
        case _:
            raise ValueError(f"write it like {_FORMS}")
    if not values:
        raise ValueError("it allows no size at all")
    return Hint(name, ast.unparse(statement), values)


def _size(node: ast.expr, least: int = 1) -> int:
    if isinstance(node, ast.Tuple | ast.List):
        raise ValueError(f"a hint is for one size; return whole shapes from {LIST_FUNCTION}()")
    if (value := whole_number(node)) is None or not least <= value <= LARGEST:
        raise ValueError(f"`{ast.unparse(node)}` is not a whole number from {least} to 2**40")
    return value


@dataclass(frozen=True)
class Family:
    """A problem at every size that its hints allow."""

    source: str
    filename: str
    hints: tuple[Hint, ...]
    own: Sizes
    """The sizes in the file, at which the kernel is tuned and timed."""

    @classmethod
    def of(cls, source: str, filename: str) -> "Family":
        hints, own = tuple(hint for hint in read_hints(source, filename) if len(hint.values) > 1), {}
        for hint in hints:
            if (value := whole_numbers(parse(source, filename))[hint.name]) < 1:
                raise InputError(
                    f"{filename}: `{hint.name}` has a hint, so set it to one positive whole number, with no calls"
                )
            own[hint.name] = value
        return cls(source, filename, hints, own)

    def at(self, sizes: Sizes) -> str:
        return with_overrides(self.source, self.filename, {name: str(value) for name, value in sizes.items()})

    def samples(self, seed: int) -> list[Sizes]:
        """Returns the sizes to check: all of a small family, or else its ends and some awkward and some round sizes."""
        if (points := combinations(self.hints)) is None:
            draw = random.Random(seed)
            least, most = ({hint.name: hint.values[end] for hint in self.hints} for end in (0, -1))
            points = [least, *(least | {name: value} for name, value in most.items()), most]
            points += [{hint.name: _awkward(hint, draw) for hint in self.hints} for _ in range(2)]
            points += [{hint.name: _aligned(hint, draw) for hint in self.hints} for _ in range(2)]
        return [point for k, point in enumerate(points) if point not in (self.own, *points[:k])]

    def halved(self, sizes: Sizes) -> Sizes | None:
        """Returns these sizes with the largest about halved, or None if none can shrink."""
        for hint in sorted(self.hints, key=lambda hint: -sizes[hint.name]):
            if sizes[hint.name] > hint.values[0]:
                place = hint.values.index(sizes[hint.name])
                return sizes | {hint.name: hint.values[place // 2 if isinstance(hint.values, range) else place - 1]}
        return None


def combinations(hints: Sequence[Hint]) -> list[Sizes] | None:
    """Returns every combination of the hinted sizes, or None if there are too many to go through."""
    if math.prod(len(hint.values) for hint in hints) > MOST_ENUMERATED:
        return None
    return [dict(point) for point in itertools.product(*([(h.name, value) for value in h.values] for h in hints))]


def sizes_text(sizes: Sizes) -> str:
    return ", ".join(f"{name} = {value}" for name, value in sizes.items())


def with_listed_case(source: str, case: int) -> str:
    return f"{source}\n\nget_inputs = lambda: list({LIST_FUNCTION}())[{case}]\n"


def _awkward(hint: Hint, draw: random.Random) -> int:
    """Draws a size log-uniformly, as an odd multiple of the unit, which leaves a tail on every vector loop."""
    values = hint.values
    if not isinstance(values, range):
        return draw.choice(values)
    place = int((math.exp(draw.uniform(math.log(values[0]), math.log(values[-1]))) - values[0]) / values.step)
    is_even = values[place] // hint.unit % 2 == 0
    return values[min(place + 1, len(values) - 1) if is_even else place]


def _aligned(hint: Hint, draw: random.Random) -> int:
    """Draws a power of two if there is one, since that is where a kernel takes its fast path."""
    powers = [2**k for k in range(41) if 2**k in hint.values and hint.values[0] < 2**k < hint.values[-1]]
    return draw.choice(powers or hint.values)


def whole_numbers(tree: ast.Module) -> Sizes:
    """Returns the value of each name that is set to a whole number, directly or from other such names."""
    known: Sizes = {}
    for statement, names in settable(tree):
        value = statement.value
        is_spread = isinstance(value, ast.Tuple | ast.List) and len(value.elts) == len(names) > 1
        for k, name in enumerate(names):
            part = value.elts[k] if is_spread else value  # type: ignore[union-attr]
            known[name] = (part and whole_number(part, known)) or 0
    return known
