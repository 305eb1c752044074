"""The template kernel for convolutions."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from gpu_runner.compiler.ir.index import ONE, Index, print_index, product
from gpu_runner.compiler.ir.templates import Template, View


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
