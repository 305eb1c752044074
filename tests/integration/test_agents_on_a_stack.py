"""One's own agents under `fusewright up`, and the guide's examples."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from agent_runtime.contracts.problem import sha256
from fusewright import Client, FusewrightError, InputError
from tests.integration.test_optimize import SLOW_IN_EAGER
from tests.integration.test_up import parts_of, up
from tests.support.model_server import Say, model_server
from tests.support.own_agents import git, remote_with_a_commit
from tests.support.paths import ROOT
from tests.support.servers import eventually

pytestmark = [pytest.mark.stack, pytest.mark.needs("autogen_agentchat", "pydantic_monty", "git")]
BLOCKS = re.findall(r"(?ms)(?:^`(\S+)`:\n\n)?^```(\w+)\n(.*?)^```$", (ROOT / "docs/agents.md").read_text())
GREETER = """from fusewright import Agent
from _words import GREETING
agent = Agent("greeter", "Greets people.", handler=lambda context, name: f"{GREETING}, {name}")
"""


def following(*steps):
    """A model that makes each call in turn, and then repeats the last result."""

    def answer(body):
        results = [message["content"] for message in json.loads(body)["messages"] if message["role"] == "tool"]
        if len(results) == len(steps):
            return Say(results[-1])
        name, arguments = steps[len(results)]
        return Say(calls=((name, json.dumps(arguments)),))

    return answer


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    data, project = tmp_path_factory.mktemp("stack"), tmp_path_factory.mktemp("project")
    (agents := project / "agents").mkdir()
    with model_server() as model:
        environment = {"HOME": str(project), "FUSEWRIGHT_LOCAL_URL": f"{model.url}/v1", "FUSEWRIGHT_LADDER": "local"}
        with up(data, "--agents", agents, **environment) as process:
            client = Client(process.link)

            def replica(name):
                return next((agent for agent in client.list_agents().items if agent.type == name), None)

            def add(name, file, text):
                (agents / file).write_text(text)
                eventually(lambda: (found := replica(name)) and found.state == "running")

            def kill(name):
                restarts, (part,) = replica(name).restarts, parts_of(data, f"kernels-{name}-1")
                part.kill()
                eventually(lambda: replica(name).restarts > restarts)

            def ask(name, message, **more):
                return client.wait(client.send_message(name, payload={"message": message, **more})).payload

            yield SimpleNamespace(**locals())


def test_the_reviewer_is_killed_while_it_waits_and_commits_and_pushes_once(stack):
    client, remote = stack.client, remote_with_a_commit(stack.project / "kernels.git")
    stack.add("reviewer", "reviewer.md", (ROOT / "examples/agents/reviewer.md").read_text())
    run = client.wait(client.optimize(SLOW_IN_EAGER, dsl="cpp", airgap=True)).payload
    stack.model.answer = following(
        ("read_kernel", {"id": run["run_id"]}),
        ("git_status", {}),
        ("git_clone", {}),
        ("save_kernel", {"id": run["run_id"], "folder": "kernels/op"}),
        ("git_commit", {"message": "Add a kernel", "paths": ["kernels/op"]}),
        ("git_push", {}),
    )
    sent, calls = client.send_message("reviewer", message=f"Review {run['run_id']}", wait_s=0), len(stack.model.seen)
    (asked,) = eventually(lambda: client.list_approvals().items)
    eventually(lambda: stack.replica("reviewer").state == "waiting")
    assert (asked.tool, "Add a kernel" in asked.reason, client.status().healthy) == ("git_push", True, True)
    stack.kill("reviewer")
    eventually(lambda: stack.replica("reviewer").state == "waiting")
    assert (client.list_approvals().items, (remote / "pushes").exists()) == ([asked], False)
    client.decide_approval(asked.id, True)
    assert client.wait(sent).payload["outcome"] == "done"
    assert git(remote, "log", "--format=%s", "main").splitlines() == ["Add a kernel", "Start"]
    assert (len((remote / "pushes").read_text().splitlines()), len(stack.model.seen) - calls <= 7) == (1, True)
    receipt = json.loads(git(remote, "show", "main:kernels/op/receipt.json"))
    assert sha256(git(remote, "show", "main:kernels/op/kernel.py") + "\n") == receipt["kernel_sha256"]
    kinds = [step.payload_type for step in client.get_trace(sent.id).items]
    assert [kinds.count(kind) for kind in ("chat", "model", "tool", "approval", "decision", "result")] == [
        1,
        7,
        6,
        1,
        1,
        1,
    ]
    assert client.status().approvals_pending == 0


def test_an_edit_is_reloaded_and_a_broken_one_leaves_the_old_running_through_a_restart(stack):
    def faults():
        return " ".join(stack.client.status().faults)

    (words := stack.agents / "_words.py").write_text("GREETING = 'Hello'")
    stack.add("greeter", "greeter.py", GREETER)
    assert stack.ask("greeter", "you")["message"] == "Hello, you"
    words.write_text("GREETING = 'Howdy'")
    eventually(lambda: stack.ask("greeter", "you")["message"] == "Howdy, you")
    for text, cause in (
        (GREETER + "def (", "greeter.py, line 4: invalid syntax"),
        ("", "greeter.py no longer defines greeter"),
        (GREETER + "import os; os._exit(1)", "greeter.py: loading it has ended the process"),
        (GREETER + "1 / 0", "greeter.py, line 4: ZeroDivisionError"),
    ):
        (stack.agents / "greeter.py").write_text(text)
        eventually(lambda cause=cause: f"{stack.agents}/{cause}" in faults())
        assert stack.ask("greeter", "you")["message"] == "Howdy, you"
    stack.kill("greeter")
    assert stack.ask("greeter", "you")["message"] == "Howdy, you"
    (stack.agents / "greeter.py").write_text(GREETER.replace(", {name}", "!"))
    eventually(lambda: not faults())
    assert stack.ask("greeter", "you")["message"] == "Howdy!"
    (stack.agents / "greeter.py").unlink()
    eventually(lambda: not stack.replica("greeter"))
    with pytest.raises(InputError, match="there is no agent greeter"):
        stack.ask("greeter", "you")


def test_delegation_sessions_and_unanswered_approvals_over_the_bus(stack):
    client, card = stack.client, "---\ndescription: Keeps notes.\ntools: [files]\napprove: [write_file]\n{}---\n"
    (stack.agents / "lead.py").write_text(
        "from fusewright import Agent\nlead = Agent('lead', delegates='anyone', handler=lambda c, text: c.ask(text))"
    )
    stack.add("clerk", "clerk.md", card.format(""))
    stack.model.answer = lambda body: Say(f"{len(json.loads(body)['messages'])} messages")
    stack.ask("clerk", "Hello", session="s")
    eventually(lambda: stack.replica("lead"))
    stack.kill("clerk")
    second = stack.ask("lead", "Any notes?", session="s")
    assert (second["message"], second["tokens"], second["agent"]) == ("4 messages", 109, "lead")

    stack.model.answer = following(("write_file", {"path": "a", "content": "b"}))
    sent = client.send_message("lead", message="Write notes", wait_s=0)
    (asked,) = eventually(lambda: client.list_approvals().items)
    assert "approval" in [step.payload_type for step in client.get_trace(sent.id).items]
    (replaced,) = parts_of(stack.data, "kernels-clerk-1")
    client.restart_agent("clerk")
    eventually(lambda: not replaced.is_running())
    eventually(lambda: (clerk := stack.replica("clerk")).state == "waiting" and not clerk.draining)
    assert client.list_approvals().items == [asked]
    client.cancel(sent.id)
    eventually(lambda: not client.status().approvals_pending)
    with pytest.raises(FusewrightError, match="already expired"):
        client.decide_approval(asked.id, True)

    (stack.agents / "clerk.md").write_text(card.format("limits: {approval_s: 1}\n").replace("Keeps", "Files"))
    eventually(lambda: "Files notes" in stack.ask("clerk", "")["message"])
    assert "no answer in time" in stack.ask("clerk", "Write")["message"]
    assert not (stack.data / "home/workspaces/clerk/a").exists()
    for file in ("clerk.md", "lead.py"):
        (stack.agents / file).unlink()


def test_the_guides_examples_run(stack, cli, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEWRIGHT_URL", stack.process.link)
    monkeypatch.setenv("FUSEWRIGHT_LOCAL_URL", f"{stack.model.url}/v1")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr("sys.stdin", SimpleNamespace(readline=lambda: "y\n", isatty=lambda: True))
    stack.model.answer = following(("write_file", {"path": "log.md", "content": "A finding."}))
    for file, _, text in (block for block in BLOCKS if block[0]):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(text)
    shutil.copytree(tmp_path / "agents", stack.agents, dirs_exist_ok=True)
    eventually(lambda: stack.replica("scribe") and stack.replica("triage"))
    names, printed = {}, {}
    for file, language, text in BLOCKS:
        for words in (shlex.split(line, comments=True)[1:] for line in text.splitlines() if language == "sh"):
            waiting = eventually(lambda: stack.client.list_approvals().items) if "approv" in words[0] else ()
            done = cli(*(waiting[0].id if word == "ID" else word for word in words))
            assert done.code == 0, done
            printed[words[0]] = done.out
        if language == "python" and not file:
            exec(text, names)
        elif language == "text":
            assert capsys.readouterr().out == text
    assert "triage" in printed["agents"] and '"path": "log.md"' in printed["approvals"]
    assert printed["ask"] == printed["fetch"] == "wrote 10 bytes to log.md\n"
    assert re.search(
        r"\n  scribe tool: write_file .*\n    scribe approval: .*\n      scribe decision: write_file, approved",
        printed["trace"],
    )
    assert stack.ask("triage", "Softmax is slow")["message"] == "0 related note(s)."
