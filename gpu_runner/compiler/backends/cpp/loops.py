"""Prints a nest as C++. Threads share the rows, and vectors run along each row or across neighbouring rows."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.cpp.values import SCALAR, STORED, VECTOR, CppValues
from gpu_runner.compiler.backends.scopes import Code, Scope, indented
from gpu_runner.compiler.ir.expr import BYTES, COSTLY, Expr, as_index, walk
from gpu_runner.compiler.ir.index import ONE, ZERO, Index, Lookup, Var, of, print_index
from gpu_runner.compiler.ir.nest import InnerLoop, Nest, Store, size, terms_of
from gpu_runner.compiler.ir.online import CACHED_ROWS, SUMS, with_online_reductions

STREAMED_BYTES = 1 << 20
"""A buffer of this size does not stay in an L2 cache."""
PREFETCH_BYTES = 2048
_LOGIC = ("load", "const", "and", "or", "xor", "not", "eq", "ne")
LONGEST_PERSISTENT_ROW = 16384
"""Persistent rows live on the stack of an OpenMP thread."""


class CppNest(CppValues):
    headers: tuple[str, ...] = ()
    """The files of runtime/ that it needs besides the vector helpers. Each may use the headers before it."""

    def __init__(self, nest: Nest, schedule: Schedule) -> None:
        self.schedule, self.column = schedule, nest.column
        super().__init__(nest if self.column else with_online_reductions(nest, self._is_long, args=False))
        self.arrays: dict[Expr, str] = {}
        """Vector values that one loop leaves for a later one."""
        self.streams = False
        self.tile = self._tile()

    def _is_long(self, over: tuple[Var, ...]) -> bool:
        return size(over).example > CACHED_ROWS * self.schedule.resident

    def _tile(self) -> int | None:
        """Returns how many elements of the column variable one task takes, or None if it takes them all."""
        if not self.column:
            return None
        extent, tile = self.column.extent, self.schedule.tile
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
        self.scopes = [Scope(frozenset(self.nest.outer))]
        self._along_rows()
        return self.scopes[0].lines

    def body(self) -> list[str]:
        nest = self.nest
        rows = [v for v in nest.outer if v != self.column]
        loops = [_loop(v) for v in rows]
        if self.column and self.tile:
            loops.append(
                f"for (int64_t tile = 0; tile < {print_index(self.column.extent, divide='/')}; tile += {self.tile})"
            )
        # One scope for a whole task: OpenMP can only collapse loops that have nothing between them.
        self.scopes = [Scope(frozenset(rows))]
        if self.column:
            self._across_rows(self.column)
        else:
            self._along_rows()
        body = self.scopes[0].lines
        if loops:
            body = [*loops[:-1], loops[-1] + " {", *indented(body), "}"]
            collapse = f" collapse({len(loops)})" if len(loops) > 1 else ""
            body = [f"#pragma omp for schedule(static){collapse} nowait", *body]
        else:
            body = ["#pragma omp single nowait", "{", *indented(body), "}"]
        return [*body, "drain();"] if self.streams else body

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

    def _fetch_ahead(self, current: InnerLoop) -> None:
        """Prefetches the large buffers that a loop walks in order. The hardware's prefetcher stops at each new page."""
        if not self.schedule.prefetch or self.nest.template or self.nest.scatters:
            return
        assert self.lane_var
        walked = {e.attr: e.indices[0] for e in current.body if e.op == "load" and not e.children}
        walked |= {store.buffer: store.offset for store in current.stores if not self._is_streamed(store)}
        for buffer, offset in walked.items():
            is_plain = offset.stride(self.lane_var) == ONE and not any(isinstance(a, Lookup) for a in offset.atoms())
            if (
                is_plain
                and min(size(offset.vars).example * BYTES[buffer.dtype], buffer.example_bytes) >= STREAMED_BYTES
            ):
                self.line(f"fetch({self.address(buffer.name, offset + PREFETCH_BYTES // BYTES[buffer.dtype])}, u);")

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
        if _is_bytewise(self.nest, column):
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
            with self._serial(current, None), self._lanes(column, begin, end, self.schedule.width, slot, current):
                if self.nest.is_pointwise:
                    self._fetch_ahead(current)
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

    def _by_bytes(self, column: Var, begin: str, end: str) -> None:
        """Leaves logic on flags to the compiler, which packs four times as many into a vector as our masks hold."""
        self.lane_var = None
        opening = (
            f'_Pragma("omp simd") for (int64_t {column.name} = {begin}; {column.name} < {end}; ++{column.name}) {{'
        )
        with self.block(opening, "}", [column]):
            for store in self.nest.stores:
                self.line(f"{store.buffer.name}[{self.index(store.offset)}] = flag({self.value(store.value).text});")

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

    @contextmanager
    def _serial(self, current: InnerLoop, but: Var | None) -> Iterator[None]:
        with ExitStack() as loops:
            for var in current.over:
                if var != but:
                    loops.enter_context(self.block(_loop(var) + " {", "}", [var]))
            yield

    @contextmanager
    def _lanes(
        self, var: Var, begin: str, end: str, width: int, slot: str, current: InnerLoop | None = None
    ) -> Iterator[None]:
        loop, self.edges = f"for_lanes<{width}>", set()
        if current and current.stores and not (self.nest.scan or self.nest.scatters or self.arrays):
            self.edges, low, high = _inner_part(current, var)
            loop = f"for_vectors<{width}, {low}, {high}>" if self.edges else f"for_vectors<{width}>"
        opening = f"{loop}({begin}, {end}, [&](int64_t {var.name}, auto lanes, int u) {{"
        with self.block(opening, "});", [var]) as scope:
            scope.known |= {node: Code(f"{name}[{slot}]") for node, name in self.arrays.items()}
            yield

    def _store(self, store: Store, value: str) -> None:
        assert self.lane_var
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
        is_dense = store.offset.stride(self.lane_var) == ONE and not store.over
        return self.schedule.streaming and is_dense and store.buffer.example_bytes >= STREAMED_BYTES


def _is_bytewise(nest: Nest, column: Var) -> bool:
    """Returns whether the nest only combines long, contiguous rows of flags."""
    is_logic = all(e.kind == "bool" and e.op in _LOGIC and not e.conditions for e in nest.nodes)
    is_contiguous = all(offset.stride(column) in (ZERO, ONE) for offset in nest.inner_loops[0].offsets)
    return nest.is_pointwise and nest.is_plain and is_logic and is_contiguous and column.extent.example >= 64


def _inner_part(current: InnerLoop, var: Var) -> tuple[set[Index], int, int]:
    """Returns the conditions on `var` that fail only near its ends, and the range in which they all hold."""
    if not (extent := var.extent.constant):
        return set(), 0, 0
    edges, low, high = set(), 0, extent
    for node in current.body:
        for index in node.conditions:
            step, first = index.stride(var), index.substitute({var: ZERO}).constant
            if step is not None and step.constant and first is not None:
                rises = step.constant > 0
                begin, end = (-(first // step.constant), extent) if rises else (0, first // -step.constant + 1)
                if 4 * (end - begin) >= 3 * extent:
                    edges.add(index)
                    low, high = max(low, begin), min(high, end)
    return edges, low, high


def _struct(reduction: str) -> str:
    """Returns the reduction's C++ struct. Kernels that LLMs and users wrote name these, so the names stay."""
    return {"safe_max": "Peak", "safe_min": "Trough"}.get(reduction, reduction.title().replace("_", ""))


def _loop(var: Var) -> str:
    return f"for (int64_t {var.name} = 0; {var.name} < {print_index(var.extent, divide='/')}; ++{var.name})"
