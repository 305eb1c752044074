"""Prints a nest as C++. Threads share the rows, and vectors run along each row or across neighbouring rows."""

import itertools
import operator
from contextlib import AbstractContextManager, nullcontext

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.cpp.access import (
    BLOCK_COLUMNS,
    BLOCK_ROWS,
    is_by_elements,
    is_bytewise,
    looked_up_row,
    stretch_of,
    transposition_of,
)
from gpu_runner.compiler.backends.cpp.lanes import CppLanes, loop_over
from gpu_runner.compiler.backends.cpp.values import SCALAR, STORED, VECTOR
from gpu_runner.compiler.backends.scopes import Code, Scope, indented
from gpu_runner.compiler.ir.expr import COSTLY, Expr, as_index, walk
from gpu_runner.compiler.ir.index import ONE, Var, of, print_index
from gpu_runner.compiler.ir.lazy import unflatten
from gpu_runner.compiler.ir.nest import InnerLoop, Nest, size, terms_of
from gpu_runner.compiler.ir.online import CACHED_ROWS, SUMS, with_online_reductions

TASKS_PER_THREAD, FEW_ROWS = 64, 16
LONGEST_PERSISTENT_ROW = 16384
"""Persistent rows live on the stack of an OpenMP thread."""


class CppNest(CppLanes):
    headers: tuple[str, ...] = ()
    """The files of runtime/ that it needs besides the vector helpers. Each may use the headers before it."""

    def __init__(self, nest: Nest, schedule: Schedule) -> None:
        self.schedule, transposition = schedule, transposition_of(nest)
        self.column = transposition.column if transposition else nest.column
        super().__init__(
            nest if self.column else with_online_reductions(nest, self._is_long, args=False), schedule, transposition
        )
        self.threads, self.target_row = max(schedule.splitting.min_rows // 2, 1), looked_up_row(nest)
        self.tile = self._tile()

    def _is_long(self, over: tuple[Var, ...]) -> bool:
        return size(over).example > CACHED_ROWS * self.schedule.resident

    def _tile(self) -> int | None:
        """Returns how many elements of the column variable one task takes, or None if it takes them all."""
        if not self.column or self.target_row:
            return None
        extent, tile = self.column.extent, self.schedule.tile
        if self.transposition:
            return BLOCK_COLUMNS
        if extent.constant and not self.nest.is_pointwise:  # With too few rows, the threads share the columns.
            tasks = -(-self.schedule.splitting.min_rows * extent.constant // (2 * size(self.nest.outer).example))
            tile = min(tile, max(-(-extent.constant // max(tasks, 1)), 128))
        enough_rows = size(self.nest.outer).example >= 64 * extent.example
        if extent.constant and (extent.constant <= tile or (self.nest.is_pointwise and enough_rows)):
            return None
        if extent.constant:  # Equal tiles, so that threads get equal work.
            count = -(-extent.constant // tile)
            return -(-extent.constant // (count * 16)) * 16
        return tile

    def function(self, name: str) -> str:
        nest, body = self.nest, self.body()
        body = ["int failed = 0;", *body, "return failed;"] if nest.can_fail else [*body, "return 0;"]
        parameters = [f"const {STORED[b.dtype]}* {b.name}" for b in nest.reads]
        parameters += [f"{STORED[b.dtype]}* __restrict {b.name}" for b in nest.writes]
        parameters += [f"int64_t {s.name}" for s in nest.symbols]
        head = f'extern "C" int {name}({", ".join(parameters)}) {{'
        return "\n".join([f"// {nest.summary()}", head, *indented(body), "}"])

    def one_row(self) -> list[str]:
        self.scopes, self.transposition = [Scope(frozenset(self.nest.outer))], None
        self._along_rows()
        return self.scopes[0].lines

    def body(self) -> list[str]:
        nest = self.nest
        if nest.block_rows:
            return self._by_blocks()
        blocked = self.transposition.row if self.transposition and nest.is_pointwise else None
        rows = [v for v in nest.outer if v not in (self.column, blocked)]
        loops = [loop_over(v) for v in rows]
        if blocked:
            loops.append(f"for (int64_t block = 0; block < {self.index(blocked.extent)}; block += {BLOCK_ROWS})")
        if self.column and self.tile:
            loops.append(
                f"for (int64_t tile = 0; tile < {print_index(self.column.extent, divide='/')}; tile += {self.tile})"
            )
        if self.target_row:
            loops.append(f"for (int64_t part = 0; part < {self.threads}; ++part)")
        elif self.tile and nest.is_pointwise and not blocked and (size(rows).constant or FEW_ROWS) < FEW_ROWS:
            loops.insert(0, loops.pop())  # The rows of a tile often read the same memory.
        # One scope for a whole task: OpenMP can only collapse loops that have nothing between them.
        self.scopes = [Scope(frozenset(rows))]
        if self.column:
            self._across_rows(self.column)
        else:
            self._along_rows()
        body = self.scopes[0].lines
        if loops:
            body = [*loops[:-1], loops[-1] + " {", *indented(body), "}"]
            shared = self._shared_loops(rows) or len(loops)
            collapse = f" collapse({shared})" if shared > 1 else ""
            body = [f"#pragma omp for schedule(static){collapse} nowait", *body]
        else:
            body = ["#pragma omp single nowait", "{", *indented(body), "}"]
        return [*body, "drain();"] if self.streams else body

    def _by_blocks(self) -> list[str]:
        """Gives each block of rows to one thread, so the column sums are the same at any number of threads."""
        nest, height = self.nest, self.nest.block_rows
        rows, columns = self.index(size(nest.outer)), size(nest.inner)
        self.scopes = [Scope(frozenset(nest.outer))]
        point = unflatten(of(Var("row", size(nest.outer))), [var.extent for var in nest.outer])
        for var, coordinate in zip(nest.outer, point, strict=True):
            self.line(f"const int64_t {var.name} = {self.index(coordinate)};")
        self._along_rows()
        block = [
            f"__builtin_memset({self.address(name, of(nest.block) * columns)}, 0, {self.index(columns * 4)});"
            for name in dict.fromkeys(store.buffer.name for store in nest.stores if store.sums_columns)
        ]
        block.append(f"const int64_t last = at_most<int64_t>((block + 1) * {height}, {rows});")
        block += [f"for (int64_t row = block * {height}; row < last; ++row) {{", *indented(self.scopes[0].lines), "}"]
        body = ["#pragma omp for schedule(static) nowait", loop_over(nest.block) + " {", *indented(block), "}"]
        return [*body, "drain();"] if self.streams else body

    def _shared_loops(self, rows: list[Var]) -> int | None:
        """Counts the outermost loops that give the threads enough to share evenly, if some do. Inside them, the
        compiler can hoist what does not change."""
        tasks = itertools.accumulate((var.extent.constant or 1 for var in rows), operator.mul)
        enough = TASKS_PER_THREAD * self.threads
        return next((count for count, n in enumerate(tasks, 1) if n >= enough), None)

    def _along_rows(self) -> None:
        loops = self.nest.inner_loops
        for k, current in enumerate(loops):
            if not current.over:
                self.lane_var = None
                for store in current.stores:
                    address, value = self.address(store.buffer.name, store.offset), self.vector(store.value)
                    self.line(f"store({address}, {f'load({address}, 1) + ({value})' if store.adds else value}, 1);")
                continue
            # A scatter keeps eager's order, in which the last of two writes to one element wins.
            along = current.over[-1] if self.nest.scatters else max(reversed(current.over), key=current.affinity)
            if is_by_elements(self.nest, along):
                self._by_elements(current)
                continue
            self.lane_var = along
            width = 1 if self.nest.scan else self.schedule.width
            names = self.accumulators(current)
            for node, name in names.items():
                self.line(self._accumulator(node, f"{name}_run", width))
            if self.nest.scan and current.stores:
                kind = current.stores[0].value.kind
                start = self.neutral(self.nest.scan, kind)
                self.line(f"Prefix<{_struct(self.nest.scan)}, {SCALAR[kind]}> carry({start});")
            persistent = {node: self.fresh("row") for node in self._reused(current, loops[k + 1 :])}
            for name in persistent.values():
                self.line(f"vf {name}[{along.extent.constant} / W + 1];")
            slot = f"{along.name} / W"
            with self._serial(current, along), self._lanes(along, "0", self.index(along.extent), width, slot, current):
                for node in self._next_row(current, along):
                    ahead = node.indices[0].substitute({self.nest.outer[-1]: of(self.nest.outer[-1]) + 1})
                    self.line(f"fetch({self.address(node.attr.name, ahead)}, u);")
                if sum(bool(loop.over) for loop in loops) == 1:
                    self._fetch_ahead(current)
                for node, name in persistent.items():
                    self._persist(node, name, slot)
                for node, name in names.items():
                    terms = ", ".join(map(self.vector, terms_of(node)))
                    self.line(f"{name}_run.take({terms}, lanes{'' if node.attr == 'top' else ', u'});")
                for store in current.stores:
                    value = self.vector(store.value)
                    self._store(store, f"carry.next({value})" if self.nest.scan else value)
            for node, name in names.items():
                found = ", ".join(self.value(arg).text for arg in node.args[1:] if node.attr in SUMS)
                held = "int64_t*" if node.attr == "top" else SCALAR[node.kind]
                self.line(f"const {held} {name} = {name}_run.result({found});")
                self.scopes[0].known[node] = Code(name)

    def _accumulator(self, node: Expr, name: str, width: int) -> str:
        if node.attr == "top":
            return f"Top {name}({self.index(as_index(node.args[2]))}, {self.index(size(node.over))});"
        if node.attr in SUMS:
            return f"ExpSum<{width}> {name};" if node.attr == "exp_sum" else f"Spread {name};"
        return (
            f"Running<{_struct(node.attr)}, {SCALAR[node.kind]}, {width}> {name}({self.neutral(node.attr, node.kind)});"
        )

    def _next_row(self, current: InnerLoop, along: Var) -> list[Expr]:
        """Chooses loads to prefetch. Only a row's first loop waits for memory, so the costliest of the later loops
        starts on the next row's loads."""
        first, *later = (p for p in self.nest.inner_loops if p.length == current.length)
        if not (self.schedule.prefetch and self.nest.outer) or current is not max(
            later, key=InnerLoop.cost, default=None
        ):
            return []
        walked = first if first.over == current.over else current
        loads = (e for e in walked.body if e.op == "load" and len(e.indices) == 1 and not e.children)
        return [e for e in loads if e.indices[0].stride(along) == ONE and self.nest.outer[-1] in e.vars][:4]

    def _reused(self, current: InnerLoop, later: list[InnerLoop]) -> list[Expr]:
        """Returns the costly values of this loop that a later loop over the same elements needs again."""
        length = current.length.constant
        if len(current.over) > 1 or not length or length > min(self.schedule.resident, LONGEST_PERSISTENT_ROW):
            return []
        here = {e for e in current.body if e.kind == "f32" and self.varies(e)}
        wanted = [v for p in later if p.over == current.over for v in p.values]
        shared = [e for e in walk(wanted, lambda e: e.op != "reduce" and e not in here) if e in here]

        def costly(node: Expr) -> bool:
            fresh = walk([node], lambda e: e.op != "reduce" and e not in self.arrays)
            return any(e.op in COSTLY and self.varies(e) and e not in self.arrays for e in fresh)

        return [e for e in shared if costly(e)][:4]

    def _across_rows(self, column: Var) -> None:
        self.lane_var = column
        extent = self.index(column.extent)
        if self.tile:
            self.line(f"const int64_t end = tile + {self.tile} < {extent} ? tile + {self.tile} : {extent};")
        begin, end = ("tile", "end") if self.tile else ("0", extent)
        write_backs = self._transpose(*self.transposition) if self.transposition else []
        stretches = {node: found for node in self.nest.nodes if (found := stretch_of(node, column))}
        if stretches and self.nest.is_pointwise and self.nest.is_plain and not self.transposition:
            self._by_stretches(column, begin, end, stretches)
            return
        if is_bytewise(self.nest, column):
            self._by_bytes(column, begin, end)
            return
        slot = f"({column.name} - tile) / W" if self.tile else f"{column.name} / W"
        slots = f"{self.tile or extent} / W + 1"

        def declare(kind: str, name: str, start: str | None = None) -> None:
            self.line(f"{kind} {name}[{slots}];")
            if start:
                self.line(f"for (auto& v : {name}) v = splat({start});")

        for current in self.nest.inner_loops:
            if per_row := {node: self.fresh("row") for node in self._per_row(current)}:
                for node, name in per_row.items():
                    declare(VECTOR[node.kind], name)
                with self._lanes(column, begin, end, 1, slot):
                    for node, name in per_row.items():
                        self._persist(node, name, slot)
            names = self.accumulators(current)
            for node, name in names.items():
                declare(VECTOR[node.kind], name, self.neutral(node.attr, node.kind))
            if self.nest.scan and current.stores:
                kind = current.stores[0].value.kind
                carried = f"Prefixes<{_struct(self.nest.scan)}, {SCALAR[kind]}>"
                declare(carried, "carry", self.neutral(self.nest.scan, kind))
            loops = [self._serial(current, None), self._lanes(column, begin, end, self.schedule.width, slot, current)]
            if (
                self.transposition and current.over
            ):  # Any order is cheap on the stack, and this one keeps results in registers.
                loops.reverse()
            with loops[0], self._if_own_row(), loops[1]:
                if self.nest.is_pointwise or self.target_row:
                    self._fetch_ahead(current)
                elif current.over and self.tile and not self.transposition:
                    self._fetch_below(current)
                for node, name in names.items():
                    self.line(
                        f"{name}[{slot}] = {_struct(node.attr)}::of({name}[{slot}], {self.vector(node.args[0])});"
                    )
                for store in current.stores:
                    value = self.vector(store.value)
                    self._store(store, f"carry[{slot}].next({value})" if self.nest.scan else value)
            for node, name in names.items():
                if self.varies(node):
                    self.arrays[node] = name
                else:
                    self.scopes[0].known[node] = Code(f"{name}[0][0]")
        self.scopes[-1].lines += write_backs

    def _if_own_row(self) -> AbstractContextManager[object]:
        """Each thread takes the writes to its own share of the target's rows, which keeps repeated ones in order."""
        if not (row := self.target_row):
            return nullcontext()
        return self.block(f"if ({self.index(of(row))} * {self.threads} / ({self.index(row.extent)}) == part) {{", "}")

    def _per_row(self, current: InnerLoop) -> list[Expr]:
        """Returns the vector values that are invariant in this loop, and so are computed before it."""
        rows = set(self.nest.outer)
        if not current.over:
            return []
        edge = [e for e in walk(current.values, lambda e: not e.vars <= rows) if e.vars <= rows]
        return [e for e in edge if self.varies(e) and e not in self.arrays and e.op not in ("load", "bounds_check")]

    def _persist(self, node: Expr, name: str, slot: str) -> None:
        self.line(f"{name}[{slot}] = {self.value(node).text};")
        self.arrays[node] = name


def _struct(reduction: str) -> str:
    """Returns the reduction's C++ struct. Kernels that LLMs and users wrote name these, so the names stay."""
    return {"safe_max": "Peak", "safe_min": "Trough"}.get(reduction, reduction.title().replace("_", ""))
