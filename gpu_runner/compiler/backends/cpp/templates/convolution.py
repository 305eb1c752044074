"""Prints a convolution as a call into convolve.h, or into channels_last/."""

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.cpp.templates.base import CppTemplate
from gpu_runner.compiler.backends.cpp.values import STORED
from gpu_runner.compiler.ir.convolution import ChannelsLastConvolution, Convolution, Filter, FilterPreparation
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.ir.templates import View

_CHANNELS_LAST = ("tiles.h", "channels_last/interface.h")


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
        self.convolution, self.routine = nest.template, "run"
        self.headers = (*_CHANNELS_LAST, "channels_last/arithmetic.cpp", "channels_last/convolve.cpp")
        if nest.template.filter.depthwise:
            self.routine, self.headers = "run_depthwise", (*self.headers, "channels_last/depthwise.cpp")

    def call(self) -> list[str]:
        own = self.convolution
        axes = [
            f"{{{self.numbers(size, axis.out)}, {axis.stride}, {axis.padding}, {axis.dilation}}}"
            for axis, size in zip(own.axes, own.image.shape[1:3], strict=True)
        ]
        flags = f"{self.schedule.winograd}, {own.pads_with_zeros}".lower()
        return [
            *self.finish(),
            f"nhwc::convolve(nhwc::{self.routine},",
            f"               {{{_strided(self, own.image)}, {own.weights.buffer.name}, {_filter(own.filter)},",
            f"                {self.index(own.image.shape[0])}, {{{', '.join(axes)}}}, {flags}}}, finish);",
        ]


class CppFilterPreparation(CppTemplate):
    headers = (*_CHANNELS_LAST, "channels_last/prepare.cpp")

    def call(self) -> list[str]:
        own = self.nest.template
        assert isinstance(own, FilterPreparation)
        return [f"nhwc::prepare({_strided(self, own.weight)}, {_filter(own.filter)}, {self.nest.writes[0].name});"]


def _strided(emitter: CppTemplate, view: View) -> str:
    return f"{{{emitter.address(view.buffer.name, view.start)}, {{{emitter.numbers(*view.strides)}}}}}"


def _filter(own: Filter) -> str:
    taps, tile = (f"{{{down}, {across}}}" for down, across in (own.taps, own.tile))
    return f"{{{own.groups}, {own.inputs}, {own.outputs}, {taps}, {tile}, {str(own.depthwise).lower()}}}"


EMITTERS: dict[type, type[CppTemplate]] = {
    Convolution: CppConvolution,
    ChannelsLastConvolution: CppChannelsLast,
    FilterPreparation: CppFilterPreparation,
}
