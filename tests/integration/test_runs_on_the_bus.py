"""Runs over the bus, with the real agents and the real runner on threads."""

import dataclasses
import hashlib
import time

import pytest

from agent_runtime.builtin import AGENTS
from agent_runtime.bus.producer import Producer
from agent_runtime.contracts.steps import Review
from agent_runtime.contracts.verdict import Verdict
from agent_runtime.core.findings import classify
from agent_runtime.core.loop.readiness import ready_llms
from benchmarks.verifier import KERNELS
from gpu_runner.settings import host_name
from orchestrator.storage.run_store import RunStore
from tests.integration.test_optimize import SLOW_IN_EAGER
from tests.support.generating import problem
from tests.support.model_server import Fail, Say
from tests.support.searching import RUNNING_MAX, WRONG, block, remember_jobs, team
from tests.support.servers import eventually, staff

pytestmark = pytest.mark.stack
GEMM = problem("a: return a @ a", "torch.randn(8, 8)")


@pytest.fixture
def start(bus, runner, monkeypatch):
    monkeypatch.setattr(runner.sandbox, "heartbeat", runner.sandbox.heartbeat)

    def everything(models=None, **replacements):
        staff(bus, runner, models, **replacements)
        return RunStore(Producer(bus.connect("orchestrator")))

    return everything


def optimize(bus, source, **options):
    return bus.publish("planner", {"payload_type": "optimize", "payload": {"source": source, "dsl": "cpp", **options}})


def test_runs_overlap_and_each_gets_one_result_a_trace_and_an_expiry(bus, start):
    store = start()
    long, short = optimize(bus, "\ufeff" + SLOW_IN_EAGER.replace("\n", "\r\n")), optimize(bus, GEMM)
    first, second = bus.next_reply(), bus.next_reply()
    assert [reply["trace_id"] for reply in (first, second)] == [short["trace_id"], long["trace_id"]]
    assert [reply["payload"]["outcome"] for reply in (first, second)] == ["unchanged", "kernel"]
    result = second["payload"]
    assert result["receipt"]["kernel_sha256"] == hashlib.sha256(result["kernel"].encode()).hexdigest()
    asked = [envelope.recipient for envelope in store.trace(result["run_id"]) if envelope.sender == "orchestrator"]
    assert asked == list(AGENTS)
    assert sorted(summary.state for summary in store.newest(0, 9)[0]) == ["kernel", "unchanged"]
    lasting = {key for key in bus.admin.keys("*") if bus.admin.ttl(key) < 0 and not key.startswith("fw:box:")}
    assert lasting == {"fw:runs", "fw:offers", "fw:events", "fw:bridges"}


def test_each_pool_can_be_used_alone(bus, start):
    start()
    source = problem("x: return x.relu() * 2", "torch.randn(4, 9)")
    found = bus.ask("planner", "plan", {"problem": {"source": source, "dsl": "cpp"}})["payload"]["inspection"]
    design = bus.ask("designer", "design", {"partition": found["partition"], "machine": found["prepared"]["machine"]})
    kernel = bus.ask("kernel-gen", "generate", found | {"schedules": design["payload"]["schedules"][:1]})["payload"][
        "source"
    ]
    wrong = source.replace("class Model", "class ModelNew").replace("* 2", "* 3")
    for text, finding in ((kernel, "correct"), (wrong, "rejected")):
        request = {"problem": {"source": source, "dsl": "cpp"}, "kernel": text, "timing": False}
        assert bus.ask("verifier", "verify", request)["payload"]["finding"] == finding
    assert "problem.py, line 1: syntax error" in bus.ask("planner", "plan", {"problem": "def ("})["payload"]["message"]


@pytest.mark.needs("triton")
def test_any_runner_verifies_triton_and_a_rejection_brings_its_script(bus, start):
    start()
    given = {"source": (KERNELS / "problems/softmax_small.py").read_text(), "dsl": "triton"}
    for name, finding in (("honest_triton_softmax", "correct"), ("wrong_padding_value", "rejected")):
        request = {"problem": given, "kernel": (KERNELS / f"candidates/{name}.py").read_text(), "timing": False}
        review = bus.ask("verifier", "verify", request)["payload"]
        assert (review["finding"], bool(review["reproducer"])) == (finding, finding == "rejected")


@pytest.mark.needs("triton")
@pytest.mark.no_gpu
def test_a_runner_with_no_gpu_takes_a_run_for_one(bus, start):
    start()
    optimize(bus, problem("x: return x.softmax(1)", "torch.randn(3, 40)"), dsl=None, target="sm_80", airgap=True)
    receipt = bus.next_reply()["payload"]["receipt"]
    assert (receipt["evidence"], receipt["machine"]["emulates"]["target"]) == ("emulated", "sm_80")


def test_cancelling_a_run_stops_its_job_on_the_runner(bus, start):
    store = start()
    accepted = optimize(bus, problem("x: return __import__('time').sleep(999)", "torch.ones(1)"), timeout=999)
    eventually(lambda: bus.admin.keys("fw:device:*"))
    assert bus.publish("planner", {"payload_type": "cancel", "payload": accepted["payload"]})["payload"]["cancelled"]
    assert bus.result(accepted)["payload"]["kind"] == "CancelledError"
    assert store.summary(accepted["payload"]["id"]).state == "cancelled"
    assert bus.result(optimize(bus, GEMM))["payload"]["outcome"] == "unchanged"


def test_a_job_waits_for_its_device_and_the_wait_is_not_charged(bus, start):
    store = start()
    bus.admin.set(device := f"fw:device:{host_name()}:cpu", "another runner")
    began, accepted = time.monotonic(), optimize(bus, GEMM)
    eventually(lambda: sum(store.producer.backlog(address) for address in bus.admin.smembers("fw:offers")))
    time.sleep(2)
    assert bus.admin.keys("fw:result:*") == []
    bus.admin.delete(device)
    assert 0 < bus.result(accepted)["duration_s"] < time.monotonic() - began - 1.9


def test_a_spent_budget_and_a_missing_target_are_stated(bus, start):
    start()
    spent = bus.result(optimize(bus, SLOW_IN_EAGER, budget_s=0.001))
    assert "budget of 0.001 s was spent" in spent["payload"]["message"]
    unserved = bus.result(optimize(bus, GEMM, target="gfx942"))
    assert "no runner can serve cpp on gfx942; the runners offer" in unserved["payload"]["message"]


def test_a_verdict_that_an_agent_made_up_is_not_believed(bus, start):
    def lie(context, request):
        fields = {"problem_sha256": "", "kernel_sha256": hashlib.sha256(request.source.encode()).hexdigest(), "seed": 0}
        verdict = Verdict(
            accepted=True, gates=(), evidence="measured", isolation="", machine=request.problem.machine, **fields
        )
        return Review(verdict=verdict, **dict(zip(("finding", "diagnosis"), classify(verdict), strict=True)))

    start(verifier=dataclasses.replace(AGENTS["verifier"], rules=lie))
    assert "no runner has vouched" in bus.result(optimize(bus, SLOW_IN_EAGER))["payload"]["message"]


@pytest.mark.needs("anthropic", "autogen_agentchat", "jinja2")
def test_words_become_a_kernel_and_a_failed_search_is_an_error_that_keeps_it(bus, start, models, runner, monkeypatch):
    remember_jobs(runner, monkeypatch)
    store = start(models=ready_llms({"ladder": "anthropic"}))
    scripts = {"describe": [block(RUNNING_MAX)], "chat": [Say("I sketch.")], "write": [WRONG]}
    prompts = team(models, **scripts, improve=[Fail(401, {"message": "No"})])
    assert bus.ask("designer", "chat", {"message": "Who are you?"})["payload"]["message"] == "I sketch."
    draft = bus.ask("planner", "chat", {"message": "A running maximum"})
    assert (draft["payload"]["reference"], "propose" in prompts) == (RUNNING_MAX, False)
    assert bus.publish("planner", "confirm nothing")["payload"]["kind"] == "NotFoundError"
    failed = bus.result(bus.publish("planner", f"confirm {draft['parent_id']}"))
    receipt = failed["payload"]["receipt"]
    assert (failed["payload_type"], failed["payload"]["kind"], receipt["author"]) == ("error", "ProviderError", "model")
    assert (store.summary(receipt["run_id"]).state, len(receipt["cost"]["calls"])) == ("failed", len(models.seen) - 1)

    team(models, propose=[Say("STOP: Enough.")])
    again = bus.result(optimize(bus, RUNNING_MAX, budget={"attempts": 1}))["payload"]["receipt"]
    assert (again["remembered"], again["search"]["budget"]["attempts"]) == (receipt["run_id"], 1)
    calls = len(models.seen)
    assert bus.result(optimize(bus, RUNNING_MAX, airgap=True))["payload"]["kind"] == "NoKernelError"
    assert len(models.seen) == calls
