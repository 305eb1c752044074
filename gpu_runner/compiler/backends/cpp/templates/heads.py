"""Prints a linear layer into cross-entropy as a call into runtime/matmul/cross_entropy.cpp."""

from gpu_runner.compiler.backends.cpp.templates.base import CppTemplate
from gpu_runner.compiler.backends.cpp.templates.matmul import SHARED, CppProduct
from gpu_runner.compiler.backends.scopes import indented
from gpu_runner.compiler.ir.expr import const
from gpu_runner.compiler.ir.heads import MATRICES, RESULTS, VECTORS, LinearCrossEntropy
from gpu_runner.compiler.ir.templates import View


class CppHead(CppProduct):
    headers = (*SHARED, "matmul/cross_entropy.h", "matmul/cross_entropy.cpp")

    def call(self) -> list[str]:
        head = self.nest.template
        assert isinstance(head, LinearCrossEntropy) and head.scratch
        scale, cap = (self.value(const(number, "f32")).text for number in (head.scale, head.cap))
        fields = [
            f"{self.numbers(*head.sizes)}, {head.chunk}, {scale}, {cap}, {str(head.is_final).lower()}",
            *(self.factor(head.given[name].with_rank(3)) if name in head.given else "{}" for name in MATRICES),
            ", ".join(self._vector(head.given.get(name)) for name in VECTORS),
            ", ".join(head.results[name].name if name in head.results else "nullptr" for name in RESULTS),
            head.scratch.name,
        ]
        return ["Head::cross_entropy({", *indented(f"{field}," for field in fields), "});"]

    def _vector(self, view: View | None) -> str:
        return f"{{{self.address(view.buffer.name, view.start)}, {self.numbers(*view.strides)}}}" if view else "{}"


EMITTERS: dict[type, type[CppTemplate]] = {LinearCrossEntropy: CppHead}
