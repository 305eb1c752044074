"""Prints a pointwise, reduction or scan nest as a Triton kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.scopes import ATOM, Code
from gpu_runner.compiler.backends.triton.launching import call, definition
from gpu_runner.compiler.backends.triton.tiling import alternatives, tile
from gpu_runner.compiler.backends.triton.values import TYPES, TritonValues
from gpu_runner.compiler.ir.expr import Expr
from gpu_runner.compiler.ir.index import ZERO, Index, Var, ceil_div, of, print_index
from gpu_runner.compiler.ir.lazy import unflatten
from gpu_runner.compiler.ir.nest import InnerLoop, Nest, size

STEPS = {
    "sum": "{} + {}",
    "prod": "{} * {}",
    "max": "_maximum({}, {})",
    "min": "_minimum({}, {})",
    "safe_max": "tl.maximum({}, {})",
    "safe_min": "tl.minimum({}, {})",
}
FOLDS = {
    "sum": "tl.sum({}, 1)",
    "prod": "tl.reduce({}, 1, _product)",
    "max": "tl.reduce({}, 1, _maximum)",
    "min": "tl.reduce({}, 1, _minimum)",
    "safe_max": "tl.max({}, 1)",
    "safe_min": "tl.min({}, 1)",
}
SCANS = {
    "sum": "tl.cumsum({}, 1)",
    "prod": "tl.cumprod({}, 1)",
    "max": "tl.associative_scan({}, 1, _maximum)",
    "min": "tl.associative_scan({}, 1, _minimum)",
}


class Block(NamedTuple):
    """A tile's size along one axis: a number, or a constant that the autotuner sets."""

    text: str
    most: int

    def __str__(self) -> str:
        return self.text

    def cover(self, length: Index, owner: str = "{}") -> str:
        """Prints how many blocks cover `length`. `owner` is the format that reaches an autotuned constant."""
        if self.text.isdigit():
            text = print_index(ceil_div(length, self.most))
            return text if text.isalnum() else f"({text})"
        return f"{'tl' if owner == '{}' else 'triton'}.cdiv({print_index(length)}, {owner.format(self.text)})"


class TritonNest(TritonValues):
    def __init__(self, nest: Nest, schedule: Schedule, name: str) -> None:
        super().__init__(nest)
        self.name, self.schedule, self.tiling = name, schedule, tile(nest, schedule)
        self._persistent: tuple[Var, ...] | None = None
        self.configs = alternatives(nest, self.tiling) if schedule.autotune else [self.tiling]
        self.rows = self._size("ROWS", [config.rows for config in self.configs])
        self.widths = {
            over: self._size("COLUMNS", [c.columns[over] for c in self.configs]) for over in self.tiling.columns
        }

    @staticmethod
    def _size(name: str, values: list[int]) -> Block:
        return Block(name if len(set(values)) > 1 else str(values[0]), max(values))

    def function(self) -> str:
        nest, tiling = self.nest, self.tiling
        self.begin(tiling.outer)
        if tiling.outer:
            blocks = self._blocks_per_row()
            block = "program" if blocks == "1" else f"program // {blocks}"
            self._axis(
                "row", tiling.outer, f"{block} * {self.rows} + tl.arange(0, {self.rows})[:, None]", self.rows.most
            )
        for current in nest.inner_loops:
            self._inner_loop(current)
        tuned = {b.text for b in (self.rows, *self.widths.values())} & {"ROWS", "COLUMNS"}
        configs = [
            ({"ROWS": c.rows, "COLUMNS": max(c.columns.values(), default=1)}, f"num_warps={c.warps}")
            for c in self.configs
        ]
        configs = [({name: size for name, size in sizes.items() if name in tuned}, rest) for sizes, rest in configs]
        return definition(self.name, nest, configs if len(configs) > 1 else [], self.scopes[0].lines)

    def launch(self) -> str:
        nest, tiling = self.nest, self.tiling
        counts = [self.rows.cover(size(tiling.outer), 'tile["{}"]')]
        counts += [self.widths[tiling.spread,].cover(tiling.spread.extent, 'tile["{}"]')] if tiling.spread else []
        options = [f"num_warps={tiling.warps}"] if len(self.configs) == 1 else []
        # A value computed in two loops must be the same in both, so multiplies and adds are not fused.
        return call(self.name, nest, counts, [*options, "enable_fp_fusion=False"])

    def _blocks_per_row(self) -> str:
        spread = self.tiling.spread
        return self.widths[spread,].cover(spread.extent) if spread else "1"

    def _axis(self, name: str, variables: tuple[Var, ...], positions: str, block: int) -> None:
        """Defines one axis of the tile, the variables that it stands for, and its mask if it has a masked tail."""
        length = size(variables)
        # Triton takes a name that a loop reassigns for a value carried round it, so no axis reuses one.
        flat = Var(name if name == "row" else self.fresh(name), length)
        self.line(f"{flat.name} = {positions}")
        if length % block != ZERO:
            self.line(f"{flat.name}_ok = {flat.name} < {print_index(length)}")
        for var, coordinate in zip(variables, unflatten(of(flat), [v.extent for v in variables]), strict=True):
            self.masks[var] = f"{flat.name}_ok" if length % block != ZERO else ""
            self.flattened[var] = coordinate
            self.var_names[var] = flat.name if len(variables) == 1 else f"{flat.name}_{var.name}"
            if len(variables) > 1:
                self.line(f"{self.var_names[var]} = {print_index(coordinate)}")

    def _inner_loop(self, current: InnerLoop) -> None:
        tiling = self.tiling
        over = (tiling.spread,) if tiling.spread else current.over
        looped = bool(over) and not tiling.spread and not tiling.is_persistent(over)
        names = self.accumulators(current)
        shape = f"[{self.rows}, {self.widths.get(over, 1)}]"
        for node, name in names.items() if looped else ():
            self.line(f"{name} = tl.full({shape}, {self.neutral(node.attr, node.kind)}, {TYPES[node.kind]})")
        if self.nest.scan and looped and current.stores:
            kind = current.stores[0].value.kind
            self.line(f"carry = tl.full([{self.rows}, 1], {self.neutral(self.nest.scan, kind)}, {TYPES[kind]})")
        read_again = looped and any(p.over for p in self.nest.inner_loops[self.nest.inner_loops.index(current) + 1 :])
        self.eviction = ("evict_last" if read_again else "evict_first") if self.schedule.streaming else ""
        modifier = ', cache_modifier=".cs"' if self.schedule.streaming else ""
        with self._columns(over, looped):
            for node, name in names.items():
                term = self._term(node.args[0], over, self.neutral(node.attr, node.kind), shape)
                if looped:
                    self.line(f"{name} = {STEPS[node.attr].format(name, term.within(ATOM))}")
                    continue
                folded = f"{FOLDS[node.attr].format(term.text)}[:, None]"
                if node.attr in ("safe_max", "safe_min"):  # It must be finite, even for a block that is masked whole.
                    folded = STEPS[node.attr].format(folded, self.neutral(node.attr, node.kind))
                self.line(f"{name} = {folded}")
            for store in current.stores:
                value = self._running(store.value, over, shape, looped) if self.nest.scan else self.tensor(store.value)
                self.store(store, value.text, store.offset.vars, modifier)
        for node, name in names.items():
            if looped:
                self.line(f"{name} = {FOLDS[node.attr].format(name)}[:, None]")
            self.scopes[0].known[node] = Code(name)

    def _term(self, node: Expr, over: tuple[Var, ...], neutral: str, shape: str) -> Code:
        """Prints a value over the whole block, with the reduction's identity in the masked tail."""
        term = self.tensor(node)
        if mask := self.mask(frozenset(over)):
            return Code(f"tl.where({mask}, {term.text}, {neutral})")
        return term if node.vars & set(over) else Code(f"tl.broadcast_to({term.text}, {shape})")

    def _running(self, node: Expr, over: tuple[Var, ...], shape: str, looped: bool) -> Code:
        op, terms, results = self.nest.scan, self.fresh("t"), self.fresh("t")
        self.line(f"{terms} = {self._term(node, over, self.neutral(op, node.kind), shape).text}")
        scanned = SCANS[op].format(terms)
        self.line(f"{results} = {STEPS[op].format(scanned, 'carry') if looped else scanned}")
        if looped:
            self.line(f"carry = {STEPS[op].format('carry', FOLDS[op].format(terms) + '[:, None]')}")
        return Code(results)

    @contextmanager
    def _columns(self, over: tuple[Var, ...], looped: bool) -> Iterator[None]:
        top = self.scopes[0]
        if over and over != self._persistent:
            # Two loops can share a variable but not a block, so values of the previous block are dropped.
            top.vars = frozenset(self.tiling.outer)
            top.known = {node: code for node, code in top.known.items() if node.vars <= top.vars}
            self._persistent = None
        block = self.widths.get(over, Block("1", 1))
        places = f"tl.arange(0, {block})[None, :]"
        if looped:
            with self.block(f"for start in range(0, {print_index(size(over))}, {block}):", variables=over):
                self._axis("col", over, f"(start + {places}).to(INDEX)", block.most)
                yield
            return
        if over and not self._persistent:
            blocks = self._blocks_per_row()
            first = "program" if not self.tiling.outer else f"program % {blocks}"
            self._axis(
                "col", over, f"{places}.to(INDEX)" if blocks == "1" else f"{first} * {block} + {places}", block.most
            )
            top.vars |= set(over)
            self._persistent = over
        yield
