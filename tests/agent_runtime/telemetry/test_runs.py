"""A run is one trace, in one process or over the bus, however often it is taken up again."""

import contextvars
import dataclasses
import json

import pytest

from agent_runtime.builtin import AGENTS
from agent_runtime.bus import keys
from agent_runtime.bus.spans import RedisSink
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.core.loop.readiness import ready_llms
from agent_runtime.errors import LeaseLost
from agent_runtime.telemetry.settings import Policy
from orchestrator.span_relay import SpanRelay
from tests.support.model_server import Fail
from tests.support.searching import RUNNING_MAX, by_sleeps, remember_jobs, team
from tests.support.servers import staff
from tests.support.timings import script_timing

pytestmark = pytest.mark.needs("anthropic", "autogen_agentchat", "jinja2", "grpc")
TRACE, SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture
def search(collector, models, runner, monkeypatch):
    remember_jobs(runner, monkeypatch, repeats_too=True)
    script_timing(runner, monkeypatch, by_sleeps)
    monkeypatch.setenv("FUSEWRIGHT_LADDER", "anthropic")
    monkeypatch.setenv("FUSEWRIGHT_ATTEMPTS", "1")
    team(models)


@pytest.fixture
def optimize(search, cli, tmp_path):
    (tmp_path / "p.py").write_text(RUNNING_MAX)
    return lambda *flags: cli("optimize", "p.py", "--out", "o", "--dsl", "cpp", "--json", *flags)


def check_whole(collector, root, receipt):
    tree, calls = collector.tree(root), collector.named("chat")
    assert len(tree) == len(collector.spans)
    assert tree[:2] == ["invoke_workflow optimize", "  invoke_agent planner"]
    assert {"  invoke_agent kernel-gen", "    execute_tool verify", f"    {calls[0].name}"} <= set(tree)
    tokens = sum(span.attributes[f"gen_ai.usage.{way}_tokens"] for span in calls for way in ("input", "output"))
    assert tokens == receipt["cost"]["tokens"] == root.attributes["fusewright.run.tokens"]
    assert sum(span.attributes["fusewright.cost_usd"] for span in calls) == pytest.approx(receipt["cost"]["usd"], 1e-2)
    assert (root.attributes["fusewright.run.id"], root.error) == (receipt["run_id"], None)
    assert b"cummax" not in collector.bytes and b"running_max" not in collector.bytes


def test_a_run_that_was_killed_goes_on_in_the_spans_that_it_had_begun(collector, optimize, cli, runner):
    def die(job):
        raise LeaseLost  # Like a kill, it ends no span.

    with pytest.MonkeyPatch.context() as patch, pytest.raises(LeaseLost):
        patch.setattr(runner, "verify", die)
        optimize()
    receipt = cli("resume", "--json").json
    check_whole(collector, collector.wait_for("invoke_workflow"), receipt)


def test_a_run_that_failed_is_resumed_below_its_first_span(collector, optimize, cli, models):
    team(models, write=[Fail(401, {"message": "invalid key"})])
    assert optimize().code == 3
    team(models)
    assert cli("resume", "--json").code == 0
    second, first = collector.wait_for("invoke_workflow", 2), collector.wait_for("invoke_workflow")
    assert (first.error, first.parent, second.error, second.parent) == ("ProviderError", "", None, first.id)
    assert {span.trace for span in collector.spans} == {first.trace}
    assert "  invoke_agent kernel-gen" in collector.tree(second)


def test_an_airgapped_run_connects_to_no_collector_even_when_resumed(collector, optimize, cli, monkeypatch, caplog):
    started = []
    monkeypatch.setattr("agent_runtime.telemetry.exporting.Exporter.__init__", lambda *given: started.append(given))
    optimize("--airgap")
    assert cli("resume", "o", "--json").code != 2
    assert (started, collector.requests, caplog.text.count("air-gapped")) == ([], [], 1)


@pytest.mark.stack
def test_a_run_on_the_bus_is_one_trace_though_a_step_is_delivered_twice(collector, search, bus, runner, monkeypatch):
    monkeypatch.setattr(runner.sandbox, "heartbeat", runner.sandbox.heartbeat)
    planner, plans = AGENTS["planner"], []

    def lost_once(context, request):
        plans.append(planner.rules(context, request))
        if len(plans) == 1:
            raise LeaseLost
        return plans[-1]

    relay = SpanRelay(bus.connect("orchestrator"))
    bus._thread(relay, relay.stop)
    monkeypatch.delenv("OTEL_EXPORTER_OTLP_ENDPOINT")  # Only the orchestrator needs it.
    staff(bus, runner, ready_llms(), planner=dataclasses.replace(planner, rules=lost_once))
    order = {"payload_type": "optimize", "payload": {"source": RUNNING_MAX, "dsl": "cpp"}}
    result = bus.result(bus.publish("planner", order | {"traceparent": f"00-{TRACE}-{SPAN}-01"}))
    root = collector.wait_for("invoke_workflow")
    check_whole(collector, root, result["payload"]["receipt"])
    assert (root.trace, root.parent, len(plans)) == (TRACE, SPAN, 2)
    assert [span.attributes["fusewright.task"] for span in collector.named("invoke_agent")].count("plan") == 1
    assert bus.admin.keys("fw:trace:#*") == [keys.SPAN_POLICY]


def test_a_step_whose_worker_never_returns_ends_with_its_run_and_only_once(bus):
    orchestrator, agent = RedisSink(bus.connect("orchestrator")), RedisSink(bus.connect("agent"))
    message = Envelope(trace_id="t", sender="user", recipient="planner", payload_type="optimize", payload={})
    assert agent.scope_of(message).sink is None and "traceparent" not in json.loads(message.model_dump_json())
    orchestrator.want(Policy())
    with orchestrator.scope_of(message).span("run", "run", {}) as run:
        step = agent.scope_of(message.model_copy(update={"id": "step", "traceparent": run.traceparent}))
        work, its_thread = step.span("step", "step", {}), contextvars.copy_context()
        its_thread.run(work.__enter__)
    its_thread.run(work.__exit__, None, None, None)
    sent = [(span.name, span.parent_id, span.error_type) for span in orchestrator.take(9)]
    assert sent == [("step", run.span_id, "abandoned"), ("run", None, None)]
