"""What a release has stored or promised still holds. Files under stored/ are only ever added to."""

import ast
import json
import runpy
import shutil
from pathlib import Path

import pytest
import redis
import torch
from own_agents import script
from surface import snapshot, surface

from fusewright import Receipt, Registry
from orchestrator.recall import Remembered

RELEASES = sorted((Path(__file__).parent / "stored").glob("v*"))
each_release = pytest.mark.parametrize("stored", RELEASES, ids=lambda path: path.name)


def holds(new, old):
    """Everything in `old` is in `new`, which may have more."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


def asks_less(line, now):
    """Whether the line lists required arguments, of which the last have since become optional."""
    subject, found, required = line.partition(" requires ")
    names = ast.literal_eval(required) if found else []
    return any(f"{subject} requires {names[:count]}" in now for count in range(len(names)))


def test_nothing_public_has_been_removed_or_changed():
    now = surface()
    # One route with a choice of action has become a route for each.
    verbs = ("start", "stop", "restart")
    promised = {
        line.replace("{action}", verb) for line in snapshot() for verb in verbs if not line.endswith("takes action")
    }
    assert sorted(line for line in promised - now if not asks_less(line, now)) == []


def test_everything_public_is_in_the_snapshot():
    assert sorted(surface() - snapshot()) == [], "run `python tests/surface.py`"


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
def test_a_run_that_was_interrupted_after_its_design_is_finished(cli, tmp_path, stored):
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


@pytest.mark.parametrize(("name", "kind"), [("receipt.json", Receipt), ("memory.json", Remembered)])
def test_what_a_search_stored_opens_whole(name, kind):
    """The code and the prose in these files are model-written."""
    text = (Path(__file__).parent / "stored/search" / name).read_text()
    assert holds(kind.model_validate_json(text).model_dump(mode="json"), json.loads(text))


def test_a_stored_receipt_for_absent_hardware_opens_whole():
    text = (Path(__file__).parent / "stored/emulated/receipt.json").read_text()
    assert holds(Receipt.model_validate_json(text).model_dump(mode="json"), json.loads(text))


def test_an_agents_stored_journal_notes_and_transcript_are_read_back(bus):
    def deploy(what: str):
        deployed.append(what)

    with redis.Redis.from_url(bus.urls["agent"]) as server:
        for table, fields in json.loads((Path(__file__).parent / "stored/agents/redis.json").read_text()).items():
            server.hset(table, mapping=fields)
    deployed, model = [], script("Wide.")
    keeper = Registry(redis_url=bus.urls["agent"]).create("keeper", tools=["memory", deploy], model=model)
    assert (keeper.run("Deploy x.", session="s", id="m").message, deployed, model.seen) == ("Deployed.", [], [])
    keeper.run("Which tiles?", session="s")
    system, *turns = (message["content"] for message in model.seen[0])
    assert all(f"{scope} tiles are wide" in system for scope in ("session", "agent", "team"))
    assert turns == ["Deploy x.", "Deployed.", "Which tiles?"]
