"""Describes a compiled graph for `fusewright pack`, which checks a library against it and makes an operator of it.

A description has the graph's ATen operators and a summary of each argument. It holds no weights and no data.
"""

import math

import torch
from torch import Tensor

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.graph import Graph
from fusewright.backend.explain import examples_of
from fusewright.backend.records import GraphRecord

SAMPLED = 4096
"""A float tensor's mean and spread come from this many elements."""


class Sketch(Contract):
    """What it takes to draw a tensor like an argument."""

    dtype: str
    device: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    low: int | float = 0
    high: int | float = 0
    mean: float = 0
    spread: float = 0
    is_sorted: bool = False
    filler: int | None = None
    """The one negative value among indices, such as the -100 of a label that is ignored."""

    @staticmethod
    def of(tensor: Tensor) -> "Sketch":
        dtype, flat = str(tensor.dtype).removeprefix("torch."), tensor.detach().reshape(-1)
        sketch = Sketch(dtype=dtype, device=tensor.device.type, shape=tensor.shape, strides=tensor.stride())
        if not len(flat):
            return sketch
        if flat.is_floating_point() or flat.is_complex():
            return sketch.model_copy(update=_of_floats(flat[:: len(flat) // SAMPLED | 1]))
        return sketch.model_copy(update=_of_integers(flat))

    def drawn(self, generator: torch.Generator) -> Tensor:
        dtype = getattr(torch, self.dtype)
        span = 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        count = span if math.prod(self.shape) else 0
        if dtype.is_floating_point or dtype.is_complex:
            values = self._floats(count, torch.complex64 if dtype.is_complex else torch.float32, generator)
        elif dtype is torch.bool:
            values = torch.rand(count, generator=generator) < self.mean
        else:
            values = self._integers(count, generator)
        return values.to(self.device, dtype).as_strided(self.shape, self.strides)

    def _floats(self, count: int, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
        """A constant, such as a new model's bias, is varied too, since it would hide a wrong index."""
        values = torch.randn(count, dtype=dtype, generator=generator)
        values.mul_(self.spread or abs(self.mean) / 8 or 0.02).add_(self.mean)
        return values.clamp_(self.low, self.high) if self.low < self.high and not dtype.is_complex else values

    def _integers(self, count: int, generator: torch.Generator) -> Tensor:
        low, high = int(self.low), int(self.high)
        if self.is_sorted:  # Such as offsets, or the positions at which a cache is written.
            return torch.linspace(low, high, count, dtype=torch.float64).round()
        values = torch.randint(low, min(high + 1, 2**63 - 1), (count,), generator=generator)
        if self.filler is not None:
            values[1::4] = self.filler
        return values


class Description(Contract):
    version: int = 1
    forward: Graph
    backward: Graph | None = None
    arguments: tuple[Sketch | bool | int | float | None, ...]


def description_of(record: GraphRecord) -> str:
    assert record.executable
    with torch.no_grad():
        _, args = next(examples_of(record))
    arguments = [Sketch.of(a) if isinstance(a, Tensor) else a if isinstance(a, int | float) else None for a in args]
    forward = _without_lines(record.executable.graph_json)
    backward = _without_lines(record.backward.graph_json) if record.backward else None
    return Description(forward=forward, backward=backward, arguments=tuple(arguments)).model_dump_json() + "\n"


def _without_lines(text: str) -> Graph:
    graph = Graph.model_validate_json(text)
    nodes = tuple(node.model_copy(update={"line": None, "file": None}) for node in graph.nodes)
    return graph.model_copy(update={"nodes": nodes})


def _of_floats(sample: Tensor) -> dict[str, float]:
    sample = (sample.real if sample.is_complex() else sample).double()
    sample = sample[sample.abs() < 1e30]  # Masks are made of infinities, or nearly.
    if not len(sample):
        return {}
    found = {"low": sample.min(), "high": sample.max(), "mean": sample.mean(), "spread": sample.std(correction=0)}
    return {name: float(f"{float(value):.2g}") for name, value in found.items()}


def _of_integers(flat: Tensor) -> dict[str, float | None]:
    if flat.dtype is torch.bool:
        return {"mean": round(int(flat.count_nonzero()) / len(flat), 2)}
    flat = flat if flat.dtype.is_signed or flat.dtype is torch.uint8 else flat.long()
    low, high = int(flat.min()), int(flat.max())
    if flat.element_size() > 2 and low < 0 <= high and bool(((flat == low) | (flat >= 0)).all()):
        return {"low": int(flat[flat >= 0].min()), "high": high, "filler": low}
    return {"low": low, "high": high, "is_sorted": bool((flat[1:] >= flat[:-1]).all())}
