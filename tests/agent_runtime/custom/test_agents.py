"""Defining an agent, and its loop, handler, memory, approvals and journal, in process."""

import asyncio
import re
import threading
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel

from agent_runtime.custom.folder import listed
from agent_runtime.errors import LeaseLost, ProviderError
from fusewright import (
    Agent,
    BudgetError,
    Context,
    DeniedError,
    Evidence,
    FusewrightError,
    InputError,
    Registry,
    Result,
    ToolError,
    tool,
)
from tests.support.model_server import Fail, Say
from tests.support.own_agents import caller, script

pytestmark = pytest.mark.needs("autogen_agentchat", "pydantic_monty")
CARD = "---\ndescription: Reviews: carefully.\ntools: [read_file, git]\napprove: [git_push]\n---\nBe kind.\n"


@tool(effect="read")
def double(value: int) -> int:
    """Doubles it.

    Args:
        value: Any whole number.
    """
    return 2 * value


def counting(**options):
    @tool(**options)
    def deploy(what: str) -> str:
        deploy.made.append(what)
        return f"deployed {what}"

    deploy.made = []
    return deploy


@pytest.mark.parametrize(
    "saved",
    [
        CARD.encode(),
        b"\xef\xbb\xbf\r\n" + CARD.replace("\n", "  \r\n").encode(),
        CARD.replace("[read_file, git]", "read_file, git").replace("[git_push]", "git_push\nskills:").encode(),
    ],
)
def test_a_card_is_read_however_it_was_saved(tmp_path, saved):
    (tmp_path / "code_reviewer.md").write_bytes(saved)
    (tmp_path / "README.md").write_text("Not a card.")
    (agent,) = Registry(tmp_path).list()
    card = agent.card
    assert (card.name, card.description, card.role) == ("code_reviewer", "Reviews: carefully.", "Be kind.")
    assert (card.scopes, card.approve, len(card.tools)) == (("read", "write", "external"), ("git_push",), 13)


@pytest.mark.parametrize(
    ("name", "saved", "cause"),
    [
        ("a.md", CARD.encode("utf-16"), "is not UTF-8"),
        ("a.py", "import fusewright".encode("utf-16"), "is not UTF-8"),
        ("a.md", CARD.replace(" [read_file, git]", "\n\t- read_file").encode(), "does not allow a tab"),
    ],
)
def test_another_encoding_or_a_tab_is_refused_with_the_remedy(tmp_path, name, saved, cause):
    (tmp_path / name).write_bytes(saved)
    assert cause in listed(tmp_path).faults[name]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("tool: [files]", "tool: Extra inputs are not permitted; did you mean `tools`?"),
        ("tools: [git_psuh]", "tools: there is no tool `git_psuh`; did you mean `git_push`?"),
        ("tools: [git]\napprove: [git_psuh]", "approve: `git_psuh` is not one of its tools"),
        ("approve: [a]\napprove: []", "line 4: the front matter is not YAML: `approve` is given twice"),
        ("tools: [git_push]\nscopes: [read]", "scopes: `git_push` needs the `external` scope"),
        ("tools: [http]", "http.allow:"),
        ("tools: [http]\nhttp: {allow: [example.com/docs]}", "http: 'example.com/docs' is not a host"),
        ("tools: [web_search]", "search:"),
        ("limits: {turns: 0}", "limits.turns:"),
        ("skills: [missing.md]", "skills: there is no skill at"),
        ("mcp: {docs: {}}", "mcp.docs: give either"),
        ("name: Kernel_Gen", "name: Kernel_Gen is kept"),
        ("name: two words", "name: 'two words' is not a name"),
    ],
)
def test_a_bad_card_names_the_file_and_the_field(tmp_path, line, cause):
    (tmp_path / "a.md").write_text(f"---\ndescription: d\n{line}\n---\n")
    with pytest.raises(InputError, match=rf"a\.md.*{re.escape(cause)}"):
        Registry(tmp_path)


def test_wildcards_and_commands_are_read_as_people_type_them(tmp_path):
    lines = "delegates: *\nhttp:\n  allow: [*.example.com, *.example.org]\nmcp: {s: {command: run 'a b', env: A}}"
    (tmp_path / "a.md").write_text(f"---\ndescription: d\n{lines}\n---\n")
    card = Registry(tmp_path)["a"].card
    assert (card.may_delegate_to("b"), card.http.allow) == (True, ("*.example.com", "*.example.org"))
    assert (card.mcp["s"].command, card.mcp["s"].args, card.mcp["s"].env) == ("run", ("a b",), {"A": None})


def test_a_python_file_takes_over_its_card_and_a_fault_in_it_names_the_line(tmp_path):
    (tmp_path / "a.md").write_text("---\ndescription: d\ntools: [twice]\n---\n")
    (tmp_path / "_sums.py").write_text("def twice(n: int): return 2 * n")
    source = "import fusewright\nfrom _sums import twice\nx = fusewright.Agent.from_card('a.md', tools=[twice])\n"
    (tmp_path / "b.py").write_text(source)
    assert [(agent.name, agent.card.tools) for agent in Registry(tmp_path).list()] == [("a", ("twice",))]
    (tmp_path / "b.py").write_text(source + "1 / 0\n")
    with pytest.raises(InputError, match=r"b\.py, line 4: ZeroDivisionError"):
        Registry(tmp_path)


def test_a_registry_creates_lists_by_scope_and_unregisters():
    registry = Registry()
    registry.create("reader", tools=["git"], scopes=["read"], capabilities=["reviews"])
    registry.create("writer").add_tool(counting())
    assert registry["reader"].card.tools == ("git_status", "git_diff", "git_log")
    assert [[a.name for a in registry.list(s)] for s in ("read", "write", "external")] == [
        ["reader", "writer"],
        ["writer"],
        [],
    ]
    assert [agent.name for agent in registry.list(capability="review")] == ["reader"]
    with pytest.raises(InputError, match="already an agent"):
        registry.create("reader")
    registry.unregister("reader")
    assert "reader" not in registry


def test_a_tools_schema_comes_from_its_signature_and_its_docstring():
    class Box(BaseModel):
        width: int

    async def pack(context: Context, box: Box, json: Literal["a", "b"] = "a") -> dict:
        return {"width": box.width, "json": json, "session": context.session, "raw": b"\xff"}

    call = caller(tools=[pack, double])
    assert call("pack", box={"width": "3"}) == {"width": 3, "json": "a", "session": None, "raw": "\ufffd"}
    call.agent.handler(lambda context, _: context.list_tools())
    listed = {spec["name"]: spec for spec in call.agent.run().data}
    assert (listed["double"]["description"], double(4)) == ("Doubles it.", 8)
    assert listed["double"]["parameters"]["properties"]["value"]["description"] == "Any whole number."
    assert list(listed["pack"]["parameters"]["properties"]) == ["box", "json"]
    for bad, cause in ((lambda x: x, "a name of"), (script, "cannot be given by name"), (caller, "cannot be given")):
        with pytest.raises(InputError, match=rf"{Path(bad.__code__.co_filename).name}: .*{cause}"):
            Agent("a", tools=[bad])


def test_every_failure_of_a_tool_goes_back_to_the_model_and_into_the_trace():
    def explode(code: int):
        raise SystemExit(code) if code else KeyError("gone")

    calls = [
        ("explode", {"code": 0}),
        ("explode", {"code": 3}),
        ("double", {"valu": 1}),
        ("git_push", {}),
        ("double", "{"),
    ]
    model, events = script(calls, "Sorry."), []
    result = Agent("a", tools=[explode, double], model=model).run("Go.", on_event=events.append)
    causes = (
        "KeyError: 'gone'",
        "SystemExit: 3",
        "test_agents.py): value: Field required",
        "not found",
        "Expecting",
    )
    assert [cause in told for cause, told in zip(causes, model.results(), strict=True)] == [True] * 5
    assert (result.outcome, result.message, result.evidence.sources) == ("done", "Sorry.", ())
    assert [e.payload_type for e in events] == ["chat", "model", *["tool"] * 5, "model", "said", "result"]
    assert {event.parent_id for event in events[1:]} == {events[0].id}


def test_the_turn_limit_is_an_outcome():
    model = script(("double", {"value": 1}))
    result = Agent("a", tools=[double], model=model, limits={"turns": 3}).run("Go.")
    assert (result.outcome, len(model.seen), result.evidence.confidence) == ("turn limit", 3, 0)
    assert "limit of 3 turns" in result.message


@pytest.mark.parametrize("parallel", [False, True])
def test_calls_run_in_order_or_side_by_side(parallel):
    second_began, order = threading.Event(), []

    def step(n: int):
        second_began.set() if n else second_began.wait(30 if parallel else 0.2)
        order.append(n)
        return n

    model = script([("step", {"n": 0}), ("step", {"n": 1})], "Done.")
    Agent("a", tools=[step], model=model, parallel_tools=parallel).run("Go.")
    assert (order, model.results()) == ([1, 0] if parallel else [0, 1], ["0", "1"])


def test_skills_are_text_files_or_a_catalogue(tmp_path):
    (tmp_path / "style.md").write_text("Short sentences.")
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/SKILL.md").write_text("---\nname: deep\ndescription: For hard cases.\n---\nThink {{ twice }}.")
    (tmp_path / "a.md").write_text("---\ndescription: d\nskills: ['Be brief, please.', style.md, deep]\n---\nRole.")
    model = script(("read_skill", {"name": "deep"}), "Done.")
    Agent.from_card(tmp_path / "a.md", model=model).run("Go.")
    system = model.seen[0][0]["content"]
    assert all(text in system for text in ("Role.", "Be brief, please.", "Short sentences.", "For hard cases."))
    assert ("Think" in system, model.results()) == (False, ["Think {{ twice }}."])


def test_a_handler_completes_streams_and_loops_through_a_real_sdk(models, tmp_path):
    (tmp_path / "ask.j2").write_text("About {{ what }}?")
    (tmp_path / "a.md").write_text("---\ndescription: d\n---\n")
    agent, events = Agent.from_card(tmp_path / "a.md", tools=[double]), []

    @agent.handler
    async def handle(context, message):
        first = await context.complete(context.template("ask.j2", what=message))
        pieces = [piece async for piece in context.stream([{"role": "user", "content": context.document("ask.j2")}])]
        looped = await context.complete_with_tools("Twice 4?", tools=["double"])
        context.emit("progress", share=1)
        context.log("done")
        return Result(message=first, data=[pieces, looped.message], evidence=Evidence(confidence=0.9))

    models.script += [Say("One."), Say("abcd"), Say(calls=(("double", '{"value": 4}'),)), Say("8")]
    result = agent.run("{{ 1 + 1 }}", on_event=events.append)
    assert (result.message, result.data, result.tokens, result.agent) == ("One.", [["ab", "cd"], "8"], 4 * 109, "a")
    assert (result.evidence.confidence, result.evidence.sources, result.duration_s > 0) == (
        0.9,
        ('double {"value": 4}',),
        True,
    )
    assert "About {{ 1 + 1 }}?" in str(models.seen[0])
    assert [e.payload for e in events[-3:-1]] == [{"name": "progress", "data": {"share": 1}}, {"message": "done"}]

    models.script += [Say("One."), Say("abcd", breaks="early"), Say("Never asked for.")]
    with pytest.raises(ProviderError, match="the stream broke off"):
        agent.run("x")


def test_a_handlers_fault_or_overrun_is_an_error_and_the_agent_goes_on():
    async def handle(context, message):
        await asyncio.sleep(60 * (message == "hang"))
        return {"fine": "ok"}[message]

    agent = Agent("a", handler=handle, limits={"seconds": 0.3})
    with pytest.raises(FusewrightError, match=r"test_agents\.py, line \d+: KeyError: 'bad'"):
        agent.run("bad")
    with pytest.raises(BudgetError, match="time is spent"):
        agent.run("hang")
    assert agent.run("fine").message == "ok"


def test_async_use_is_on_the_callers_loop_and_can_be_cancelled():
    async def main():
        began, ended = asyncio.Event(), asyncio.Event()

        async def handle(context, message):
            began.set()
            try:
                return await context.complete(message) if message == "hello" else await asyncio.Event().wait()
            finally:
                ended.set()

        async def model(messages, tools):
            yield "h"
            yield "i"

        agent = Agent("a", handler=handle, model=model)
        task = asyncio.create_task(agent.arun("hang"))
        await began.wait()
        task.cancel()
        await ended.wait()
        return [result.message for result in await asyncio.gather(*(agent.arun("hello") for _ in range(12)))]

    assert asyncio.run(asyncio.wait_for(main(), 60)) == ["hi"] * 12


def test_notes_are_scoped_ranked_and_put_into_the_prompt(bus):
    def team(name):
        registry = Registry(redis_url=bus.urls["agent"], team=name)
        return [registry.register(Agent(own, tools=["memory"], handler=handle)) for own in "ab"]

    async def handle(context, message):
        if context.data:
            await context.remember(message, context.data)
        return [note.text for note in await context.recall(message, limit=9)]

    a, _ = team("one")
    for scope in ("session", "agent", "team"):
        a.run(f"{scope} tiling", data=scope, session="s")
    a.run("Softmax kernels prefer wide tiles", data="agent")
    (a, b), (stranger, _) = team("one"), team("two")
    assert a.run("a wide tile for a softmax kernel", session="s").data[0] == "Softmax kernels prefer wide tiles"
    assert (b.run("tiling", session="s").data, b.run("tiling", session="t").data) == (
        ["team tiling", "session tiling"],
        ["team tiling"],
    )
    assert (stranger.run("tiling", session="s").data, a.run("rope").data) == ([], [])
    model = script("Yes.")
    Registry(redis_url=bus.urls["agent"], team="one").create("a", model=model, memory=["agent"]).run("Softmax?")
    system = model.seen[0][0]["content"]
    assert system.index("Softmax kernels") < system.index("agent tiling") and "team tiling" not in system


def test_a_transcript_outlives_its_process_and_is_trimmed(bus):
    model = script("Noted.")
    for number in range(6):
        agent = Registry(redis_url=bus.urls["agent"]).create("a", model=model, limits={"history_tokens": 100})
        agent.run(f"{number} " + "word " * 20, session="s")
    assert [message["content"][0] for message in model.seen[-1][1:]] == ["3", "N", "4", "N", "5"]
    agent.run("Hello.", session="other")
    agent.run(
        [
            {"role": "system", "content": "In French."},
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "b"},
            {"role": "user", "content": "c"},
        ]
    )
    assert (len(model.seen[-2]), len(model.seen[-1]), "In French." in model.seen[-1][0]["content"]) == (2, 4, True)


def test_history_that_does_not_fit_the_model_is_dropped(models):
    history = [{"role": role, "content": f"{role} {k}"} for k in range(4) for role in ("user", "assistant")]
    models.script += [Fail(400, {"message": "prompt is too long"}), Say("Fits.")]
    assert Agent("a").run("Now?", history=history).message == "Fits."
    assert [len(request["messages"]) for request in models.seen] == [9, 5]


@pytest.mark.parametrize(
    ("approver", "cause"),
    [
        (lambda _: False, "was denied"),
        (lambda _: "no", "was denied"),
        (lambda _: 1 / 0, "ZeroDivisionError"),
        (lambda _: asyncio.sleep(60), "no answer in time"),
        (None, "nobody to ask"),
    ],
)
def test_anything_but_a_yes_is_a_no(approver, cause):
    deploy = counting(approval=True)
    with pytest.raises(DeniedError, match=cause):
        caller(tools=[deploy], approver=approver, limits={"approval_s": 0.5})("deploy", what="x")
    assert not deploy.made


def test_each_call_is_approved_by_itself():
    deploy, asked = counting(), []
    model = script([("deploy", {"what": what}) for what in "aba"], "Done.")
    agent = Agent("a", tools=[deploy], approve=["deploy"], model=model)
    agent.run("Go.", approver=lambda approval: asked.append(approval) or approval.arguments == {"what": "a"})
    assert (deploy.made, len({approval.id for approval in asked})) == (["a", "a"], 3)


@pytest.mark.parametrize("repeatable", [False, True])
def test_a_second_delivery_repeats_nothing_that_finished(bus, repeatable):
    deploy, tries = counting(), []

    @tool(repeatable=repeatable)
    def announce() -> str:
        tries.append(1)
        if len(tries) == 1:
            raise LeaseLost
        return "announced"

    def delivered(model):
        return (
            Registry(redis_url=bus.urls["agent"]).create("a", tools=[deploy, announce], model=model).run("Go.", id="m")
        )

    with pytest.raises(LeaseLost):
        delivered(script([("deploy", {"what": "x"})] * 2, ("announce", {})))
    assert delivered(second := script("Done.")).message == "Done."
    assert (deploy.made, len(tries), len(second.seen)) == (["x", "x"], 1 + repeatable, 1)
    assert ("announced" if repeatable else "may or may not have taken effect") in second.results()[-1]


def test_a_program_loops_and_fans_out_under_the_same_rules():
    meeting, deploy = threading.Barrier(3), counting(approval=True)

    def meet(n: int):
        meeting.wait(30)
        return {"n": n}

    call = caller(tools=["code", meet, deploy], approver=lambda approval: approval.arguments["what"] == "a")
    program = """import asyncio
met = await asyncio.gather(*[meet(n) for n in range(3)])
for what in "ab":
    try:
        print(await deploy(what=what))
    except RuntimeError as error:
        print(error)
sum(one["n"] for one in met)"""
    done = call("run_code", code=program)
    assert (done["value"], deploy.made) == (3, ["a"]) and re.fullmatch(r"deployed a\n.*was denied\n", done["printed"])


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("await read_file(path='a')", "NameError"),
        ("await run_code(code='1')", "NameError"),
        ("open('a').read()", "Error"),
        ("import socket", "socket"),
        ("while True: pass", "TimeoutError"),
        ("x = 'a' * 10**8", "MemoryError"),
        ("for n in range(99): await double(n)", "limit of 5 tool calls"),
        ("await double(value='x')", "value: Input should be a valid integer"),
        ("def (", "SyntaxError"),
    ],
)
def test_a_program_is_confined_and_limited(program, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_text("secret")
    with pytest.raises(ToolError, match=cause):
        caller(tools=["code", double], limits={"code_s": 0.2, "tool_calls": 5})("run_code", code=program)
