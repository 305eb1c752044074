"""The gradients of norms, softmax and cross-entropy are fused, and agree with eager's."""

import contextlib
from functools import partial

import pytest
import torch
from torch.nn import functional as F

from tests.support import triton_on_cpu
from tests.support.sweeps import swept
from tests.support.training import gradients_agree, left_in_training


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def labels(count, classes):
    return (torch.arange(count) * 7 % classes).where(torch.arange(count) % 3 > 0, -100)


def norms(x, weight, bias, image, scale, shift):
    return (
        F.layer_norm(x + 30, (37,), weight, bias),
        F.layer_norm(x.detach(), (37,), None, bias),
        F.layer_norm(x, (5, 37)),
        F.rms_norm(x, (37,), weight, 1e-6),
        F.silu(F.group_norm(image, 2, scale, shift)),
        F.group_norm(image * 2, 3),
    )


def softmaxes(x):
    return x.softmax(-1), (x * 2).softmax(0), (x * 3).log_softmax(-1), (x * 4).log_softmax(1)


def entropies(x, target, classes):
    loss = partial(F.cross_entropy, target=target)
    return (
        loss(x),
        loss(x * 2, weight=classes.detach(), reduction="sum"),
        loss(x * 3, reduction="none"),
        loss(x * 4, label_smoothing=0.1),
        F.cross_entropy(x[1], target[1], weight=classes.detach()),
        F.nll_loss(x, target),
    )


CASES = {
    norms: (normal(3, 5, 37), normal(37), normal(38)[1:], normal(3, 6, 5, 7), normal(6), normal(7)[1:]),
    softmaxes: (normal(6, 5, 37),),
    entropies: (normal(11, 37), labels(11, 37), normal(37).abs()),
}


@pytest.mark.parametrize("backend", ["cpp", *swept("triton")])
@pytest.mark.parametrize("function", [entropies, *swept(norms, softmaxes)])
def test_gradients_are_fused_and_right(function, backend):
    with triton_on_cpu.emulating() if backend == "triton" else contextlib.nullcontext():
        ours = gradients_agree(function, CASES[function], triton=backend == "triton")
    assert not left_in_training(ours)


@pytest.mark.sweep
def test_cross_entropy_has_eagers_special_values():
    x, target = normal(6, 20), labels(6, 20)
    masked, spoiled = x.clone(), x.clone()
    masked[:, 3], spoiled[0, 0], spoiled[1] = -torch.inf, torch.nan, -torch.inf
    ours = gradients_agree(F.cross_entropy, (masked, target), (spoiled, target), (x, torch.full((6,), -100)))
    with pytest.raises(IndexError, match="out of bounds"):
        ours(x.requires_grad_(), torch.full((6,), 20))
