"""Attention's gradients in Triton, run in the emulator."""

import pytest
import torch

from tests.support.attention_gradients import CASES, agrees_with_eager, templates_of
from tests.support.paths import ROOT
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


@pytest.mark.sweep
def test_the_training_problem_passes_the_gates_at_the_first_attempt_and_spills_nothing(cli):
    path = ROOT / "benchmarks" / "problems" / "training" / "causal_attention.py"
    receipt = cli("optimize", path, "--backward", "--target", "sm_90", "--airgap", "--json").json
    assert (receipt["outcome"], receipt["evidence"], receipt["left_to_pytorch"]) == ("kernel", "emulated", [])
    assert len(receipt["attempts"]) == 1 and not any(launch["spilled_bytes"] for launch in receipt["resources"])
