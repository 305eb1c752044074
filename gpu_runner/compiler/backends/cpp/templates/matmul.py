"""Prints matmuls, and the packing of their weights, as calls into runtime/matmul/."""

from dataclasses import replace

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.cpp.loops import CppNest
from gpu_runner.compiler.backends.cpp.templates.base import CppTemplate
from gpu_runner.compiler.backends.scopes import Code, indented
from gpu_runner.compiler.ir.expr import Buffer, const, load, rewrite
from gpu_runner.compiler.ir.index import ONE, ZERO
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.ir.templates import SIBLING_ROLES, Matmul, MatmulRows, Packing, SiblingMatmuls, Term, View

SHARED = ("tiles.h", "matmul/product.h", "matmul/blocks.h", "matmul/blocks.cpp")
PACKED, PLAIN = (*SHARED, "matmul/packed.cpp"), (*SHARED, "matmul/plain.cpp")
ROWS_AHEAD, FEWEST_PREFETCHED_ROWS = 2, 64


class CppProduct(CppTemplate):
    def body(self) -> list[str]:
        return self.call()

    def factor(self, view: View) -> str:
        return f"Gemm::factor({self.address(view.buffer.name, view.start)}, {self.numbers(*view.strides)})"


class CppMatmul(CppProduct):
    whole_rows = False

    def __init__(self, nest: Nest, schedule: Schedule) -> None:
        super().__init__(nest, schedule)
        template = nest.template.matmul if isinstance(nest.template, MatmulRows) else nest.template
        assert isinstance(template, Matmul | SiblingMatmuls)
        self.matmuls = (template,) if isinstance(template, Matmul) else template.matmuls
        every = (*self.matmuls, *(term.matmul for term in self.matmuls[0].terms))
        self.headers = tuple(dict.fromkeys(name for m in every for name in (PACKED if m.packed else PLAIN)))

    def call(self) -> list[str]:
        first, (matrix, row, *_) = self.matmuls[0], self.nest.outer
        rights, lines = list(map(self._right, self.matmuls)), self.finish()
        fields = [self.numbers(matrix.extent, row.extent, *first.right.shape[1:]), self.factor(first.left)]
        fields += [str(len(rights)), f"{{{', '.join(rights)}}}"]
        if first.terms:
            lines += ["const Gemm::Term _terms[] = {", *indented(map(self._term, first.terms)), "};"]
            fields += [str(self.whole_rows).lower(), str(len(first.terms)), "_terms"]
        elif self.whole_rows:
            fields.append("true")
        return [*lines, f"Gemm::multiply{'_packed' if first.packed else ''}({{{', '.join(fields)}}}, finish);"]

    def _right(self, matmul: Matmul) -> str:
        return f"Gemm::packed({matmul.packed.name})" if matmul.packed else self.factor(matmul.right)

    def _term(self, term: Term) -> str:
        matmul, scale = term.matmul, self.value(const(term.scale, "f32")).text
        fields = [f"Gemm::{'from_packed' if matmul.packed else 'in_place'}", self.index(matmul.left.shape[2])]
        return f"{{{', '.join([*fields, self.factor(matmul.left), self._right(matmul), str(term.result), scale])}}},"

    def load_other_results(self) -> None:
        self._fetch_later_rows()
        for node in (node for node in self.nest.nodes if node.op == "result"):
            name, place = self.fresh("t"), f"{SIBLING_ROLES.index(node.attr) + 1} * Gemm::spacing(end - begin)"
            self.line(f"const vf {name} = load(values + {place} + (col - begin), lanes);")
            self.scopes[-1].known[node] = Code(name)

    def _fetch_later_rows(self) -> None:
        """An epilogue gets short pieces of rows, on each of which the hardware's prefetcher would start again."""
        nest, (_, row, column) = self.nest, self.nest.outer
        if not self.schedule.prefetch or row.extent.example < FEWEST_PREFETCHED_ROWS:
            return
        loads = (e for e in nest.nodes if e.op == "load" and e is not nest.total and not e.children)
        walked = {e.attr: e.indices[0] for e in loads} | {store.buffer: store.offset for store in nest.stores}
        for buffer, offset in walked.items():
            if offset.stride(column) == ONE and (down := offset.stride(row)) and down != ZERO:
                self.line(f"fetch({self.address(buffer.name, offset + down * ROWS_AHEAD)}, u);")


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


class CppPacking(CppProduct):
    headers = PACKED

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
