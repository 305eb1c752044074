"""Traces a function to a plain graph without Dynamo, for tests that look only at what the passes make of it."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from gpu_runner.compiler import compile_graph
from gpu_runner.compiler.frontend.aten import Origin, encode_aten
from gpu_runner.compiler.frontend.decompositions import decomposing
from gpu_runner.compiler.tuning.kernels import graph_schedule


@torch.no_grad()
def traced(function, *inputs):
    """`function` returns a list of tensors, and updates none."""
    with decomposing() as table:
        module = make_fx(function, table, tracing_mode="fake")(*inputs)
    return encode_aten(module, "cpu", [Origin(f"x{k}") for k in range(len(inputs))], {})


def compiled(graph, dsl="cpp"):
    return compile_graph(graph if dsl == "cpp" else graph.on("cuda"), dsl, graph_schedule(dsl, 2, False, False))
