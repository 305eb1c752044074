"""Makes a kernel that trains from a live module, and holds its gradients to eager's in float64."""

import copy

import torch
from torch.utils._pytree import tree_map_only

from gpu_runner.compiler import compile_graph
from gpu_runner.compiler.frontend.capture import capture
from gpu_runner.compiler.tuning.kernels import graph_schedule
from gpu_runner.live import drop_in
from tests.support.training import step


def compiled_for_training(model, *args, dsl="cpp"):
    graph = capture(model, list(args), "cpu", backward=True)
    return compile_graph(graph.on("cuda") if dsl == "triton" else graph, dsl, graph_schedule(dsl, 2, False, False))


def training_kernel(model, *args):
    """Returns a drop-in for a copy of `model`, which therefore stays as it is."""
    return drop_in(compiled_for_training(model, *args).source, copy.deepcopy(model))


def steps_agree(ours, model, *args, tolerance=2e-5):
    """Compares outputs, gradients and buffers. `model` takes the state that `ours` has before the step."""
    exact = copy.deepcopy(model).double()
    exact.load_state_dict(ours.state_dict())
    wide = tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, args)
    for k, (right, found) in enumerate(zip(step(exact, exact, wide), step(ours, ours, args), strict=True)):
        largest = float(right.detach().double().abs().max())
        limits = {"rtol": 0, "atol": tolerance * max(largest, 0.1), "check_dtype": False}
        torch.testing.assert_close(found, right, **limits, msg=lambda text, k=k: f"result {k}: {text}")
