"""The spans of agents in this process, as a collector receives them."""

import json
import subprocess
import sys

import pytest

from agent_runtime.telemetry import local
from agent_runtime.telemetry.settings import CONTENT, named_collector
from fusewright import Agent, FusewrightError, Registry
from gpu_runner.sandbox.environment import child_environment
from tests.support.collector import grpc_collector
from tests.support.model_server import CACHED, FRESH, WRITTEN, Fail, Say
from tests.support.own_agents import script

pytestmark = pytest.mark.needs("anthropic", "autogen_agentchat", "grpc")
TRACE, SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def look_up(word: str) -> str:
    """Looks a word up."""
    if word == "missing":
        raise KeyError("private-cause")
    return "private-result first-secret"


def echo():
    return Agent("echo", handler=lambda context, message: message)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname in ("WARNING", "ERROR")]


@pytest.fixture
def conversation(collector, models, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_LADDER", "anthropic")
    calls = (("look_up", '{"word": "private-word"}'), ("look_up", '{"word": "missing"}'), ("invented", "{}"))
    models.script += [Fail(429, {"message": "private-complaint"}, "0.001"), Say(calls=calls), Say("private-reply")]

    def hold():
        result = Agent("reader", role="private-role", tools=[look_up]).run("private-question", session="s1")
        return result, collector.wait_for("invoke_agent reader")

    return hold


def test_a_conversation_is_one_trace_with_usage_and_errors_and_no_content(collector, conversation, models):
    result, root = conversation()
    failed, calling, last = collector.named("chat")
    chat, tools = f"  {last.name}", ["  execute_tool look_up"] * 2 + ["  execute_tool invented"]
    assert (root.parent, collector.tree(root)) == ("", ["invoke_agent reader", chat, chat, *tools, chat])
    assert last.is_client and last.name == f"chat {models.seen[-1]['model']}"
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "anthropic",
        "gen_ai.request.model": models.seen[-1]["model"],
        "gen_ai.request.max_tokens": models.seen[-1]["max_tokens"],
        "gen_ai.usage.input_tokens": FRESH + CACHED,
        "gen_ai.usage.cache_read.input_tokens": CACHED,
        "gen_ai.usage.output_tokens": WRITTEN,
        "gen_ai.response.finish_reasons": ["stop"],
        "gen_ai.agent.name": "reader",
        "gen_ai.conversation.id": "s1",
        "server.address": "127.0.0.1",
    }
    assert {name: last.attributes[name] for name in expected} == expected
    assert calling.attributes["gen_ai.response.finish_reasons"] == ["tool_call"]
    assert (failed.attributes["error.type"], last.error, root.error) == ("rate limit", None, None)
    assert [span.error for span in collector.named("execute_tool")] == [None, "ToolError", "InputError"]
    cost = sum(span.attributes.get("fusewright.cost_usd", 0) for span in collector.spans)
    assert cost == pytest.approx(result.usd, abs=1e-6) and cost > 0
    assert root.resource["service.name"] == "fusewright"
    assert b"private" not in collector.bytes and b"secret" not in collector.bytes


def test_content_is_sent_on_request_but_never_a_key(collector, conversation, monkeypatch):
    monkeypatch.setenv(CONTENT, "SPAN_ONLY")
    conversation()
    last, (found, missed, _) = collector.named("chat")[-1].attributes, collector.named("execute_tool")
    asked, calling, answer, *_ = json.loads(last["gen_ai.input.messages"])
    assert asked == {"role": "user", "parts": [{"type": "text", "content": "private-question"}]}
    assert calling["parts"][0]["arguments"] == {"word": "private-word"}
    assert answer["parts"][0]["response"] == found.attributes["gen_ai.tool.call.result"] == "private-result [key]"
    assert json.loads(last["gen_ai.output.messages"])[0]["parts"][0]["content"] == "private-reply"
    assert "private-role" in last["gen_ai.system_instructions"] and "private-cause" in missed.error
    assert b"first-secret" not in collector.bytes


def test_a_delegate_is_below_the_call_that_asked_it_and_the_variables_are_honoured(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"{collector.url}/own/path")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer%20abc")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "kernels")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "team=perf")
    monkeypatch.setenv("TRACEPARENT", f"00-{TRACE}-{SPAN}-01")
    registry = Registry()
    registry.create("failing", handler=lambda context, message: 1 / 0)
    lead = registry.create("lead", delegates=["failing"], handler=lambda context, _: context.delegate("failing", "x"))
    with pytest.raises(FusewrightError):
        lead.run("go")
    root = collector.wait_for("invoke_agent lead")
    assert collector.tree(root) == [
        "invoke_agent lead",
        "  execute_tool send_agent_message",
        "    invoke_agent failing",
    ]
    assert (root.trace, root.parent, all(span.error for span in collector.spans)) == (TRACE, SPAN, True)
    assert (root.resource["service.name"], root.resource["team"]) == ("kernels", "perf")
    assert {(path, headers["authorization"]) for path, headers in collector.requests} == {("/own/path", "Bearer abc")}


def test_a_call_that_is_read_back_from_the_journal_gets_no_second_span(collector, bus):
    registry = Registry(redis_url=bus.urls["agent"])
    card = {"tools": [look_up], "scopes": ["read", "write"]}
    agent = registry.create("reader", handler=lambda context, word: context.call_tool("look_up", word=word), **card)
    assert agent.run("word", id="same").message == agent.run("word", id="same").message
    first, second = (collector.tree(collector.wait_for("invoke_agent", count)) for count in (1, 2))
    assert (first, second) == (["invoke_agent reader", "  execute_tool look_up"], ["invoke_agent reader"])


def test_a_sandboxed_child_does_not_get_the_collectors_headers(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=hidden-value")
    assert "hidden-value" not in str(child_environment())


def test_spans_go_over_grpc(collector, monkeypatch):
    with grpc_collector() as other:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", other.url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=abc")
        echo().run("hello")
        assert other.wait_for("invoke_agent echo").attributes["gen_ai.agent.name"] == "echo"
        assert other.requests[0][1]["x-team"] == "abc"


@pytest.mark.parametrize(
    ("variable", "value", "warning"),
    [
        ("OTEL_SDK_DISABLED", "TRUE", None),
        ("OTEL_TRACES_EXPORTER", "none", None),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", " ", None),
        ("OTEL_TRACES_SAMPLER", "always_off", None),
        ("TRACEPARENT", f"00-{TRACE}-{SPAN}-00", None),
        ("OTEL_TRACES_EXPORTER", "zipkin", "OTEL_TRACES_EXPORTER is zipkin"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json", "use http/protobuf or grpc"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "127.0.0.1:1", "OTEL_EXPORTER_OTLP_ENDPOINT is not a URL"),
    ],
)
def test_a_variable_can_turn_spans_off_and_a_bad_one_is_named_once(collector, caplog, variable, value, warning):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(variable, value)
        assert [echo().run("hello").message for _ in range(2)] == ["hello"] * 2
    Agent("last", handler=lambda context, message: message).run("hello")
    assert [collector.wait_for("invoke_agent last")] == collector.spans
    assert [warning in text for text in warnings(caplog)] == ([True] if warning else [])


def test_the_port_of_grpc_implies_it(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:4317")
    assert named_collector()[:2] == ("http://127.0.0.1:4317", "grpc")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:4318/")
    assert named_collector()[:2] == ("http://127.0.0.1:4318/v1/traces", "http/protobuf")


def test_a_collector_that_refuses_is_reported_once_and_no_header_is_shown(collector, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "Bearer hidden-value")
    collector.status = 401
    for _ in range(2):
        assert echo().run("hello").message == "hello"
        local.running_exporter().flush()
    malformed, refused = warnings(caplog)
    assert "NAME=VALUE" in malformed and collector.url in refused and "401" in refused
    assert "hidden-value" not in caplog.text


def test_a_collector_that_never_answers_holds_up_neither_the_work_nor_the_exit(collector, monkeypatch, caplog):
    monkeypatch.setattr("agent_runtime.telemetry.exporting.FLUSH_S", 0.01)
    collector.answering.clear()
    assert echo().run("hello").message == "hello"
    local.running_exporter().flush()
    assert ["no answer within" in text for text in warnings(caplog)] == [True]
    collector.answering.set()
    collector.wait_for("invoke_agent echo")


def test_a_missing_package_is_named_with_its_extra(collector, monkeypatch, caplog):
    monkeypatch.delitem(sys.modules, "agent_runtime.telemetry.exporting", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    assert echo().run("hello").message == "hello"
    assert ["[telemetry] extra" in text for text in warnings(caplog)] == [True]


def test_an_applications_own_spans_go_above_and_below_ours_and_autogen_adds_none(collector, monkeypatch):
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, own = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(own))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # `set_tracer_provider` cannot be undone.

    def query() -> str:
        """Asks a database."""
        with trace.get_tracer("app").start_as_current_span("query"):
            return "rows"

    with trace.get_tracer("app").start_as_current_span("request"):
        Agent("reader", tools=[query], model=script(("query", {}), "Done.")).run("go")
    root, (inner, outer) = collector.wait_for("invoke_agent reader"), own.get_finished_spans()
    assert (int(root.trace, 16), int(root.parent, 16)) == (outer.context.trace_id, outer.context.span_id)
    assert inner.parent.span_id == int(collector.named("execute_tool query")[0].id, 16)
    assert trace.get_tracer_provider() is provider


def test_a_script_imports_the_exporter_only_for_a_collector_and_sends_before_it_exits(collector):
    code = """if True:
        import os, sys
        from fusewright import Agent
        url, agent = os.environ.pop("OTEL_EXPORTER_OTLP_ENDPOINT"), Agent("echo", handler=lambda context, text: text)
        agent.run("unseen")
        assert not [name for name in sys.modules if name.startswith(("opentelemetry.sdk.trace", "opentelemetry.exp"))]
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = url
        agent.run("seen")
    """
    subprocess.run([sys.executable, "-c", code], check=True)
    assert collector.tree(collector.wait_for("invoke_agent")) == [span.name for span in collector.spans]
