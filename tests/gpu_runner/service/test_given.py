"""What an LLM is shown of a kernel.py that Fusewright wrote."""

import pytest

from agent_runtime.contracts.jobs import AssembleJob, DesignRequest, TuneJob, VerifyJob
from agent_runtime.contracts.problem import GivenKernel, Problem
from gpu_runner.service.given import own_code, wanted_dsl
from tests.support.generating import problem
from tests.support.paths import STORED
from tests.support.searching import code
from tests.support.timings import fewest_repeats

LINEAR = """import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(width, width)

    def forward(self, x):
        return torch.softmax(self.layer(x), -1)

def get_inputs():
    return [torch.randn(128, 64)]

def get_init_inputs():
    return [64]
"""


def test_anyones_kernel_is_shown_whole_and_names_the_dsl():
    triton = GivenKernel.of("import triton\nclass ModelNew(:", "k.py")
    assert [own_code(text, "cpp") for text in (code(), triton.source)] == [code(), triton.source]
    assert [wanted_dsl(Problem(source="", start_from=triton, dsl=dsl), "torch") for dsl in (None, "cuda")] == [
        "triton",
        "cuda",
    ]


def test_a_kernel_of_an_earlier_release_loses_its_guards_and_helpers():
    shown = own_code((STORED / "v1/kernel.py").read_text(), "cpp")
    assert "gain = self.gain" in shown and 'extern "C"' in shown
    assert not any(text in shown for text in ("_fits", "covered", "_SIMD", "subprocess", "get_inputs"))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("source", "options"),
    [
        (LINEAR, {"freeze": True}),
        (LINEAR, {"backward": True}),
        pytest.param(LINEAR, {"dsl": "triton"}, marks=pytest.mark.needs("triton")),
        ("_lib = _fits = 1\n" + problem("x: return x.cumsum(-1) * 2", "torch.randn(8, 33)"), {}),
    ],
    ids=["frozen", "backward", "triton", "clashing names"],
)
def test_what_is_shown_assembles_into_a_kernel_that_passes_and_is_shown_alike(runner, monkeypatch, source, options):
    fewest_repeats(monkeypatch)
    found = runner.inspect(Problem(source=source, **{"dsl": "cpp"} | options))
    prepared, graph = found.prepared, found.graph
    schedules = runner.schedules(DesignRequest(partition=found.partition, machine=prepared.machine)).schedules
    shown = own_code(runner.tune(TuneJob(prepared=prepared, graph=graph, schedules=schedules[:1])).source, prepared.dsl)
    assert not any(text in shown for text in ("_fall_back", "covered", "_SIMD", "get_inputs", "def _freeze"))
    again = runner.assemble(AssembleJob(prepared=prepared, graph=graph, code=shown)).source
    verdict = runner.verify(VerifyJob(prepared=prepared, source=again, timing=False, strict=True))
    assert (verdict.failure, verdict.accepted) == (None, True)
    assert own_code(again, prepared.dsl) == shown
