"""The scorecard of an emulated kernel, and the rule that ranks two of them."""

import pytest

from agent_runtime.contracts.jobs import DesignRequest, TuneJob
from agent_runtime.contracts.problem import Problem
from agent_runtime.contracts.scorecard import Scorecard, ScoredLaunch
from gpu_runner.verify.gates.compile import scorecard_of
from tests.support.generating import problem

pytestmark = [pytest.mark.needs("triton"), pytest.mark.no_gpu]
COUNT = 1 << 22
SCALED = problem("x: return 2 * x + 1", f"torch.randn({COUNT})")
KERNEL = """import torch, triton, triton.language as tl

@triton.jit
def scale(x, out, n, TRIPS: tl.constexpr, BLOCK: tl.constexpr):
    for trip in range(TRIPS):
        at = (tl.program_id(0) * TRIPS + trip) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, 2 * tl.load(x + at, at < n) + 1, at < n)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        scale[({blocks},)](x, out, x.numel(), {trips}, {block})
        return {result}
"""


def scored(runner, blocks=4096, trips=1, block=1024, result="out"):
    prepared = runner.prepare(Problem(source=SCALED, dsl="triton", target="sm_90"))
    source = KERNEL.format(blocks=blocks, trips=trips, block=block, result=result)
    return scorecard_of(runner.sandbox, prepared, source, "kernel.py")


def test_a_scorecard_counts_launches_bytes_and_what_pytorch_runs(runner):
    card = scored(runner, result="out + 0")
    own, left = card.launches
    assert (own.bytes_moved, own.blocks, own.busy_blocks, own.accesses) == (8 * COUNT, 4096, 4096, 2)
    assert (left.name, left.by_pytorch, card.least_bytes) == ("add", True, 8 * COUNT)
    fused = card.model_copy(update={"launches": (own,)})
    assert own.registers and fused.beats(card) and fused.is_unbeatable and not card.is_unbeatable
    assert str(card).startswith("2 launches, 67.1 MB moved") and str(card).endswith("add left to PyTorch")


@pytest.mark.sweep
@pytest.mark.parametrize(
    "shape",
    [(4, 1024, 1024), (256, 1024, 1024), (COUNT // 4, 1, 4), (132, 1024, 32)],
    ids=["a tiny grid", "a large grid that is idle", "tiny blocks", "a long serial loop"],
)
def test_one_launch_that_moves_the_least_does_not_win_if_it_wastes_the_gpu(runner, shape):
    wasteful, unfused = scored(runner, *shape), scored(runner, result="out + 0")
    assert wasteful.launches[0].bytes_moved == wasteful.least_bytes and wasteful.charge > unfused.charge


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{"backward": True}, {"target": "gfx942"}], ids=str)
def test_both_passes_and_other_vendors_are_counted(runner, options):
    source = problem("x, w: return torch.softmax(x @ w, -1)", "torch.randn(512, 256), torch.randn(256, 256)")
    found = runner.inspect(Problem(source=source, dsl="triton", **options))
    schedules = runner.schedules(DesignRequest(partition=found.partition, machine=found.prepared.machine)).schedules
    kernel = runner.tune(TuneJob(prepared=found.prepared, graph=found.graph, schedules=schedules))
    card = scorecard_of(runner.sandbox, found.prepared, kernel.source, "kernel.py")
    matmuls = [launch.operations for launch in card.launches if launch.is_matmul]
    assert card.is_counted and matmuls == [1.5 * 512 * 256 * 256] * (3 if "backward" in options else 1)


def test_a_kernel_cannot_win_by_hiding_its_work():
    def card(*launches):
        return Scorecard(launches=launches, least_bytes=10**8, processors=132)

    whole = ScoredLaunch(name="k", bytes_moved=10**8, blocks=4096, busy_blocks=4096, threads=128)
    twice = card(whole, whole)
    assert card(whole).beats(twice)
    for change in ({"is_complete": False}, {"bytes_moved": None}, {"spilled_bytes": 400}, {"operations": 1e10}):
        assert not card(whole.model_copy(update=change)).beats(twice)
