"""Confidence intervals for median times and speed-ups."""

import math
import statistics
from collections.abc import Sequence

from agent_runtime.contracts.verdict import Interval

PROCESS_BIAS = 1.03
"""Two processes running the same code differ by a factor that no number of rounds averages out."""


def interval(samples: Sequence[float]) -> Interval:
    """Returns the median, between the order statistics that hold it with 99% probability for any distribution."""
    ordered, n = sorted(samples), len(samples)
    outside = 0
    while 2 * sum(math.comb(n, k) for k in range(outside + 2)) <= 0.01 * 2**n:
        outside += 1
    return Interval(median=statistics.median(ordered), low=ordered[outside], high=ordered[n - 1 - outside])


def ratio(before: Sequence[float], after: Sequence[float]) -> Interval:
    """Divides the times round by round, so that what slows both sides alike drops out."""
    return interval([b / a for b, a in zip(before, after, strict=True)])


def speedup(theirs: Sequence[float], own: Sequence[float]) -> Interval:
    """Returns the `ratio` of times that two processes took, widened by `PROCESS_BIAS`."""
    found = ratio(theirs, own)
    return Interval(median=found.median, low=found.low / PROCESS_BIAS, high=found.high * PROCESS_BIAS)
