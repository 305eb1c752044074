"""Finds data races, from which programs have used each element of a tensor during one launch."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpu_runner.toolchains.triton.interpreter.lockstep import Array

LANE_BITS, BARRIER_BITS = 20, 17
PROGRAM_SHIFT = LANE_BITS + BARRIER_BITS
_SEVERAL = -1
Undo = list[tuple[Array, Array, Array]]
"""Arrays, places in them, and what those places held before."""


class Race(NamedTuple):
    kind: str
    """`load` if a counter could order the two accesses, `store` if only a lock could, or `within` one program."""
    lanes: Array
    """Which lanes of the later access race. There may be none."""


class History:
    """Each access gives the `places` of its lanes, and their `tags`: the program, its barriers so far and the lane."""

    def __init__(self, count: int, undo: Undo) -> None:
        self._count, self._undo = count, undo
        self._users: dict[str, Array] = {}
        """Under `store`, each element's last tag. Under `load` and `atomic`, the one program, or `_SEVERAL`."""
        self.is_overwritten = False
        """Whether an element's first value was loaded, and then replaced."""

    def load(self, places: Array, tags: Array) -> Iterator[Race]:
        programs = tags >> PROGRAM_SHIFT
        if "store" in self._users and (last := self._users["store"][places]).any():
            yield Race("load", (last != 0) & (last >> PROGRAM_SHIFT != programs))
            yield Race("within", (last >> LANE_BITS == tags >> LANE_BITS) & (last != tags))
        yield from self._others("atomic", "load", places, programs)
        self._mark("load", places, programs)

    def atomic(self, places: Array, tags: Array) -> Iterator[Race]:
        programs = tags >> PROGRAM_SHIFT
        if "store" in self._users:
            last = self._users["store"][places]
            yield Race("load", (last != 0) & (last >> PROGRAM_SHIFT != programs))
        yield from self._others("load", "load", places, programs)
        self._mark("atomic", places, programs)

    def store(self, places: Array, tags: Array, values: Array, before: Array, after: Array) -> Iterator[Race]:
        """`before` and `after` are what the places held. Programs may all store the same value."""
        programs, stores = tags >> PROGRAM_SHIFT, self._record("store", np.int64)
        last = self._replace(stores, places, tags)
        if last.any():
            yield Race("store", (last != 0) & (last >> PROGRAM_SHIFT != programs) & (before != values))
        if (lost := after != values).any():
            yield Race("store", lost & (stores[places] >> PROGRAM_SHIFT != programs))
        if "load" in self._users and not self.is_overwritten:
            self.is_overwritten = bool(self._users["load"][places][last == 0].any())
        yield from self._others("load", "store", places, programs)
        yield from self._others("atomic", "load", places, programs)

    def _others(self, use: str, kind: str, places: Array, programs: Array) -> Iterator[Race]:
        if use in self._users:
            users = self._users[use][places]
            yield Race(kind, (users != 0) & (users != programs))

    def _mark(self, use: str, places: Array, programs: Array) -> None:
        users = self._record(use, np.int32)
        earlier = self._replace(users, places, programs)
        users[places[(users[places] != programs) | ((earlier != 0) & (earlier != programs))]] = _SEVERAL

    def _record(self, use: str, dtype: type) -> Array:
        if use not in self._users:
            self._users[use] = np.zeros(self._count, dtype)
        return self._users[use]

    def _replace(self, record: Array, places: Array, values: Array) -> Array:
        earlier: Array = record[places]
        self._undo.append((record, places, earlier))
        record[places] = values
        return earlier
