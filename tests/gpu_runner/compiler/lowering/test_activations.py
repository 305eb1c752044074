"""The gradients of activations are fused, and have eager's values and special values."""

import contextlib
from functools import partial

import pytest
import torch
from torch.nn import functional as F

from tests.support import triton_on_cpu
from tests.support.sweeps import swept
from tests.support.training import left_in_training, trained

ACTIVATIONS = (
    F.silu, F.mish, F.gelu, partial(F.gelu, approximate="tanh"), F.hardswish, F.relu, torch.tanh, torch.sigmoid,
    F.hardtanh, F.leaky_relu, F.elu, F.softplus, F.logsigmoid, F.hardsigmoid,
)  # fmt: skip
SPECIAL = (0.0, 1.0, 3.0, 20.0, 50.0, 100.0, 1e4, 1e15, 1e30, torch.inf, torch.nan)


def activated(*xs):
    return [activation(x) for activation, x in zip(ACTIVATIONS, xs, strict=True)]


def gradients(function, x):
    xs = [x.clone().requires_grad_() for _ in ACTIVATIONS]
    return torch.autograd.grad(function(*xs), xs, [torch.full_like(x, 1.5) for x in xs])


@pytest.mark.parametrize("backend", ["cpp", *swept("triton")])
def test_gradients_have_eagers_values(backend):
    special = torch.tensor(SPECIAL)
    x = torch.cat([special, -special, torch.linspace(-16, 16, 2026)])
    with triton_on_cpu.emulating() if backend == "triton" else contextlib.nullcontext():
        ours = trained(activated, triton=backend == "triton")
        found = gradients(ours, x)
    assert not left_in_training(ours)
    for activation, own, eager, exact in zip(
        ACTIVATIONS, found, gradients(activated, x), gradients(activated, x.double()), strict=True
    ):
        close = partial(torch.isclose, own, rtol=2e-6, atol=2e-6, equal_nan=True)
        wrong = ~(close(exact.float()) | close(eager))
        assert not wrong.any(), (activation, x[wrong], own[wrong], eager[wrong])
