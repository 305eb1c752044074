"""Merges a matmul's nest with the step after it: a sibling projection, or a norm over the rows of its result."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from gpu_runner.compiler.ir.expr import COSTLY, Buffer, Expr, replace_loads, rewrite, rounded
from gpu_runner.compiler.ir.index import ZERO, Lookup, Var, of
from gpu_runner.compiler.ir.nest import Nest, Store, size
from gpu_runner.compiler.ir.templates import SIBLING_ROLES, Matmul, MatmulRows, SiblingMatmuls, result_of
from gpu_runner.compiler.passes.templates.epilogues import Step, at_offset, flat_offset, total_of

MOST_SIBLINGS = 3
FEWEST_WHOLE_ROWS = 512
"""Fewer rows are still in the cache for a norm of their own, and threads do better to share the columns."""
LONGEST_WHOLE_ROW = 1024
"""A block of longer rows does not fit in the L2."""


def with_neighbours_merged(steps: list[Step], results: set[Buffer], kinds: Collection[type]) -> list[Step]:
    if SiblingMatmuls not in kinds:
        return steps
    readers, merged = Counter(buffer for step in steps for buffer in set(step.reads)), list[Step]()
    for step in steps:
        if merged and isinstance(last := merged[-1], Nest) and isinstance(step, Nest):
            needed = {b for b in last.writes if b in results or readers[b] > (b in step.reads)}
            if both := _with_sibling(last, step) or _with_rows(last, step, needed):
                merged[-1] = both
                continue
        merged.append(step)
    return merged


def _with_sibling(first: Nest, second: Nest) -> Nest | None:
    """Merges projections of one input, such as queries, keys and values, so that its rows are fetched once."""
    if not (isinstance(first.template, Matmul | SiblingMatmuls) and isinstance(added := second.template, Matmul)):
        return None
    matmuls = (first.template,) if isinstance(first.template, Matmul) else first.template.matmuls
    is_alike = (added.left, added.right.shape) == (matmuls[0].left, matmuls[0].right.shape)
    # Weights are packed only if all the siblings' are, and a batch of right factors is seldom a weight.
    is_alike &= added.right.strides == matmuls[0].right.strides and added.right.strides[0] == ZERO
    is_alike &= not (added.terms or matmuls[0].terms)
    if not is_alike or len(matmuls) == MOST_SIBLINGS or set(first.writes) & set(second.reads):
        return None
    assert second.total
    own = result_of(SIBLING_ROLES[len(matmuls) - 1], *total_of(first.outer)[0])
    moved = {theirs: of(ours) for theirs, ours in zip(second.outer, first.outer, strict=True)}
    values = replace_loads(rewrite([store.value for store in second.stores], moved), second.total.attr, own)
    stores = (Store(s.buffer, s.offset.substitute(moved), v) for s, v in zip(second.stores, values, strict=True))
    return replace(first, stores=(*first.stores, *stores), template=SiblingMatmuls((*matmuls, added)))


def _with_rows(first: Nest, rows: Nest, needed: set[Buffer]) -> Nest | None:
    """Runs `rows` on each row of the matmul while that is in the cache. Of what `first` wrote, `needed` is stored."""
    if not (isinstance(matmul := first.template, Matmul) and matmul.results == 1 and _pays(first, rows)):
        return None
    matrix, row, col = first.outer
    written, start = {store.buffer: store for store in first.stores}, flat_offset((matrix, row)) * col.extent
    moved = at_offset(flat_offset((matrix, row)), rows.outer)
    uses = [e for e in rows.nodes if e.op == "load" and e.attr in written]
    columns = {of(var) for loop in rows.inner_loops for var in loop.over}
    is_within_row = all(len(e.indices) == 1 and e.indices[0].substitute(moved) - start in columns for e in uses)
    if not (uses and is_within_row and all(store.offset == flat_offset(first.outer) for store in first.stores)):
        return None

    def value_at(store: Store, column: Var) -> Expr:
        assert first.total
        return replace_loads(rewrite([store.value], {col: of(column)}), first.total.attr, result_of("row", of(column)))[
            0
        ]

    def inlined(node: Expr) -> Expr:
        if node.op != "load" or node.attr not in written:
            return node
        (column,) = (node.indices[0] - start).vars
        return rounded(value_at(written[node.attr], column), node.attr.dtype)

    (inner,), values = rows.inner, rewrite([store.value for store in rows.stores], moved, swap=inlined)
    stores = [Store(s.buffer, start + of(inner), value_at(s, inner)) for s in first.stores if s.buffer in needed]
    stores += [Store(s.buffer, s.offset.substitute(moved), v) for s, v in zip(rows.stores, values, strict=True)]
    return Nest((matrix, row), rows.inner, tuple(stores), template=MatmulRows(matmul))


def _pays(first: Nest, rows: Nest) -> bool:
    *leading, col = first.outer
    if not (rows.is_plain and len(rows.inner) == 1 and size(rows.outer) == size(leading)) or rows.column:
        return False
    is_over_rows = all(var.extent == col.extent for loop in rows.inner_loops for var in loop.over)
    is_over_rows &= all(len(loop.over) <= 1 for loop in rows.inner_loops)
    # Each loop over the row computes the matmul's own epilogue again.
    is_cheap = not any(
        e.op in COSTLY or any(isinstance(a, Lookup) for i in e.indices for a in i.atoms()) for e in first.nodes
    )
    is_tall = leading[1].extent.example >= FEWEST_WHOLE_ROWS and 1 < col.extent.largest <= LONGEST_WHOLE_ROW
    return is_over_rows and is_cheap and is_tall
