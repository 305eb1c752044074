"""Holds a function that the back end compiled to eager's behaviour."""

import copy

import torch
from torch.utils._pytree import tree_leaves

from fusewright.backend import fusewright
from fusewright.backend.records import records_of
from gpu_runner.compiler.passes.fuse import ExternCall


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend=fusewright, **options)


def agree(function, *calls, ours=None, mode=torch.no_grad, tolerance=1e-5, **options):
    """Makes each call both ways. Values, strides, shared memory and updated inputs must all be eager's."""
    ours = ours or compiled(function, **options)
    for k, args in enumerate(calls):
        seen = []
        for forward in (function, ours):
            own = copy.deepcopy(args if isinstance(args, tuple) else (args,))
            torch.manual_seed(k)
            with mode():
                seen.append(tree_leaves([forward(*own), own, torch.rand(1)]))
        torch.testing.assert_close(seen[1], seen[0], rtol=tolerance, atol=tolerance, equal_nan=True)
        assert _layouts(seen[1]) == _layouts(seen[0])
    assert records_of(ours)
    return ours


def _layouts(values):
    tensors = [value for value in values if isinstance(value, torch.Tensor) and value.numel()]
    memories = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    strides = [[step for step, n in zip(t.stride(), t.shape, strict=True) if n > 1] for t in tensors]
    return strides, [memories.index(memory) for memory in memories]


def built(ours):
    """Returns the records of the graphs that kernels run."""
    return [record for record in records_of(ours) if record.executable and not record.reason]


def left(ours):
    """Names the operators that the compiled graphs leave to PyTorch."""
    steps = (step for record in built(ours) for step in record.executable.compiled.program.steps)
    return {step.node.op.split(".")[1] for step in steps if isinstance(step, ExternCall)}
