"""Builds one nest from tensors of one shape: splits loops to remove divisions, then merges what is contiguous."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpu_runner.compiler.ir.expr import COSTLY, Buffer, Expr, position, rewrite, walk
from gpu_runner.compiler.ir.index import ZERO, Div, Index, Lookup, Mod, Var, below, of
from gpu_runner.compiler.ir.lazy import Lazy, MustRealizeError, Reader, new_point, new_var, offset
from gpu_runner.compiler.ir.nest import Nest, Store, size


@dataclass
class _Space:
    """The iteration space of a nest, while its variables are still being split and merged."""

    vars: list[Var]
    values: list[Expr]
    offset: Index

    def substitute(self, values: Mapping[Var, Index]) -> None:
        self.vars = [a for v in self.vars for a in values.get(v, of(v)).atoms() if isinstance(a, Var)]
        self.values = rewrite(self.values, values)
        self.offset = self.offset.substitute(values)

    def reductions(self) -> list[Expr]:
        return [e for e in walk(self.values) if e.op == "reduce"]

    def indices(self) -> list[Index]:
        return [self.offset, *(i for e in walk(self.values) for i in e.indices)]


def build_nest(targets: Mapping[Lazy, Buffer], stored: Callable[[Lazy], Buffer | None]) -> tuple[Nest, set[Lazy]]:
    """Returns the nest that writes `targets` and the reductions fused into it, or raises `MustRealizeError`."""
    first = next(iter(targets))
    point, variables = new_point(first.shape)

    def source(tensor: Lazy) -> Buffer | None:
        for check in tensor.checks:
            if not stored(check):
                raise MustRealizeError(check)
        if tensor not in targets and (tensor.scan_op or tensor.is_stage) and not stored(tensor):
            raise MustRealizeError(tensor)
        return None if tensor in targets else stored(tensor)

    read = Reader(source)
    space = _Space(list(variables), [read(t, point) for t in targets], offset(point, targets[first].strides))
    # The store rounds anyway.
    space.values = [
        v.args[0] if v.op == f"to_{t.dtype}" and t.scan_dim is None else v
        for v, t in zip(space.values, targets, strict=True)
    ]
    _refuse_recomputation(read)
    scanned = None if first.scan_dim is None else point[first.scan_dim].atom
    while split := next((s for s in _splits(space) if s[0] != scanned), None):
        var, low = split
        space.substitute({var: of(new_var(var.extent // low)) * low + of(new_var(of(low)))})

    reductions = space.reductions()
    rows = _rows(reductions, space.vars, scanned, first if len(targets) == 1 else None)
    space.values = rewrite(space.values, edit=lambda e, _: {"indices": (), "origin": None} if e.op == "reduce" else {})
    while merge := next(_merges(space, rows), None):
        a, b = merge
        merged = new_var(a.extent * b.extent)
        if a in rows:
            rows.add(merged)
        space.substitute({a: ZERO, b: of(merged)})

    # Inner loops over equal extents get the same variables, so that what they both compute is one expression.
    outer = [v for v in space.vars if v in rows]
    names = _named("i", outer) | _named("j", [v for v in space.vars if v not in rows])
    for reduction in space.reductions():
        names |= _named("j", reduction.over)
    space.substitute(names)
    nest = Nest(
        tuple(v for v in space.vars if v.name.startswith("i")),
        tuple(v for v in space.vars if not v.name.startswith("i")),
        tuple(Store(buffer, space.offset, value) for buffer, value in zip(targets.values(), space.values, strict=True)),
        scan=first.scan_op,
    )
    nest.check()
    return nest, {r.origin[0] for r in reductions}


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


def _splits(space: _Space) -> Iterator[tuple[Var, int]]:
    """Yields variables, with inner extents, whose splitting removes a division or makes a condition uniform."""
    for index in space.indices():
        for atom in index.atoms():
            if isinstance(atom, Div | Mod) and (den := atom.den.constant):
                for var in sorted(atom.num.vars, key=lambda v: v.name):
                    step = atom.num.stride(var)
                    if step and step.constant and step.constant > 0 and den % step.constant == 0:
                        yield from _if_exact(var, den // step.constant)
    for node in walk(space.values):
        if node.op == "holds" and len(node.vars) == 1:
            (var,) = node.vars
            edge = (of(var) - node.indices[0]).constant or (node.indices[0] + of(var) + 1).constant
            # A short edge is padding; splitting there would leave loops too short to vectorise.
            if edge and edge >= 16 and var.extent.constant:
                yield from _if_exact(var, edge)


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
        once_each = (
            reduction.vars == rows
            and size(rows).example <= result.example_size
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


def _merges(space: _Space, rows: set[Var]) -> Iterator[tuple[Var, Var]]:
    groups = [[v for v in space.vars if v in rows], [v for v in space.vars if v not in rows]]
    indices = set(space.indices())
    for group in groups + [list(r.over) for r in space.reductions()]:
        for a, b in itertools.pairwise(group):
            merged = new_var(a.extent * b.extent)
            involved = [position(i) for i in indices if i.vars & {a, b}]
            there = rewrite(involved, {a: ZERO, b: of(merged)})
            if rewrite(there, {merged: of(a) * b.extent + of(b)}) == involved:
                yield a, b
