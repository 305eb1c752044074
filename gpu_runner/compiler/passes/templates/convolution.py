"""Replaces extern convolutions with template kernels."""

from collections.abc import Collection

from gpu_runner.compiler.ir.convolution import Axis, ChannelsLastConvolution, Convolution, Filter, FilterPreparation
from gpu_runner.compiler.ir.expr import Buffer, const
from gpu_runner.compiler.ir.index import ONE, ZERO, of, product
from gpu_runner.compiler.ir.names import Names
from gpu_runner.compiler.ir.nest import Nest, Store
from gpu_runner.compiler.ir.templates import (
    LONGEST_DEPTH,
    View,
)
from gpu_runner.compiler.lowering.nodes import op_of
from gpu_runner.compiler.lowering.ops.call import per_axis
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
        weight = call.args["weight"].with_rank(4, 2)
        own = _filter(call, weight)
        prepared = Buffer(names.new(f"{weight.buffer.name}_prepared"), "float32", (of(own.prepared_floats),), (ONE,))
        store = Store(prepared, ZERO, const(0, "f32"))
        preparations[prepared] = Nest((), (), (store,), template=FilterPreparation(weight, own))
        return _channels_last(call, View.of(prepared), own)

    # A preparation is a step like any other, so freezing finds that it depends only on the weights.
    fused = with_epilogues(steps, results, template, alone)
    return [own for step in fused for own in (*(preparations[b] for b in step.reads if b in preparations), step)]


def _filter(call: ExternCall, weight: View) -> Filter:
    outputs, inputs, down, across = (size.example for size in weight.shape)
    groups = call.args["groups"]
    if inputs == 1 and outputs == groups:
        return Filter(1, 1, outputs, (down, across), (1, 1), depthwise=True)
    return Filter(groups, inputs, outputs // groups, (down, across), tuple(call.args["tile"]), depthwise=False)


def _channels_last(call: ExternCall, weights: View, own: Filter) -> ChannelsLastConvolution:
    args = call.args
    axes = map(Axis, call.writes[0].shape[1:-1], args["stride"], args["padding"], args["dilation"])
    image = args["input"].with_rank(4, 1)
    return ChannelsLastConvolution(image, weights, own, (Axis(ONE), *axes)[-2:], args["pads_with_zeros"])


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
