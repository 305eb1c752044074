"""Template kernels: matmuls and convolutions that a nest computes itself, with its stores as the epilogue."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from gpu_runner.compiler.ir.expr import Buffer, Expr, load, make
from gpu_runner.compiler.ir.index import ONE, ZERO, Index, Var, print_index, product
from gpu_runner.compiler.ir.lazy import Point, Shape, offset

FACTORS = {"mm": ("self", "mat2"), "bmm": ("self", "mat2"), "addmm": ("mat1", "mat2"), "baddbmm": ("batch1", "batch2")}
"""The arguments that each matmul operator multiplies."""


def matmul_axes(shape: Shape) -> tuple[Var, ...]:
    """Returns the variables of a nest that computes a batch of matrices: the matrix, the row and the column."""
    return Var("matrix", product(shape[:-2])), Var("row", shape[-2]), Var("col", shape[-1])


def result_of(role: str, *point: Index) -> Expr:
    """Stands for something that a template kernel computes at this point, and holds in registers."""
    return make("result", "f32", indices=point, attr=role)


@dataclass(frozen=True)
class View:
    """A strided window on a buffer, which PyTorch can take without a copy."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    start: Index = ZERO

    @staticmethod
    def of(buffer: Buffer) -> View:
        return View(buffer, buffer.shape, buffer.strides)

    def element(self, point: Point) -> Expr:
        """Loads one element, broadcasting as PyTorch does."""
        own = (ZERO if n == ONE else i for i, n in zip(point[len(point) - len(self.shape) :], self.shape, strict=True))
        return load(self.buffer, self.start + offset(list(own), self.strides))

    def with_rank(self, rank: int, at: int = 0) -> View:
        """Inserts axes of length 1 at `at`."""
        added = rank - len(self.shape)
        shape, strides = (
            (*old[:at], *[new] * added, *old[at:]) for old, new in ((self.shape, ONE), (self.strides, ZERO))
        )
        return View(self.buffer, shape, strides, self.start)


class Template(ABC):
    """A computation that a backend prints from a pattern of its own, and not from formulas."""

    is_rival = False
    """Whether it runs only where it is measured faster than the library's call."""

    @property
    @abstractmethod
    def operands(self) -> tuple[View, ...]: ...

    @property
    def sizes(self) -> tuple[Index, ...]:
        """The sizes that it needs besides its operands'."""
        return ()

    @property
    def depth(self) -> int:
        """Multiply-adds for each element of the result."""
        return 0


@dataclass(frozen=True)
class Matmul(Template):
    """A batched matmul. Its nest's variables are the matrix, the row and the column."""

    left: View
    right: View
    packed: Buffer | None = None
    """The copy of `right` that a `Packing` made, if the weights are frozen."""

    @property
    def operands(self) -> tuple[View, ...]:
        return self.left, View.of(self.packed) if self.packed else self.right

    @property
    def depth(self) -> int:
        return self.left.shape[2].example

    def __str__(self) -> str:
        return f"a matmul over {print_index(self.left.shape[2])}"


@dataclass(frozen=True)
class MatmulPair(Template):
    """Two matmuls that share an operand. The epilogue has the second as `result_of("second")`."""

    first: Matmul
    second: Matmul

    @property
    def operands(self) -> tuple[View, ...]:
        return tuple(dict.fromkeys((*self.first.operands, *self.second.operands)))

    @property
    def depth(self) -> int:
        return 2 * self.first.depth

    def __str__(self) -> str:
        return f"two matmuls over {print_index(self.first.left.shape[2])} that share an operand"


@dataclass(frozen=True)
class Packing(Template):
    """A copy of a matmul's right operand, in the order in which the matmul reads it."""

    right: View

    @property
    def operands(self) -> tuple[View, ...]:
        return (self.right,)

    def __str__(self) -> str:
        return f"{self.right.buffer.name}, cut into panels"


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
