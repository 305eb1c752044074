"""Replaces extern convolutions with template kernels."""

import math
from collections.abc import Collection

from gpu_runner.compiler.ir.convolution import (
    Axis,
    Blocking,
    ChannelsLastConvolution,
    Convolution,
    Filter,
    FilterGradient,
    FilterPreparation,
)
from gpu_runner.compiler.ir.expr import Buffer, const
from gpu_runner.compiler.ir.index import ONE, ZERO, of, product
from gpu_runner.compiler.ir.lazy import Shape
from gpu_runner.compiler.ir.names import Names
from gpu_runner.compiler.ir.nest import Nest, Store
from gpu_runner.compiler.ir.templates import LONGEST_DEPTH, Template, View
from gpu_runner.compiler.lowering.nodes import op_of
from gpu_runner.compiler.lowering.ops.call import per_axis
from gpu_runner.compiler.passes.convolution_gradients import FILTER_GRADIENT
from gpu_runner.compiler.passes.fuse import ExternCall
from gpu_runner.compiler.passes.templates.epilogues import Step, with_epilogues


def with_convolutions(steps: list[Step], results: set[Buffer], kinds: Collection[type], alone: bool) -> list[Step]:
    if Convolution not in kinds:
        return steps
    names = Names(buffer.name for step in steps for buffer in (*step.reads, *step.writes))
    preparations: dict[Buffer, Nest] = {}

    def template(call: ExternCall) -> Convolution | ChannelsLastConvolution | None:
        if not call.args.get("channels_last"):
            return _template(call)
        args = call.args
        weights, own, axes = args["weight"].with_rank(4, 2), _filter(call), _axes(call, call.writes[0].shape)
        if not args["prepared_by_tasks"]:
            phased = axes if args["transposed"] else ()
            floats = of(own.prepared_floats(math.prod(axis.stride for axis in phased)))
            prepared = Buffer(names.new(f"{weights.buffer.name}_prepared"), "float32", (floats,), (ONE,))
            preparations[prepared] = _filling(prepared, FilterPreparation(weights, own, phased))
            weights = View.of(prepared)
        image = args["input"].with_rank(4, 1)
        return ChannelsLastConvolution(image, weights, own, axes, args["pads_with_zeros"], args["transposed"])

    # A preparation is a step like any other, so freezing finds that it depends only on the weights.
    fused = with_epilogues([_as_filter_gradient(step) for step in steps], results, template, alone)
    return [own for step in fused for own in (*(preparations[b] for b in step.reads if b in preparations), step)]


def _filling(buffer: Buffer, template: Template) -> Nest:
    return Nest((), (), (Store(buffer, ZERO, const(0, "f32")),), template=template)


def _as_filter_gradient(step: Step) -> Step:
    if not (isinstance(step, ExternCall) and step.node.op == FILTER_GRADIENT):
        return step
    image, upstream = step.args["input"], step.args["grad_output"]
    views, blocking = (image.with_rank(4, 1), upstream.with_rank(4, 1)), Blocking(*step.args["blocking"])
    return _filling(step.writes[0], FilterGradient(*views, _filter(step), _axes(step, upstream.shape), blocking))


def _filter(call: ExternCall) -> Filter:
    args = call.args
    return Filter.of([size.example for size in args["weight"].shape], args["groups"], args["transposed"], args["tile"])


def _axes(call: ExternCall, result: Shape) -> tuple[Axis, ...]:
    return (Axis(ONE), *map(Axis, result[1:-1], call.args["stride"], call.args["padding"], call.args["dilation"]))[-2:]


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
