"""Sums the addresses that one launch reads, or writes, by the rule in this package's docstring."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_runner.measure.traffic.values import Integers, Value, cases, check_size

_BUFFER_BITS = 44
_SHARED = -1
"""This stands for the program, where several touch the same block."""
_NO_BUFFER = 0


def address_of(buffer: int) -> int:
    """Gives each buffer, from 1 up, a made-up address, so far from the others that a pointer names its buffer."""
    return (2 * buffer + 1) << (_BUFFER_BITS - 1)


@dataclass(frozen=True)
class Bytes:
    moved: int = 0
    distinct: int = 0
    """As if a cache served every repeat within a launch."""
    requested: int = 0
    """As if none did."""

    def __add__(self, other: "Bytes") -> "Bytes":
        return Bytes(self.moved + other.moved, self.distinct + other.distinct, self.requested + other.requested)


class _Runs(NamedTuple):
    """Ranges of addresses, each with the program that touches it, and a number for that program's sweep."""

    start: Integers
    stop: Integers
    program: Integers
    sweep: Integers


class Footprint:
    def __init__(self) -> None:
        self._shapes: dict[tuple[int, bytes], int] = {}
        self._runs: list[tuple[Integers, Integers]] = []
        """The ranges that each shape of block covers, from its offset."""
        self._blocks: dict[int, list[tuple[Integers, Integers, int]]] = defaultdict(list)
        """For each shape, the offsets at which it is touched, by which programs, and in which sweep."""
        self._count = 0
        self._scattered: Counter[int] = Counter()
        self.by_program: NDArray[np.float64] = np.zeros(1)
        """The bytes that each program requests."""

    def touch(self, pointer: Value, mask: Value, width: int, active: NDArray[np.bool_], sweep: int) -> int:
        """Records one access by the `active` programs, of `width` bytes a lane. Returns the bytes that it requests."""
        programs, requested = np.flatnonzero(active), 0
        if len(self.by_program) != len(active):
            self.by_program = np.zeros(len(active))

        def of_active(column: Integers) -> Integers:
            return column[programs] if len(column) > 1 else column

        columns, choice = cases(*map(of_active, (pointer.choice, mask.choice, mask.offset)))
        offsets = np.broadcast_to(of_active(pointer.offset), programs.shape)
        groups = np.split(np.argsort(choice), np.cumsum(np.bincount(choice))[:-1]) if len(choice) > 1 else [slice(None)]
        for group, own, masked, lift in zip(groups, *columns, strict=True):
            lanes, live = pointer.patterns[own], mask.patterns[masked] + lift != 0
            if not live.any():
                continue
            if pointer.unknown and max(pointer.unknown) > 1:
                requested += (scattered := self._scatter(offsets[group], pointer.variation[1:], live, width))
                self.by_program[programs[group]] += scattered / len(programs[group])
                continue
            shape = self._shape(lanes if live.all() else np.extract(*np.broadcast_arrays(live, lanes)), width)
            self._blocks[shape].append((offsets[group], programs[group], sweep))
            starts, stops = self._runs[shape]
            requested += (each := int((stops - starts).sum())) * len(programs[group])
            self.by_program[programs[group]] += each
        self._count += len(programs)
        check_size(self._count)
        return requested

    def _scatter(self, offsets: Integers, varying: tuple[int, ...], live: NDArray[np.bool_], width: int) -> int:
        """Where the data chooses the addresses, they are taken to be all different."""
        repeats = tuple(axis for axis in range(live.ndim) if varying[axis] == 1)
        lanes = int((live.any(repeats, keepdims=True) & np.ones(varying, bool)).sum())
        for buffer, count in zip(*np.unique(offsets >> _BUFFER_BITS, return_counts=True), strict=True):
            self._scattered[max(int(buffer), _NO_BUFFER)] += int(count) * lanes * width
        return len(offsets) * lanes * width

    def _shape(self, lanes: Integers, width: int) -> int:
        if (key := (width, lanes.tobytes())) not in self._shapes:
            self._shapes[key] = len(self._runs)
            starts = lanes.ravel()
            self._runs.append(_merged(starts, starts + width, np.zeros_like(starts)))
        return self._shapes[key]

    def by_buffer(self, sizes: Mapping[int, int]) -> dict[int, Bytes]:
        """Returns each buffer's bytes. Its size limits what addresses that depend on data can add."""
        found: dict[int, Bytes] = defaultdict(Bytes)
        if self._blocks:
            runs = self._expanded(found)
            buffers = runs.start >> _BUFFER_BITS
            for buffer in np.unique(buffers).tolist():
                found[buffer] += _covered(_Runs(*(column[buffers == buffer] for column in runs)))
        for buffer, requested in self._scattered.items():
            size = sizes.get(buffer, requested)
            fresh = min(requested, max(size - found[buffer].distinct, 0))
            found[buffer] += Bytes(min(requested, size), fresh, requested)
        return dict(found)

    def _expanded(self, found: dict[int, Bytes]) -> _Runs:
        """Lists every run, but those of a shared block only once. Adds the requested bytes to `found`."""
        parts, count = [], 0
        sweeps = 1 + max(sweep for blocks in self._blocks.values() for *_, sweep in blocks)
        for shape, blocks in self._blocks.items():
            starts, stops = self._runs[shape]
            offset, program = (np.concatenate([block[k] for block in blocks]) for k in (0, 1))
            sweep = np.repeat([block[2] for block in blocks], [len(block[0]) for block in blocks])
            distinct, first, which, times = np.unique(offset, True, True, True)
            is_shared = np.zeros(len(distinct), bool)
            is_shared[which[program != program[first][which]]] = True
            program[is_shared[which]] = _SHARED
            kept = ~is_shared[which]
            kept[first] = True
            count += int(kept.sum()) * len(starts)
            check_size(count)
            owners = (column[kept].repeat(len(starts)) for column in (program, program * sweeps + sweep))
            parts.append([*((offset[kept, None] + edges).ravel() for edges in (starts, stops)), *owners])
            buffers = (distinct[:, None] + starts) >> _BUFFER_BITS
            for buffer in np.unique(buffers).tolist():
                found[buffer] += Bytes(requested=int((times[:, None] * (stops - starts))[buffers == buffer].sum()))
        return _Runs(*map(np.concatenate, zip(*parts, strict=True)))


def _merged(start: Integers, stop: Integers, owner: Integers) -> tuple[Integers, Integers]:
    """Joins the ranges of each owner that overlap or touch."""
    if not len(start):
        return start, stop
    # Moving each owner's ranges past those of the one before lets one sort and one running maximum serve them all.
    lift = np.unique(owner, return_inverse=True)[1] * (stop.max() - start.min() + 1)
    order = np.argsort(start + lift, kind="stable")
    start, lift = start[order], lift[order]
    reach = np.maximum.accumulate(stop[order] + lift)
    gaps = (start + lift)[1:] > reach[:-1]
    return start[np.r_[True, gaps]], (reach - lift)[np.r_[gaps, True]]


def _covered(runs: _Runs) -> Bytes:
    own = runs.program != _SHARED
    start, stop = runs.start[own], runs.stop[own]
    layers = [_merged(start, stop, runs.sweep[own]), _merged(start, stop, runs.program[own])]
    layers.append((runs.start[~own], runs.stop[~own]))
    edges = np.unique(np.concatenate([edge for layer in layers for edge in layer]))
    sweeps, programs, shared = (
        np.searchsorted(np.sort(starts), edges[:-1], "right") - np.searchsorted(np.sort(stops), edges[:-1], "right")
        for starts, stops in layers
    )
    times = np.where((programs > 1) | (shared > 0), 1, sweeps)
    lengths = np.diff(edges)
    return Bytes(int((lengths * times).sum()), int(lengths[times > 0].sum()))
