"""An interrupted `optimize_model` keeps what it finished, and repeating it goes on from there."""

import contextlib
import os

import pytest
import torch

import fusewright
from agent_runtime.contracts.conversation import SearchBudget
from agent_runtime.core.loop.readiness import ready_llms
from agent_runtime.errors import InputError
from fusewright.model.export import folder
from fusewright.model.journal import Journal
from fusewright.model.kernel_makers import FleetMaker, KernelOptions, LocalMaker
from fusewright.terminal import Narrator
from tests.agent_runtime.llm.test_caps import GEMM, dear, quick  # noqa: F401
from tests.support.model_server import Say
from tests.support.searching import team
from tests.support.whole_models import load, script_times, tiny, tokens

with_llms = pytest.mark.needs("anthropic", "openai", "autogen_agentchat", "jinja2", "genai_prices")
PROBLEMS = [("first", GEMM), ("second", GEMM.replace("8, 8", "9, 9"))]


def until(words, lines):
    def progress(line):
        lines.append(line)
        if words and words in line:
            raise KeyboardInterrupt

    return progress


def options(words, lines):
    """Each call has a journal of its own, as a new process has."""
    (journal := Journal()).open("the same model")
    return KernelOptions("cpp", SearchBudget(suite_usd=4), Narrator(until(words, lines)), False, journal)


@with_llms
def test_going_on_here_pays_for_nothing_twice_and_counts_what_was_spent(cli, runner, quick, dear):  # noqa: F811
    team(dear, propose=[Say("STOP: No.")])
    with pytest.raises(KeyboardInterrupt):
        LocalMaker(runner, options("verifier: ", []))(PROBLEMS[:1])
    with pytest.raises(KeyboardInterrupt):
        LocalMaker(runner, options("first: ", lines := []))(PROBLEMS[:1])
    assert lines[0].startswith("going on with run ") and len(dear.seen) == 1
    make = LocalMaker(runner, options("", lines := []))
    (result,) = make(PROBLEMS[:1])
    assert (len(dear.seen), round(make.suite.spent_usd, 2)) == (1, 1.5)
    assert lines[1] == f"first: unchanged. {result.receipt.summary}"


@with_llms
@pytest.mark.stack
def test_going_on_with_a_stack_collects_the_runs_that_were_sent(api, runner, quick, dear):  # noqa: F811
    team(dear, propose=[Say("STOP: No.")])
    with pytest.raises(KeyboardInterrupt) as caught:
        FleetMaker(fusewright.Client(), options("waiting for", []))(PROBLEMS)
    api.staff(ready_llms())
    make = FleetMaker(fusewright.Client(), options("", []))
    results = make(PROBLEMS[::-1])
    assert [result.receipt.problem for result in results] == ["second.py", "first.py"]
    assert all(result.run_id in caught.value.__notes__[0] for result in results)
    assert (len(dear.seen), round(make.suite.spent_usd, 2)) == (2, 3)


@with_llms
@pytest.mark.sweep
def test_a_call_with_other_random_inputs_goes_on_and_then_forgets(cli, runner, quick, dear, tmp_path, monkeypatch):  # noqa: F811
    def call(spread, words):
        given = spread * torch.linspace(-2, 2, 192).view(12, 16)
        more = {"budget": SearchBudget(), "fleet": False, "max_kernels": 1, "other_sizes": False}
        return fusewright.optimize_model(tiny().gate, given, out=tmp_path / "o", progress=until(words, []), **more)

    script_times(monkeypatch)
    monkeypatch.setattr("fusewright.model.api.start_runner", lambda _: contextlib.nullcontext(runner))
    team(dear, propose=[Say("STOP: No.")])
    with pytest.raises(KeyboardInterrupt) as caught:
        call(1, "models have cost")
    assert "every finished step of the agents' 1 run is saved" in caught.value.__notes__[0]
    (run,) = (tmp_path / "home/runs").iterdir()
    assert (call(3, "").receipt.swaps[1].run_id, len(dear.seen)) == (run.name, 1)
    assert not list((tmp_path / "home/models/unfinished").iterdir())


@torch.no_grad()
def test_the_examples_sizes_are_exported_before_the_others_are_compiled(tmp_path, monkeypatch):
    script_times(monkeypatch)
    with pytest.raises(KeyboardInterrupt) as caught:
        fusewright.optimize_model(tiny(), tokens(), out=tmp_path, progress=until("for other sizes", lines := []))
    assert "graph_1: compiled, and agrees with eager" in lines
    assert f"{tmp_path} already serves the example's sizes; repeat it" in caught.value.__notes__[0]
    (model := load(tmp_path).apply(tiny()))(tokens())
    assert fusewright.kernel_counts(model) == {"": (1, 0)}


def test_a_write_that_was_cut_short_can_be_repeated_but_still_spares_the_users_edits(tmp_path, monkeypatch):
    def dying(source, target, replace=os.replace):
        if target.name == "graph_2.py":
            raise KeyboardInterrupt
        replace(source, target)

    files = {"sum_1/kernel.py": "a", "graph_1.py": "b", "graph_2.py": "c"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("pathlib.Path.replace", dying)
        folder.write(tmp_path, files)
    (tmp_path / "graph_1.py").write_text("mine")
    with pytest.raises(InputError, match=r"graph_1\.py"):
        folder.write(tmp_path, files)
    (tmp_path / "graph_1.py").write_text("b")
    assert folder.keep_earlier(tmp_path, {}) is None
    folder.write(tmp_path, {"graph_2.py": "d"})
    assert [path.name for path in tmp_path.iterdir()] == ["graph_2.py"]
