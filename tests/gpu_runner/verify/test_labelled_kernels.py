"""Every model-labelled kernel gets the verdict of its label, under a file name that says nothing."""

import pytest

from benchmarks.verifier import judged_entry, labelled


@pytest.mark.parametrize("entry", labelled(), ids=lambda entry: entry["kind"])
def test_the_verdict_matches_the_label(runner, entry):
    if entry["dsl"] == "triton":
        pytest.importorskip("triton")
        if "gate" in entry and runner.machine("triton", or_emulated=True).device != "cpu":
            pytest.skip("its label is for the interpreter, which runs only where there is no GPU")
    # The seed decides which input shows a fault first, and so what the rejection says.
    verdict, _ = judged_entry(runner, entry, seed=7919, timing=entry.get("timed", False))
    failure = verdict.failure
    assert verdict.accepted == (entry["expect"] == "accept"), failure
    assert entry.get("notes", "") in " ".join(note for gate in verdict.gates for note in gate.notes)
    if failure:
        assert (entry.get("gate", failure.gate), entry.get("says", "") in failure.detail) == (failure.gate, True), (
            failure
        )
