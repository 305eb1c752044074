"""Finds how a nest's loads and stores walk memory, where that calls for something better than a lane at a time."""

from typing import NamedTuple

from gpu_runner.compiler.ir.expr import Expr, identity
from gpu_runner.compiler.ir.index import ONE, ZERO, Atom, Div, Index, Lookup, Mod, Var, of
from gpu_runner.compiler.ir.nest import InnerLoop, Nest
from gpu_runner.compiler.lowering.reduce import COMBINE

BLOCK_ROWS, BLOCK_COLUMNS, MOST_TRANSPOSED = 32, 128, 4
"""A transposition takes blocks of this size, which fit an L1 cache, of up to this many loads."""
_SCALAR = ("load", "bounds_check", "position", "cast", "add", "sub", "mul", "lt", "where")
_LOGIC = ("load", "const", "and", "or", "xor", "not", "eq", "ne")


class Transposition(NamedTuple):
    """Loads that are transposed onto the stack, a block at a time, so that vectors can run across them."""

    column: Var
    """Vectors run along this."""
    row: Var
    """The loads are contiguous along this."""
    loads: list[Expr]


def transposition_of(nest: Nest) -> Transposition | None:
    """Finds a pointwise nest's loads that run across its stores, or the loads of a reduction over many short rows. A
    short row would otherwise spend its time on a masked tail, and on combining the lanes."""
    if not nest.is_plain:
        return None
    if nest.is_pointwise:
        rows = [var for var in nest.outer if var.extent.example >= 8]
        columns = [var for var in rows if all(store.offset.stride(var) == ONE for store in nest.stores)]
    else:
        rows = list({var for loop in nest.inner_loops for var in loop.over})
        columns = [var for var in nest.outer[-1:] if var.extent.example >= 64]
        if nest.column or len(rows) != 1 or (rows[0].extent.constant or BLOCK_ROWS) >= BLOCK_ROWS:
            return None
        along = [store for store in nest.stores if rows[0] in store.offset.vars]
        if any(s.buffer.dtype != "float32" or s.offset.stride(rows[0]) != ONE for s in along):
            return None

    def runs_along(load: Expr, column: Var, row: Var) -> bool:
        step = load.indices[0].stride(column)
        return load.indices[0].stride(row) == ONE and step is not None and not step.vars and step.example > 4

    loads = [e for e in nest.nodes if e.op == "load" and e.attr.dtype == "float32" and not (e.conditions or e.children)]
    found = (
        Transposition(c, r, [e for e in loads if runs_along(e, c, r)][:MOST_TRANSPOSED]) for c in columns for r in rows
    )
    best = max(found, key=lambda each: len(each.loads), default=None)
    if best and not nest.is_pointwise:  # Its other loads would become gathers.
        others = (e for e in nest.nodes if e.op == "load" and e not in best.loads)
        return best if all(e.indices[0].stride(best.column) in (ZERO, ONE) for e in others) else None
    return best if best and best.loads else None


def masked_ends(current: InnerLoop, var: Var, known: frozenset[Var]) -> set[Index]:
    """Returns the conditions that hold up to some value of `var`, as in a chunk that may overhang its row."""
    conditions = (index for node in current.body for index in node.conditions if index.vars <= known | {var})
    return {c for c in conditions if c.stride(var) == -ONE and not any(isinstance(a, Lookup) for a in c.atoms())}


def chunk_mask(current: InnerLoop, var: Var, known: frozenset[Var]) -> Expr | None:
    """Returns a condition that holds up to some value of `var`, from which on no reduction takes a term. A chunk of a
    dynamic size has one, and may be nearly all masked tail."""

    def mask_of(reduction: Expr) -> Expr | None:
        term = reduction.args[0]
        is_masked = term.op == "where" and term.args[0].op == "holds" and reduction.attr in COMBINE
        return term.args[0] if is_masked and term.args[2] is identity(reduction.attr, term.kind) else None

    masks = set(map(mask_of, current.reductions))
    mask = masks.pop() if len(masks) == 1 else None
    return mask if mask and mask.indices[0] in masked_ends(current, var, known) else None


def looked_up_row(nest: Nest) -> Lookup | None:
    """Returns the index of a scatter that writes long rows, and has only its columns to share between threads."""
    if not (nest.scatters and nest.column and nest.outer == (nest.column,) and nest.column.extent.example >= 128):
        return None
    (offset, *others) = {store.offset for store in nest.stores}
    lookups = {atom for atom in offset.atoms() if isinstance(atom, Lookup)}
    if others or len(lookups) != 1 or len(nest.inner) != 1 or nest.inner[0].extent.example < 64:
        return None
    (row,) = lookups
    is_whole = nest.column not in row.value.vars and offset == of(row) * nest.column.extent + of(nest.column)
    return row if is_whole else None


def is_by_elements(nest: Nest, along: Var) -> bool:
    """Returns whether a scatter writes each lane to a place of its own, with too little arithmetic for vectors."""
    is_apart = all(store.over and (along in nest.inner or store.offset.stride(along) is None) for store in nest.stores)
    return is_apart and all(e.op in _SCALAR for e in nest.nodes if along in e.vars)


def is_bytewise(nest: Nest, column: Var) -> bool:
    """Returns whether the nest only combines long, contiguous rows of flags."""
    is_logic = all(e.kind == "bool" and e.op in _LOGIC and not e.conditions for e in nest.nodes)
    is_contiguous = all(offset.stride(column) in (ZERO, ONE) for offset in nest.inner_loops[0].offsets)
    return nest.is_pointwise and nest.is_plain and is_logic and is_contiguous and column.extent.example >= 64


class Stretch(NamedTuple):
    """How an offset with quotients or remainders of a variable goes on, until one of the remainders wraps round."""

    step: Index
    lengths: list[Index]
    """For each remainder, the number of steps after which it wraps."""


def stretch_of(load: Expr, var: Var) -> Stretch | None:
    """Returns None unless the load is of that kind, as in a `roll` or in a reshape of a slice."""
    lengths: dict[Index, None] = {}

    def slope(index: Index) -> Index | None:
        total = ZERO
        for monomial, coefficient in index.terms:
            moving = [atom for atom in monomial if var in of(atom).vars]
            if len(moving) > 1 or (moving and (step := slope_of(moving[0])) is None):
                return None
            if moving and step:
                for atom in monomial:
                    step *= ONE if atom == moving[0] else of(atom)
                total += step * coefficient
        return total

    def slope_of(atom: Atom) -> Index | None:
        if not isinstance(atom, Div | Mod):
            return ONE if atom == var else None
        step = slope(atom.num)
        if step is None or step.constant is None or step.constant < 0 or atom.den.vars:
            return None
        if step.constant:
            if atom.den.example < 8 * step.constant:  # Every vector would wrap.
                return None
            lengths[(atom.den - 1 - atom.num % atom.den + step) // step] = None
        return step if isinstance(atom, Mod) else ZERO

    found = None if load.op != "load" or load.conditions or load.children else slope(load.indices[0])
    return Stretch(found, list(lengths)) if found and lengths else None


def inner_part(current: InnerLoop, var: Var) -> tuple[set[Index], int, int]:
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
