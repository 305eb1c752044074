"""Compares two kernels that were judged separately, by their timings or else by their scorecards."""

from agent_runtime.contracts.verdict import NO_GAIN, Interval, Standing, Timing
from orchestrator.workflow.judging import Proven, beats


def compared(challenger: Proven, incumbent: Proven) -> Standing:
    """The answer can be that the timings do not decide."""
    own_card, other_card = challenger.review.verdict.scorecard, incumbent.review.verdict.scorecard
    if own_card and other_card:
        if not own_card.beats(other_card):
            return "no faster"
        # Code that is not followed can hide any amount of work in a launch, and the user is promised nothing slower.
        return "inconclusive" if incumbent.given_as and not own_card.is_counted else "faster"
    ours, theirs = challenger.review.verdict.timing, incumbent.review.verdict.timing
    if ours and theirs and (ours.contention or theirs.contention):
        return "inconclusive"
    if beats(ours and _widened(ours), theirs and _widened(theirs)):
        return "faster"
    seems_faster = ours and theirs and theirs.kernel_ms.median > NO_GAIN * ours.kernel_ms.median
    return "inconclusive" if seems_faster else "no faster"


def _widened(timing: Timing) -> Timing:
    """The time of an unsteady kernel may lie anywhere between its times alone and interleaved."""
    if timing.steady or not timing.solo_ms:
        return timing
    own, solo_ms = timing.kernel_ms, timing.solo_ms.median
    either = Interval(median=own.median, low=min(own.low, solo_ms), high=max(own.high, solo_ms))
    return timing.model_copy(update={"kernel_ms": either})
