"""Prints the innermost loops of a nest in C++, and their stores, in whichever way suits how they walk memory."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.cpp.access import (
    BLOCK_COLUMNS,
    BLOCK_ROWS,
    Stretch,
    Transposition,
    chunk_mask,
    inner_part,
    masked_ends,
)
from gpu_runner.compiler.backends.cpp.values import CppValues
from gpu_runner.compiler.backends.scopes import Code, indented
from gpu_runner.compiler.ir.expr import BYTES, Buffer, Expr
from gpu_runner.compiler.ir.index import ONE, ZERO, Index, Lookup, Var, of, print_index
from gpu_runner.compiler.ir.nest import InnerLoop, Nest, Store, size

STREAMED_BYTES = 1 << 20
"""A buffer of this size does not stay in an L2 cache."""
PREFETCH_BYTES = 2048
PAGE_BYTES = 4096
SHORT_ROW = 32


class CppLanes(CppValues):
    def __init__(self, nest: Nest, schedule: Schedule, transposition: Transposition | None) -> None:
        super().__init__(nest)
        self.schedule, self.transposition = schedule, transposition
        self.arrays: dict[Expr, str] = {}
        """Vector values that one loop leaves for a later one."""
        self.loaded: dict[Expr, Code] = {}
        self.places: dict[Store, str] = {}
        """These two have the loads and stores that do not go straight to their own offsets."""
        self.streams = False

    @contextmanager
    def _serial(self, current: InnerLoop, but: Var | None) -> Iterator[None]:
        with ExitStack() as loops:
            if self.transposition and (row := self.transposition.row) in self.nest.outer:
                opening = f"for (int64_t {row.name} = block; {row.name} < last; ++{row.name}) {{"
                loops.enter_context(self.block(opening, "}", [row]))
            for var in current.over:
                if var != but and (mask := chunk_mask(current, var, self.scopes[-1].vars - {self.lane_var})):
                    end = _least([self.index(var.extent), self.index(mask.indices[0] + of(var) + 1)])
                    opening = f"for (int64_t {var.name} = 0; {var.name} < {end}; ++{var.name}) {{"
                    loops.enter_context(self.block(opening, "}", [var])).known[mask] = Code("true")
                elif var != but:
                    loops.enter_context(self.block(loop_over(var) + " {", "}", [var]))
            yield

    @contextmanager
    def _lanes(
        self, var: Var, begin: str, end: str, width: int, slot: str, current: InnerLoop | None = None
    ) -> Iterator[None]:
        loop, self.edges = f"for_lanes<{width}>({begin}, {end}, ", set()
        may_repeat = not (self.nest.scan or self.nest.scatters or self.nest.block_rows or self.arrays)
        if current and current.stores and may_repeat:
            self.edges, low, high = inner_part(current, var)
            loop = f"for_vectors<{width}{f', {low}, {high}' if self.edges else ''}>({begin}, {end}, "
            if begin == "0" and end.isdigit() and int(end) <= min(8 * width, SHORT_ROW):
                loop = f"for_short<{end}>("
        elif current and (ends := masked_ends(current, var, self.scopes[-1].vars)):
            limits = sorted(self.index(index + of(var) + 1) for index in ends)
            self.edges, loop = ends, f"{loop}{_least(limits)}, "
        opening = f"{loop}[&](int64_t {var.name}, auto lanes, int u) {{"
        with self.block(opening, "});", [var]) as scope:
            scope.known |= {node: Code(f"{name}[{slot}]") for node, name in self.arrays.items()}
            scope.known |= self.loaded
            yield

    def _fetch_ahead(self, current: InnerLoop) -> None:
        self.scopes[-1].lines += self._fetches(current, "u")

    def _fetch_below(self, current: InnerLoop) -> None:
        """Prefetches the next row of a tile of columns, in the first loop that touches it. The hardware's prefetcher
        does not follow a jump of over a page."""
        if not self.schedule.prefetch or self.nest.template or self.nest.scatters:
            return
        assert self.lane_var
        loops, down = self.nest.inner_loops, current.over[-1]
        cached = {e.attr for loop in loops[: loops.index(current)] if loop.over for e in loop.body if e.op == "load"}
        walked = {e.attr: e.indices[0] for e in current.body if e.op == "load" and not e.children}
        walked |= {store.buffer: store.offset for store in current.stores if not self._is_streamed(store)}
        for buffer, offset in walked.items():
            step = offset.stride(down) or ZERO
            jumps = (
                offset.stride(self.lane_var) == ONE
                and not step.vars
                and step.example * BYTES[buffer.dtype] > PAGE_BYTES
            )
            if jumps and buffer not in cached and buffer.example_bytes >= STREAMED_BYTES:
                self.line(f"fetch({self.address(buffer.name, offset + step)}, u);")

    def _fetches(self, current: InnerLoop, turn: str) -> list[str]:
        """Prefetches the large buffers that a loop walks in order. The hardware's prefetcher stops at each new page."""
        if not self.schedule.prefetch or self.nest.template:
            return []
        assert self.lane_var
        lines = []
        walked = {e.attr: e.indices[0] for e in current.body if e.op == "load" and not e.children}
        walked |= {s.buffer: s.offset for s in current.stores if not (self._is_streamed(s) or s.sums_columns)}
        for buffer, offset in walked.items():
            step, each = (offset.stride(self.lane_var) or ZERO).constant, BYTES[buffer.dtype]
            is_large = min(size(offset.vars).example * each, buffer.example_bytes) >= STREAMED_BYTES
            if is_large and step in (1, 2, 3, 4) and not any(isinstance(atom, Lookup) for atom in offset.atoms()):
                ahead = self.address(buffer.name, offset + PREFETCH_BYTES // each)
                lines.append(f"fetch({ahead}, {turn if step == 1 else 0});")
        return lines

    def _store(self, store: Store, value: str) -> None:
        assert self.lane_var
        if store in self.places:
            self.line(f"store({self.places[store]}, {value}, lanes);")
            return
        if store.over and (self.lane_var in self.nest.inner or self.step(store.offset) is None):
            place = f"[&](int lane) {{ return {self.index(store.offset, per_lane=True)}; }}"
            self.line(f"scatter<{str(store.adds).lower()}>({store.buffer.name}, {place}, {value}, lanes);")
            return
        address = self.address(store.buffer.name, store.offset)
        if store.adds:
            value = f"load({address}, lanes{self.step(store.offset)}) + ({value})"
        streamed = self._is_streamed(store)
        self.streams |= streamed
        self.line(f"{'stream' if streamed else 'store'}({address}, {value}, lanes{self.step(store.offset)});")

    def _is_streamed(self, store: Store) -> bool:
        assert self.lane_var
        is_dense = store.offset.stride(self.lane_var) == ONE and not (store.over or store.adds)
        return self.schedule.streaming and is_dense and store.buffer.example_bytes >= STREAMED_BYTES

    def _transpose(self, column: Var, row: Var, loads: list[Expr]) -> list[str]:
        """Copies this task's block of each of `loads` onto the stack, transposed. The stores of short rows go to
        such blocks too, and it returns the lines that write those out."""
        first, height = ZERO, self.index(row.extent)
        if row in self.nest.outer:
            self.line(f"const int64_t last = at_most<int64_t>(block + {BLOCK_ROWS}, {height});")
            first, height = of(Var("block", row.extent)), "last - block"
        corner = {row: first, column: of(Var("tile", column.extent))}
        place = f"rows[{self.index(of(row) - first)}] + ({column.name} - tile)"

        def block(buffer: Buffer, offset: Index) -> tuple[str, str]:
            """Declares a block. Returns its name, and the arguments that say where it lies in the buffer."""
            name, start = self.fresh("t"), self.address(buffer.name, offset.substitute(corner))
            self.line(f"Transposed<{BLOCK_ROWS}, {BLOCK_COLUMNS}> {name};")
            return name, f"{start}, {self.index(offset.stride(column) or ZERO)}, {height}, end - tile"

        for node in loads:
            name, where = block(node.attr, offset := node.indices[0])
            is_one_tile = column.extent.example <= BLOCK_COLUMNS
            ahead = of(BLOCK_ROWS) if is_one_tile else (offset.stride(column) or ZERO) * BLOCK_COLUMNS
            self.line(f"{name}.read({where}, {self.index(ahead)});")
            self.loaded[node] = Code(f"load({name}.{place}, lanes)")
        writes = []
        for store in (store for store in self.nest.stores if row in self.nest.inner and row in store.offset.vars):
            name, where = block(store.buffer, store.offset)
            self.places[store] = f"{name}.{place}"
            writes.append(f"{name}.write({where});")
        return writes

    def _by_stretches(self, column: Var, begin: str, end: str, stretches: dict[Expr, Stretch]) -> None:
        """Cuts a pointwise row wherever a remainder wraps round, so that every load is linear in between."""
        (current,), at_first = self.nest.inner_loops, {column: of(first := Var("first", column.extent))}
        lengths = dict.fromkeys(n.substitute(at_first) for stretch in stretches.values() for n in stretch.lengths)
        with self.block(f"for (int64_t first = {begin}, last; first < {end}; first = last) {{", "}"):
            self.line(f"last = {_least([end, *(self.index(n + of(first)) for n in lengths)])};")
            for node, (step, _) in stretches.items():
                name, start = self.fresh("t"), node.indices[0].substitute(at_first)
                self.line(f"const auto {name} = {self.address(node.attr.name, start)};")
                address = self.address(name, (of(column) - of(first)) * step)
                self.loaded[node] = Code(f"load({address}, lanes, {self.index(step)})")
            with self._lanes(column, "first", "last", self.schedule.width, "", current):
                self._fetch_ahead(current)
                for store in current.stores:
                    self._store(store, self.vector(store.value))

    def _by_elements(self, current: InnerLoop) -> None:
        self.lane_var = None
        with self._serial(current, None):
            for store in current.stores:
                place, value = f"[&](int) {{ return {self.index(store.offset)}; }}", self.vector(store.value)
                self.line(f"scatter<{str(store.adds).lower()}>({store.buffer.name}, {place}, {value}, 1);")

    def _by_bytes(self, column: Var, begin: str, end: str) -> None:
        """Leaves logic on flags to the compiler, which packs four times as many into a vector as our masks hold."""
        start = f"for (int64_t {column.name} = {begin}; {column.name} < {end}; "
        if fetches := self._fetches(self.nest.inner_loops[0], "0"):
            self.scopes[-1].lines += [f"{start}{column.name} += 64) {{", *indented(fetches), "}"]
        self.lane_var, loop = None, f"{start}++{column.name}) {{"
        with self.block(f'_Pragma("omp simd") {loop}', "}", [column]):
            for store in self.nest.stores:
                self.line(f"{store.buffer.name}[{self.index(store.offset)}] = flag({self.value(store.value).text});")


def _least(numbers: list[str]) -> str:
    return functools.reduce("at_most<int64_t>({}, {})".format, numbers)


def loop_over(var: Var) -> str:
    return f"for (int64_t {var.name} = 0; {var.name} < {print_index(var.extent, divide='/')}; ++{var.name})"
