"""Tools, handlers and files of agents, in the forms that people write them."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import TYPE_CHECKING

import pytest

from agent_runtime.custom.folder import listed
from agent_runtime.errors import LeaseLost
from fusewright import Agent, Context, DeniedError, FusewrightError, InputError, Registry, ToolError, tool
from tests.support.own_agents import caller, script

if TYPE_CHECKING:
    from decimal import Decimal

pytestmark = pytest.mark.needs("autogen_agentchat")


@pytest.fixture(autouse=True)
def alone(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FUSEWRIGHT_HOME", str(tmp_path / "home"))


@tool(approval=True)
def deploy(place: str, version: int) -> Decimal:
    """Deploys it."""
    return f"{version} to {place}"


@pytest.mark.parametrize(("name", "member"), [("files", "list_files"), ("git", "git_status"), ("search", "web_search")])
def test_a_function_named_like_a_set_does_not_grant_it(name, member):
    call = caller(tools=[tool(name=name)(lambda: "mine")])
    assert (call(name), call.agent.card.tools) == ("mine", (name,))
    with pytest.raises(FusewrightError, match="does not list that tool"):
        call(member)


@pytest.mark.parametrize("fixed", [partial(deploy, "staging"), partial(deploy, place="staging")])
def test_a_partial_keeps_its_approval_and_what_it_has_fixed(fixed):
    with pytest.raises(DeniedError):
        caller(tools=[fixed], approver=None)("deploy", version=1)
    call = caller(tools=fixed)
    assert call("deploy", version=1) == "1 to staging"
    with pytest.raises(InputError, match="place"):
        call("deploy", version=1, place="production")


def test_methods_optional_contexts_and_decorators_with_options():
    class Shelf:
        def size(self, times: int, context: Context | None = None) -> str:
            return f"{3 * times} {context.data}"

    call = caller(tools=[tool(effect="read")(Shelf().size)])

    @call.agent.add_tool(effect="read")
    def width() -> int:
        return 8

    assert (call("size", times=2), call("width"), call.agent.card.scopes) == ("6 {'times': 2}", 8, ("read",))


def test_a_handler_offers_tools_by_function_or_by_set():
    def handle(context, message):
        return context.complete_with_tools(message, tools=[deploy, "memory"])

    Agent("a", tools=[deploy, "memory", "files"], model=(model := script("Done.")), handler=handle).run("Go.")
    assert model.offered == ["deploy", "remember", "recall"]


def test_work_that_is_not_awaited_is_an_error():
    def note(context: Context):
        context.remember("lost")

    async def stream(context, message):
        yield message

    with pytest.raises(ToolError, match=r"`context\.remember` was not awaited"):
        caller(tools=[note])("note")
    with pytest.raises(FusewrightError, match=r"`context\.complete` was not awaited"):
        Agent("a", handler=lambda context, message: {"answer": context.complete(message)}).run("Go.")
    with pytest.raises(InputError, match="must return its answer"):
        Agent("a", handler=stream)
    with pytest.raises(InputError, match="must return its result"):
        Agent("a", tools=[stream])


@dataclasses.dataclass
class Batch:
    ids: set[int]


def test_a_call_with_a_set_is_recognised_in_any_order(bus):
    launched = []

    def launch(ids: set[int], batch: Batch):
        launched.append(ids)

    assert list(set([0, 8])) != list(set([8, 0]))  # noqa: C405  They collide, so the first one in comes first.
    for order in ([0, 8], [8, 0]):
        work = partial(lambda ids, context, _: context.call_tool("launch", ids=ids, batch=Batch(ids)), set(order))
        Registry(redis_url=bus.urls["agent"]).create("a", tools=[launch], handler=work).run(id="m")
    assert launched == [{0, 8}]


def test_an_approval_inside_a_repeatable_tool_is_asked_again_after_a_restart(bus):
    @tool(repeatable=True)
    async def release(context: Context):
        return await context.call_tool("deploy", place="staging", version=2)

    def delivered(approver):
        agent = Registry(redis_url=bus.urls["agent"]).create("a", tools=[release, deploy], model=model)
        agent.run("Go.", id="m", approver=approver)

    def die(approval):
        raise LeaseLost

    model = script(("release", {}), "Done.")
    with pytest.raises(LeaseLost):
        delivered(die)
    delivered(lambda approval: True)
    assert model.results() == ["2 to staging"]


def test_the_approver_of_a_run_comes_before_the_agents():
    agent = caller(tools=[deploy], approver=lambda approval: True).agent
    with pytest.raises(DeniedError):
        agent.run("deploy", data={"place": "x", "version": 1}, approver=lambda approval: False)


def test_a_callbacks_usage_counts_under_chat_completions_names():
    reply = {"content": "Hi.", "usage": {"prompt_tokens": 900, "completion_tokens": 20, "total_tokens": 920}}
    assert Agent("a", model=lambda messages, tools: reply).run("Hi.").tokens == 920


def folder(tmp_path, files):
    (place := tmp_path / "agents").mkdir()
    for name, text in files.items():
        (place / name).write_text("from fusewright import Agent\n" * name.endswith(".py") + text)
    return place


def test_a_folder_lists_what_importing_would_define(tmp_path):
    files = {
        "sub.py": "class Mine(Agent): ...\nx = Mine('x', skills=['tone.md'])\n",
        "made.py": "def make():\n    return Agent('y')\ndef later():\n    Agent('helper')\ny = make()\n"
        "if __name__ == '__main__':\n    Agent('trial')\n",
        "z.md": "---\ndescription: Z.\nskills: [style.md]\n---\nBe kind.\n",
        "style.md": "---\nname: style\ndescription: How to write.\n---\nBriefly.\n",
        "tone.md": "Calmly.\n",
    }
    place = folder(tmp_path, files)
    assert sorted(listed(place).files) == [agent.name for agent in Registry(place).list()] == ["x", "y", "z"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"const.py": "NAME = 'foo'\nx = Agent(NAME)\n"}, "give the name as plain text"),
        ({"notes.md": "Some notes.\n"}, "move it into a subfolder"),
        ({"a.md": "---\ndescription: A.\nskills: [my notes/a.txt]\n---\nHi.\n"}, "there is no skill at"),
    ],
)
def test_what_a_stack_would_refuse_is_refused_here(tmp_path, files, cause):
    with pytest.raises(InputError, match=cause):
        Registry(folder(tmp_path, files))


def test_a_file_that_defines_no_agent_is_mentioned(cli, tmp_path):
    folder(tmp_path, {"lost.py": "from _making import make\nx = make('x')\n", "_making.py": "make = Agent\n"})
    done = cli("agents", "--json")
    assert (done.json, "lost.py is taken for a helper" in done.err) == ({"items": []}, True)
    assert "_making" not in done.err
