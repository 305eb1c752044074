"""The relay's files: runs that share a folder, and code that passes through tool blocks unescaped."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent_runtime.contracts.conversation import Message, Request, ToolCall, ToolSpec
from agent_runtime.llm.providers.failures import CallError
from agent_runtime.llm.providers.relay import Relay
from agent_runtime.llm.providers.relay_format import page, read_reply
from agent_runtime.llm.settings import Provider

TEXT = {"type": "string"}
PROPERTIES = {"old": TEXT, "new": {"anyOf": [TEXT, {"type": "null"}]}, "count": {"type": "integer"}}
EDIT = ToolSpec(name="edit", description="Edits.", parameters={"properties": PROPERTIES})
ASK = Request(step="ab.write.1.1.0", system="Be brief.", messages=(Message(role="user", text="Go"),), tools=(EDIT,))
CODE = '    #define SAY(x) \\\n\tprintf("%s\\n", x)\n\n```\n```tool edit\n```\nstd::vector<new> a; // </old> "é"'


def calls_in(text):
    return [(call.name, json.loads(call.arguments)) for call in read_reply(text, ASK).tool_calls]


def after(request, reply, *results):
    answers = [Message(role="tool", text=t, answers=c.id) for c, t in zip(reply.tool_calls, results, strict=True)]
    return request.model_copy(update={"messages": (*request.messages, reply.message(), *answers)})


@pytest.fixture
def relay(tmp_path, monkeypatch):
    monkeypatch.setattr("agent_runtime.llm.providers.relay.SETTLE_S", 0.01)
    client = Relay("relay", Provider(protocol="relay", folder=str(tmp_path)))
    return lambda request, timeout_s=60: client.complete(request, "relay", timeout_s, lambda _: None)


def test_a_reply_holds_several_calls_with_code_as_it_is():
    text = (
        f"First.\n```tool edit\n<old>\n{CODE}\n</old>\n<new>\n</new>\n<count>2</count>\n```\n"
        '```tool build\n```\n```tool check```\n```tool edit\n{"old": "a\\nb"}\n```\n```tool edit\n<new>12</new>'
    )
    assert calls_in(text) == [
        ("edit", {"old": CODE, "new": "", "count": 2}),
        ("build", {}),
        ("check", {}),
        ("edit", {"old": "a\nb"}),
        ("edit", {"new": "12"}),
    ]
    assert read_reply(text, ASK).text == "First."


@pytest.mark.parametrize("value", [CODE, "", "\n", " a\n\n", "7", "</old>\n<new>", "x</old>\n```", None])
def test_an_earlier_call_is_shown_so_that_it_reads_back_the_same(value):
    arguments = {"old": value, "count": 3}
    call = ToolCall(id="1", name="edit", arguments=json.dumps(arguments))
    request = ASK.model_copy(update={"messages": (Message(role="assistant", tool_calls=(call,)),)})
    shown = page(request, "reply.md").partition("# You")[2]
    assert calls_in(shown) == [("edit", arguments)]
    assert value != CODE or f"<old>\n{CODE}\n</old>" in shown


@pytest.mark.parametrize("body", ["<old>\na", "<old>a</old>\n<old>b</old>", "int x;"])
def test_the_writer_of_a_block_that_cannot_be_read_is_told(body):
    reply = read_reply(f"```tool edit\n{body}\n```", ASK)
    assert reply.tool_calls[0].arguments == body
    assert "holds neither" in page(after(ASK, reply, "Error"), "reply.md")


def test_each_turn_only_adds_to_the_last():
    second = after(ASK, read_reply(f"```tool edit\n<old>\n{CODE}\n</old>\n```", ASK), "Done.")
    pages = [page(request, f"{k}.reply.md").partition("\n")[2] for k, request in enumerate((ASK, second))]
    assert pages[1].startswith(pages[0])
    assert pages[1].endswith("# Tool result\n\nDone.\n")


def test_two_runs_of_one_problem_each_get_their_own_reply(relay, tmp_path):
    runs = ("first", "second")
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(relay, ASK.model_copy(update={"run": run})) for run in runs]
        while len(list(tmp_path.glob("*.request.md"))) < 2 and not any(reply.done() for reply in replies):
            time.sleep(0.01)
        for run in runs:
            (tmp_path / f"{run}.{ASK.step}.reply.md").write_text(f"For the {run}.")
    assert [reply.result().text for reply in replies] == ["For the first.", "For the second."]


def test_a_resumed_step_takes_the_waiting_reply_though_its_timings_differ(relay, tmp_path):
    def having_seen(result):
        return after(ASK.model_copy(update={"run": "r"}), read_reply("```tool time\n```", ASK), result)

    with pytest.raises(CallError, match="nobody wrote"):
        relay(having_seen("It takes 9.8 ms."), 0)
    (tmp_path / f"r.{ASK.step}.reply.md").write_text("Good.")
    assert relay(having_seen("It takes 10.25 ms.")).text == "Good."
    with pytest.raises(CallError, match="nobody wrote"):
        relay(having_seen("It crashed."), 0)
    assert [old.read_text() for old in tmp_path.glob("*.old.md")] == ["Good."]
