"""`fusewright mcp`, driven by the official client."""

import asyncio
import json
import os
import signal
import subprocess
import sys

import pytest

from fusewright.mcp.tools import CALLERS_META, Toolset
from orchestrator.fleet.local_stack import free_port
from tests.integration.test_optimize import SLOW_IN_EAGER
from tests.support.paths import ROOT
from tests.support.searching import remember_jobs
from tests.support.servers import eventually

pytestmark = [pytest.mark.stack, pytest.mark.needs("mcp")]
COMMAND = [sys.executable, "-m", "fusewright", "mcp"]


def session(server, work):
    from mcp import Client

    async def run():
        async with Client(server) as client:
            return await work(client)

    return asyncio.run(run())


def stdio(home, *flags, **variables):
    from mcp import StdioServerParameters

    environment = {name: value for name, value in os.environ.items() if name != "FUSEWRIGHT_URL"}
    environment |= {"FUSEWRIGHT_HOME": str(home), **variables}
    return StdioServerParameters(command=COMMAND[0], args=[*COMMAND[1:], *flags], env=environment)


def in_process(*allowed):
    from fusewright.mcp.server import server_of

    return server_of(Toolset({"read", *allowed}))


async def optimise_and_verify(client):
    news = []

    async def hear(count, total, message):
        news.append(message)

    order = {"source": SLOW_IN_EAGER, "dsl": "cpp", "airgap": True}
    made = (await client.call_tool("optimize", order, progress_callback=hear)).structured_content["payload"]
    assert made["outcome"] == "kernel" and any("kernel-gen" in line or "accepted" in line for line in news)
    saved = await client.call_tool("download", {"run_id": made["run_id"], "name": "kernel.py"})
    assert saved.structured_content["text"] == made["kernel"]
    for text, finding in ((SLOW_IN_EAGER, "correct"), (SLOW_IN_EAGER.replace("+ k", "- k"), "rejected")):
        judged = await client.call_tool(
            "verify", {"problem": text, "kernel": made["kernel"], "timing": False, "dsl": "cpp"}
        )
        assert (judged.is_error, json.loads(judged.content[0].text)["payload"]["finding"]) == (False, finding)
    planned = await client.call_tool("planner", {"request": {"problem": {"source": SLOW_IN_EAGER, "dsl": "cpp"}}})
    assert planned.structured_content["payload"]["worthwhile"]
    run = (await client.call_tool("view_run", {"run_id": made["run_id"]})).structured_content
    assert (run["kernel"], run["summary"]["state"]) == (made["kernel"], "kernel")
    assert "a kernel-gen" in (await client.call_tool("kernel_gen", {"message": "hello"})).content[0].text
    broken = await client.call_tool("optimize", {"source": "def ("})
    assert broken.is_error and "syntax error" in broken.content[0].text
    return await client.call_tool("status", {})


def test_with_no_stack_it_optimises_and_verifies_over_stdio(tmp_path):
    (tmp_path / "stack-link").write_text(f"http://127.0.0.1:{free_port()}/#token=of-a-stack-that-died")
    status = session(stdio(tmp_path, "--allow-run"), optimise_and_verify)
    assert status.is_error and "needs a running stack" in status.content[0].text


def test_with_a_stack_it_does_so_over_http_behind_its_own_token(api, runner, monkeypatch):
    import httpx2
    from mcp.client.streamable_http import streamable_http_client

    remember_jobs(runner, monkeypatch)
    api.staff()
    with subprocess.Popen(
        [*COMMAND, "--http", "--port", "0", "--allow-run", "--json"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            said = json.loads("".join(iter(server.stdout.readline, "}\n")) + "}")
            right = {"Authorization": f"Bearer {said['token']}"}
            for headers, code in (
                ({"Authorization": f"Bearer {api.token}"}, 401),
                (right | {"Origin": "http://a.test"}, 403),
            ):
                assert httpx2.post(said["url"], headers=headers, trust_env=False, timeout=60).status_code == code
            http = httpx2.AsyncClient(headers=right, trust_env=False, timeout=200)
            status = session(streamable_http_client(said["url"], http_client=http), optimise_and_verify)
        finally:
            server.terminate()
    assert (status.is_error, api.client.list_runs().total) == (False, 2)


@pytest.mark.parametrize(
    ("allowed", "offered"),
    [((), set()), (("write",), {"stop_agent"}), (("run",), {"optimize", "verifier", "decide_approval"})],
)
def test_only_reading_is_on_by_default(api, allowed, offered):
    async def work(client):
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert set(tools) & {"stop_agent", "optimize", "verifier", "decide_approval"} == offered
        assert allowed or all(tool.annotations.read_only_hint for tool in tools.values())
        return await client.call_tool("optimize", {"source": "x", "wait_s": 0})

    answer = session(in_process(*allowed), work)
    assert (answer.is_error, "--allow-run" in answer.content[0].text, api.client.list_runs().total) == (
        ("run" not in allowed,) * 2 + (int("run" in allowed),)
    )


CALLS_BY_AGENTS = [
    (["planner"], "planner", {"message": "hi"}, True),
    (["designer"], "optimize", {"source": "x", "wait_s": 0}, True),
    (["verifier"], "verify", {"problem": "x", "kernel": "x", "wait_s": 0}, True),
    (["verifier"], "send_message", {"name": "t-verifier-1", "wait_s": 0}, True),
    (
        ["designer"],
        "send_message",
        {"name": "planner", "payload_type": "optimize", "payload": {"source": "x"}},
        True,
    ),
    (["a", "b", "c", "d"], "send_message", {"name": "planner", "wait_s": 0}, True),
    (["planner"], "send_message", {"name": "designer", "wait_s": 0}, False),
    (["t-verifier-1"], "verifier", {"message": "hi"}, True),
    (["kernel_gen"], "kernel_gen", {"message": "hi"}, True),
    (["verifier"], "send_message", {"name": "planner", "payload": {"message": "confirm a"}}, True),
    (["reviewer"], "decide_approval", {"approval_id": "a", "approve": True}, True),
    (["planner"], "status", {}, False),
]


@pytest.mark.parametrize("way", ["environment", "meta"])
def test_an_agent_cannot_reach_itself(api, monkeypatch, way):
    async def work(client):
        for callers, tool, arguments, is_refused in CALLS_BY_AGENTS:
            monkeypatch.setenv("FUSEWRIGHT_CALLERS", ",".join(callers) if way == "environment" else "")
            answer = await client.call_tool(tool, arguments, meta={CALLERS_META: callers} if way == "meta" else None)
            told = answer.is_error, "refused: this call" in answer.content[0].text
            assert told == (is_refused, is_refused), (callers, tool)

    api.client.create_deployment("verifier", team="t")
    session(in_process("run"), work)


@pytest.mark.parametrize("key", [None, "mine"])
def test_a_call_that_the_client_gives_up_is_cancelled_unless_it_has_a_key(api, key):
    async def work(client):
        call = asyncio.ensure_future(client.call_tool("optimize", {"source": "x", "idempotency_key": key}))
        await asyncio.to_thread(eventually, lambda: api.client.list_runs().total)
        call.cancel()

    session(in_process("run"), work)  # It returns once the server's thread has seen the cancellation.
    assert api.client.list_runs().items[0].state == ("running" if key else "cancelled")


def test_every_tools_error_is_readable_and_fits_its_output_schema(tmp_path, monkeypatch):
    """Some clients check the structured content of an error too, so the test does."""
    import jsonschema

    monkeypatch.setenv("FUSEWRIGHT_HOME", str(tmp_path))
    monkeypatch.delenv("FUSEWRIGHT_URL", raising=False)

    async def work(client):
        tools = (await client.list_tools()).tools
        assert sum(bool(tool.output_schema) for tool in tools) >= 5
        for tool in tools:
            answer = await client.call_tool(tool.name, {"files": 3, "misspelt": 1})
            assert answer.is_error and json.loads(answer.content[0].text)["error"]["message"], tool.name
            if tool.output_schema and answer.structured_content is not None:
                jsonschema.validate(answer.structured_content, tool.output_schema)

    session(in_process("run", "write"), work)


def test_ctrl_c_ends_the_server_though_its_input_stays_open():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "--local"], text=True, **pipes) as server:
        print('{"jsonrpc": "2.0", "id": 1, "method": "ping"}', file=server.stdin, flush=True)
        assert json.loads(server.stdout.readline())["id"] == 1
        server.send_signal(signal.SIGINT)
        assert (server.wait(60), "Traceback" in server.stderr.read()) == (130, False)


def test_verify_checks_gradients_only_if_it_is_asked_to():
    kernels = ROOT / "tests/data/kernels/training"
    files = {"problem": "problems/rms_norm.py", "kernel": "missing_term.py"}
    arguments = {part: (kernels / name).read_text() for part, name in files.items()} | {"timing": False, "dsl": "cpp"}

    async def work(client):
        answers = [await client.call_tool("verify", arguments | {"backward": asked}) for asked in (False, True)]
        return [answer.structured_content["payload"]["finding"] for answer in answers]

    assert session(in_process("read", "run"), work) == ["correct", "rejected"]
