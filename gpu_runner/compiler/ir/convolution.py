"""The template kernels for convolutions: one for any layout, one for channels-last images, and a filter's gradient."""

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
CACHED_FLOATS, FEW_TILES = 4 << 20, 256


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

    @staticmethod
    def of(weight: Sequence[int], groups: int, transposed: bool = False, tile: Sequence[int] = (1, 1)) -> Filter:
        """Takes the shape of the weights as eager has it, for one axis or two."""
        (down, across), outputs, inputs = (1, *weight[2:])[-2:], weight[0] // groups, weight[1]
        if inputs == outputs == 1:
            return Filter(1, 1, groups, (down, across), (1, 1), depthwise=True)
        inputs, outputs = (outputs, inputs) if transposed else (inputs, outputs)
        return Filter(groups, inputs, outputs, (down, across), (tile[0], tile[1]), depthwise=False)

    @property
    def transforms(self) -> bool:
        return self.tile != (1, 1)

    @property
    def points(self) -> int:
        """The products that a tile takes, for each pair of channels."""
        return math.prod(outputs + taps - 1 for outputs, taps in zip(self.tile, self.taps, strict=True))

    def prepared_floats(self, phases: int = 1) -> int:
        """Returns room for the prepared weights on any instruction set. Each of a transposed convolution's phases has
        some of the taps, and a header of its own."""
        vectors = self.groups * -(-self.outputs // WIDEST_VECTOR)
        terms = math.prod(self.taps) + (self.points if self.transforms else 0)
        return phases * (vectors + WIDEST_VECTOR) + vectors * WIDEST_VECTOR * self.inputs * terms

    def tiles_in(self, result: Sequence[int]) -> int:
        """Counts the tiles of a result, given its shape as eager has it."""
        height, width = (1, *result[2:])[-2:]
        return result[0] * -(-height // self.tile[0]) * -(-width // self.tile[1])

    def is_prepared_by_tasks(self, result: Sequence[int]) -> bool:
        """Returns whether weights that are not frozen should be prepared a panel at a time, just before their use. A
        whole copy would take much memory and go through DRAM, and the tasks of a small image share no panel."""
        return self.prepared_floats() > CACHED_FLOATS and self.tiles_in(result) <= FEW_TILES


def winograd_tile(
    result: Sequence[int], weight: Sequence[int], groups: int, frozen: bool, is_differentiated: bool = False
) -> tuple[int, int]:
    """Chooses the tile for a convolution with no stride or dilation, given its shapes as eager has them.

    A larger tile takes fewer products. But more of it overhangs a small image, and it has more weights, which a model
    reads from DRAM, and without freezing prepares on every call.

    It also rounds more. In the forward graph of training that would move more values across a ReLU's kink, each of
    which changes the gradients by far more than the rounding does. So such a graph takes tiles of up to four outputs.
    """
    plain = Filter.of(weight, groups)
    inputs, outputs = plain.inputs, plain.outputs
    tiles = [] if plain.depthwise else {(3, 3): [(2, 2), (2, 4), (4, 4)], (1, 3): [(1, 4)]}.get(plain.taps, [])

    def cost(tile: tuple[int, int]) -> float:
        own = plain._replace(tile=tile)
        count, weights = own.tiles_in(result), own.points * inputs * outputs
        sums = count * outputs * (own.points if own.transforms else 1)
        overlapping = sorted((count * weights + STARTING * sums, READING * weights))
        transforms = own.transforms * TRANSFORMING * count * own.points * (max(inputs, WIDEST_VECTOR) + outputs)
        preparation = (own.transforms and not frozen) * PREPARING * weights
        return overlapping[1] + overlapping[0] / 4 + transforms + preparation

    return min([(1, 1), *(tile for tile in tiles if not is_differentiated or math.prod(tile) <= 4)], key=cost)


@dataclass(frozen=True)
class ChannelsLastConvolution(Template):
    """A convolution whose image and result have their channels last. Its nest's variables are those of a matmul: the
    sample and the row as one, the column, and the channel."""

    image: View
    """Its axes are the sample, the row, the column and the channel, with any strides."""
    weights: View
    """What a `FilterPreparation` made, or else eager's weights, which the tasks then prepare."""
    filter: Filter
    axes: tuple[Axis, ...]
    pads_with_zeros: bool
    """Whether the padding was an operator of its own. Eager then multiplies its zeros, even by an infinite weight."""
    transposed: bool = False

    @property
    def is_prepared(self) -> bool:
        return len(self.weights.shape) == 1

    @property
    def operands(self) -> tuple[View, ...]:
        return self.image, self.weights

    @property
    def sizes(self) -> tuple[Index, ...]:
        return tuple(axis.out for axis in self.axes)

    @property
    def depth(self) -> int:
        phases = math.prod(axis.stride for axis in self.axes) if self.transposed else 1
        return -(-self.filter.inputs * math.prod(self.filter.taps) // phases)

    def __str__(self) -> str:
        own, channels = self.filter, print_index(self.image.shape[3])
        kind = "transposed " * self.transposed + "depthwise " * own.depthwise + "convolution"
        text = f"a channels-last {kind} of {channels} channels with {own.taps[0]} x {own.taps[1]} taps"
        return text + (f", in Winograd tiles of {own.tile[0]} x {own.tile[1]}" if own.transforms else "")


@dataclass(frozen=True)
class FilterPreparation(Template):
    """A copy of a convolution's weights, in the order in which `ChannelsLastConvolution` reads them."""

    weight: View
    filter: Filter
    transposed: tuple[Axis, ...] = ()
    """The axes of a transposed convolution, whose strides and dilations divide the taps between its phases."""

    @property
    def operands(self) -> tuple[View, ...]:
        return (self.weight,)

    def __str__(self) -> str:
        return f"{self.weight.buffer.name}, cut into panels" + (" and transformed" if self.filter.transforms else "")


class Blocking(NamedTuple):
    """How a filter's gradient is cut into tasks: by blocks of a group's channels, and by slices of the pixels."""

    inputs: int
    outputs: int
    slices: int


def gradient_blocking(own: Filter, result: Sequence[int], threads: int) -> Blocking:
    """A larger block copies each pixel less often, but its sums must stay in the cache. The pixels are sliced only if
    the threads could not share the blocks evenly."""
    taps = math.prod(own.taps)
    inputs = _even_piece(own.inputs, 256 if taps == 1 else min(max(1024 // taps, 1), 64))
    outputs = _even_piece(own.outputs, 64 if own.depthwise else 256 if taps == 1 else 128)
    blocks = own.groups * -(-own.inputs // inputs) * -(-own.outputs // outputs)
    most = max(min(threads, result[0] * math.prod(result[2:]) // 256), 1)
    shared_evenly = (n for n in range(1, most) if -n * blocks % threads <= n * blocks / 8)
    return Blocking(inputs, outputs, next(shared_evenly, most))


def _even_piece(whole: int, most: int) -> int:
    piece = -(-whole // -(-whole // most))
    return min(-(-piece // WIDEST_VECTOR) * WIDEST_VECTOR, most)


def gradient_tile(own: Filter, result: Sequence[int], blocking: Blocking) -> tuple[int, int]:
    """Chooses Winograd's tile for the gradient of a filter with no stride or dilation."""
    inputs, outputs = min(own.inputs, blocking.inputs), min(own.outputs, blocking.outputs)
    tiles = [] if own.depthwise else {(3, 3): [(4, 4)], (1, 3): [(1, 4)]}.get(own.taps, [])

    def cost(tile: tuple[int, int]) -> float:
        tiled = own._replace(tile=tile)
        each = inputs * outputs + tiled.transforms * 2 * TRANSFORMING * (max(inputs, WIDEST_VECTOR) + outputs)
        return tiled.points * (tiled.tiles_in(result) * each + PREPARING * blocking.slices * inputs * outputs)

    return min([(1, 1), *tiles], key=cost)


@dataclass(frozen=True)
class FilterGradient(Template):
    """The gradient of a convolution's weights, in eager's order, with one part for each slice of the pixels."""

    image: View
    upstream: View
    """The axes of both are the sample, the row, the column and the channel, with any strides."""
    filter: Filter
    axes: tuple[Axis, ...]
    blocking: Blocking

    @property
    def operands(self) -> tuple[View, ...]:
        return self.image, self.upstream

    @property
    def depth(self) -> int:
        return product(self.upstream.shape).example * self.filter.inputs * math.prod(self.filter.taps)

    def __str__(self) -> str:
        own, (inputs, outputs) = self.filter, (print_index(view.shape[3]) for view in self.operands)
        text = f"the gradient of a filter from {inputs} to {outputs} channels with {own.taps[0]} x {own.taps[1]} taps"
        return text + (f", in Winograd tiles of {own.tile[0]} x {own.tile[1]}" if own.transforms else "")
