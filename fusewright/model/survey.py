"""Chooses the layers to make kernels for: the largest that can be one, grouped by graph and shapes."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from agent_runtime.contracts.whole_model import Group, Left
from agent_runtime.errors import NoKernelError
from fusewright.model.bounds import LayerBounds
from fusewright.model.calls import Use
from fusewright.model.layers.parts import Part, part_for

MOST_TRACES, MOST_FAILURES = 8, 3
"""The limits on tracing, for each set of layers of one class with the same weight shapes."""
TOO_SMALL = "too little to gain"
Calls = Mapping[Use, float]
"""How many of each use's calls are meant. Some may lie inside a layer that has a kernel of its own."""


@dataclass(frozen=True)
class Candidate:
    group: Group
    part: Part
    calls: Calls


class Survey:
    def __init__(self, bounds: LayerBounds, least_gain_ms: float, progress: Callable[[str], None]) -> None:
        self.bounds, self.least_gain_ms, self.progress = bounds, least_gain_ms, progress
        self._left = defaultdict[tuple[str, str], float](float)
        self._names = Counter[str]()
        self._height = functools.cache(self._height_of)
        self._kin = functools.cache(_kin)

    @property
    def left(self) -> tuple[Left, ...]:
        found = (Left(layer=layer, reason=reason, time_ms=ms) for (layer, reason), ms in self._left.items() if ms > 0)
        return tuple(sorted(found, key=lambda left: -left.time_ms))

    def among(self, calls: Calls) -> list[Candidate]:
        """Returns candidates, best first. Outer layers go first, so that their inner calls are grouped together."""
        pending, found = defaultdict[Use, float](float, calls), []
        while pending:
            outermost = max(pending, key=self._height)
            kin = {use: pending.pop(use) for use in list(pending) if self._kin(use) == self._kin(outermost)}
            for outcome, settled in self._settled(kin):
                if isinstance(outcome, Candidate):
                    found.append(outcome)
                    continue
                inner = inside(settled)
                self._left[type(outermost.layer).__name__, outcome] += _time_ms(settled) - _time_ms(inner)
                for use, count in inner.items():
                    pending[use] += count
        return sorted(found, key=lambda candidate: -candidate.group.gain_ms)

    def candidate(self, part: Part, calls: Calls, name: str | None = None) -> Candidate:
        """Returns a candidate for those of the `calls` that the part serves."""
        taken = {use: count for use, count in calls.items() if part.tensors_for(use) is not None}
        kind, free = type(part.problem.trace.use.layer).__name__, part.problem.trace.sizes.ranges
        ranges = [f"{n} from {low}{f' to {high}' if high else ''}" for n, (low, high) in sorted(free.items())]
        group = Group(
            name=name or self._name(kind),
            layer=kind,
            sites=tuple(dict.fromkeys(use.site for use in taken)),
            inputs=tuple(f"{str(a.seen.dtype)[6:]}{list(a.seen.shape)}" for a in part.problem.given),
            serves=", ".join(ranges) or "these sizes",
            calls=round(sum(taken.values())),
            time_ms=_time_ms(taken),
            floor_ms=sum(n * min(self.bounds.of(part, use), use.time_ms / use.calls) for use, n in taken.items()),
        )
        return Candidate(group, part, taken)

    def _settled(self, kin: dict[Use, float]) -> Iterator[tuple[Candidate | str, Calls]]:
        """Yields each group of calls with its candidate, or with the reason why it has none."""
        for use in list(kin):
            if reason := use.obstacle or ("it repeats blocks, which are taken one by one" if _repeats(use) else None):
                yield reason, {use: kin.pop(use)}
        failures, reason = 0, TOO_SMALL
        for _ in range(MOST_TRACES):
            if failures == MOST_FAILURES or not kin or _time_ms(kin) < self.least_gain_ms:
                break
            use = _heaviest(kin)
            self.progress(f"tracing {use.site or 'the model'} ({type(use.layer).__name__})")
            try:
                candidate = self.candidate(part_for(use), kin, "unnamed")
                if use not in candidate.calls:
                    raise NoKernelError("its settings change from call to call")
            except NoKernelError as error:
                failures, reason = failures + 1, str(error)
                yield reason, {use: kin.pop(use)}
                continue
            calls = {use: kin.pop(use) for use in candidate.calls}
            is_worthwhile = candidate.group.gain_ms >= self.least_gain_ms
            yield self.candidate(candidate.part, calls) if is_worthwhile else TOO_SMALL, calls
        if kin:
            yield reason if failures else TOO_SMALL, kin

    def _name(self, kind: str) -> str:
        stem = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", kind)
        stem = re.sub(r"[^a-z0-9]+", "_", stem.lower()).strip("_")[:60] or "layer"
        self._names[stem] += 1
        return f"{stem}_{self._names[stem]}"

    def _height_of(self, use: Use) -> int:
        return 1 + max((self._height(inner) for inner in _below(use)), default=0)


def inside(calls: Calls) -> dict[Use, float]:
    """Returns the calls of inner layers that these calls make."""
    inner = defaultdict[Use, float](float)
    for use, count in calls.items():
        for child in _below(use):
            inner[child] += use.inner[child] * count / use.calls
    return inner


def _below(use: Use) -> list[Use]:
    """Returns the calls that a layer makes to its own submodules. Leaving out the others rules out a cycle."""
    own = {id(layer) for layer in use.layer.modules()} - {id(use.layer)}
    return [inner for inner in use.inner if id(inner.layer) in own]


def _time_ms(calls: Calls) -> float:
    return sum(use.time_ms * count / use.calls for use, count in calls.items())


def _kin(use: Use) -> object:
    return type(use.layer), tuple(weight.shape for weight in use.layer.parameters())


def _heaviest(calls: Calls) -> Use:
    by_shapes = defaultdict[object, dict[Use, float]](dict)
    for use, count in calls.items():
        by_shapes[use.shapes][use] = count
    return next(iter(max(by_shapes.values(), key=_time_ms)))


def _repeats(use: Use) -> bool:
    """Whether the layer repeats a block. One kernel for the block serves every copy, and is much quicker to make."""
    blocks, waiting = defaultdict[object, set[str]](set), _below(use)
    while waiting:
        block = waiting.pop()
        if inner := _below(block):
            blocks[type(block.layer), *(type(part.layer) for part in inner)].add(block.site)
            waiting += inner
    return any(len(sites) > 1 for sites in blocks.values())
