"""Triton for one nest, and the call that launches it."""

from collections.abc import Iterator
from contextlib import contextmanager

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.codegen.expr import Expr, identity
from gpu_runner.codegen.index import ONE, ZERO, Var, ceil_div, of, spell
from gpu_runner.codegen.lazy import unflatten
from gpu_runner.codegen.nest import Nest, Pass, size
from gpu_runner.codegen.scopes import ATOM, INDENT, Code, Scope
from gpu_runner.dsls.triton.tiling import tile
from gpu_runner.dsls.triton.values import TYPES, TritonValues

STEPS = {
    "sum": "{} + {}",
    "prod": "{} * {}",
    "max": "_maximum({}, {})",
    "min": "_minimum({}, {})",
    "peak": "tl.maximum({}, {})",
}
FOLDS = {
    "sum": "tl.sum({}, 1)",
    "prod": "tl.reduce({}, 1, _product)",
    "max": "tl.reduce({}, 1, _maximum)",
    "min": "tl.reduce({}, 1, _minimum)",
    "peak": "tl.max({}, 1)",
}


class TritonNest(TritonValues):
    def __init__(self, nest: Nest, schedule: Schedule, name: str) -> None:
        super().__init__(nest)
        self.name, self.schedule, self.tiling = name, schedule, tile(nest, schedule)
        self._resident: tuple[Var, ...] | None = None

    def function(self) -> str:
        nest, tiling = self.nest, self.tiling
        self.scopes = [Scope(frozenset(tiling.outer))]
        for symbol in nest.symbols:
            self.line(f"{symbol.name} = tl.cast({symbol.name}, INDEX)")
        self.line("program = tl.program_id(0).to(INDEX)")
        if tiling.outer:
            blocks = self._blocks_per_row()
            block = "program" if blocks == "1" else f"program // {blocks}"
            self._axis(
                "row", tiling.outer, f"{block} * {tiling.rows} + tl.arange(0, {tiling.rows})[:, None]", tiling.rows
            )
        for current in nest.passes:
            self._pass(current)
        parameters = [b.name for b in (*nest.reads, *nest.writes)] + [s.name for s in nest.symbols]
        head = ["@triton.jit", f"def {self.name}({', '.join(parameters)}, INDEX: tl.constexpr):"]
        return "\n".join(head + [INDENT + line for line in (f'"""{nest.summary()}"""', *self.scopes[0].lines)])

    def launch(self) -> str:
        nest, tiling = self.nest, self.tiling
        programs = ceil_div(size(tiling.outer), tiling.rows)
        if tiling.spread:
            programs *= ceil_div(tiling.spread.extent, tiling.columns[tiling.spread,])
        spans = [b.span for b in (*nest.reads, *nest.writes)] + [size(nest.outer) * p.length for p in nest.passes]
        largest = {tuple(m for m, _ in s.terms if m): s for s in sorted(spans, key=lambda s: s.example)}
        arguments = [b.name for b in (*nest.reads, *nest.writes)] + [s.name for s in nest.symbols]
        arguments += [f"_index_type({', '.join(map(spell, largest.values()))})", f"num_warps={tiling.warps}"]
        # A value computed in two passes must be the same in both, so products are not fused into sums.
        arguments.append("enable_fp_fusion=False")
        if nest.can_fail:
            arguments += ["debug=True", "sanitize_overflow=False"]
        return f"{self.name}[({spell(programs)},)]({', '.join(arguments)})"

    def _blocks_per_row(self) -> str:
        spread = self.tiling.spread
        text = spell(ceil_div(spread.extent, self.tiling.columns[spread,]) if spread else ONE)
        return text if text.isalnum() else f"({text})"

    def _axis(self, name: str, variables: tuple[Var, ...], positions: str, block: int) -> None:
        """Define one axis of the tile, its mask if it can overhang, and the variables it stands for."""
        length = size(variables)
        # Triton takes a name that a loop reassigns for a value carried round it, so no axis reuses one.
        flat = Var(name if name == "row" else self.fresh(name), length)
        self.line(f"{flat.name} = {positions}")
        if length % block != ZERO:
            self.line(f"{flat.name}_ok = {flat.name} < {spell(length)}")
        for var, coordinate in zip(variables, unflatten(of(flat), [v.extent for v in variables]), strict=True):
            self.masks[var] = f"{flat.name}_ok" if length % block != ZERO else ""
            self.flattened[var] = coordinate
            self.spellings[var] = flat.name if len(variables) == 1 else f"{flat.name}_{var.name}"
            if len(variables) > 1:
                self.line(f"{self.spellings[var]} = {spell(coordinate)}")

    def _pass(self, current: Pass) -> None:
        tiling = self.tiling
        over = (tiling.spread,) if tiling.spread else current.over
        looped = bool(over) and not tiling.spread and not tiling.is_resident(over)
        names = {r: self.fresh(r.attr) for r in current.reductions}
        shape = f"[{tiling.rows}, {tiling.columns.get(over, 1)}]"
        for node, name in names.items() if looped else ():
            self.line(f"{name} = tl.full({shape}, {self._identity(node)}, {TYPES[node.kind]})")
        if self.nest.scan and looped and current.stores:
            self.line(f"carry = tl.zeros([{tiling.rows}, 1], {TYPES[current.stores[0].value.kind]})")
        read_again = looped and any(p.over for p in self.nest.passes[self.nest.passes.index(current) + 1 :])
        self.eviction = ("evict_last" if read_again else "evict_first") if self.schedule.streaming else ""
        with self._columns(over, looped):
            for node, name in names.items():
                term = self._term(node.args[0], over, self._identity(node), shape)
                if looped:
                    self.line(f"{name} = {STEPS[node.attr].format(name, term.within(ATOM))}")
                else:
                    self.line(f"{name} = {FOLDS[node.attr].format(term.text)}[:, None]")
            for store in current.stores:
                value = (
                    self._running_sum(store.value, over, shape, looped)
                    if self.nest.scan
                    else self.tensor(store.value).text
                )
                mask = self.mask(store.offset.vars)
                options = (f", mask={mask}" if mask else "") + (
                    ', cache_modifier=".cs"' if self.schedule.streaming else ""
                )
                self.line(f"tl.store({self.pointer(store.buffer.name, store.offset)}, {value}{options})")
        for node, name in names.items():
            if looped:
                self.line(f"{name} = {FOLDS[node.attr].format(name)}[:, None]")
            self.scopes[0].known[node] = Code(name)

    def _identity(self, reduction: Expr) -> str:
        return self.value(identity(reduction.attr, reduction.kind)).text

    def _term(self, node: Expr, over: tuple[Var, ...], neutral: str, shape: str) -> Code:
        """The value over the whole block, neutral in the overhang."""
        term = self.tensor(node)
        if mask := self.mask(frozenset(over)):
            return Code(f"tl.where({mask}, {term.text}, {neutral})")
        return term if node.vars & set(over) else Code(f"tl.broadcast_to({term.text}, {shape})")

    def _running_sum(self, node: Expr, over: tuple[Var, ...], shape: str, looped: bool) -> str:
        terms, sums = self.fresh("t"), self.fresh("t")
        self.line(f"{terms} = {self._term(node, over, '0', shape).text}")
        self.line(f"{sums} = tl.cumsum({terms}, 1)" + (" + carry" if looped else ""))
        if looped:
            self.line(f"carry += tl.sum({terms}, 1)[:, None]")
        return sums

    @contextmanager
    def _columns(self, over: tuple[Var, ...], looped: bool) -> Iterator[None]:
        top = self.scopes[0]
        if over and over != self._resident:
            # Two passes can share a variable but not a block, so values of the previous block are dropped.
            top.vars = frozenset(self.tiling.outer)
            top.known = {node: code for node, code in top.known.items() if node.vars <= top.vars}
            self._resident = None
        block = self.tiling.columns.get(over, 1)
        places = f"tl.arange(0, {block})[None, :]"
        if looped:
            with self.block(f"for start in range(0, {spell(size(over))}, {block}):", variables=over):
                self._axis("col", over, f"(start + {places}).to(INDEX)", block)
                yield
            return
        if over and not self._resident:
            blocks = self._blocks_per_row()
            first = "program" if not self.tiling.outer else f"program % {blocks}"
            self._axis("col", over, f"{places}.to(INDEX)" if blocks == "1" else f"{first} * {block} + {places}", block)
            top.vars |= set(over)
            self._resident = over
        yield
