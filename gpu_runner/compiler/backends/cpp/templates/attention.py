"""Prints attention as a call into attention.h."""

from gpu_runner.compiler.backends.cpp.loops import CppNest
from gpu_runner.compiler.backends.cpp.templates.base import CppTemplate
from gpu_runner.compiler.backends.scopes import indented
from gpu_runner.compiler.ir.attention import Attention
from gpu_runner.compiler.ir.nest import Nest


class CppAttention(CppTemplate):
    headers = ("tiles.h", "attention.h")

    def call(self) -> list[str]:
        attention, sizes = self.nest.template, [v.extent for v in self.nest.outer]
        assert isinstance(attention, Attention)
        lines = [*self.finish(), *self._weigh(attention.weighing)]
        factors = ", ".join(map(self.matrix, (*attention.scores.operands, attention.right)))
        given = self.numbers(*sizes[:2], *attention.scores.right.shape[1:], sizes[2])
        return [*lines, f"attend({factors}, {given}, threads, weigh, finish);"]

    def _weigh(self, weighing: Nest) -> list[str]:
        lines = CppNest(weighing, self.schedule).one_row()
        head = "const auto weigh = [=](int64_t matrix, int64_t row, const float* scores, float* __restrict weights) {"
        return [head, *indented(lines), "};"]


EMITTERS: dict[type, type[CppTemplate]] = {Attention: CppAttention}
