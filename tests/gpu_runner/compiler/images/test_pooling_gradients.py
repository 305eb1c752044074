"""The gradients of pools, and BatchNorm in training."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gpu_runner.compiler.frontend.training.images.pooling import max_pool_gradient, max_pool_with_taps
from tests.support.generating import generate, problem
from tests.support.sweeps import swept
from tests.support.training import gradients_agree, halves, left_in_training


def with_ties(*shape):
    """Draws few distinct values, with NaNs and whole windows of -inf."""
    x = torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(0)).float()
    x.view(-1)[::23] = math.nan
    x[0, 0] = -math.inf
    return x


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def usual_pools(x):
    return F.max_pool2d(x.relu(), 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)


def max_pools(x):
    return [
        F.max_pool2d(x, 2),
        F.max_pool2d(x, (3, 2), (2, 3), 1, 2, ceil_mode=True),
        F.max_pool2d(x, 3, 1, 1, (2, 1)),
        F.max_pool1d(x[0], 3, 2),
        F.max_pool3d(x.contiguous(), 2, (1, 2, 2), 1),
        *F.max_pool2d(x, 3, 2, return_indices=True),
        F.adaptive_max_pool2d(x, (4, 3)),
        F.adaptive_max_pool3d(x.contiguous(), (2, 5, 7)),
        F.adaptive_max_pool2d(x, 1),
        F.max_pool2d(x, 9, 1, 4),
        F.max_pool2d(x[..., 1:], (2, 5), (1, 4), 1),
        F.max_pool2d(x[..., 1:], 3, 2),
    ]


def average_pools(x):
    return [
        F.avg_pool2d(x, 2),
        F.avg_pool2d(x, (3, 4), (2, 3), 1, ceil_mode=True),
        F.avg_pool2d(x, 9, 1, 4, divisor_override=5),
        F.avg_pool1d(x[0], 2, 3),
        F.avg_pool3d(x, 3, 2, 1, count_include_pad=False),
        F.adaptive_avg_pool2d(x, (4, 25)),
        F.adaptive_avg_pool2d(x, (11, 6)),
        F.adaptive_avg_pool3d(x, (2, 5, 7)),
    ]


@pytest.mark.parametrize("pools", [usual_pools, *swept(max_pools, average_pools)])
@pytest.mark.parametrize("layout", [torch.clone, *swept(channels_last)])
def test_pools_have_eagers_gradients_on_ties_and_nans(pools, layout):
    ours = gradients_agree(pools, layout(with_ties(2, 9, 11, 18)))
    assert left_in_training(ours) == set()
    if pools is usual_pools:
        saved = [given.value for given in halves(ours)[1].graph.inputs]
        assert "uint8" in {value.dtype for value in saved} and (2, 9, 11, 18) not in {value.shape for value in saved}


@pytest.mark.sweep
def test_pools_have_eagers_gradients_at_any_size():
    calls = (torch.randn(2, 3, 9, 12), torch.randn(3, 3, 14, 7))
    assert left_in_training(gradients_agree(usual_pools, *calls, dynamic=True)) == set()


def test_the_operators_of_a_max_pool_run_in_pytorch_too():
    x, settings = with_ties(2, 3, 9, 10).requires_grad_(), ([3, 2], [2, 1], [1, 1], [1, 2], True)
    right = F.max_pool2d(x, *settings)
    upstream = torch.rand_like(right)
    maxima, taps = max_pool_with_taps(x.detach(), *settings)
    torch.testing.assert_close(maxima, right, equal_nan=True)
    found = max_pool_gradient(upstream, x.detach(), *settings, taps)
    torch.testing.assert_close(found, torch.autograd.grad(right, x, upstream)[0])


class Norms(nn.Module):
    def __init__(self):
        super().__init__()
        self.usual, self.frozen = nn.BatchNorm2d(10), nn.BatchNorm2d(10).eval()
        self.bare = nn.BatchNorm1d(10, affine=False, track_running_stats=False)
        for tensor in (*self.parameters(), self.frozen.running_mean, self.frozen.running_var):
            nn.init.uniform_(tensor, 0.5, 2)

    def forward(self, x, skip):
        return (self.usual(x) + skip).relu(), F.silu(self.frozen(x)), self.bare(skip[:, :, 0])


@pytest.mark.parametrize("layout", swept(channels_last, torch.clone))
def test_batch_norms_have_eagers_gradients_and_running_statistics(layout):
    torch.manual_seed(0)
    calls = [(layout(torch.randn(3, 10, 20, 23) + 5), layout(torch.randn(3, 10, 20, 23))) for _ in range(2)]
    assert left_in_training(gradients_agree(Norms(), *calls)) == set()


@pytest.mark.sweep
def test_rows_that_repeat_their_inputs_are_written_by_phases():
    source = problem(
        "x, h: return F.pixel_shuffle(x, 2), F.pixel_shuffle(x[:, :9], 3), h.repeat_interleave(4, -1), "
        "x.repeat_interleave(2, -1)[..., 1:] > 0, F.interpolate(x, scale_factor=2), x.long().repeat_interleave(2, -1)",
        "torch.randn(2, 12, 3, 21), torch.randn(2, 37).bfloat16()",
    )
    generated = generate(source)
    assert "interleave(" in generated.source
    generated.check(["normal", "NaNs"])
