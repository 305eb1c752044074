"""Casts to and from the 8-bit floats give eager's bits."""

import contextlib

import pytest
import torch

from tests.support.generating import generate, problem
from tests.support.gpu_lowering import for_a_gpu

CASTS = problem(
    "x, a, b: return x.to(a.dtype), x.to(b.dtype), x.to(a.dtype).float(), x.to(b.dtype).float(), a.float(), b.float()",
    "torch.randn(9), torch.randn(9).to(torch.float8_e4m3fn), torch.randn(9).to(torch.float8_e5m2)",
)


@pytest.mark.parametrize(
    "where",
    [
        "cpu",
        pytest.param("emulator", marks=[pytest.mark.toolchains, pytest.mark.needs("triton")]),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
@torch.no_grad()
def test_every_value_and_both_sides_of_every_tie(where):
    every = torch.arange(256, dtype=torch.uint8)
    ties = (torch.arange(2**13) << 19).int()
    x = torch.cat([ties - 1, ties, ties + 1]).view(torch.float32)
    inputs = [
        t.to("cuda" if where == "cuda" else "cpu")
        for t in (x, every.view(torch.float8_e4m3fn), every.view(torch.float8_e5m2))
    ]
    with contextlib.ExitStack() as stack:
        if where == "emulator":
            from tests.support.triton_on_cpu import interpreted

            model = stack.enter_context(interpreted(generated := for_a_gpu(CASTS)))
        else:
            model = (generated := generate(CASTS, "cpp" if where == "cpu" else "triton", device=where)).model()
        assert not generated.program.partition().delegated
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("FUSEWRIGHT_STRICT", "1")
        results = model(*inputs)
    for ours, eagers in zip(results, generated.reference.model(*inputs), strict=True):
        ours, eagers = ours.float(), eagers.float()
        torch.testing.assert_close(ours, eagers, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(ours.signbit() & ~ours.isnan(), eagers.signbit() & ~eagers.isnan())
