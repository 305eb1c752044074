"""What a release has stored or promised still holds. Files under stored/ are only ever added to."""

import gzip
import json
import runpy
import shutil
from pathlib import Path

import pytest
import redis
import torch

from agent_runtime.builtin import AGENTS
from agent_runtime.bus.blobs import Blobs
from agent_runtime.service.serve import agent_worker
from benchmarks.simulated import simulated
from fusewright import ModelReceipt, Receipt, Registry
from orchestrator.storage.recall import Remembered
from tests.integration.surface import broken_promises, documented, snapshot, surface
from tests.support.own_agents import script
from tests.support.paths import STORED
from tests.support.servers import eventually
from tests.support.timings import fewest_repeats, time_briefly

RELEASES = sorted(STORED.glob("v*"))
each_release = pytest.mark.parametrize("stored", RELEASES, ids=lambda path: path.name)


def holds(new, old):
    """Everything in `old` is in `new`, which may have more."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


@pytest.fixture(scope="module")
def public():
    return surface()


def test_nothing_public_has_been_removed_or_changed(public):
    assert broken_promises(snapshot(), public) == []


def test_everything_documented_is_in_the_snapshot(public):
    promised = snapshot()
    new = {subject: items - promised.get(subject, set()) for subject, items in documented(public, promised).items()}
    added = {subject: items for subject, items in new.items() if items or subject not in promised}
    assert added == {}, "run `python -m tests.integration.surface`"


def test_a_removed_or_newly_required_argument_breaks_a_promise_and_a_newly_optional_one_does_not():
    promised = {"tool t": {"a*", "b"}}
    assert broken_promises(promised, {"tool t": {"a", "b", "c"}}) == []
    for now in ({}, {"tool t": {"a*"}}, {"tool t": {"a*", "b*"}}, {"tool t": {"a*", "b", "c*"}}):
        assert broken_promises(promised, now)


@each_release
def test_a_stored_receipt_opens_whole(stored):
    text = (stored / "receipt.json").read_text()
    assert holds(Receipt.model_validate_json(text).model_dump(mode="json"), json.loads(text))


@each_release
def test_a_finished_run_gives_the_same_kernel_and_receipt_again(cli, tmp_path, stored):
    shutil.copytree(stored / "run", tmp_path / "run")
    done = cli("resume", "run", "--out", "o", "--json")
    earlier = json.loads((stored / "receipt.json").read_text())
    del earlier["created"], earlier["fusewright"]
    assert holds(done.json, earlier)
    assert (tmp_path / "o/kernel.py").read_bytes() == (stored / "kernel.py").read_bytes()


@each_release
def test_a_run_that_was_interrupted_after_its_design_is_finished(cli, tmp_path, monkeypatch, stored):
    fewest_repeats(monkeypatch)
    time_briefly(monkeypatch)
    trace = shutil.copytree(stored / "run", tmp_path / "run") / "trace.jsonl"
    lines = trace.read_text().splitlines(keepends=True)
    trace.write_text("".join(lines[: [json.loads(line)["recipient"] for line in lines].index("kernel-gen") + 1]))
    assert cli("resume", "run", "--out", "o").code == 0
    assert all(gate["passed"] for gate in json.loads((tmp_path / "o/receipt.json").read_text())["attempts"][0]["gates"])
    kernel = runpy.run_path(str(tmp_path / "o/kernel.py"))
    model, inputs = kernel["ModelNew"](*kernel["get_init_inputs"]()), kernel["get_inputs"]()
    with torch.no_grad():
        torch.testing.assert_close(model(*inputs), kernel["Model"].forward(model, *inputs))


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("run.json", lambda text: text.replace('"version": 1', '"version": 99', 1), "upgrade Fusewright"),
        ("run.json", lambda text: text[:50], "cannot read"),
        ("trace.jsonl", lambda text: text.replace("\n", "\nnoise\n", 1), "line 2 is damaged"),
    ],
)
def test_a_run_that_cannot_be_opened_is_named_and_left_alone(cli, tmp_path, file, damage, cause):
    path = shutil.copytree(RELEASES[0] / "run", tmp_path / "run") / file
    path.write_text(damaged := damage(path.read_text()))
    done = cli("resume", "run", "--out", "o")
    assert (done.code, cause in done.err, path.read_text()) == (2, True, damaged)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("search/receipt.json", Receipt),
        ("search/memory.json", Remembered),
        ("emulated/receipt.json", Receipt),
        ("whole-model/receipt.json", ModelReceipt),
    ],
)
def test_a_stored_document_opens_whole(name, kind):
    """The code and the prose in the search's files are model-written."""
    text = (STORED / name).read_text()
    assert holds(kind.model_validate_json(text).model_dump(mode="json"), json.loads(text))


@pytest.mark.parametrize("file", ["redis.json", "backup.jsonl"])
def test_teams_stored_queues_are_worked_off_and_their_run_opens_whole(api, bus, cli, file):
    commands = json.loads((STORED / "teams/redis.json").read_text())
    if file == "redis.json":
        for words in commands:
            bus.admin.execute_command(*words)
    else:
        Path("stack.gz").write_bytes(gzip.compress((STORED / "teams" / file).read_bytes()))
        assert cli("restore", "stack.gz", "--redis-url", bus.urls["backup"]).code == 0
    (result,) = (json.loads(words[2]) for words in commands if words[1] == "fw:result:finished")
    trace = [json.loads(words[4]) for words in commands if words[1] == "fw:trace:finished"]
    assert holds(cli("fetch", "finished", "--json").json, result)
    assert holds(cli("runs", "finished", "--json").json["trace"], trace)
    judged, names = [], ("job-in-hand", "job-waiting", "waiting")
    bus.start(simulated(bus.connect("remote"), "remote.one", lambda job: judged.append(job.source.split()[1])).worker)
    bus.start(agent_worker(bus.connect("agent"), "a-verifier-1", AGENTS["verifier"], True, 8))
    answers = [eventually(lambda name=name: api.producer.result(name)) for name in names]
    assert [answer.payload_type for answer in answers] == ["result"] * 3 and tuple(sorted(judged)) == names
    assert Blobs(api.producer).fetch(answers[0].payload)["evidence"] == "unchecked"


def test_an_agents_stored_journal_notes_and_transcript_are_read_back(bus):
    def deploy(what: str):
        deployed.append(what)

    with redis.Redis.from_url(bus.urls["agent"]) as server:
        for table, fields in json.loads((STORED / "agents/redis.json").read_text()).items():
            server.hset(table, mapping=fields)
    deployed, model = [], script("Wide.")
    keeper = Registry(redis_url=bus.urls["agent"]).create("keeper", tools=["memory", deploy], model=model)
    assert (keeper.run("Deploy x.", session="s", id="m").message, deployed, model.seen) == ("Deployed.", [], [])
    keeper.run("Which tiles?", session="s")
    system, *turns = (message["content"] for message in model.seen[0])
    assert all(f"{scope} tiles are wide" in system for scope in ("session", "agent", "team"))
    assert turns == ["Deploy x.", "Deployed.", "Which tiles?"]
