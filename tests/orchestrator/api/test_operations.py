"""The operations over HTTP, the Python client and the command line."""

import inspect
import json
import re
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

import fusewright
from agent_runtime.analysis.agents.analysts import ANALYSTS
from agent_runtime.builtin import AGENTS
from agent_runtime.bus.approvals import Approval, Approvals
from agent_runtime.bus.connection import BusError
from agent_runtime.bus.producer import Producer
from agent_runtime.contracts.messages import Limits, Optimize
from agent_runtime.contracts.steps import VerifyRequest
from agent_runtime.core.loop.readiness import ready_llms
from fusewright.cli.dispatching import parser
from fusewright.mcp.tools import every_tool
from orchestrator.api.operations import OPERATIONS
from orchestrator.views import listing
from tests.integration.surface import subcommands
from tests.support.generating import problem
from tests.support.model_server import Say
from tests.support.searching import RUNNING_MAX, WRONG, block, remember_jobs, skip_timing, team
from tests.support.servers import eventually

pytestmark = pytest.mark.stack
GEMM = problem("a: return a @ a", "torch.randn(8, 8)")
NOT_OPERATIONS = {"/healthz", "/metrics", "/api/events/stream"}


def test_http_the_client_the_cli_and_mcp_offer_the_same_operations_with_the_same_arguments(api):
    schema = api.http.get("/openapi.json").json()

    def fields(route):
        body = route.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
        body = schema["components"]["schemas"][body["$ref"].rpartition("/")[2]] if "$ref" in body else body
        return {p["name"].lower().replace("-", "_") for p in route.get("parameters", ())} | set(
            body.get("properties", ())
        )

    routes = [
        route for path, methods in schema["paths"].items() if path not in NOT_OPERATIONS for route in methods.values()
    ]
    methods = {name: getattr(api.client, name) for name in vars(fusewright.Client) if name[0] != "_" and name != "wait"}
    commands = subcommands(subcommands(parser())["api"])
    surfaces = {
        "http": {route["operationId"]: fields(route) for route in routes},
        "client": {name: set(inspect.signature(method).parameters) for name, method in methods.items()},
        "cli": {
            name.replace("-", "_"): {a.dest.partition(".")[2] for a in command._actions if "." in a.dest}
            for name, command in commands.items()
        },
        "mcp": {
            t.name: set(t.schema["properties"])
            for t in every_tool()
            if t.name.replace("_", "-") not in (*AGENTS, *ANALYSTS)
        },
    }
    wanted = {name: set(operation.takes.model_fields) for name, operation in OPERATIONS.items()}
    assert surfaces == dict.fromkeys(surfaces, wanted)
    assert all(method.__name__ == name for name, method in methods.items())


def test_a_submission_is_listed_at_once_and_its_key_keeps_it_from_repeating(api, cli, tmp_path):
    first, again = (api.client.optimize(GEMM, dsl="cpp", idempotency_key="build 7/ü") for _ in range(2))
    assert (first, api.client.get_run(first.id).summary.detail) == (again, "waiting for its turn")
    with pytest.raises(fusewright.InputError, match="already used for a different message"):
        api.client.optimize(GEMM + "\n", idempotency_key="build 7/ü")
    with pytest.raises(TimeoutError):
        api.client.wait(first, timeout_s=0.01)
    assert api.http.get(f"/api/runs/{first.id}/files/kernel.py").status_code == 404
    api.staff()
    result = api.client.wait(first).payload
    assert (api.client.list_runs().total, api.client.download(first.id, "kernel.py").text) == (1, result["kernel"])
    assert cli("api", "download", first.id, "kernel.py").out == result["kernel"]
    page = api.http.get(f"/api/runs/{first.id}/files/report.html")
    assert page.headers["content-type"].startswith("text/plain") and "attachment" in page.headers["content-disposition"]
    assert [event.text for event in api.client.list_events().items] == [
        "problem.py: unchanged",
        "problem.py was submitted",
    ]

    (tmp_path / "p.py").write_bytes(b"\xef\xbb\xbf" + GEMM.replace("\n", "\r\n").encode())
    (tmp_path / "k.py").write_text(GEMM.replace("class Model", "class ModelNew").replace("a @ a", "a @ a.T"))
    done = cli(
        "api", "verify", "--problem", "@p.py", "--kernel", "@k.py", "--no-timing", "--dsl", "cpp", "--wait-s", 60
    )
    (verdict,) = api.client.list_verdicts().items
    assert (done.code, verdict.state, verdict.detail) == (1, "rejected", done.json["payload"]["diagnosis"])


def test_lists_are_paged(api):
    ids = [api.client.optimize(GEMM).id for _ in range(5)]
    pages = [api.client.list_runs(offset=offset, limit=2) for offset in (0, 2, 4, 6)]
    assert ([run.id for page in pages for run in page.items], pages[3].total) == (ids[::-1], 5)
    for name, operation in OPERATIONS.items():
        assert not name.startswith("list_") or {"offset", "limit"} <= set(operation.parameters)


def test_a_deployment_is_edited_in_part(api):
    api.client.create_deployment("verifier", team="t", concurrency=3)
    edited = api.client.edit_deployment("t-verifier", replicas=2, limits={"memory": "64MB"})
    assert (edited.concurrency, edited.replicas.max, edited.limits.memory) == (3, 2, 64_000_000)
    assert api.client.edit_deployment("t-verifier", limits={"pids": 99}).limits.memory == 64_000_000
    assert api.client.edit_deployment("t-verifier", limits={"memory": None}).limits.model_dump(exclude_none=True) == {
        "pids": 99
    }
    assert [agent.id for agent in api.client.list_agents().items] == ["t-verifier-1", "t-verifier-2"]
    with pytest.raises(fusewright.InputError, match="concurrency"):
        api.client.edit_deployment("t-verifier", concurrency=0)


def test_host_and_origin_are_checked_even_with_the_token(api):
    for headers, status in (
        ({"Host": "rebound.test"}, 403),
        ({"Host": "localhost.rebound.test:80"}, 403),
        ({"Origin": "http://elsewhere.test"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "fusewright.test", "Origin": "https://fusewright.test"}, 200),
        ({"Host": "localhost:8470", "Origin": "http://localhost:8470"}, 200),
        ({"Host": "[::1]:8470"}, 200),
    ):
        assert {api.http.get(path, headers=headers).status_code for path in ("/api/status", "/")} == {status}, headers


def test_sizes_and_rates_have_limits(api):
    api.producer.set_limits(Limits(requests_per_minute=3))
    assert api.http.post("/api/runs", json={"source": "#" * 4_000_000}).status_code == 413
    answers = [api.http.get("/api/status") for _ in range(4)]
    assert [answer.status_code for answer in answers] == [200, 200, 200, 429]
    assert 0 < int(answers[3].headers["retry-after"]) <= 60 and api.http.get("/healthz").status_code == 200


def test_a_malformed_body_is_no_fault_of_the_servers(api):
    for path in ("/api/runs", "/api/v1/agents/planner/messages", "/api/deployments"):
        for body in ('{"source": "\\ud800", "type": "\\ud800"}', '{"source": NaN}', '{"a":' * 3000, "[]", b"\xff"):
            answer = api.http.post(f"{path}?wait_s=0", content=body, headers={"Content-Type": "application/json"})
            assert answer.status_code < 500, (path, body[:50])
            assert answer.status_code == 202 or answer.json()["error"]["message"], (path, body[:50])


def test_a_message_in_another_encoding_or_in_shell_quotes_does_not_pass_as_chat(api):
    text = '{"payload_type": "optimize", "payload": {"source": "x"}}'
    for body, cause in (
        (text.encode("utf-16"), "not UTF-8"),
        (text.encode("utf-16-be"), "not UTF-8"),
        (f"'{text}'", "single quotes"),
    ):
        answer = api.http.post("/api/v1/agents/planner/messages?wait_s=0", content=body)
        assert (answer.status_code, cause in answer.text) == (400, True), body


def test_a_bad_order_is_refused_with_its_cause(api):
    for path, body, cause in (
        ("runs", {"source": "x", "air_gap": True}, "air_gap"),
        ("runs", {"source": "x", "fit": "9" * 400 + "GB"}, "is not a size"),
        ("runs", {"source": "x", "set": {"a": json.loads("[" * 230 + "]" * 230)}}, "nested"),
        ("verdicts", {"problem": "x", "kernel": "x", "problem_filename": "p" * 301}, "problem_filename"),
    ):
        answer = api.http.post(f"/api/{path}", json=body)
        assert answer.status_code in (400, 422) and cause in answer.text, cause
    assert api.client.list_runs().total == 0


def test_a_key_means_the_same_over_http_and_in_the_client(api):
    first = api.http.post("/api/runs", json={"source": "x", "airgap": False}, headers={"Idempotency-Key": "job 1/a"})
    assert (
        first.json()["id"] == fusewright.Client(api.url, api.token + "\n").optimize("x", idempotency_key="job 1/a").id
    )


def test_the_stream_gives_status_and_resumes_after_the_last_event_seen(api):
    api.client.create_deployment("planner", name="one")
    seen = api.client.list_events().items[0].id
    api.client.stop_agent("one")
    with api.http.stream("GET", "/api/events/stream", headers={"Last-Event-ID": seen}) as stream:
        data = (json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: "))
        assert (next(data)["text"], next(data)["agents"][0]["state"]) == ("asked to stop", "stopped")
        api.client.delete_deployment("one")
        assert next(item for item in data if "text" in item)["text"] == "deleted"


def test_an_approval_is_bound_to_its_arguments_and_only_a_person_can_give_it(api, bus):
    asking = Approvals(Producer(bus.connect("agent")))
    for name, left_s in (("push", 60), ("late", -1), ("refused", 60)):
        asking.request(
            Approval(id=name, agent="a", tool="push", arguments={"to": "main"}, deadline=time.time() + left_s)
        )
    assert [approval.id for approval in api.client.list_approvals().items] == ["push", "refused"]
    with pytest.raises(BusError, match="permissions"):
        asking.decide("push", True)
    assert (api.client.decide_approval("push", True).state, api.client.decide_approval("refused", False).state) == (
        "approved",
        "denied",
    )
    assert [
        api.http.post(f"/api/approvals/{name}", json={"approve": True}).status_code
        for name in ("push", "refused", "late", "none")
    ] == [200, 409, 409, 404]
    asking.redis.set("fw:approval:push", asking.redis.get("fw:approval:push").replace("main", "release"))
    assert (asking.get("push").state, api.client.status().approvals_pending) == ("denied", 0)


@pytest.mark.needs("anthropic", "autogen_agentchat", "jinja2")
def test_an_approved_reference_is_run_and_its_search_and_cost_can_be_read(api, models, runner, monkeypatch):
    remember_jobs(runner, monkeypatch)
    skip_timing(runner, monkeypatch)
    team(models, describe=[block(RUNNING_MAX)], write=[WRONG], sketch=[Say("Scan <b>it</b>.")])
    api.client.create_deployment("planner", team="a")
    api.staff(
        ready_llms(
            {"ladder": "anthropic", "model": "m", "prices.m": {"input": 1000, "output": 1000}, "budget.usd": 1000}
        )
    )
    api.client.wait(api.client.send_message("planner", message="A running maximum"))
    (asked,) = api.client.list_approvals().items
    run_id = api.client.decide_approval(asked.id, True).started
    assert (asked.arguments, api.client.decide_approval(asked.id, True).started) == ({"source": RUNNING_MAX}, run_id)
    receipt = api.client.wait(run_id).payload["receipt"]

    view = api.client.view_run(run_id, highlight=True)
    assert [(a.id, a.parent, a.state, a.is_kept) for a in view.attempts] == [
        ("1.1", None, "rejected", False),
        ("1.2", "1.1", "correct", True),
    ]
    assert (view.ideas[0].sketch, view.attempts[0].advice) == ("Scan <b>it</b>.", "best starts at 0.")
    changed = [
        (mark, "".join(text for _, text in line).strip())
        for mark, _, line in view.listings["diff 1.2"]
        if mark in ("+", "-")
    ]
    assert changed == [("-", "float best = 0;"), ("+", "float best = -inf;")]

    eventually(lambda: api.client.list_agents().items[0].work.tokens)
    families = {family.name: family.samples for family in text_string_to_metric_families(api.http.get("/metrics").text)}
    assert sum(sample.value for sample in families["fusewright_model_cost_usd"]) == pytest.approx(
        receipt["cost"]["usd"]
    )
    assert [(s.labels["replica"], s.value) for s in families["fusewright_replica_up"]] == [("a-planner-1", 1)]


@pytest.mark.parametrize(
    "code", [RUNNING_MAX, WRONG.text, 'x = r"""\n\n#include <a>\t\n"""\n\n\ny = "unclosed', "\n\n  é\x0c\n"]
)
def test_highlighting_keeps_every_character(code):
    assert "\n".join("".join(text for _, text in line) for _, _, line in listing.rows(code)) == code.removesuffix("\n")


def test_every_example_loads(api, runner):
    from agent_runtime.contracts.problem import Problem

    examples = api.client.list_examples().items
    assert len(examples) == 3 and all(
        runner.prepare(Problem(source=file.text, dsl="cpp")).input_shapes for file in examples
    )


def test_the_guide_for_mcp_clients_names_only_tools_that_exist():
    from fusewright.mcp.server import _guide

    named = {
        name for row in re.findall(r"(?m)^\|.*\| (`.*)\|$", _guide()) for name in re.findall(r"(?:^|then )`(\w+)`", row)
    }
    assert len(named) > 6 and named <= {tool.name for tool in every_tool()}


def test_a_misspelt_query_parameter_or_field_is_refused(api):
    for path, body, cause in (
        ("/api/runs?airgap=true", {"source": "x"}, "optimize has no query parameter `airgap`"),
        ("/api/runs?wait=5", {"source": "x"}, "did you mean `wait_s`"),
        ("/api/approvals/a", {"approve": True, "reson": ""}, "reson"),
        ("/api/v1/agents/planner/messages", {"mesage": "hi"}, "did you mean `message`"),
        ("/api/v1/agents/planner/messages", {"message": "hi", "session": "s"}, "belongs inside `payload`"),
    ):
        answer = api.http.post(path, json=body)
        assert answer.is_client_error and cause in answer.json()["error"]["message"]
    assert api.producer.backlogs(["planner", "orchestrator"]) == {"planner": 0, "orchestrator": 0}


def test_send_takes_the_options_that_advice_names(api, cli, bus, tmp_path):
    (file := tmp_path / "op.py").write_text("n = 4\n")
    options = ("--problem", file, "--no-wait", "--set", "n=8", "--fit", "1MB", "--eval", "--max-autotune", "--backward")
    assert cli("send", "planner", *options, "--airgap", "--max-usd", 2, "--id", "run").code == 0
    assert cli("send", "verifier", *options, "--kernel", file, "--seed", 7, "--id", "check").code == 0
    order, request = (
        api.producer._unanswered("run").message.read(Optimize),
        api.producer._unanswered("check").message.read(VerifyRequest),
    )
    assert order.problem() == request.problem and (order.airgap, order.budget, request.seed) == (True, {"usd": 2}, 7)
    assert (order.set, order.fit, order.eval, order.max_autotune) == ({"n": "8"}, 1_000_000, True, True)
    assert order.backward and request.problem.backward
    assert "--seed needs --problem and --kernel" in cli("send", "planner", *options, "--seed", 7).err
