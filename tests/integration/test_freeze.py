"""The promise that the weights do not change reaches every part that depends on it, and no run that did not make it."""

import json

import torch

from agent_runtime.builtin.reproducer import reproducer
from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.messages import Optimize
from agent_runtime.contracts.problem import Problem
from agent_runtime.contracts.steps import Plan
from agent_runtime.contracts.verdict import FROZEN_COMPILE
from agent_runtime.version import VERSION
from orchestrator.api.operations.runs import Verify
from orchestrator.storage.recall import FolderMemory, Key, key_of, recall
from orchestrator.storage.run_folder import RunFolder
from tests.support.generating import problem
from tests.support.paths import STORED

SCALED = problem("x: return (x * self.gain.exp()).relu()", "torch.randn(4, 33)").replace(
    "pass", "self.gain = torch.nn.Parameter(torch.randn(33))"
)


def stored_inspection(freeze):
    record = RunFolder.open(STORED / "v1/run").record()
    plan = record.results[f"{record.run.id}.0.planner"]
    plan["inspection"]["prepared"]["problem"]["freeze"] = freeze
    return Plan.model_validate(plan).inspection


def test_the_promise_is_in_the_receipt_and_names_the_baseline_and_is_taken_from_a_receipt(cli, tmp_path):
    (tmp_path / "p.py").write_text("import time\n" + SCALED.replace("return (x", "time.sleep(0.003); return (x"))
    receipt = cli("optimize", "p.py", "--out", "o", "--airgap", "--dsl", "cpp", "--freeze", "--json").json
    assert (receipt["freeze"], list(receipt["timing"]["baselines"])) == (True, ["eager", FROZEN_COMPILE])
    assert "promised not to change" in receipt["summary"]
    assert "promised not to change" in (tmp_path / "o/report.html").read_text()
    done = cli("verify", "p.py", "o/kernel.py", "--receipt", "o", "--no-timing", "--json")
    assert (done.code, done.json["freeze"]) == (0, True)


def test_the_frozen_baseline_computes_with_the_timed_weights_and_holds_them(runner):
    from gpu_runner.verify.context import probe_of

    x, gain = torch.randn(4, 33), torch.randn(33)
    with runner.sandbox.child("baselines", "cpu", 600) as child:
        child.call("load", Problem(source=SCALED, freeze=True, dsl="cpp").model_dump_json())
        child.call("compile_frozen", FROZEN_COMPILE, [x], {"gain": gain})
        child.call("get_set", [x], {"gain": gain}, [], 0.1, probe_of(runner.sandbox))
        (eager,) = child.call("burst", "eager", [1])["samples"]
        # A weight that is listed as updated is loaded before each call, which only a frozen model ignores.
        child.call("get_set", [x], {"gain": gain + 1}, ["gain"], 0.1, probe_of(runner.sandbox))
        (frozen,) = child.call("burst", FROZEN_COMPILE, [1])["samples"]
    torch.testing.assert_close(frozen, eager)


def test_requests_and_reproducers_carry_the_promise():
    assert Optimize(source=SCALED, freeze=True).problem().freeze
    assert Verify(problem=SCALED, kernel=SCALED, freeze=True).request().problem.freeze
    for freeze in (True, False):
        script = reproducer(VerifyJob(prepared=stored_inspection(freeze).prepared, source=""), 0)
        assert ("freeze=True" in script) == freeze


def test_a_default_run_finds_nothing_that_was_remembered_under_the_promise():
    assert key_of(stored_inspection(True)) != key_of(stored_inspection(False))


def test_a_schedule_from_another_release_is_not_recalled(tmp_path):
    memory, key = FolderMemory(tmp_path), Key(digest="a")
    stored = json.loads((STORED / "search/memory.json").read_text())
    memory.write(key, json.dumps(stored))
    assert (recall(memory, key).schedule, recall(memory, key).code) == (None, stored["code"])
    memory.write(key, json.dumps(stored | {"schedule_release": VERSION}))
    assert recall(memory, key).schedule
