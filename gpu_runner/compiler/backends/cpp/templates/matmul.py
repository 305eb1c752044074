"""Prints matmuls, and the packing of their weights, as calls into runtime/matmul/."""

from dataclasses import replace

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.cpp.loops import CppNest
from gpu_runner.compiler.backends.cpp.templates.base import CppTemplate
from gpu_runner.compiler.backends.scopes import Code, indented
from gpu_runner.compiler.ir.expr import Buffer, load, rewrite
from gpu_runner.compiler.ir.index import ONE
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.ir.templates import SIBLING_ROLES, Matmul, MatmulRows, Packing, SiblingMatmuls, View

_SHARED = ("tiles.h", "matmul/product.h", "matmul/blocks.h", "matmul/blocks.cpp")
_PACKED, _PLAIN = (*_SHARED, "matmul/packed.cpp"), (*_SHARED, "matmul/plain.cpp")


class _CppProduct(CppTemplate):
    def body(self) -> list[str]:
        return self.call()

    def factor(self, view: View) -> str:
        return f"Gemm::factor({self.address(view.buffer.name, view.start)}, {self.numbers(*view.strides)})"


class CppMatmul(_CppProduct):
    whole_rows = False

    def __init__(self, nest: Nest, schedule: Schedule) -> None:
        super().__init__(nest, schedule)
        template = nest.template.matmul if isinstance(nest.template, MatmulRows) else nest.template
        assert isinstance(template, Matmul | SiblingMatmuls)
        self.matmuls = (template,) if isinstance(template, Matmul) else template.matmuls
        self.headers = _PACKED if self.matmuls[0].packed else _PLAIN

    def call(self) -> list[str]:
        first, (matrix, row, *_) = self.matmuls[0], self.nest.outer
        rights = [f"Gemm::packed({m.packed.name})" if m.packed else self.factor(m.right) for m in self.matmuls]
        fields = [self.numbers(matrix.extent, row.extent, *first.right.shape[1:]), self.factor(first.left)]
        fields += [str(len(rights)), f"{{{', '.join(rights)}}}", *(["true"] if self.whole_rows else [])]
        return [*self.finish(), f"Gemm::multiply{'_packed' if first.packed else ''}({{{', '.join(fields)}}}, finish);"]

    def load_other_results(self) -> None:
        for node in (node for node in self.nest.nodes if node.op == "result"):
            name, place = self.fresh("t"), f"{SIBLING_ROLES.index(node.attr) + 1} * Gemm::spacing(end - begin)"
            self.line(f"const vf {name} = load(values + {place} + (col - begin), lanes);")
            self.scopes[-1].known[node] = Code(name)


class CppMatmulRows(CppMatmul):
    whole_rows = True

    def finish(self) -> list[str]:
        nest, row = self.nest, Buffer("values", "float32", self.matmuls[0].right.shape[2:], (ONE,))
        values = rewrite(
            [store.value for store in nest.stores], swap=lambda e: load(row, e.indices[0]) if e.op == "result" else e
        )
        stores = tuple(replace(store, value=value) for store, value in zip(nest.stores, values, strict=True))
        # The row is in the cache, so its reductions wait only for their own sums, and gain from having more of them.
        schedule = self.schedule.model_copy(update={"streaming": False, "width": min(2 * self.schedule.width, 4)})
        lines = CppNest(Nest(nest.outer, nest.inner, stores), schedule).one_row()
        head = "const auto finish = [=](int64_t matrix, int64_t row, int64_t, int64_t, const float* values) {"
        return [head, *indented(lines), "};"]


class CppPacking(_CppProduct):
    headers = _PACKED

    def call(self) -> list[str]:
        packing = self.nest.template
        assert isinstance(packing, Packing)
        sizes = self.numbers(*packing.right.shape[1:])
        return [f"Gemm::pack({self.factor(packing.right)}, {sizes}, {self.nest.writes[0].name});"]


EMITTERS: dict[type, type[CppTemplate]] = {
    Matmul: CppMatmul,
    SiblingMatmuls: CppMatmul,
    MatmulRows: CppMatmulRows,
    Packing: CppPacking,
}
