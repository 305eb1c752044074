"""Prints matmuls, and the packing of their weights, as calls into matmul.h."""

from gpu_runner.compiler.backends.cpp.templates.base import CppTemplate
from gpu_runner.compiler.ir.templates import Matmul, Packing


class CppMatmul(CppTemplate):
    headers = ("tiles.h", "matmul.h")

    def call(self) -> list[str]:
        matmul, sizes = self.nest.template, [v.extent for v in self.nest.outer]
        assert isinstance(matmul, Matmul)
        factor = f"Panels{{{matmul.packed.name}}}" if matmul.packed else self.matrix(matmul.right)
        given = self.numbers(*sizes[:2], matmul.left.shape[2], sizes[2])
        return [*self.finish(), f"multiply({self.matrix(matmul.left)}, {factor}, {given}, threads, finish);"]


class CppPacking(CppTemplate):
    headers = ("tiles.h", "matmul.h")

    def call(self) -> list[str]:
        packing = self.nest.template
        assert isinstance(packing, Packing)
        given = self.numbers(*packing.right.shape[1:])
        return [f"pack({self.matrix(packing.right)}, {given}, threads, {self.nest.writes[0].name});"]


EMITTERS: dict[type, type[CppTemplate]] = {Matmul: CppMatmul, Packing: CppPacking}
