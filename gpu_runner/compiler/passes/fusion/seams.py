"""Cuts a nest at its *seams*, where one part of a `cat` ends and the next begins, for a CPU.

Left whole, the nest would load every part under a mask at each element. Long parts get a loop each, so a cache's old
rows are a plain copy. Short ones, such as the halves in a rotary embedding, are stored side by side in one loop, or
get a branch that all lanes take together. Long parts that read the same elements are stored side by side too.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gpu_runner.compiler.ir.expr import Expr, as_index, position, rewrite, walk
from gpu_runner.compiler.ir.index import ONE, ZERO, Index, Var, never_negative, of
from gpu_runner.compiler.ir.lazy import new_var
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.passes.loops import Space

MOST_PIECES = 32
MOST_UNROLLED = 4
SHORTEST_RUN = 8
"""Parts of fewer consecutive elements than this do not fill a vector."""
LONGEST_SHORT_ROW = 256


def pieces_of(nest: Nest, most: int = MOST_PIECES) -> list[Nest]:
    """Returns at most `most` nests that do its work between them, in any order. That may be the nest itself."""
    if nest.scan or nest.ranks:
        return [nest]
    for var, seams in _seams(nest).items():
        if run := _common_run(nest, var, seams):
            return pieces_of(_in_runs(nest, var, run), most)
        # An unmasked bounds check may stand for all of a tensor's indices, of which a piece would skip some.
        checks = any(node.op == "bounds_check" and len(node.indices) == 1 and var in node.vars for node in nest.nodes)
        can_cut = var in nest.outer and not checks and not nest.block_rows
        if can_cut and len(seams) < most and _has_long_runs(nest, var, len(seams) + 1):
            ends = [ZERO, *sorted(seams, key=lambda seam: seam.example), var.extent]
            spans = [(start, end - start) for start, end in itertools.pairwise(ends)]
            if all(never_negative(length - 1) for _, length in spans):
                parts = (_narrowed(nest, var, *span) for span in spans)
                return [piece for part in parts for piece in pieces_of(part, most // len(spans))]
    return [nest]


def _seam(condition: Index) -> tuple[Var, Index] | None:
    """If a condition is `var >= seam` or `var < seam`, returns the two."""
    if len(condition.vars) != 1:
        return None
    (var,) = condition.vars
    step = condition.stride(var)
    seam = of(var) - condition if step == ONE else condition + of(var) + 1
    return None if seam.vars else (var, seam)


def _seams(nest: Nest) -> dict[Var, list[Index]]:
    """Padding is left out. It has a constant on one side, and the vector loops already peel it."""
    found: dict[Var, dict[Index, None]] = {}
    for choice in nest.nodes:
        if choice.op == "where" and all(branch.op != "const" for branch in choice.args[1:]):
            for node in walk(choice.args[:1], lambda e: e.op == "and"):
                if node.op == "holds" and (seam := _seam(node.indices[0])):
                    found.setdefault(seam[0], {})[seam[1]] = None
    # The outermost goes first, since a piece of it may have no other seam left.
    return {var: list(found[var]) for var in sorted(found, key=lambda var: var.name)}


def _common_run(nest: Nest, var: Var, seams: list[Index]) -> int | None:
    """Returns a length to cut a vectorised variable into, so that no seam falls inside a cut."""
    sizes = [size.constant for size in (var.extent, *seams) if size.constant]
    if len(sizes) <= len(seams) or not SHORTEST_RUN <= (run := math.gcd(*sizes)) < sizes[0]:
        return None
    if var in nest.outer:
        is_worth = var == nest.column and (sizes[0] <= LONGEST_SHORT_ROW or _runs_share_loads(nest, var, run))
        return run if is_worth else None
    is_simple = not nest.column and not nest.scatters and all(len(loop.over) <= 1 for loop in nest.inner_loops)
    return run if is_simple and (sizes[0] <= 8 * run or run >= 8 * SHORTEST_RUN) else None


def _runs_share_loads(nest: Nest, var: Var, run: int) -> bool:
    """Returns whether a few long runs read the same elements, as the gradients of a gate and of its value do."""
    if not nest.is_pointwise or (count := (var.extent // run).example) > MOST_UNROLLED:
        return False
    together = _in_runs(nest, var, run)
    parts = (walk(store.value for store in together.stores[k::count]) for k in range(count))
    loads = [node for part in parts for node in part if node.op == "load" and node.vars == set(together.outer)]
    return len(set(loads)) < len(loads)


def _has_long_runs(nest: Nest, var: Var, parts: int) -> bool:
    steps = [store.offset.stride(var) for store in nest.stores]
    # A result with one element to a row stands for the whole row.
    row = max(loop.length.example for loop in nest.inner_loops) if not nest.column else 1
    runs = (max(abs(step.example), row) * var.extent.example if step and not step.vars else 0 for step in steps)
    return all(run >= 2 * SHORTEST_RUN * parts for run in runs)


def _narrowed(nest: Nest, var: Var, start: Index, length: Index) -> Nest:
    return _rebuilt(nest, var, [start + (ZERO if length == ONE else of(new_var(length)))])


def _in_runs(nest: Nest, var: Var, run: int) -> Nest:
    """One loop over a run stores a few runs at once, and loads what they share once. More get a loop around it."""
    count, low = (var.extent // run).example, new_var(of(run))
    if nest.is_pointwise and count <= MOST_UNROLLED:
        return _rebuilt(nest, var, [of(low) + k * run for k in range(count)])
    whole = of(new_var(of(count))) * run + of(low)

    def uniform(condition: Index) -> Index:
        seams = (whole - condition).constant, (condition + whole + 1).constant
        return condition.substitute({low: ZERO}) if any(s is not None and not s % run for s in seams) else condition

    return _rebuilt(nest, var, [whole], uniform)


def _rebuilt(nest: Nest, var: Var, places: list[Index], change: Callable[[Index], Index] = lambda same: same) -> Nest:
    """Makes each store once for each of the `places` that `var` takes, and applies `change` to every condition."""

    def edit(node: Expr, indices: tuple[Index, ...]) -> dict[str, Any]:
        first = {"holds": 0, "load": 1, "bounds_check": 1}.get(node.op, len(indices))
        return {"indices": (*indices[:first], *map(change, indices[first:]))}

    new = [atom for atom in places[0].atoms() if isinstance(atom, Var)]
    space = Space([v for old in (*nest.outer, *nest.inner) for v in (new if old == var else [old])], [], [])
    for store, place in itertools.product(nest.stores, places):
        value, offset = rewrite([store.value, position(store.offset)], {var: place}, edit)
        space.values.append(value)
        space.offsets.append(offset)
    outer, inner = space.simplify({*nest.outer, *(new if var in nest.outer else ())})
    changed = zip((store for store in nest.stores for _ in places), space.offsets, space.values, strict=True)
    stores = tuple(replace(store, offset=as_index(offset), value=value) for store, offset, value in changed)
    return replace(nest, outer=outer, inner=inner, stores=stores)
