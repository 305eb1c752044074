"""Prints the axes of a Triton kernel's tile, and the blocks in which it walks along a row.

A thread loads 16 bytes at once only if the compiler can see that they are aligned, and that one mask serves them all.
Rows of an odd width start anywhere. So such a row is *peeled*: its aligned *body* is walked in blocks as usual, and the
few elements at its two ends, the *edge*, make one small block of their own.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from gpu_runner.compiler.backends.scopes import Code, Scope
from gpu_runner.compiler.backends.triton.tiling import Tiling
from gpu_runner.compiler.backends.triton.values import TritonValues
from gpu_runner.compiler.ir.expr import BYTES, Buffer, Expr
from gpu_runner.compiler.ir.index import ONE, ZERO, Index, Lookup, Sym, Var, ceil_div, of, print_index
from gpu_runner.compiler.ir.lazy import unflatten
from gpu_runner.compiler.ir.nest import Nest, size

WIDEST_ACCESS_BYTES = 16
SHORTEST_PEELED = 8
"""A row of fewer wide accesses than this is not worth peeling."""
Over = tuple[Var, ...]


class Block(NamedTuple):
    """A tile's size along one axis: a number, or a constant that the autotuner sets."""

    text: str
    most: int

    def __str__(self) -> str:
        return self.text

    @staticmethod
    def of(name: str, values: list[int]) -> "Block":
        return Block(name if len(set(values)) > 1 else str(values[0]), max(values))

    def cover(self, length: Index, owner: str = "{}") -> str:
        """Prints how many blocks cover `length`. `owner` is the format that reaches an autotuned constant."""
        if self.text.isdigit():
            text = print_index(ceil_div(length, self.most))
            return text if text.isalnum() else f"({text})"
        return f"{'tl' if owner == '{}' else 'triton'}.cdiv({print_index(length)}, {owner.format(self.text)})"


class Alignment(NamedTuple):
    """Where the rows start that carry most of a loop's traffic, and how many elements make a wide access."""

    start: Index
    elements: int


class Peeling(NamedTuple):
    """The names of a row's first aligned position, in wide accesses, and of the lengths before and from there."""

    alignment: Alignment
    aligned: str
    head: str
    body: str


@dataclass
class _Persistent:
    """What is known of a block that stays in registers from one loop to the next."""

    known: dict[Expr, Code] = field(default_factory=dict)
    axes: tuple[dict[Var, str], dict[Var, Index], dict[Var, str], dict[Var, tuple[Index, Index]]] | None = None


def alignment_of(nest: Nest, over: Over) -> Alignment | None:
    """Returns None if nothing is contiguous along the row."""
    accesses: list[tuple[Buffer, Index]] = [(e.attr, e.indices[0]) for e in nest.nodes if e.op == "load"]
    traffic, narrowest = Counter[Index](), dict[Index, int]()
    for buffer, offset in accesses + [(store.buffer, store.offset) for store in nest.stores]:
        if over[-1] in offset.vars and offset.stride(over[-1]) == ONE:
            start = offset - of(over[-1])
            traffic[start] += size(offset.vars).example * BYTES[buffer.dtype]
            narrowest[start] = min(narrowest.get(start, 8), BYTES[buffer.dtype])
    if not traffic:
        return None
    start = traffic.most_common(1)[0][0]
    return Alignment(start, WIDEST_ACCESS_BYTES // narrowest[start])


class TritonBlocks(TritonValues):
    def __init__(self, nest: Nest, tiling: Tiling, configs: list[Tiling]) -> None:
        super().__init__(nest)
        self.tiling = tiling
        self.rows = Block.of("ROWS", [config.rows for config in configs])
        self.widths = {over: Block.of("COLUMNS", [c.columns[over] for c in configs]) for over in tiling.columns}
        self.peelings: dict[Over, Peeling] = {}
        self._persistent: dict[tuple[Over, bool], _Persistent] = {}

    @property
    def steps_through_block(self) -> bool:
        """Whether a program loops over the rows of its block, from `first`, since the tile is not as tall."""
        return self.tiling.rows < self.nest.block_rows

    def start_block(self) -> None:
        blocks = self._blocks_per_row()
        self.line("block = program" + ("" if blocks == "1" else f" // {blocks}"))
        self.masks[self.nest.block] = ""

    def leave_loop(self) -> None:
        """Forgets the names that a loop over rows defined, which Triton does not let later code use."""
        self._persistent.clear()

    def start_rows(self) -> None:
        if self.steps_through_block:
            positions = f"block * {self.nest.block_rows} + first + tl.arange(0, {self.rows})[:, None]"
            self._axis("row", self.tiling.outer, positions, self.nest.block_rows)
        elif outer := self.tiling.outer:
            blocks = self._blocks_per_row()
            first = "program" if blocks == "1" else f"program // {blocks}"
            first += "" if self.rows.text == "1" else f" * {self.rows}"
            self._axis("row", outer, f"{first} + tl.arange(0, {self.rows})[:, None]", self.rows.most)
        for over in self.widths:
            if alignment := self._misalignment(over):
                self._peel(over, alignment)

    def is_looped(self, over: Over) -> bool:
        return bool(over) and not self.tiling.spread and not self.tiling.is_persistent(over)

    def shape(self, over: Over) -> str:
        return f"[{self.rows}, {self.widths.get(over, 1)}]"

    def length(self, over: Over) -> str:
        """Prints how many of a row's elements `columns` covers."""
        return self.peelings[over].body if over in self.peelings else print_index(size(over))

    @contextmanager
    def columns(self, over: Over) -> Iterator[None]:
        """Prints what is inside for each block of the row, or of its body if it is peeled."""
        if not over:
            yield
            return
        block, blocks = self.widths[over], self._blocks_per_row()
        places = f"tl.arange(0, {block})[None, :]"
        if self.is_looped(over):
            with self.block(f"for start in range(0, {print_index(size(over))}, {block}):", variables=over):
                self._column_axis(over, f"(start + {places}).to(INDEX)")
                yield
            return
        first = f"program % {blocks}" if self.tiling.outer else "program"
        with self._in_registers(over, is_edge=False) as is_new:
            if is_new:
                self._column_axis(over, f"{places}.to(INDEX)" if blocks == "1" else f"{first} * {block} + {places}")
            yield

    @contextmanager
    def edge(self, over: Over) -> Iterator[None]:
        """Prints what is inside for the two ends of a peeled row. If programs share the row, the first one does it."""
        if (blocks := self._blocks_per_row()) != "1":
            with self.block(f"if {f'program % {blocks}' if self.tiling.outer else 'program'} == 0:", variables=over):
                self._edge_axis(over)
                yield
            return
        with self._in_registers(over, is_edge=True) as is_new:
            if is_new:
                self._edge_axis(over)
            yield

    @contextmanager
    def _in_registers(self, over: Over, is_edge: bool) -> Iterator[bool]:
        """Enters a persistent block, which needs no indentation. Yields whether this is the first time."""
        top, saved = self.scopes[0], self._persistent.setdefault((over, is_edge), _Persistent())
        if saved.axes:
            self.masks, self.flattened, self.var_names, self.peeled = saved.axes
        self.scopes.append(Scope(top.vars | set(over), top.lines, saved.known))
        yield saved.axes is None
        self.scopes.pop()
        saved.axes = dict(self.masks), dict(self.flattened), dict(self.var_names), dict(self.peeled)

    def _blocks_per_row(self) -> str:
        spread = self.tiling.spread
        return self.widths[spread,].cover(spread.extent) if spread else "1"

    def _misalignment(self, over: Over) -> Alignment | None:
        """Returns the alignment to peel a row to, if it needs that and can have it."""
        found, length = alignment_of(self.nest, over), size(over).example
        if not found or len(over) > 1 or self.nest.scan or self.nest.ranks or self.nest.scatters:
            return None
        if self.nest.block_rows:  # A lane must stay in one column from row to row.
            return None
        if length < SHORTEST_PEELED * found.elements or any(isinstance(a, Lookup) for a in found.start.atoms()):
            return None
        start = found.start.replace(lambda atom: of(atom.example) if isinstance(atom, Sym) else None)
        return found if length % found.elements or start % found.elements != ZERO else None

    def _peel(self, over: Over, alignment: Alignment) -> None:
        (start, elements), length = alignment, print_index(size(over))
        names = self.peelings[over] = Peeling(alignment, *map(self.fresh, ("aligned", "head", "body")))
        self.line(f"{names.aligned} = tl.cdiv(tl.cast({self.index(start)}, INDEX), {elements})")
        self.line(f"{names.head} = {names.aligned} * {elements} - ({self.index(start)})")
        self.line(f"{names.body} = tl.maximum({length} - {names.head}, 0) // {elements} * {elements}")

    def _column_axis(self, over: Over, positions: str) -> None:
        if not (names := self.peelings.get(over)):
            self._axis(self.fresh("col"), over, positions, self.widths[over].most)
            return
        (var,), place, (start, elements) = over, self.fresh("place"), names.alignment
        self.line(f"{place} = {positions}")
        self._single_axis(var, f"{names.head} + {place}", f"{place} < {names.body}")
        self.peeled[var] = start, of(Var(names.aligned, var.extent)) * elements + of(Var(place, var.extent))

    def _edge_axis(self, over: Over) -> None:
        (var,), names, edge = over, self.peelings[over], self.fresh("edge")
        self.line(f"{edge} = tl.arange(0, {2 * names.alignment.elements})[None, :].to(INDEX)")
        self._single_axis(var, f"tl.where({edge} < {names.head}, {edge}, {edge} + {names.body})", None)

    def _single_axis(self, var: Var, positions: str, inside: str | None) -> None:
        name = self.fresh("col")
        self.line(f"{name} = {positions}")
        self.line(f"{name}_ok = {inside or f'{name} < {print_index(var.extent)}'}")
        self.masks[var], self.var_names[var], self.flattened[var] = f"{name}_ok", name, of(Var(name, var.extent))
        self.peeled.pop(var, None)

    def _axis(self, name: str, variables: Over, positions: str, block: int) -> None:
        """Defines one axis of the tile, the variables that it stands for, and its mask if it has a masked tail.

        Triton takes a name that a loop reassigns for a value carried round it, so no two axes may share one.
        """
        length = size(variables)
        has_tail, text = length % block != ZERO, print_index(length)
        self.line(f"{name} = {positions}")
        if has_tail and length.fixed and not length.fixed % block:  # The compiler drops it at the real size.
            self.line(f"{name}_ok = ({name} < {text}) | (({text}) % {block} == 0)")
        elif has_tail:
            self.line(f"{name}_ok = {name} < {text}")
        for var, coordinate in zip(
            variables, unflatten(of(Var(name, length)), [v.extent for v in variables]), strict=True
        ):
            self.masks[var], self.flattened[var] = f"{name}_ok" if has_tail else "", coordinate
            self.var_names[var] = name if len(variables) == 1 else f"{name}_{var.name}"
            self.peeled.pop(var, None)
            if len(variables) > 1:
                self.line(f"{self.var_names[var]} = {print_index(coordinate)}")
