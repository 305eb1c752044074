"""Confidence intervals for median times and speed-ups."""

import math
import statistics
from collections.abc import Sequence

from agent_runtime.contracts.verdict import Interval

PROCESS_BIAS = 1.03
"""Two processes running the same code differ by a factor that no number of rounds averages out."""
AGREEMENT = 0.15
"""Two estimates of one figure agree if the larger exceeds the smaller by no more than this share."""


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


def speedup(theirs: Sequence[float], own: Sequence[float], bias: float = PROCESS_BIAS) -> Interval:
    """Returns the quotient of the median times, so that it agrees with the times that are shown beside it.

    Its interval is that of their `ratio`, widened by `bias`, and further if that leaves the quotient out.
    """
    found, quotient = ratio(theirs, own), statistics.median(theirs) / statistics.median(own)
    low, high = found.low / bias, found.high * bias
    return Interval(median=quotient, low=min(low, quotient), high=max(high, quotient))


def medians_agree(theirs: Sequence[float], own: Sequence[float]) -> bool:
    """Whether the quotient of the medians is near the median of the rounds' ratios.

    If the machine has a fast state and a slow one, about equally often, the two medians may come from different states.
    Two equal kernels can then seem a factor of two apart, though nearly every round shows them equal.
    """
    apart = speedup(theirs, own).median / ratio(theirs, own).median
    return max(apart, 1 / apart) <= 1 + AGREEMENT
