"""Describes a loop nest for the planner and the cost model: its shape, its work, and the bytes that its loops move."""

from collections import Counter

from agent_runtime.contracts.schedule import Region
from gpu_runner.compiler.ir.expr import BYTES, Buffer, Expr
from gpu_runner.compiler.ir.index import Var, product
from gpu_runner.compiler.ir.nest import Nest, size
from gpu_runner.compiler.ir.online import CACHED_ROWS, with_online_reductions


def region_of(nest: Nest, resident: int, on_cpu: bool = False) -> Region:
    """`resident` is the length of the longest persistent row. Each loop over a longer one reads it again, unless a
    CPU's cache holds it."""

    def is_looped(over: tuple[Var, ...]) -> bool:
        length = size(over).example if on_cpu else size(over).fixed
        return length is None or length > resident * (CACHED_ROWS if on_cpu else 1)

    nest = with_online_reductions(nest, is_looped, args=not on_cpu)
    read = sum(min(v.buffer.example_bytes, _bytes(v.buffer, product(v.shape).example)) for v in set(nest.operands))
    seen: set[Expr] = set()
    for loop in nest.inner_loops:
        again = set(loop.over) if is_looped(loop.over) else set()
        loads = [e for e in loop.body if e.op == "load" and e is not nest.total and (e not in seen or e.vars & again)]
        seen.update(loads)
        touched: Counter[Buffer] = Counter()
        for node in loads:
            touched[node.attr] += _bytes(node.attr, size(node.vars).example)
        read += sum(min(count, buffer.example_bytes) for buffer, count in touched.items())
    rows, written = size(nest.outer).example, 0
    for store in nest.stores:
        count = _bytes(store.buffer, rows * size(nest.inner).example) if store.over else store.buffer.example_bytes
        read, written = read + (count if store.adds and store.over else 0), written + count
    return Region(
        kind="scan" if nest.scan else "pointwise" if nest.is_pointwise else "columns" if nest.column else "rows",
        rows=rows,
        length=max(loop.length.example for loop in nest.inner_loops),
        bytes_read=read,
        bytes_written=written,
        operations=rows * sum(loop.length.example * loop.cost() for loop in nest.inner_loops),
        multiply_adds=rows * nest.template.depth if nest.template else 0,
    )


def _bytes(buffer: Buffer, elements: int) -> int:
    return elements * BYTES[buffer.dtype]
