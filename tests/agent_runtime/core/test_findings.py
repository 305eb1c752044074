"""What a verdict's words say: both speed-ups, and why a kernel was slow."""

import pytest

from agent_runtime.contracts.steps import Review
from agent_runtime.contracts.verdict import Breakdown, TimeShare
from agent_runtime.core.findings import classify, is_faithful, why_slow
from orchestrator.storage.run_folder import RunFolder
from tests.support.paths import STORED
from tests.support.timings import timing

*_, STORED_REVIEW = RunFolder.open(STORED / "v1/run").record().results.values()
REVIEW = Review.model_validate(STORED_REVIEW)


def parts(own, **left):
    kernel = [TimeShare(name="run0", share=own, is_own=True), *(TimeShare(name=n, share=s) for n, s in left.items())]
    return Breakdown(kernel=kernel, eager=[TimeShare(name="exp", share=0.5), TimeShare(name="topk", share=0.25)])


def test_a_gain_is_given_over_eager_too_and_a_stored_review_without_it_is_still_attested():
    verdict = REVIEW.verdict.model_copy(update={"timing": timing(4, compiled=2)})
    assert classify(verdict)[1].endswith("2.04) the speed of torch.compile, and 4.00x (3.92 to 4.08) that of eager")
    assert classify(verdict.model_copy(update={"timing": timing(2, compiled=4)}))[1].count("eager") == 1
    assert "eager" not in REVIEW.diagnosis and is_faithful(REVIEW)
    assert not is_faithful(REVIEW.model_copy(update={"diagnosis": f"{REVIEW.diagnosis}, and 99x that of eager"}))


@pytest.mark.parametrize(
    ("kernel_ms", "bound_ms", "breakdown", "cause"),
    [
        (2, 0.9, None, "It took 2 ms, and eager 1 ms: eager is already at 90% of the roofline bound (900 us"),
        (2, 0.1, None, "it reaches only 5% of the roofline bound"),
        (0.01, 0.0001, None, "a call's fixed overhead decides"),
        (2, 0.1, parts(0.1, topk=0.8), "80% of its time (1.6 ms) is in what PyTorch still runs, led by topk"),
        (0.01, 0.0001, parts(0.2), "80% of its time (8 us) is a call's fixed overhead"),
        (2, 0.1, parts(0.8, topk=0.1), "(1.6 ms) is in its own code, where the operators that it replaces, led by exp"),
    ],
)
def test_a_slow_kernels_cause_comes_from_its_measurements(kernel_ms, bound_ms, breakdown, cause):
    assert cause in why_slow(timing(0.5, kernel_ms).model_copy(update={"floor_ms": bound_ms}), breakdown)
