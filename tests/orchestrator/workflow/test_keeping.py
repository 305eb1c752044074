"""A kernel that a search wins, here or on a stack, is kept for the back end: a scripted server, and the real gates."""

import json
import threading

import pytest
import torch
from torch import nn

import fusewright
from agent_runtime.core.loop.readiness import ready_llms
from fusewright.backend.records import records_of
from tests.support.backend import compiled, randn
from tests.support.model_server import Say
from tests.support.searching import RUNNING_MAX, block, code, remember_jobs, team, tune_one_schedule
from tests.support.timings import script_timing, timing
from tests.support.whole_models import script_times

pytestmark = pytest.mark.needs("anthropic", "openai", "autogen_agentchat", "jinja2")


@pytest.fixture(autouse=True)
def scripted(cli, models, runner, monkeypatch):
    remember_jobs(runner, monkeypatch, repeats_too=True)
    tune_one_schedule(runner, monkeypatch)
    script_timing(runner, monkeypatch, lambda source: timing(600, 0.01) if "running_max(" in source else timing(1.5, 4))


def running_max(scores):
    return scores.double().cummax(1).values.float()


@torch.no_grad()
def served(function, *inputs):
    """Returns the id of the kept kernel at each place that one served."""
    fast = compiled(function, options={"allow_model_code": True})
    torch.testing.assert_close(fast(*inputs), function(*inputs))
    return sorted(call.name for record in records_of(fast) for call in record.kept.at_work)


def test_the_kernel_of_a_search_serves_a_larger_graph_with_no_llm(cli, models, tmp_path):
    team(models)
    (tmp_path / "p.py").write_text(RUNNING_MAX)
    receipt, asked = cli("optimize", "p.py", "--dsl", "cpp", "--json").json, len(models.seen)
    (kept,) = cli("kernels", "--json").json["kernels"]
    assert kept["run"] == receipt["run_id"] and kept["id"] in receipt["notes"][-1]
    assert served(lambda x: running_max(-running_max(x * 2)) + 1, randn(7, 33)) == [kept["id"]] * 2
    assert len(models.seen) == asked


class Scan(nn.Module):
    def forward(self, x):
        return running_max(x)


@pytest.mark.sweep
def test_the_kernel_of_a_live_module_is_kept(models):
    team(models)
    fusewright.optimize(Scan(), randn(4, 33), budget=fusewright.SearchBudget(attempts=1))
    assert len(served(lambda x: running_max(x + 1) * 2, randn(5, 33))) == 1


class TwoScans(nn.Module):
    def forward(self, x, y):
        return x.cummax(-1).values, y.cummin(-1).values


@pytest.mark.sweep
@pytest.mark.stack
def test_a_stack_searches_for_a_models_kernels_side_by_side_and_they_reach_the_callers_store(
    api, cli, models, monkeypatch, tmp_path
):
    both = threading.Barrier(2)

    def propose(_):
        both.wait(300)  # Neither search can go on until the other has begun.
        return Say("IDEA: One scan\nNo indices.")

    def write(body):
        scan = code("inf").replace("value > best", "value < best") if "aten.cummin" in body else code()
        return block(scan.replace("return out", "return [out]"))

    team(models, propose=[propose], write=[write])
    script_times(monkeypatch)
    api.staff(ready_llms({"ladder": "anthropic", "model": "m"}))
    inputs, budget = (randn(4, 33), randn(6, 33)), fusewright.SearchBudget(attempts=1)
    _, receipt = fusewright.optimize_model(TwoScans(), inputs, out=tmp_path / "out", budget=budget, other_sizes=False)
    assert [swap.decision for swap in receipt.swaps[1:]] == ["kept"] * 2, [swap.reason for swap in receipt.swaps]
    runs = [json.loads(path.read_text()) for path in tmp_path.glob("out/*/receipt.json")]
    assert [run["author"] for run in runs] == ["model"] * 2, [run["summary"] for run in runs]
    kept = cli("kernels", "--json").json["kernels"]
    assert {each["run"] for each in kept} == {swap.run_id for swap in receipt.swaps[1:]} and len(kept) == 2
    assert len(served(TwoScans(), *inputs)) == 2
