"""Medians, and how far they can be trusted."""

import math
import statistics
from collections.abc import Sequence

from agent_runtime.contracts.verdict import Interval

PROCESS_BIAS = 1.03
"""Two processes running the same code differ by a factor that no number of rounds averages out."""


def interval(samples: Sequence[float]) -> Interval:
    """The median, between the order statistics that hold it with 99% probability whatever the distribution."""
    ordered, n = sorted(samples), len(samples)
    outside = 0
    while 2 * sum(math.comb(n, k) for k in range(outside + 2)) <= 0.01 * 2**n:
        outside += 1
    return Interval(median=statistics.median(ordered), low=ordered[outside], high=ordered[n - 1 - outside])


def speedup(theirs: Sequence[float], own: Sequence[float]) -> Interval:
    """Round by round, so that what slows both alike drops out."""
    ratio = interval([t / k for t, k in zip(theirs, own, strict=True)])
    return Interval(median=ratio.median, low=ratio.low / PROCESS_BIAS, high=ratio.high * PROCESS_BIAS)
