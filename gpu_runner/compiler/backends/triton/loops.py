"""Prints a pointwise, reduction, scan or scatter nest as a Triton kernel."""

from dataclasses import replace

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.scopes import Code, Scope, indented
from gpu_runner.compiler.backends.triton.blocks import Block, Over, TritonBlocks
from gpu_runner.compiler.backends.triton.launching import call, definition, parameters
from gpu_runner.compiler.backends.triton.reductions import FOLDS, SCANS, STEPS, accumulator, masked
from gpu_runner.compiler.backends.triton.tiling import alternatives, ranked_width, tile
from gpu_runner.compiler.backends.triton.values import TYPES
from gpu_runner.compiler.ir.expr import Buffer, Expr, as_index
from gpu_runner.compiler.ir.nest import InnerLoop, Nest, Store, size
from gpu_runner.compiler.ir.online import with_online_reductions


class TritonNest(TritonBlocks):
    def __init__(self, nest: Nest, schedule: Schedule, name: str) -> None:
        if nest.scatters:  # Atomics let all its iterations run at once.
            every = sorted((*nest.inner, *nest.outer), key=nest.inner_loops[0].affinity)
            nest = replace(nest, outer=tuple(every), inner=())
        tiling = tile(nest, schedule)
        nest = with_online_reductions(nest, lambda over: not tiling.is_persistent(over))
        # The autotuner runs a kernel many times, and a scatter does not start afresh each time.
        self.configs = alternatives(nest, tiling) if schedule.autotune and not nest.scatters else [tiling]
        super().__init__(nest, tiling, self.configs)
        self.name, self.schedule = name, schedule
        self._read_again: set[Buffer] | None = None
        """Inside a loop along a row, the buffers that a later loop reads too."""
        self._column_sums = {store: self.fresh("sum") for store in nest.stores if store.sums_columns}

    def function(self) -> str:
        self.begin(self.tiling.outer)
        self._body()
        tuned = {b.text for b in (self.rows, *self.widths.values())} & {"ROWS", "COLUMNS"}
        configs = [
            ({"ROWS": c.rows, "COLUMNS": max(c.columns.values(), default=1)}, f"num_warps={c.warps}")
            for c in self.configs
        ]
        configs = [({name: size for name, size in sizes.items() if name in tuned}, rest) for sizes, rest in configs]
        return definition(self.name, self.nest, configs if len(configs) > 1 else [], self.scopes[0].lines)

    def device_function(self) -> str:
        """Prints the nest as a function for a kernel to call, with the number of a program."""
        self.begin(self.tiling.outer, is_kernel=False)
        self._body()
        head = ["@triton.jit", f"def {self.name}(program, {', '.join(parameters([self.nest]))}, INDEX: tl.constexpr):"]
        return "\n".join(head + indented([f'"""{self.nest.summary()}"""', *self.scopes[0].lines]))

    def programs(self) -> str:
        """Prints the size of the grid, which may read the autotuner's `tile`."""
        tiling = self.tiling
        rows = Block.of("ROWS", [self.nest.block_rows]) if self.nest.block_rows else self.rows
        counts = [rows.cover(size(tiling.outer), 'tile["{}"]')]
        counts += [self.widths[tiling.spread,].cover(tiling.spread.extent, 'tile["{}"]')] if tiling.spread else []
        return " * ".join(count for count in counts if count != "1") or "1"

    def launch(self) -> str:
        is_tuned = len(self.configs) > 1
        options = [] if is_tuned else [f"num_warps={self.tiling.warps}"]
        # passes/fma.py has chosen which multiplies and adds to fuse.
        return call(self.name, self.nest, [self.programs()], [*options, "enable_fp_fusion=False"], is_tuned)

    def eviction(self, load: Expr) -> str:
        """Asks the cache to keep what other programs or a later loop will read, and to drop a long row's last read."""
        tiling, columns = self.tiling, self.scopes[-1].vars - self.scopes[0].vars
        if not load.vars & columns:
            return ""
        if not load.vars >= set(tiling.outer):
            return "evict_last"
        if self._read_again is None:
            return "evict_first" if self.schedule.streaming else ""
        return "evict_last" if load.attr in self._read_again else "evict_first"

    def print_expr(self, node: Expr) -> Code:
        return self._pick(node) if node.op == "pick" else super().print_expr(node)

    def _body(self) -> None:
        nest = self.nest
        if nest.block_rows:
            self.start_block()
        if not self.steps_through_block:
            self._rows()
            return
        for name in self._column_sums.values():
            self.line(f"{name} = tl.zeros({self.shape(nest.inner)}, tl.float32)")
        top = self.scopes[0]
        self.scopes[0] = Scope(top.vars)
        self._rows()
        top.lines += [f"for first in range(0, {nest.block_rows}, {self.rows}):", *indented(self.scopes[0].lines)]
        self.scopes[0] = top
        self.leave_loop()
        with self.columns(nest.inner):
            for store, name in self._column_sums.items():
                self.store(store, f"tl.sum({name}, 0)[None, :]", store.offset.vars)

    def _rows(self) -> None:
        self.start_rows()
        for current in self.nest.inner_loops:
            self._inner_loop(current)

    def _pick(self, node: Expr) -> Code:
        (top,), (rank,) = node.args, node.indices
        width, keys = ranked_width(as_index(top.args[2])), self.value(top)
        over = tuple(self.scopes[-1].vars - self.scopes[0].vars)
        if over == (rank.atom,) and not self.is_looped(over) and self.widths[over].text == str(width):
            return keys
        ranks = f"(tl.zeros([{self.rows}, 1], INDEX) + {self.index(rank)}) & {width - 1}"
        return Code(f"tl.gather({keys.text}, {ranks}, 1)")

    def _inner_loop(self, current: InnerLoop) -> None:
        nest, over = self.nest, (self.tiling.spread,) if self.tiling.spread else current.over
        accumulators = [accumulator(self, node, name) for node, name in self.accumulators(current).items()]
        for reduction in accumulators:
            reduction.start()
        if self.is_looped(over):
            later = nest.inner_loops[nest.inner_loops.index(current) + 1 :]
            self._read_again = {e.attr for p in later for e in p.body if e.op == "load" and e.vars & set(p.over)}
            if nest.scan and current.stores:
                kind = current.stores[0].value.kind
                self.line(f"carry = tl.full([{self.rows}, 1], {self.neutral(nest.scan, kind)}, {TYPES[kind]})")
        with self.columns(over):
            for reduction in accumulators:
                reduction.take()
            for store in current.stores:
                self._store(store, over)
        self._read_again = None
        for reduction in accumulators:
            reduction.finish()
            self.scopes[0].known[reduction.node] = Code(reduction.name)
        if current.stores and over in self.peelings:
            with self.edge(over):
                for store in current.stores:
                    self._store(store, over)

    def _sum_columns(self, store: Store, over: Over) -> None:
        terms = self.tensor(store.value).text
        if mask := self.mask(frozenset(self.nest.outer)):
            terms = f"tl.where({mask}, {terms}, 0.0)"
        if self.steps_through_block:
            self.line(f"{self._column_sums[store]} += {terms}")
        else:
            self.store(store, f"tl.sum(tl.broadcast_to({terms}, {self.shape(over)}), 0)[None, :]", store.offset.vars)

    def _store(self, store: Store, over: Over) -> None:
        if store.sums_columns:
            self._sum_columns(store, over)
            return
        value = self._running(store.value, over) if self.nest.scan else self.tensor(store.value)
        if not store.over:
            self.store(
                store, value.text, store.offset.vars, ', cache_modifier=".cs"' if self.schedule.streaming else ""
            )
            return
        every, pointer = frozenset(self.nest.outer), self.pointer(store.buffer.name, store.offset)
        if store.offset.vars != every:
            pointer += f" + tl.zeros({self.shape(over)}, INDEX)"
        mask = f", mask={self.mask(every)}" if self.mask(every) else ""
        if store.adds or store.keeps_max:
            self.line(f'tl.atomic_{"add" if store.adds else "max"}({pointer}, {value.text}{mask}, sem="relaxed")')
        else:
            self.line(f"tl.store({pointer}, {self.stored_as(store.buffer.dtype, value.text)}{mask})")

    def _running(self, node: Expr, over: Over) -> Code:
        op, terms, results, is_looped = self.nest.scan, self.fresh("t"), self.fresh("t"), self.is_looped(over)
        self.line(f"{terms} = {masked(self, node, over, self.neutral(op, node.kind)).text}")
        scanned = SCANS[op].format(terms)
        self.line(f"{results} = {STEPS[op].format(scanned, 'carry') if is_looped else scanned}")
        if is_looped:
            self.line(f"carry = {STEPS[op].format('carry', FOLDS[op].format(terms) + '[:, None]')}")
        return Code(results)
