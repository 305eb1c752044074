"""Builds one nest from tensors of one shape: splits loops to remove divisions, then merges what is contiguous."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpu_runner.compiler.ir.expr import COSTLY, Buffer, Expr, as_index, position, rewrite, walk
from gpu_runner.compiler.ir.index import ONE, ZERO, Div, Index, Lookup, Mod, Var, below, of, product
from gpu_runner.compiler.ir.lazy import (
    Lazy,
    MustRealizeError,
    Point,
    Reader,
    Scatter,
    Shape,
    contiguous,
    new_point,
    new_var,
    offset,
    reshape,
    unflatten,
)
from gpu_runner.compiler.ir.nest import Nest, Store, size

Stored = Callable[[Lazy], Buffer | None]


class Built(NamedTuple):
    nest: Nest
    reductions: set[Lazy]
    """The reductions that are fused into it."""
    checks: set[Lazy]
    """The bounds checks that it makes in full."""
    inlined: Collection[Lazy]


@dataclass
class Space:
    """The iteration space of a nest, while its variables are still being split and merged."""

    vars: list[Var]
    values: list[Expr]
    offsets: list[Expr]
    """Each is a `position`, so that the values which it looks up are rewritten with it."""

    def substitute(self, values: Mapping[Var, Index]) -> None:
        self.vars = [a for v in self.vars for a in values.get(v, of(v)).atoms() if isinstance(a, Var)]
        new = rewrite([*self.values, *self.offsets], values)
        self.values, self.offsets = new[: len(self.values)], new[len(self.values) :]

    def nodes(self) -> list[Expr]:
        return walk([*self.offsets, *self.values])

    def reductions(self) -> list[Expr]:
        return [e for e in self.nodes() if e.op == "reduce"]

    def indices(self) -> list[Index]:
        return [i for e in self.nodes() for i in e.indices]

    def simplify(self, rows: set[Var]) -> tuple[tuple[Var, ...], tuple[Var, ...]]:
        """Merges the variables that are contiguous, and names them. Returns the outer ones and the inner ones."""
        # Merges are tried on the indices alone, so that the expressions are rebuilt only once.
        groups = [[v for v in self.vars if v in rows], [v for v in self.vars if v not in rows]]
        groups += [list(over) for over in dict.fromkeys(r.over for r in self.reductions())]
        indices, merged, dropped = set(self.indices()), dict[Var, Var](), list[Var]()
        while pair := next((p for group in groups for p in itertools.pairwise(group) if _can_merge(*p, indices)), None):
            a, b = pair
            both = new_var(a.extent * b.extent)
            indices = {i.substitute({a: ZERO, b: of(both)}) for i in indices}
            groups = [[both if v == b else v for v in group if v != a] for group in groups]
            dropped.append(merged.pop(a, a))
            merged[both] = merged.pop(b, b)
        # Inner loops over equal extents get the same variables, so that what they both compute is one expression.
        names = _named("i", groups[0])
        for group in groups[1:]:
            names |= _named("j", group)
        self.substitute({merged.get(var, var): name for var, name in names.items()} | dict.fromkeys(dropped, ZERO))
        outer = tuple(v for v in self.vars if v.name.startswith("i"))
        return outer, tuple(v for v in self.vars if v not in outer)


def build_nest(targets: Mapping[Lazy, Buffer], stored: Stored, over: Mapping[Lazy, Buffer]) -> Built:
    """Builds the nest that writes `targets`, or raises `MustRealizeError`.

    Each has the shape of the first, or one element for each of the nest's rows. Those in `over` are written in place
    of the buffers that it gives. If the first is no column sum, then the nest adds up those that are as it goes.
    """
    first = next(iter(targets))
    sums = [] if first.column_sums else [target for target in targets if target.column_sums]
    point, variables = new_point(first.shape)
    steps = {i.atom: step.example for i, step in zip(point, targets[first].strides, strict=True)}
    read = _reader(lambda tensor: None if tensor in targets else stored(tensor), targets)
    space = Space(sorted(variables, key=lambda var: -steps[var]), [], [])
    for target, buffer in targets.items():
        if target in sums:
            term, column = _column_term(target, buffer, first.shape, read, point)
            space.values.append(term)
            space.offsets.append(position(column))
            continue
        if (at := row_at(point, first.shape, target.shape)) is None:
            raise MustRealizeError(target)
        # The store rounds anyway.
        space.values.append(read(target, at) if first.scan_op else _unrounded(read(target, at), target.dtype))
        space.offsets.append(position(offset(at, buffer.strides)))
    _refuse_recomputation(read)
    checks = _checks_made(read, space)
    scanned = None if first.scan_dim is None else point[first.scan_dim].atom
    while split := next((s for s in _splits(space) if s[0] != scanned and not _is_ranked(s[0], space)), None):
        var, low = split
        space.substitute({var: of(new_var(var.extent // low)) * low + of(new_var(of(low)))})

    reductions = space.reductions()
    rows = _rows(reductions, space.vars, scanned, first if len(targets) == 1 else None)
    places = dict(zip(targets, space.offsets, strict=True))
    if sums and not reductions:
        rows -= places[sums[0]].vars
    for target, place in places.items():
        if target in sums:
            is_along_rows = set(space.vars[: len(rows)]) == rows and place.vars == set(space.vars) - rows
            if not is_along_rows or first.scan_op or target in read.inlined:
                raise MustRealizeError(target)
        elif target.shape != first.shape and (not reductions or place.vars != rows):
            raise MustRealizeError(target)
    for pick in (e for e in space.nodes() if e.op == "pick"):
        if not below(pick.indices[0], as_index(pick.args[0].args[2])):
            raise MustRealizeError(pick.args[0].origin[0])
    if reductions:
        settled = {"indices": (), "origin": None}
        space.values = rewrite(space.values, edit=lambda e, _: settled if e.op == "reduce" else {})
    outer, inner = space.simplify(rows)
    stores = map(Store, targets.values(), map(as_index, space.offsets), space.values, map(over.get, targets))
    nest = Nest(outer, inner, tuple(stores), scan=first.scan_op)
    if sums:
        nest = _summing_columns(nest, {targets[target]: target for target in sums})
    for target, store in zip(targets, nest.stores, strict=True):
        if store.over and not _can_overwrite(nest, store):
            raise MustRealizeError(target)
    nest.check()
    return Built(nest, {r.origin[0] for r in reductions}, checks, read.inlined.keys())


def _column_term(target: Lazy, buffer: Buffer, shape: Shape, read: Reader, point: Point) -> tuple[Expr, Index]:
    """Returns what a nest over `shape` adds to a column sum at `point`, and the number of the column."""
    assert target.column_sums
    terms = target.column_sums.terms
    axis = next((k for k in range(len(shape)) if product(shape[:k]) == terms.shape[0]), None)
    if axis is None or product(shape) != product(terms.shape) or buffer.strides != contiguous(buffer.shape):
        raise MustRealizeError(target)
    return read(reshape(terms, shape), point), offset(point[axis:], contiguous(shape[axis:]))


def _summing_columns(nest: Nest, sums: Mapping[Buffer, Lazy]) -> Nest:
    """Makes the stores to these buffers add, each block of the nest's rows to a row of its own."""
    heights = {target.column_sums.block_rows for target in sums.values() if target.column_sums}
    if len(heights) > 1 or nest.ranks:
        raise MustRealizeError(next(iter(sums.values())))
    nest = replace(nest, block_rows=heights.pop())
    start = of(nest.block) * size(nest.inner)
    stores = (replace(s, offset=start + s.offset, adds=True) if s.buffer in sums else s for s in nest.stores)
    return replace(nest, stores=tuple(stores))


def _can_overwrite(nest: Nest, store: Store) -> bool:
    """Returns whether each old element is needed only by the iteration that replaces it."""
    loads = (node for node in nest.nodes if node.op == "load" and node.attr is store.over)
    return nest.is_pointwise and all(node.indices[0] == store.offset for node in loads)


def build_scatter(targets: Sequence[tuple[Scatter, Buffer, Buffer]], stored: Stored) -> Built:
    """Builds the nest for scatters of one shape. Each comes with its memory before and after."""
    point, variables = new_point(targets[0][0].values.shape)
    read, rows = _reader(stored, ()), set(variables)
    space = Space(list(variables), [], [])
    for scatter, before, _ in targets:
        value, place = read(scatter.values, point), scatter.place(read, point)
        if any(e.op == "load" and e.attr is before for e in walk([value])) and not stored(scatter.values):
            raise MustRealizeError(scatter.values)
        space.values.append(value if scatter.adds else _unrounded(value, before.dtype))
        space.offsets.append(position(offset(place, before.strides)))
        # Two iterations cannot meet if they differ in a variable that has an axis of the target to itself.
        rows &= {v for i in place for v in i.vars if len(i.vars) == 1 and i.stride(v) not in (None, ZERO)}
    for tensor, known in read.inlined.items():  # The outermost comes first.
        if not tensor.is_view and any(e.op == "reduce" for e in walk(known.values())):
            raise MustRealizeError(tensor)
    checks = _checks_made(read, space)
    outer, inner = space.simplify(rows)
    stores = [
        Store(after, as_index(place), value, before, scatter.adds, scatter.keeps_max)
        for (scatter, before, after), place, value in zip(targets, space.offsets, space.values, strict=True)
    ]
    nest = Nest(outer, inner, tuple(stores))
    nest.check()
    return Built(nest, set(), checks, read.inlined.keys())


def row_at(point: Point, whole: Shape, shape: Shape) -> Point | None:
    """If a tensor of `shape` could be the result of reducing one of shape `whole`, returns the point in it that `point`
    goes into. Either its axes are among those of `whole`, or its rows are runs of elements, as a group norm's are."""
    for first in dict.fromkeys((0, len(whole) - len(shape))):
        if len(shape) <= len(whole) and all(n in (ONE, whole[first + k]) for k, n in enumerate(shape)):
            return tuple(ZERO if n == ONE else point[first + k] for k, n in enumerate(shape))
    length = product(whole) // product(shape)
    if length == ONE or length * product(shape) != product(whole):
        return None
    return unflatten(offset(point, contiguous(whole)) // length, shape)


def _reader(stored: Stored, targets: Collection[Lazy]) -> Reader:
    def source(tensor: Lazy) -> Buffer | None:
        if tensor not in targets and (tensor.scan_op or tensor.is_stage) and not stored(tensor):
            raise MustRealizeError(tensor)
        return stored(tensor)

    return Reader(source)


def _unrounded(value: Expr, dtype: str) -> Expr:
    return value.args[0] if value.op == f"to_{dtype}" else value


def _is_ranked(var: Var, space: Space) -> bool:
    return any(r.attr == "top" and var in r.over for r in space.reductions())


def _checks_made(read: Reader, space: Space) -> set[Lazy]:
    """Returns the bounds checks whose every index the nest looks up anyway."""
    nodes, made = set(space.nodes()), set()
    for tensor, known in list(read.inlined.items()):
        if not tensor.lookups:
            continue
        for point in list(known):
            axes = [(i.atom, n) for i, n in zip(point, tensor.shape, strict=True) if n != ONE]
            is_whole = len(dict(axes)) == len(axes) and all(isinstance(v, Var) and v.extent == n for v, n in axes)
            looked_up = {a.value for i in tensor.lookups.place(read, point) for a in i.atoms() if isinstance(a, Lookup)}
            if is_whole and looked_up <= nodes:
                made.add(tensor.lookups.check)
    return made


def _named(letter: str, variables: Sequence[Var]) -> dict[Var, Index]:
    return {v: of(Var(letter + (str(k) if len(variables) > 1 else ""), v.extent)) for k, v in enumerate(variables)}


def _refuse_recomputation(read: Reader) -> None:
    """Has a costly tensor realized if overlapping windows would compute it again at every tap."""
    for tensor, known in sorted(read.inlined.items(), key=lambda item: -item[0].serial):
        evaluations = Counter(frozenset[Var]().union(*(i.vars for i in point)) for point in known)
        repeats = any(n > 2 and n * size(vs).example > 2 * tensor.example_size for vs, n in evaluations.items())
        if repeats and not tensor.is_view:
            body = walk([next(iter(known.values()))], lambda e: e.op != "reduce")
            if any(e.op in COSTLY for e in body) or sum(e.op == "load" for e in body) > 6:
                raise MustRealizeError(tensor)


def _splits(space: Space) -> Iterator[tuple[Var, int]]:
    """Yields variables, with inner extents, whose splitting removes a division."""
    for index in space.indices():
        for atom in index.atoms():
            if isinstance(atom, Div | Mod) and (den := atom.den.constant):
                for var in sorted(atom.num.vars, key=lambda v: v.name):
                    step = atom.num.stride(var)
                    if step and step.constant and step.constant > 0 and den % step.constant == 0:
                        yield from _if_exact(var, den // step.constant)


def _if_exact(var: Var, low: int) -> Iterator[tuple[Var, int]]:
    if low > 1 and var.extent % low == ZERO and var.extent != of(low):
        yield var, low


def _rows(reductions: list[Expr], variables: list[Var], scanned: object, sole_target: Lazy | None) -> set[Var]:
    """Chooses the outer variables, which are those that every fused reduction is computed once for."""
    if not reductions:
        return {v for v in variables if v != scanned}
    for enclosing in reductions:
        for nested in walk(enclosing.args):
            if nested.op == "reduce" and nested.vars & set(enclosing.over):
                terms, inner = enclosing.origin[1], nested.origin[0]
                # Writing whichever is smaller: a mean of per-row losses writes the losses, not each statistic.
                # Chunks' results are written as they are: rescaling them first would need a second read of the input.
                smaller = terms.example_size <= inner.example_size and not inner.per_chunk
                raise MustRealizeError(terms if smaller else inner)
    rows = set(max((r.vars for r in reductions), key=lambda vs: (size(vs).example, len(vs))))
    length = size(v for v in variables if v not in rows).example
    places: dict[Lazy, tuple[Index, ...]] = {}
    for reduction in reversed(reductions):
        result: Lazy = reduction.origin[0]
        ranks = as_index(reduction.args[2]).example if reduction.attr == "top" else 1
        once_each = (
            reduction.vars == rows
            and size(rows).example * ranks <= result.example_size
            and places.setdefault(result, reduction.indices) == reduction.indices
            and all(below(i, n) for i, n in zip(reduction.indices, result.shape, strict=True))
            and not any(isinstance(a, Lookup) for i in reduction.indices for a in i.atoms())
        )
        # Few rows and much to write would leave most of the device idle.
        starved = length > (1 if result.combines_chunks else 4 * size(reduction.over).example)
        if result is sole_target:
            continue
        if not once_each or starved or (scanned and rows != set(variables) - {scanned}):
            raise MustRealizeError(result)
    return rows


def _can_merge(a: Var, b: Var, indices: Collection[Index]) -> bool:
    """Returns whether the indices depend on the two variables only through `a * b.extent + b`."""
    both = Var("both", a.extent * b.extent)
    there, back = {a: ZERO, b: of(both)}, {both: of(a) * b.extent + of(b)}
    return all(i.substitute(there).substitute(back) == i for i in indices if a in i.vars or b in i.vars)
