"""Every model-labelled kernel gets the verdict of its label, under a file name that says nothing."""

import functools
import types

import pytest
from torch.utils._pytree import tree_map

from agent_runtime.contracts.problem import Problem
from benchmarks.verifier import judged_entry, labelled
from gpu_runner.verify.context import VerificationContext
from tests.support.sweeps import sampled
from tests.support.timings import fewest_repeats


@pytest.fixture(scope="module")
def sharing_runner(runner):
    """A hundred kernels have a score of problems between them, so each problem is prepared only once."""
    prepare = functools.cache(lambda text: runner.prepare(Problem.model_validate_json(text)))
    return types.SimpleNamespace(
        prepare=lambda problem: prepare(problem.model_copy(update={"filename": "p.py"}).model_dump_json()),
        verify=runner.verify,
    )


@functools.lru_cache(maxsize=1)
def answers_for(problem):
    """Only the latest problem's are kept, as they can take hundreds of megabytes."""
    return {}


@pytest.fixture(autouse=True)
def shared_cases(monkeypatch):
    """Kernels of one problem share the reference's answers, which depend only on the requests so far, seeds included.

    On a request that is new, the reference first catches up with those that it was spared.
    """
    ask = VerificationContext.ask_reference

    def ask_once(context, *request, child=None):
        if child or context.emulated or context.problem.backward or request[0] == "load":
            return ask(context, *request, child=child)
        answers = answers_for(context.problem.model_dump_json())
        history, spared = (vars(context).setdefault(name, []) for name in ("history", "spared"))
        history.append(request)
        spared.append(request)
        if (key := repr(history)) not in answers:
            while spared:
                answer = ask(context, *spared.pop(0))
            answers[key] = answer
        return tree_map(lambda leaf: leaf, answers[key])  # The gates add to a case's dictionaries.

    monkeypatch.setattr(VerificationContext, "ask_reference", ask_once)


ENTRIES = sorted(labelled(), key=lambda entry: (entry["problem"], entry.get("freeze", False), entry["dsl"]))
INFERENCE, TRAINING = ([entry for entry in ENTRIES if entry.get("backward", False) == b] for b in (False, True))


@pytest.mark.parametrize("entry", [*sampled(INFERENCE, 20), *sampled(TRAINING, 1)], ids=lambda entry: entry["kind"])
def test_the_verdict_matches_the_label(runner, sharing_runner, monkeypatch, entry):
    if entry.get("backward"):
        fewest_repeats(monkeypatch)
    if entry["dsl"] == "triton":
        pytest.importorskip("triton")
        if "gate" in entry and runner.machine("triton", or_emulated=True).device != "cpu":
            pytest.skip("its label is for the interpreter, which runs only where there is no GPU")
    # The seed decides which input shows a fault first, and so what the rejection says.
    verdict, _ = judged_entry(sharing_runner, entry, seed=7919, timing=entry.get("timed", False))
    failure = verdict.failure
    assert verdict.accepted == (entry["expect"] == "accept"), failure
    assert entry.get("notes", "") in " ".join(note for gate in verdict.gates for note in gate.notes)
    assert entry.get("passes", "") in " ".join(gate.detail for gate in verdict.gates)
    assert not verdict.undecided
    if failure:
        assert (entry.get("gate", failure.gate), entry.get("says", "") in failure.detail) == (failure.gate, True), (
            failure
        )
