"""Fuses matmuls with equal rows and columns into the nest that reads them all, such as a layer and its adapter.

Those that the nest only adds up, with constant factors, share one accumulator. Each other one has its own.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from gpu_runner.compiler.ir.expr import Buffer, Expr, const, load, make, rewrite, rounded, walk
from gpu_runner.compiler.ir.index import ZERO, Index, Var, product
from gpu_runner.compiler.ir.lazy import Shape
from gpu_runner.compiler.ir.names import Names
from gpu_runner.compiler.ir.nest import Nest, Store
from gpu_runner.compiler.ir.templates import SIBLING_ROLES, Matmul, Term, result_of
from gpu_runner.compiler.passes.fuse import ExternCall
from gpu_runner.compiler.passes.templates.epilogues import (
    Step,
    flat_offset,
    fused_nest,
    loads_of,
    reads_in_order,
    total_of,
    with_bias,
)

MOST_TERMS = 8
MOST_RESULTS_ON_A_GPU = 2
"""Each accumulator takes its share of the registers, and so narrows the tile."""

Calls = Sequence[tuple[ExternCall, Matmul]]
_Sum = list[tuple[Expr, float]]
"""The matmuls that share an accumulator, each with its factor. The first has a factor of 1."""


def with_sums_stored(
    steps: list[Step], results: set[Buffer], names: Names, template_of: Callable[[ExternCall], Matmul | None]
) -> list[Step]:
    """Gives a sum of matmuls a nest of its own if its readers cannot be an epilogue, as a rotary embedding cannot."""
    made = {s.writes[0]: at for at, s in enumerate(steps) if isinstance(s, ExternCall) and template_of(s)}
    readers, slots = defaultdict[Buffer, list[int]](list), [[step] for step in steps]
    for at, step in enumerate(steps):
        for buffer in made.keys() & step.reads:
            readers[buffer].append(at)
    for buffer in [buffer for buffer in made if buffer in readers and buffer not in results]:
        nests = [step for at in readers[buffer] if isinstance(step := slots[at][0], Nest) and not step.template]
        if len(nests) < len(readers[buffer]) or (len(nests) == 1 and reads_in_order(nests[0], buffer)):
            continue
        alike = {b for b in nests[0].reads if b in made and b.shape == buffer.shape and b not in results}
        alike = {other for other in alike if readers[other] == readers[buffer]}
        if buffer not in alike or not (found := _sum_of(nests, buffer, alike)):
            continue
        (roots, parts), outer = found, (Var("i", product(buffer.shape)),)
        stored, flat = replace(buffer, name=names.new("summed"), dtype="float32"), flat_offset(outer)
        summed = Nest(outer, (), (Store(stored, flat, _moved(roots[0], flat)),))
        slots[max(made[part] for part in parts)].append(summed)
        swaps = {root: make("load", "f32", indices=_place(root), attr=stored) for root in roots}
        for place, nest in zip(readers[buffer], nests, strict=True):
            slots[place][0] = _swapped(nest, swaps)
    return [step for slot in slots for step in slot]


def _sum_of(nests: Sequence[Nest], first: Buffer, alike: set[Buffer]) -> tuple[list[Expr], set[Buffer]] | None:
    """If the nests read `first` only within one linear combination of the `alike` buffers, each at the same position,
    returns its every instance, and the buffers in it."""
    roots: list[Expr] = []
    for nest in nests:
        uses = nest.uses()
        for root in loads_of(nest, first):
            place = root.indices
            while uses[root] == 1 and root in nest.readers and _is_linear(nest.readers[root][0], alike, place):
                root = nest.readers[root][0]
            roots.append(root)
    forms = {_moved(root, ZERO) for root in roots}
    parts = {node.attr for node in walk(roots) if node.op == "load"}
    swaps = dict.fromkeys(roots, const(math.nan, "f32"))
    is_all = all(parts.isdisjoint(_swapped(nest, swaps).reads) for nest in nests)
    return (roots, parts) if len(forms) == 1 and len(parts) > 1 and is_all else None


def _is_linear(node: Expr, buffers: set[Buffer], place: tuple[Index, ...]) -> bool:
    if node.op == "load":
        return node.attr in buffers and node.indices == place
    operands = [arg for arg in node.args if arg.op != "const" or node.op == "add"]
    return (node.op == "add" or bool(_factor(node))) and all(_is_linear(arg, buffers, place) for arg in operands)


def _moved(root: Expr, offset: Index) -> Expr:
    return rewrite([root], swap=lambda node: load(node.attr, offset) if node.op == "load" else node)[0]


def _place(root: Expr) -> tuple[Index, ...]:
    return next(node.indices for node in walk([root]) if node.op == "load")


def with_terms(nest: Nest, read: Calls, on_cpu: bool) -> tuple[Calls, Nest] | None:
    """Returns as many of the calls as fit in one nest, the deepest first, and that nest. It needs two at least."""
    in_order = [(call, matmul) for call, matmul in read if reads_in_order(nest, call.writes[0])]
    in_order.sort(key=lambda pair: -pair[1].depth)
    alike = [(call, matmul) for call, matmul in in_order if _shape(matmul) == _shape(in_order[0][1])]
    most = 1 + len(SIBLING_ROLES) if on_cpu else MOST_RESULTS_ON_A_GPU
    for count in range(min(len(alike), MOST_TERMS), 1, -1):
        if fused := _fused(nest, alike[:count], most):
            return alike[:count], fused
    return None


def _shape(matmul: Matmul) -> Shape:
    return *matmul.left.shape[:2], matmul.right.shape[2]


def _fused(nest: Nest, calls: Calls, most_results: int) -> Nest | None:
    fused = fused_nest(*calls[0], nest)
    assert fused.total
    point = total_of(fused.outer)[0]
    matmuls, loaded = {fused.total: calls[0][1]}, dict[Buffer, Expr]()
    for k, (call, matmul) in enumerate(calls[1:]):
        matmuls[own := result_of(f"term{k}", *point)] = matmul
        loaded[call.writes[0]] = rounded(with_bias(call, own, point), call.writes[0].dtype)
    fused = _swapped(fused, {e: loaded[e.attr] for e in fused.nodes if e.op == "load" and e.attr in loaded})
    sums = _sums(fused, matmuls)
    if len(sums) > most_results:
        return None
    # Adding -0.0 changes nothing, so those additions are simplified away.
    swaps = {product: const(-0.0, "f32") for _, *added in sums for product in _scaled(fused, added)}
    results = [total_of(fused.outer)[1], *(result_of(role, *point) for role in SIBLING_ROLES)]
    swaps |= {members[0][0]: result for members, result in zip(sums, results, strict=False)}
    first, *terms = (Term(matmuls[node], k, scale) for k, members in enumerate(sums) for node, scale in members)
    return replace(_swapped(fused, swaps), template=replace(first.matmul, terms=tuple(terms)), total=results[0])


def _swapped(nest: Nest, swaps: dict[Expr, Expr]) -> Nest:
    values = rewrite([store.value for store in nest.stores], swap=lambda node: swaps.get(node, node))
    return replace(nest, stores=tuple(replace(s, value=value) for s, value in zip(nest.stores, values, strict=True)))


def _scaled(nest: Nest, members: _Sum) -> list[Expr]:
    """Returns each matmul, or the multiplication that applies its factor."""
    return [node if scale == 1 else nest.readers[node][0] for node, scale in members]


def _sums(nest: Nest, matmuls: Collection[Expr]) -> list[_Sum]:
    """Groups the matmuls by the tree of additions that each is a leaf of, if nothing else reads it on the way."""
    uses = nest.uses()

    def sole_reader(node: Expr) -> Expr | None:
        return nest.readers[node][0] if uses[node] == 1 and node in nest.readers else None

    trees: dict[Expr, _Sum] = {}
    for matmul in matmuls:
        root, scale = matmul, 1.0
        if (reader := sole_reader(matmul)) and (factor := _factor(reader)):
            root, scale = reader, factor
        while (reader := sole_reader(root)) and reader.op == "add":
            root = reader
        trees.setdefault(root, []).append((matmul, scale))
    sums: list[_Sum] = []
    for members in trees.values():
        members.sort(key=lambda member: member[1] != 1)
        sums += [members] if members[0][1] == 1 else [[(matmul, 1)] for matmul, _ in members]
    return sums


def _factor(node: Expr) -> float | None:
    numbers = [arg.attr for arg in node.args if arg.op == "const" and math.isfinite(arg.attr)]
    return numbers[0] if node.op == "mul" and numbers else None
