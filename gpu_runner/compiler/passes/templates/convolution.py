"""Replaces extern convolutions with template kernels."""

from collections.abc import Collection

from gpu_runner.compiler.ir.convolution import Axis, Convolution
from gpu_runner.compiler.ir.expr import Buffer
from gpu_runner.compiler.ir.index import ONE, product
from gpu_runner.compiler.ir.templates import (
    LONGEST_DEPTH,
    View,
)
from gpu_runner.compiler.lowering.nodes import op_of
from gpu_runner.compiler.lowering.ops.call import per_axis
from gpu_runner.compiler.passes.fuse import ExternCall
from gpu_runner.compiler.passes.templates.epilogues import Step, with_epilogues


def with_convolutions(steps: list[Step], results: set[Buffer], kinds: Collection[type], alone: bool) -> list[Step]:
    return with_epilogues(steps, results, _template, alone) if Convolution in kinds else steps


def _template(call: ExternCall) -> Convolution | None:
    name, args, result = op_of(call.node), call.args, call.writes[0]
    if name != "convolution" or not 0 < product(args["weight"].shape[1:]).largest <= LONGEST_DEPTH:
        return None
    rank, image, weight = len(result.shape) - 2, args["input"].with_rank(5, 2), args["weight"].with_rank(5, 2)
    settings = [per_axis(args[key], rank) for key in ("stride", "padding", "dilation")]
    if not all(isinstance(number, int) for numbers in settings for number in numbers):
        return None
    axes = [Axis(ONE)] * (3 - rank) + list(map(Axis, result.shape[2:], *settings))
    for _ in range(2):  # Trailing axes that the window ignores are one long axis, which wastes fewer lanes.
        is_pointwise = all(a == Axis(n, 1, 0, a.dilation) for a, n in zip(axes[1:], image.shape[3:], strict=True))
        if is_pointwise and weight.shape[3:] == (ONE, ONE) and image.strides[3] == image.shape[4] * image.strides[4]:
            axes = [Axis(ONE), axes[0], Axis(axes[1].out * axes[2].out)]
            image, weight = _merged(image), _merged(weight)
    return Convolution(image, weight, tuple(axes), args["groups"], args["transposed"])


def _merged(view: View) -> View:
    """Merges the view's last two axes."""
    shape, strides = (*view.shape[:3], view.shape[3] * view.shape[4]), (*view.strides[:3], view.strides[4])
    return View(view.buffer, shape, strides, view.start).with_rank(5, 2)
