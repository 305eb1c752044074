"""Prints attention and its gradients as calls into runtime/attention/, with lambdas for the operands and the masks."""

from collections import Counter
from collections.abc import Mapping, Sequence

from gpu_runner.compiler.backends.cpp.templates.base import CppTemplate
from gpu_runner.compiler.backends.scopes import Code, Scope, indented
from gpu_runner.compiler.ir.attention import Attention, AttentionGradients, FlashAttention, Role
from gpu_runner.compiler.ir.expr import Expr, const, rounded, walk
from gpu_runner.compiler.ir.index import ONE, ZERO, Var
from gpu_runner.compiler.ir.masks import Masks, Span, never_falls, rebuilt
from gpu_runner.compiler.ir.templates import result_of

_HEADERS = ("tiles.h", "attention/problem.h", "attention/softmax.h", "attention/keys.h")
_PART_OF_ROW = "int64_t matrix, int64_t row, int64_t begin, int64_t end"


class _CppAttentionBase(CppTemplate):
    def _problem(self, flash: Attention, is_causal: bool = False) -> list[str]:
        """Prints the fields of a `flash::Problem`, up to its logits."""
        matrix, row, column = self.nest.outer
        self.uses += Counter(child for node in flash.nodes for child in node.children)
        sizes = self.numbers(matrix.extent, flash.group(matrix), *(v.extent for v in (row, flash.place, flash.channel)))
        masks = Masks.of(flash.logit, flash.score, flash.place)
        must_search = bool(masks.soft or masks.conditions or masks.may_hide_more)
        # The kernel knows PyTorch's own causal mask without being told.
        has_span = bool(masks.hard) and not (must_search or is_causal)
        may_hide = has_span or (must_search and never_falls(flash.logit, flash.score))
        flags = ", ".join(str(flag).lower() for flag in (flash.is_safe, is_causal, may_hide))
        return [
            f"{sizes}, {self.index(column.extent)}, {self.value(const(flash.factor, 'f32')).text}, {flags},",
            *(self._span(flash, masks.hard) if has_span else ["{},"]),
            *self._source(rounded(flash.query, flash.dtypes[0]), row, flash.channel),
            *self._source(rounded(flash.key, flash.dtypes[0]), flash.place, flash.channel),
            *self._source(rounded(flash.value, flash.dtypes[1]), flash.place, column),
            *self._change(flash, flash.logit),
        ]

    def _span(self, flash: Attention, span: Span) -> list[str]:
        self._begin_row(flash)
        self.line(f"return flash::Range{{{', '.join(self.value(n).text for n in span.limits(flash.place.extent))}}};")
        return ["[=](int64_t matrix, int64_t row) {", *indented(self.scopes[0].lines), "},"]

    def _source(self, element: Expr, down: Var, across: Var) -> list[str]:
        """Prints the lambda that gives some rows of an operand."""
        matrix = self.nest.outer[0]
        self.scopes, self.lane_var, self.edges = [Scope(frozenset([matrix]))], across, set()
        if element.op == "load" and element.attr.dtype == "float32" and len(element.indices) == 1:
            offset = element.indices[0]
            if offset.stride(across) == ONE and (pitch := offset.stride(down)) is not None:
                first = self.address(element.attr.name, offset.substitute({across: ZERO}))
                head = f"[=](int64_t matrix, int64_t {down.name}, int64_t, float*)"
                return [f"{head} {{ return flash::Rows{{{first}, {self.index(pitch)}}}; }},"]
        length = self.index(across.extent)
        self.line(f"const int64_t down = flash::pitch_for({length});")
        with (
            self.block(f"for (int64_t {down.name} = begin; {down.name} < end; ++{down.name}) {{", "}", [down]),
            self.block(_along(across, "0", length), "});", [across]),
        ):
            self.line(f"store(values + ({down.name} - begin) * down + {across.name}, {self.vector(element)}, W);")
        self.line("return flash::Rows{values, down};")
        return [
            "[=](int64_t matrix, int64_t begin, int64_t end, float* values) {",
            *indented(self.scopes[0].lines),
            "},",
        ]

    def _change(self, flash: Attention, value: Expr) -> list[str]:
        """Prints the lambda that replaces each `score` of part of a row by this value."""
        if value is flash.score:
            return ["{},"]
        self._begin_row(flash)
        self._along_keys(flash, {flash.score: "scores"}, {"scores": value})
        return [f"[=]({_PART_OF_ROW}, float* __restrict scores) {{", *indented(self.scopes[0].lines), "},"]

    def _begin_row(self, flash: Attention) -> None:
        self.scopes, self.lane_var, self.edges = [Scope(frozenset(self.nest.outer[:2]))], flash.place, set()

    def _along_keys(
        self, flash: Attention, loads: Mapping[Expr, str], stores: Mapping[str, Expr], summed: Expr | None = None
    ) -> None:
        """Prints a loop over part of a row. It reads values from arrays, writes others, and may add one up."""
        at = f"({flash.place.name} - begin)"
        opening = f"for_lanes<{2 if summed else 1}>(begin, end, [&](int64_t {flash.place.name}, auto lanes, int u) {{"
        with self.block(opening, "});", [flash.place]) as scope:
            needed = walk([*stores.values(), *filter(None, [summed])], lambda node: node not in loads)
            for node in (node for node in loads if node in needed):
                scope.known[node] = Code(name := self.fresh("t"))
                self.line(f"const vf {name} = load({loads[node]} + {at}, W);")
            for array, value in stores.items():
                self.line(f"store({array} + {at}, {self.vector(value)}, W);")
            if summed:
                self.line(f"sum0.take({self.vector(summed)}, lanes, u);")


class CppAttention(_CppAttentionBase):
    headers = (*_HEADERS, "attention/packed.cpp", "attention/decoding.cpp")

    def call(self) -> list[str]:
        flash = self.nest.template
        assert isinstance(flash, FlashAttention)
        problem = self._problem(flash, flash.is_causal)
        dropout = self._change(flash, flash.score * flash.dropout if flash.dropout else flash.score)
        return [*self.finish(), "flash::attend({", *indented([*problem, *dropout, "finish,"]), "});"]


class CppAttentionGradients(_CppAttentionBase):
    headers = (*_HEADERS, "attention/backward.cpp")

    def call(self) -> list[str]:
        flash, (_, row, column) = self.nest.template, self.nest.outer
        assert isinstance(flash, AttentionGradients)
        reads_scores = flash.score in walk(filter(None, [flash.weight, flash.d_probability, flash.d_score]))
        roles: Sequence[Role] = ("query", "key", "value")
        arguments = [
            "{",
            *indented(self._problem(flash)),
            "},",
            f"{str(reads_scores).lower()},",
            *self._source(rounded(flash.upstream, flash.dtypes[1]), row, column),
            *self._differentiate(flash),
            *(line for role in roles for line in self._finish(flash, role)),
        ]
        return ["flash::differentiate({", *indented(arguments), "});"]

    def _differentiate(self, flash: AttentionGradients) -> list[str]:
        """Prints the lambda that takes part of a row from its softmax's numerators to its scores' gradients."""
        self._begin_row(flash)
        numerator, d_probability = (result_of(role, *flash.score.indices) for role in ("numerator", "d_probability"))
        inverse, expected, own = result_of("inverse"), result_of("expected"), flash.held("probability")
        self.scopes[0].known |= {inverse: Code("inverse"), expected: Code("expected")}
        self.line("const float inverse = given.inverse, *const scores = given.scores;")
        self.line("float *const weights = given.weights, *const d_scores = given.gradients;")
        self.line("float* const probabilities = given.probabilities;")
        probability = numerator * inverse
        loads = {flash.score: "scores", numerator: "weights", flash.held("d_weight"): "d_scores"}
        stores = {"weights": _with(flash.weight, own, probability)}
        if flash.d_probability and flash.d_score:
            kept = "weights" if flash.weight is own else "probabilities"
            stores[kept] = probability
            stores |= {} if flash.d_probability in loads else {"d_scores": flash.d_probability}
            self.uses.update([probability, flash.d_probability] * 2)
            self.line("Running<Sum, float, 2> sum0(0);")
            self._along_keys(flash, loads, stores, probability * flash.d_probability)
            self.line("const float expected = sum0.result();")
            loads = {flash.score: "scores", own: kept, d_probability: "d_scores"}
            stores = {"d_scores": _with(flash.d_score, flash.held("d_logit"), own * (d_probability - expected))}
        self._along_keys(flash, loads, stores)
        return [f"[=]({_PART_OF_ROW}, const flash::Softmax& given) {{", *indented(self.scopes[0].lines), "},"]

    def _finish(self, flash: AttentionGradients, role: Role) -> list[str]:
        """Prints the lambda that stores a row of one gradient."""
        (*rows, across), result = flash.axes_of(role), flash.result(role)
        if not (stores := [store for store in self.nest.stores if result in walk([store.value])]):
            return ["{},"]
        self.scopes, self.lane_var, self.edges = [Scope(frozenset(rows))], across, set()
        with self.block(_along(across, "0", self.index(across.extent)), "});", [across]) as scope:
            scope.known[result] = Code(f"load(values + {across.name}, W)")
            for store in stores:
                self.line(f"store({self.address(store.buffer.name, store.offset)}, {self.vector(store.value)}, lanes);")
        head = f"[=](int64_t matrix, int64_t {rows[1].name}, int64_t, int64_t, const float* values) {{"
        return [head, *indented(self.scopes[0].lines), "},"]


def _with(value: Expr, old: Expr, new: Expr) -> Expr:
    return rebuilt(value, lambda node, _: new if node is old else None)


def _along(var: Var, begin: str, end: str) -> str:
    return f"for_lanes<1>({begin}, {end}, [&](int64_t {var.name}, auto lanes, int) {{"


EMITTERS: dict[type, type[CppTemplate]] = {FlashAttention: CppAttention, AttentionGradients: CppAttentionGradients}
