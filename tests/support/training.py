"""Holds the gradients of what the back end compiled to eager's, in float64."""

import copy
import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fusewright.backend.entry import compile_with
from fusewright.backend.options import Options
from gpu_runner.compiler.passes.fuse import ExternCall
from tests.support.backend import built


def trained(model, triton=False, freeze=False, **settings):
    """Compiles a module or a function. With `triton`, do that and call it inside `triton_on_cpu.emulating()`."""
    torch.compiler.reset()
    backend = functools.partial(compile_with, Options(triton=triton, freeze=freeze))
    return torch.compile(model, backend=backend, **settings)


def step(forward, model, args):
    """Returns the outputs, the gradients of the float arguments and the trainable parameters, and the buffers."""
    args = tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()), list(args))
    outputs = [leaf for leaf in tree_leaves(forward(*args)) if isinstance(leaf, torch.Tensor)]
    is_module = isinstance(model, torch.nn.Module)
    leaves = [*tree_leaves(args), *(model.parameters() if is_module else ())]
    leaves = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    roots, generator = [output for output in outputs if output.requires_grad], torch.Generator().manual_seed(0)
    # Every dtype holds a bfloat16's digits, so all get the same upstream gradients.
    upstream = [torch.randn(root.shape, generator=generator).bfloat16().to(root.dtype) for root in roots]
    gradients = torch.autograd.grad(roots, leaves, upstream, allow_unused=True, materialize_grads=True)
    return [*outputs, *gradients, *(model.buffers() if is_module else ())]


def gradients_agree(model, *calls, ours=None, tolerance=2e-5, **options):
    """Makes each call and its backward pass both ways. Errors count against each result's largest element."""
    ours = trained(model, **options) if ours is None else ours
    for args in calls:
        args = args if isinstance(args, tuple) else (args,)
        exact = copy.deepcopy(model).double() if isinstance(model, torch.nn.Module) else model
        wide = tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, args)
        for k, (right, found) in enumerate(zip(step(exact, exact, wide), step(ours, model, args), strict=True)):
            largest = float(right.detach().double().nan_to_num(0, 0, 0).abs().max()) if right.numel() else 0
            limits = {"rtol": 0, "atol": tolerance * max(largest, 0.1), "equal_nan": True, "check_dtype": False}
            torch.testing.assert_close(found, right, **limits, msg=lambda text, k=k: f"result {k}: {text}")
    assert any(record.backward for record in built(ours))
    return ours


def halves(ours):
    """Returns the forward and the backward executable of the first graph that needs gradients."""
    return next((record.executable, record.backward) for record in built(ours) if record.backward)


def left_in_training(ours):
    """Names the operators that either half leaves to PyTorch."""
    steps = (step for half in halves(ours) for step in half.compiled.program.steps)
    return {step.node.op.split(".")[1] for step in steps if isinstance(step, ExternCall)}
