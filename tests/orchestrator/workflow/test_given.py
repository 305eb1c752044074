"""Runs that start from the user's kernel, and searches with no GPU, with the real gates and by each way in."""

import json
from pathlib import Path

import pytest
import torch

import fusewright
from agent_runtime.core.loop.readiness import ready_llms
from benchmarks.verifier import KERNELS
from fusewright.mcp.tools import Toolset
from gpu_runner.service.runner import Runner
from tests.integration.test_runs_on_the_bus import optimize, start  # noqa: F401
from tests.support.generating import problem
from tests.support.model_server import Say
from tests.support.searching import RUNNING_MAX, WRONG, block, by_sleeps, code, team, tree
from tests.support.timings import fewest_repeats, script_timing

pytestmark = [pytest.mark.sweep, pytest.mark.needs("anthropic", "autogen_agentchat", "jinja2")]
SOFTMAX = KERNELS / "dsls/softmax.problem.py"
IN_PYTORCH = """import torch

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return x.cummax(-1).values
"""
MEDIAN = """import triton
import triton.language as tl

@triton.jit
def median(x, out, rows, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    a = tl.load(x + 3 * row, row < rows)
    b = tl.load(x + 3 * row + 1, row < rows)
    c = tl.load(x + 3 * row + 2, row < rows)
    middle = tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))
    tl.store(out + row, tl.where((a != a) | (b != b) | (c != c), float("nan"), 2 * middle), row < rows)

class ModelNew(Model):
    def forward(self, x):
        out = x.new_empty(len(x))
        median[(triton.cdiv(len(x), 1024),)](x, out, len(x), 1024)
        return out
"""


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    fewest_repeats(monkeypatch)


@pytest.mark.no_gpu
@pytest.mark.needs("triton")
def test_a_triton_kernel_with_a_syntax_error_is_mended_in_triton(cli, models, tmp_path):
    right = (KERNELS / "dsls/softmax.triton.py").read_text()
    (tmp_path / "mine.py").write_text(right.replace("(self, x):", "(self, x)"))
    prompts = team(models, repair=[block(right)])
    receipt = cli("optimize", SOFTMAX, "--from", "mine.py", "--out", "o", "--json").json
    assert (receipt["dsl"], tree(receipt), list(prompts)) == ("triton", [("0.2", "repair", "0.1", True)], ["repair"])
    assert "syntax error" in prompts["repair"][0]


@pytest.mark.no_gpu
@pytest.mark.needs("triton")
def test_a_wrong_triton_kernel_sets_the_language_and_without_an_llm_is_not_mended(cli, tmp_path):
    wrong = (KERNELS / "dsls/softmax.triton.py").read_text().replace('float("-inf")', "0.0")
    (tmp_path / "mine.py").write_text(wrong)
    receipt = cli("optimize", SOFTMAX, "--from", "mine.py", "--out", "o", "--json").json
    assert (receipt["dsl"], receipt["author"], receipt["started_from"]["finding"]) == (
        "triton",
        "generator",
        "rejected",
    )
    assert "Your mine.py was rejected" in receipt["summary"] and "judged and not mended" in receipt["summary"]
    refused = cli("optimize", SOFTMAX, "--from", "mine.py", "--dsl", "cpp", "--out", "o")
    assert (refused.code, "is written for cuda" in refused.err) == (2, True)


@pytest.mark.no_gpu
@pytest.mark.needs("nvcc")
def test_a_right_kernel_in_load_inline_comes_back_as_it_was(cli, tmp_path):
    mine = KERNELS / "dsls/softmax.load_inline.py"
    receipt = cli("optimize", SOFTMAX, "--from", mine, "--out", "o", "--json").json
    assert (receipt["dsl"], receipt["author"], len(receipt["scorecard"]["launches"])) == ("cuda", "user", 1)
    assert (tmp_path / "o/kernel.py").read_text() == mine.read_text()


@pytest.mark.no_gpu
@pytest.mark.needs("triton")
def test_with_no_gpu_a_model_beats_the_generator_by_its_scorecard(cli, models, tmp_path):
    source = "rows = 1_000_000\n" + problem("x: return 2 * x.median(-1).values", "torch.randn(rows, 3)")
    (tmp_path / "p.py").write_text(source)
    prompts = team(models, propose=[Say("IDEA: Compare\nROUTE: kernel-gen\nEXPECT: 5 us")], write=[block(MEDIAN)])
    receipt = cli("optimize", "p.py", "--target", "sm_90", "--out", "o", "--json").json
    assert (tree(receipt), receipt["author"], list(prompts)) == (
        [("1.1", "write", None, True)],
        "model",
        ["propose", "write"],
    )
    assert "median (PyTorch)" in prompts["propose"][0] and "1 launch, 16 MB moved" in receipt["summary"]
    assert (receipt["timing"], receipt["search"]["ideas"][0]["expected_ms"]) == (None, None)


class RunningMax(torch.nn.Module):
    def forward(self, x):
        return x.double().cummax(-1).values.float()


def test_python_and_mcp_take_the_kernel(monkeypatch, tmp_path):
    verify = Runner.verify
    monkeypatch.setenv("FUSEWRIGHT_HOME", str(tmp_path))
    monkeypatch.setattr(Runner, "verify", lambda own, job: verify(own, job.model_copy(update={"timing": False})))
    fast, receipt = fusewright.optimize(RunningMax(), x := torch.randn(4, 33), start_from=IN_PYTORCH)
    assert (receipt.author, receipt.outcome, fast(x).equal(x.cummax(-1).values)) == ("user", "partial", True)
    tools = Toolset(["run"], is_local=True)
    reply = tools.call("optimize", {"source": RUNNING_MAX, "kernel": IN_PYTORCH}, [], lambda _: None)
    tools.close()
    assert reply["payload"]["kernel"] == IN_PYTORCH


@pytest.mark.stack
def test_on_a_stack_a_kernel_that_cannot_be_mended_gets_a_receipt_with_the_cost(bus, start, models):  # noqa: F811
    store = start(models=ready_llms({"ladder": "anthropic"}))
    team(models, repair=[WRONG])
    wrong = IN_PYTORCH.replace("cummax", "cummin")
    reply = bus.result(optimize(bus, RUNNING_MAX, kernel=wrong, kernel_filename="mine.py", budget={"attempts": 1}))
    payload = reply["payload"]
    receipt = payload["receipt"]
    assert (reply["payload_type"], payload["kind"], payload["kernel"]) == ("error", "NoKernelError", "")
    assert (receipt["outcome"], receipt["started_from"]["filename"]) == ("failed", "mine.py")
    assert len(receipt["cost"]["calls"]) == len(models.seen) and "cummin" in json.dumps(models.seen[0], default=str)
    assert store.summary(receipt["run_id"]).state == "failed"


@pytest.mark.stack
@pytest.mark.parametrize("is_cancelled", [False, True])
def test_send_from_delivers_the_mended_kernel_and_keeps_it(
    api, cli, models, runner, monkeypatch, tmp_path, is_cancelled
):
    def propose(_):
        if is_cancelled:
            fusewright.Client().cancel("mine")
        return Say("STOP: Enough.")

    script_timing(runner, monkeypatch, by_sleeps)
    (tmp_path / "p.py").write_text(RUNNING_MAX)
    (tmp_path / "mine.py").write_text(IN_PYTORCH.replace("cummax", "cummin"))
    checking = Say(calls=(("write", json.dumps({"code": code()})), ("check", "{}")))
    team(models, repair=[checking, Say("SUBMIT: 2\nSTOP: Done.")], propose=[propose])
    api.staff(ready_llms({"ladder": "anthropic"}))
    cli("send", "planner", "--problem", "p.py", "--from", "mine.py", "--id", "mine", "--out", "o")
    receipt = json.loads((tmp_path / "o/receipt.json").read_text())
    assert "This kernel is yours, mended" in receipt["summary"] and "running_max" in Path("o/kernel.py").read_text()
    assert any("was cancelled" in note for note in receipt["notes"]) == is_cancelled
    assert is_cancelled or [kept["run"] for kept in cli("kernels", "--json").json["kernels"]] == ["mine"]
