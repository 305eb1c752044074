"""Finds attention that is written out with matmuls and a softmax, and makes it one node of the graph.

So it does for attention's gradients. The node becomes an extern call, so fusion puts whatever it reads in memory.
`passes/templates/` then replaces that call with a template, which `library` also builds for
`scaled_dot_product_attention`.
"""

from agent_runtime.contracts.graph import Graph
from gpu_runner.compiler.passes.attention.backward import with_backward_nodes
from gpu_runner.compiler.passes.attention.forward import with_forward_nodes


def with_attention_nodes(graph: Graph, for_gpu: bool) -> Graph:
    """The gradients go first. Under checkpointing they share their scores with the attention that is run again."""
    graph = graph.model_copy(update={"variants": tuple(with_attention_nodes(v, for_gpu) for v in graph.variants)})
    return with_forward_nodes(with_backward_nodes(graph, for_gpu), for_gpu)
