"""The template kernels for convolutions: one for any layout, and one for channels-last images."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpu_runner.compiler.ir.index import ONE, Index, print_index, product
from gpu_runner.compiler.ir.templates import Template, View

WIDEST_VECTOR = 16
# What moving one float costs, in multiply-adds: from DRAM, through a transform, and into the prepared weights.
READING, TRANSFORMING, PREPARING = 13, 6, 12
STARTING = 5
"""What it costs to start a sum and to store it, which tells on few input channels."""


class Axis(NamedTuple):
    out: Index
    stride: int = 1
    padding: int = 0
    dilation: int = 1


@dataclass(frozen=True)
class Convolution(Template):
    """A convolution, padded out to three axes. Its nest's variables are the sample, channel, line and column."""

    image: View
    weight: View
    axes: tuple[Axis, ...]
    groups: int
    transposed: bool

    @property
    def operands(self) -> tuple[View, ...]:
        return self.image, self.weight

    @property
    def depth(self) -> int:
        spread = math.prod(axis.stride for axis in self.axes) if self.transposed else 1
        return self.image.shape[1].example * product(self.weight.shape[2:]).example // self.groups // spread

    @property
    def may_transform(self) -> bool:
        """Whether Winograd's transform applies, which takes two to five neighbouring taps on the middle axis.
        convolution.h also asks whether it pays."""
        axis, taps = self.axes[1], self.weight.shape[3].example
        if self.transposed:
            return axis.dilation == math.gcd(axis.dilation, axis.stride) and 1 < taps * axis.dilation / axis.stride < 6
        return (axis.stride, axis.dilation) == (1, 1) and 1 < taps < 6

    def __str__(self) -> str:
        taps = " x ".join(print_index(n) for n in self.weight.shape[2:] if n != ONE) or "1"
        kind = "transposed convolution" if self.transposed else "convolution"
        return f"a {kind} of {print_index(self.image.shape[1])} channels with {taps} taps"


class Filter(NamedTuple):
    """The shape of a channels-last convolution's weights, as `Filter` in runtime/channels_last/interface.h has it."""

    groups: int
    inputs: int
    outputs: int
    """Channels are those of one group. A depthwise filter has one group, with one input."""
    taps: tuple[int, int]
    tile: tuple[int, int]
    """The outputs in a tile of Winograd's transform, down and across. (1, 1) is no transform."""
    depthwise: bool

    @property
    def transforms(self) -> bool:
        return self.tile != (1, 1)

    @property
    def points(self) -> int:
        """The products that a tile takes, for each pair of channels."""
        return math.prod(outputs + taps - 1 for outputs, taps in zip(self.tile, self.taps, strict=True))

    @property
    def prepared_floats(self) -> int:
        """Room for the prepared weights on any instruction set."""
        vectors = self.groups * -(-self.outputs // WIDEST_VECTOR)
        terms = math.prod(self.taps) + (self.points if self.transforms else 0)
        return vectors + WIDEST_VECTOR + vectors * WIDEST_VECTOR * self.inputs * terms


def winograd_tile(result: Sequence[int], weight: Sequence[int], groups: int, frozen: bool) -> tuple[int, int]:
    """Chooses the tile for a convolution with no stride or dilation, given its shapes as eager has them.

    A larger tile takes fewer products. But more of it overhangs a small image, and it has more weights, which a model
    reads from DRAM, and without freezing prepares on every call.
    """
    (height, width), (down, across) = ((1, *shape[2:])[-2:] for shape in (result, weight))
    inputs, outputs = weight[1], weight[0] // groups
    tiles = {(3, 3): [(2, 2), (2, 4), (4, 4)], (1, 3): [(1, 4)]}.get((down, across), [])

    def cost(tile: tuple[int, int]) -> float:
        own = Filter(groups, inputs, outputs, (down, across), tile, depthwise=False)
        count, weights = result[0] * -(-height // tile[0]) * -(-width // tile[1]), own.points * inputs * outputs
        sums = count * outputs * (own.points if own.transforms else 1)
        overlapping = sorted((count * weights + STARTING * sums, READING * weights))
        transforms = own.transforms * TRANSFORMING * count * own.points * (max(inputs, WIDEST_VECTOR) + outputs)
        preparation = (own.transforms and not frozen) * PREPARING * weights
        return overlapping[1] + overlapping[0] / 4 + transforms + preparation

    return min([(1, 1), *tiles], key=cost)


@dataclass(frozen=True)
class ChannelsLastConvolution(Template):
    """A convolution whose image and result have their channels last. Its nest's variables are those of a matmul: the
    sample and the row as one, the column, and the channel."""

    image: View
    """Its axes are the sample, the row, the column and the channel, with any strides."""
    weights: View
    """What a `FilterPreparation` made."""
    filter: Filter
    axes: tuple[Axis, ...]
    pads_with_zeros: bool
    """Whether the padding was an operator of its own. Eager then multiplies its zeros, even by an infinite weight."""

    @property
    def operands(self) -> tuple[View, ...]:
        return self.image, self.weights

    @property
    def sizes(self) -> tuple[Index, ...]:
        return tuple(axis.out for axis in self.axes)

    @property
    def depth(self) -> int:
        return self.filter.inputs * math.prod(self.filter.taps)

    def __str__(self) -> str:
        own, channels = self.filter, print_index(self.image.shape[3])
        kind = "depthwise convolution" if own.depthwise else "convolution"
        text = f"a channels-last {kind} of {channels} channels with {own.taps[0]} x {own.taps[1]} taps"
        return text + (f", in Winograd tiles of {own.tile[0]} x {own.tile[1]}" if own.transforms else "")


@dataclass(frozen=True)
class FilterPreparation(Template):
    """A copy of a convolution's weights, in the order in which `ChannelsLastConvolution` reads them."""

    weight: View
    filter: Filter

    @property
    def operands(self) -> tuple[View, ...]:
        return (self.weight,)

    def __str__(self) -> str:
        return f"{self.weight.buffer.name}, cut into panels" + (" and transformed" if self.filter.transforms else "")
