"""Profiles a model: which layers are called with what, and for how long."""

import contextlib
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from agent_runtime.errors import InputError
from fusewright.model.workload import Forward, Workload, timed_by_layer, wrapped
from gpu_runner.compiler.frontend.guards.assumptions import literal
from gpu_runner.problem.cases import distinct_elements

FEWEST_RUNS, MOST_RUNS, PROFILE_MS = 3, 25, 2000
SAMPLED = 4096


@dataclass(frozen=True)
class ValueStats:
    """A summary of a tensor's values, from which similar tensors can be drawn without keeping or sending it."""

    mean: float
    spread: float
    low: float
    high: float

    @staticmethod
    def of(tensor: Tensor) -> "ValueStats":
        flat = tensor.detach().reshape(-1)
        sample = flat[:: len(flat) // SAMPLED | 1] if tensor.is_floating_point() else flat
        sample = sample.double()
        sample = sample[sample.abs() < 1e30]  # Masks are made of infinities, or nearly.
        if not len(sample):
            return ValueStats(0, 1, -1, 1)
        return ValueStats(*map(float, (sample.mean(), sample.std(correction=0), sample.min(), sample.max())))

    def draw(self, like: Tensor) -> Tensor:
        if not like.is_floating_point():
            return torch.randint(int(self.low), int(self.high) + 1, like.shape, device=like.device).to(like.dtype)
        drawn = torch.randn(like.shape, device=like.device) * (self.spread or 1) + self.mean
        return (drawn.abs() if self.low >= 0 else drawn).to(like.dtype)


@dataclass(frozen=True)
class TensorSpec:
    """The shape, layout and type of a tensor that a layer was called with."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    values: ValueStats | None = field(default=None, compare=False)

    def blank(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def made_up(self) -> Tensor:
        assert self.values
        distinct = distinct_elements(tensor := self.blank())
        distinct.copy_(self.values.draw(distinct))
        return tensor


@dataclass(eq=False)
class Use:
    """All the calls of one layer with arguments of the same shapes and constants."""

    site: str
    layer: nn.Module
    structure: TreeSpec
    leaves: list[Any]
    obstacle: str | None
    """The reason why no kernel could take these arguments, if there is one."""
    calls: int = 0
    time_ms: float = 0
    inner: "dict[Use, int]" = field(default_factory=dict)
    """The calls of other layers that these calls made directly, with their counts."""

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(leaf.shape for leaf in self.leaves if isinstance(leaf, TensorSpec))

    def arguments(self, blank: bool = False) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.filled([v.blank() if blank else v.made_up() for v in self.leaves if isinstance(v, TensorSpec)])

    def filled(self, tensors: list[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = iter(tensors)
        leaves = [next(given) if isinstance(v, TensorSpec) else v for v in self.leaves]
        args, kwargs = tree_unflatten(leaves, self.structure)
        return args, kwargs


@dataclass(frozen=True)
class Profile:
    total_ms: float
    outermost: dict[Use, int]
    order: dict[str, list[Use]]
    """Each layer's calls in one run."""


def profile(model: nn.Module, workload: Workload) -> Profile:
    layers, outermost = dict(model.named_modules()), dict[Use, int]()
    known: dict[tuple[str, str], Use] = {}
    order: dict[str, list[Use]] = defaultdict(list)
    open_calls: list[Use] = []

    def recording(site: str, forward: Forward) -> Forward:
        def call(*args: Any, **kwargs: Any) -> Any:
            leaves, structure = tree_flatten((args, kwargs))
            key = site, repr((structure, [_spec(v) if _is_plain(v) else literal(v) or type(v) for v in leaves]))
            if (use := known.get(key)) is None:
                use = known[key] = _first_use(site, layers[site], structure, leaves)
            use.calls += 1
            siblings = open_calls[-1].inner if open_calls else outermost
            siblings[use] = siblings.get(use, 0) + 1
            open_calls.append(use)
            try:
                result = forward(*args, **kwargs)
            finally:
                open_calls.pop()
            order[site].append(use)
            return result

        return call

    with wrapped(layers, recording):
        workload(model)
    if not outermost:
        raise InputError("`run` never called the model that it was given; use its first argument")
    totals, times = list[float](), defaultdict[Use, list[float]](list)
    while len(totals) < FEWEST_RUNS or (len(totals) < MOST_RUNS and sum(totals) < PROFILE_MS):
        total_ms, by_site = timed_by_layer(workload, model, layers)
        totals.append(total_ms)
        sums = defaultdict[Use, float](float)
        for site, spans in by_site.items():
            if len(spans) != len(order[site]):
                raise InputError(f"two runs on the same inputs call {site or 'the model'} a different number of times")
            for use, span in zip(order[site], spans, strict=True):
                sums[use] += span / total_ms
        for use, share in sums.items():
            times[use].append(share)
    # Shares, because the whole machine's speed wanders from run to run, and the timers take a little themselves.
    total_ms = statistics.median(workload(model)[1] for _ in totals)
    for use, shares in times.items():
        use.time_ms = statistics.median(shares) * total_ms
    return Profile(total_ms, outermost, order)


def _is_plain(leaf: Any) -> bool:
    is_dense = type(leaf) in (Tensor, nn.Parameter) and leaf.layout == torch.strided
    return is_dense and not (leaf.is_nested or leaf.is_quantized or leaf.is_complex())


def _spec(tensor: Tensor, values: ValueStats | None = None) -> TensorSpec:
    return TensorSpec(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device, values)


def _first_use(site: str, layer: nn.Module, structure: TreeSpec, leaves: list[Any]) -> Use:
    for leaf in leaves:
        if not _is_plain(leaf) and literal(leaf) is None:
            kind = "nested, sparse, complex or subclassed tensor" if isinstance(leaf, Tensor) else type(leaf).__name__
            return Use(site, layer, structure, [], f"it takes a {kind}")
    with contextlib.suppress(RuntimeError):  # Under vmap, a tensor has no values to read.
        return Use(site, layer, structure, [_spec(t, ValueStats.of(t)) if _is_plain(t) else t for t in leaves], None)
    return Use(site, layer, structure, [], "it is called under a function transform")
