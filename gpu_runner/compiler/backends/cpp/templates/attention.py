"""Prints attention as a call into runtime/attention/, with lambdas that read its operands and apply its masks."""

from collections import Counter

from gpu_runner.compiler.backends.cpp.templates.base import CppTemplate
from gpu_runner.compiler.backends.scopes import Code, Scope, indented
from gpu_runner.compiler.ir.attention import FlashAttention
from gpu_runner.compiler.ir.expr import Expr, const, rounded
from gpu_runner.compiler.ir.index import ONE, ZERO, Var
from gpu_runner.compiler.ir.masks import Masks, never_falls


class CppAttention(CppTemplate):
    headers = (
        "tiles.h",
        "attention/problem.h",
        "attention/softmax.h",
        "attention/packed.cpp",
        "attention/decoding.cpp",
    )

    def call(self) -> list[str]:
        flash, (matrix, row, column) = self.nest.template, self.nest.outer
        assert isinstance(flash, FlashAttention)
        self.uses += Counter(child for node in flash.nodes for child in node.children)
        sizes = self.numbers(matrix.extent, flash.group(matrix), *(v.extent for v in (row, flash.place, flash.channel)))
        flags = ", ".join(str(flag).lower() for flag in (flash.is_safe, flash.is_causal, _may_hide(flash)))
        arguments = [
            f"{sizes}, {self.index(column.extent)}, {self.value(const(flash.factor, 'f32')).text}, {flags},",
            *self._source(rounded(flash.query, flash.dtypes[0]), row, flash.channel),
            *self._source(rounded(flash.key, flash.dtypes[0]), flash.place, flash.channel),
            *self._source(rounded(flash.value, flash.dtypes[1]), flash.place, column),
            *self._logits(flash),
            "finish,",
        ]
        return [*self.finish(), "flash::attend({", *indented(arguments), "});"]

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

    def _logits(self, flash: FlashAttention) -> list[str]:
        if flash.logit is flash.score:
            return ["{},"]
        self.scopes, self.lane_var, self.edges = [Scope(frozenset(self.nest.outer[:2]))], flash.place, set()
        place = f"scores + ({flash.place.name} - begin)"
        with self.block(_along(flash.place, "begin", "end"), "});", [flash.place]) as scope:
            scope.known[flash.score] = Code(f"load({place}, W)")
            self.line(f"store({place}, {self.vector(flash.logit)}, W);")
        head = "[=](int64_t matrix, int64_t row, int64_t begin, int64_t end, float* __restrict scores) {"
        return [head, *indented(self.scopes[0].lines), "},"]


def _along(var: Var, begin: str, end: str) -> str:
    return f"for_lanes<1>({begin}, {end}, [&](int64_t {var.name}, auto lanes, int) {{"


def _may_hide(flash: FlashAttention) -> bool:
    """Returns whether the kernel should look for masked keys. It needs no search for PyTorch's own causal mask."""
    found = Masks.of(flash.logit, flash.score, flash.place)
    has_mask = found.soft or found.conditions or found.may_hide_more or (found.hard and not flash.is_causal)
    return bool(has_mask) and never_falls(flash.logit, flash.score)


EMITTERS: dict[type, type[CppTemplate]] = {FlashAttention: CppAttention}
