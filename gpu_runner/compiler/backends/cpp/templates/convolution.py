"""Prints a convolution as a call into convolve.h, or into channels_last/."""

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.cpp.templates.base import CppTemplate
from gpu_runner.compiler.backends.cpp.values import STORED
from gpu_runner.compiler.ir.convolution import (
    Axis,
    ChannelsLastConvolution,
    Convolution,
    Filter,
    FilterGradient,
    FilterPreparation,
)
from gpu_runner.compiler.ir.index import ZERO
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.ir.templates import View


def channels_last(*units: str) -> tuple[str, ...]:
    return "tiles.h", "channels_last/interface.h", *(f"channels_last/{unit}.cpp" for unit in units)


class CppConvolution(CppTemplate):
    headers = ("tiles.h", "convolution.h", "convolve.h")

    def call(self) -> list[str]:
        assert isinstance(self.nest.template, Convolution)
        return [*self.finish(), *self._convolve(self.nest.template)]

    def _convolve(self, convolution: Convolution) -> list[str]:
        image, weight, groups = convolution.image, convolution.weight, convolution.groups
        axes = [
            f"{{{self.numbers(size, axis.out, taps)}, {axis.stride}, {axis.padding}, {axis.dilation}}}"
            for axis, size, taps in zip(convolution.axes, image.shape[2:], weight.shape[2:], strict=True)
        ]
        channels = self.numbers(image.shape[1] // groups, self.nest.outer[1].extent // groups)
        winograd = self.schedule.winograd and convolution.may_transform
        flags = f"{convolution.transposed}, {winograd}".lower()
        tensors = [self._tensor(view) for view in (image, weight)]
        shape = f"{{{self.index(image.shape[0])}, {groups}, {channels}, {{{', '.join(axes)}}}, {flags}}}"
        return [f"convolve({tensors[0]},", f"         {tensors[1]},", f"         {shape}, threads, finish);"]

    def _tensor(self, view: View) -> str:
        place = self.address(view.buffer.name, view.start)
        return f"Tensor5<{STORED[view.buffer.dtype]}>{{{place}, {{{self.numbers(*view.strides)}}}}}"


class CppChannelsLast(CppTemplate):
    def __init__(self, nest: Nest, schedule: Schedule) -> None:
        super().__init__(nest, schedule)
        assert isinstance(nest.template, ChannelsLastConvolution)
        self.convolution = own = nest.template
        units = ["depthwise"] * own.filter.depthwise + ["transposed"] * own.transposed
        self.headers = channels_last("arithmetic", "prepare", "convolve", *units)

    def call(self) -> list[str]:
        own = self.convolution
        routine = "nhwc::run_depthwise" if own.filter.depthwise else "nhwc::run"
        if own.is_prepared:
            weights = f"{own.weights.buffer.name}, {{}}"
        else:
            weights = f"nullptr, {_raw(self, own.weights, own.filter, own.transposed)}"
        flags = f"{self.schedule.winograd}, {own.pads_with_zeros}, {own.transposed}".lower()
        return [
            *self.finish(),
            f"nhwc::convolve({f'nhwc::transposed<{routine}>' if own.transposed else routine},",
            f"               {{{_strided(self, own.image)}, {weights}, {_filter(own.filter)},",
            f"                {_sizes(self, own.image, own.axes)}, {flags}}}, finish);",
        ]


class CppFilterPreparation(CppTemplate):
    headers = channels_last("prepare", "transposed")

    def call(self) -> list[str]:
        own = self.nest.template
        assert isinstance(own, FilterPreparation)
        given = f"{_raw(self, own.weight, own.filter, bool(own.transposed))}, {_filter(own.filter)}"
        if not own.transposed:
            return [f"nhwc::prepare({given}, {self.nest.writes[0].name});"]
        axes = ", ".join(f"{{0, 0, {axis.stride}, 0, {axis.dilation}}}" for axis in own.transposed)
        return [f"nhwc::prepare_transposed({given}, {{{axes}}}, {self.nest.writes[0].name});"]


class CppFilterGradient(CppTemplate):
    headers = channels_last("arithmetic", "filter_gradient")

    def call(self) -> list[str]:
        own = self.nest.template
        assert isinstance(own, FilterGradient)
        blocking, winograd = ", ".join(map(str, own.blocking)), str(self.schedule.winograd).lower()
        return [
            f"nhwc::filter_gradient({{{_strided(self, own.image)}, nullptr, {{}}, {_filter(own.filter)},",
            f"                       {_sizes(self, own.image, own.axes)}, {winograd}}},",
            f"                      {_strided(self, own.upstream)}, {{{blocking}}}, {self.nest.writes[0].name});",
        ]


def _sizes(emitter: CppTemplate, image: View, axes: tuple[Axis, ...]) -> str:
    """Prints the batch and the axes."""
    printed = (
        f"{{{emitter.numbers(size, axis.out)}, {axis.stride}, {axis.padding}, {axis.dilation}}}"
        for axis, size in zip(axes, image.shape[1:3], strict=True)
    )
    return f"{emitter.index(image.shape[0])}, {{{', '.join(printed)}}}"


def _raw(emitter: CppTemplate, weight: View, own: Filter, transposed: bool) -> str:
    """Prints the steps of eager's weights between groups, outputs, inputs, rows and columns."""
    first, second, *taps = weight.strides
    if own.depthwise:
        steps = ZERO, first, ZERO
    else:
        steps = (first * own.inputs, second, first) if transposed else (first * own.outputs, first, second)
    return f"{{{emitter.address(weight.buffer.name, weight.start)}, {emitter.numbers(*steps, *taps)}}}"


def _strided(emitter: CppTemplate, view: View) -> str:
    return f"{{{emitter.address(view.buffer.name, view.start)}, {{{emitter.numbers(*view.strides)}}}}}"


def _filter(own: Filter) -> str:
    taps, tile = (f"{{{down}, {across}}}" for down, across in (own.taps, own.tile))
    return f"{{{own.groups}, {own.inputs}, {own.outputs}, {taps}, {tile}, {str(own.depthwise).lower()}}}"


EMITTERS: dict[type, type[CppTemplate]] = {
    Convolution: CppConvolution,
    ChannelsLastConvolution: CppChannelsLast,
    FilterPreparation: CppFilterPreparation,
    FilterGradient: CppFilterGradient,
}
