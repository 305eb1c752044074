"""The gradients of pools, BatchNorm and convolutions in Triton, run in the emulator."""

import pytest
import torch
from torch import nn

from gpu_runner.compiler.passes.fuse import ExternCall
from tests.gpu_runner.compiler.images.test_pooling_gradients import (
    Norms,
    average_pools,
    channels_last,
    max_pools,
    usual_pools,
    with_ties,
)
from tests.support.sweeps import swept
from tests.support.training import gradients_agree, halves, left_in_training
from tests.support.triton_on_cpu import emulating

pytestmark = [pytest.mark.toolchains, pytest.mark.needs("triton"), pytest.mark.no_gpu]


@pytest.mark.parametrize("pools", [usual_pools, *swept(max_pools, average_pools)])
def test_pools_have_eagers_gradients_without_atomics(pools):
    with emulating():
        ours = gradients_agree(pools, with_ties(1, 3, 11, 18), triton=True)
    assert left_in_training(ours) == set()
    assert not any(nest.scatters and nest.stores[0].adds for nest in halves(ours)[1].compiled.program.nests)


@pytest.mark.parametrize("layout", swept(torch.clone, channels_last))
def test_batch_norms_have_eagers_gradients_and_running_statistics(layout):
    torch.manual_seed(0)
    call = tuple(layout(torch.randn(2, 10, 17, 19)) for _ in range(2))
    with emulating():
        assert left_in_training(gradients_agree(Norms(), call, triton=True)) == set()


@pytest.mark.sweep
def test_only_a_small_depthwise_convolution_is_not_left_to_the_library():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 6, 3), nn.SiLU(), nn.Conv2d(6, 6, 3, 2, 1, groups=6))
    with emulating():
        ours = gradients_agree(model, torch.randn(2, 3, 9, 12), triton=True)
    (call,) = (step for step in halves(ours)[1].compiled.program.steps if isinstance(step, ExternCall))
    assert call.why.library and call.why.operations == 2 * (2 * 6 * 7 * 10) * 27
