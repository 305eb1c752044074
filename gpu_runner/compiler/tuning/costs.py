"""Estimates a partition's time on a CPU, to within a factor of two or three. It only steers the search."""

from typing import Literal, NamedTuple

from agent_runtime.contracts.schedule import Partition

LAUNCH_US = 5
BYTES_PER_US, OPERATIONS_PER_US, MULTIPLY_ADDS_PER_US = 15_000, 40_000, 30_000
"""These are the rates of one thread."""
HOPELESS = 5
"""A program that is estimated at this many times the best one's time is not built."""


class Estimate(NamedTuple):
    calls: float
    memory: float
    arithmetic: float
    matmuls: float

    @property
    def total_us(self) -> float:
        return self.calls + max(self.memory, self.arithmetic + self.matmuls)

    @property
    def bound(self) -> Literal["calls", "memory", "arithmetic", "matmuls"]:
        """The bottleneck. It is memory unless something else clearly takes longer, since a shared machine slows
        that."""
        if self.matmuls > self.memory / 4:
            return "matmuls"
        if self.calls > max(self.memory, self.arithmetic):
            return "calls"
        return "arithmetic" if self.arithmetic > 2 * self.memory else "memory"


def estimate(partition: Partition, threads: int) -> Estimate:
    regions, delegated = partition.regions, partition.delegated
    matmuls = sum(region.multiply_adds for region in regions) + sum(left.operations for left in delegated)
    return Estimate(
        calls=LAUNCH_US * (len(regions) + len(delegated)),
        memory=sum(region.bytes_read + region.bytes_written for region in regions) / BYTES_PER_US / threads,
        arithmetic=sum(region.operations for region in regions) / OPERATIONS_PER_US / threads,
        matmuls=matmuls / MULTIPLY_ADDS_PER_US / threads,
    )
