"""The Triton templates on a real GPU, where tensor cores and TMA are not emulated."""

from unittest import mock

import pytest

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.triton.templates import matmul
from tests.gpu_runner.toolchains.template_cases import DECODING, PAIRS, SDPA, WRITTEN_OUT
from tests.support.generating import generate, problem

pytestmark = pytest.mark.gpu
USUAL = ("a capped window", "plain float32", "an added triangle and repeated heads", "a boolean tensor")
CASES = {name: WRITTEN_OUT[name] for name in USUAL} | DECODING | SDPA | PAIRS


@pytest.mark.parametrize("name", CASES)
def test_a_template_agrees_with_pytorch(name):
    with mock.patch.object(matmul, "WORTH_TMA", 1):
        generated = generate(problem(*CASES[name]), "triton", Schedule(products=True, sdpa="own", only_tile=0), "cuda")
    assert not generated.program.partition().delegated
    generated.check(("normal", "x100", "NaNs", "infinities"), other_batches=False)


def test_the_first_call_times_our_sdpa_against_the_librarys():
    generated = generate(problem(*SDPA["causal and grouped"]), "triton", Schedule(sdpa="faster", only_tile=0), "cuda")
    module = generated.module()
    generated.check(("normal",), module.ModelNew(), other_batches=False)
    assert len(module._winners) == 1
