"""Prints a convolution as a call into convolve.h."""

from gpu_runner.compiler.backends.cpp.templates.base import CppTemplate
from gpu_runner.compiler.backends.cpp.values import STORED
from gpu_runner.compiler.ir.convolution import Convolution
from gpu_runner.compiler.ir.templates import View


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


EMITTERS: dict[type, type[CppTemplate]] = {Convolution: CppConvolution}
