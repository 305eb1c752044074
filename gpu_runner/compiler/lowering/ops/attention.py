"""What `scaled_dot_product_attention` needs from lowering, which is the layout of its result."""

from agent_runtime.contracts.graph import Graph, Node
from gpu_runner.compiler.ir.expr import KINDS, Buffer
from gpu_runner.compiler.ir.index import ONE, of
from gpu_runner.compiler.ir.lazy import Lazy, Reader, contiguous, new_point

_HEADS_INSIDE = (0, 2, 1, 3)


def result_order(graph: Graph, node: Node, query: Lazy) -> tuple[int, ...]:
    """The library lays its result out as the query is, which is often with the heads inside the rows. Where the graph
    returns the result, as one that saves it for a backward pass does, eager's layout is known."""
    if len(query.shape) != 4 or ONE in query.shape[1:3] or query.dtype not in KINDS:
        return ()
    returned = (graph.outputs[k] for k, order in graph.orders.items() if order == _HEADS_INSIDE)
    if node.results[0] and node.results[0].name in returned:
        return _HEADS_INSIDE
    point, variables = new_point(query.shape)
    value = Reader(lambda t: None if t.is_view else Buffer("", t.dtype, t.shape, contiguous(t.shape)))(query, point)
    head, row = (value.indices[0].stride(v) if value.op == "load" else None for v in variables if of(v) in point[1:3])
    return _HEADS_INSIDE if head and row and not (head + row).vars and head.example < row.example else ()
