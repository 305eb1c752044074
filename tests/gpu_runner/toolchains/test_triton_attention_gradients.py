"""Attention's gradients in Triton, run in the emulator."""

import pytest
import torch

from tests.support.attention_gradients import CASES, agrees_with_eager, templates_of
from tests.support.sweeps import swept
from tests.support.triton_on_cpu import emulating

pytestmark = [pytest.mark.toolchains, pytest.mark.needs("triton"), pytest.mark.no_gpu]
USUAL = ("transformers' eager attention",)


@pytest.mark.parametrize("name", [*USUAL, *swept(*(name for name in CASES if name not in USUAL))])
def test_each_way_to_write_attention_trains_without_storing_scores(name):
    torch.manual_seed(0)
    attend, args = CASES[name][0], CASES[name][1]()
    with emulating():
        ours = agrees_with_eager(attend, [t[:1] if t.dim() == 4 else t for t in args], triton=True)
    launches = 1 if name == "frozen keys and values" else 2
    assert templates_of(ours)[1] == ["FlashAttention"] * (name == "checkpointed") + ["AttentionGradients"] * launches
