"""Prints a template kernel as C++: a call into matmul.h or convolution.h, with a lambda for the epilogue."""

from gpu_runner.compiler.backends.cpp.loops import CppNest
from gpu_runner.compiler.backends.cpp.values import STORED
from gpu_runner.compiler.backends.scopes import Code, Scope, indented
from gpu_runner.compiler.ir.attention import Attention
from gpu_runner.compiler.ir.index import Index
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.ir.templates import Convolution, Matmul, Packing, View


class CppTemplate(CppNest):
    def body(self) -> list[str]:
        sizes = [v.extent for v in self.nest.outer]
        if isinstance(packing := self.nest.template, Packing):
            given = self._numbers(*packing.right.shape[1:])
            return [f"pack({self._matrix(packing.right)}, {given}, threads, {self.nest.writes[0].name});"]
        lines = self._finish()
        match self.nest.template:
            case Matmul(left, right, packed):
                factor = f"Panels{{{packed.name}}}" if packed else self._matrix(right)
                given = self._numbers(*sizes[:2], left.shape[2], sizes[2])
                lines.append(f"multiply({self._matrix(left)}, {factor}, {given}, threads, finish);")
            case Attention(scores, weighing, right):
                factors = ", ".join(map(self._matrix, (*scores.operands, right)))
                given = self._numbers(*sizes[:2], *scores.right.shape[1:], sizes[2])
                lines += [*self._weigh(weighing), f"attend({factors}, {given}, threads, weigh, finish);"]
            case Convolution() as convolution:
                lines += self._convolve(convolution)
        return lines

    def _finish(self) -> list[str]:
        *rows, column = self.nest.outer
        assert self.nest.total
        self.scopes, self.lane_var = [Scope(frozenset(rows))], column
        with self._lanes(column, "begin", "end", self.schedule.width, "", self.nest.inner_loops[-1]):
            self.line("const vf total = load(values + (col - begin), lanes);")
            self.scopes[-1].known[self.nest.total] = Code("total")
            for store in self.nest.stores:
                self.line(f"store({self.address(store.buffer.name, store.offset)}, {self.vector(store.value)}, lanes);")
        parameters = "".join(f"int64_t {v.name}, " for v in rows) + "int64_t begin, int64_t end, const float* values"
        return [f"const auto finish = [=]({parameters}) {{", *indented(self.scopes[0].lines), "};"]

    def _weigh(self, weighing: Nest) -> list[str]:
        lines = CppNest(weighing, self.schedule).one_row()
        head = "const auto weigh = [=](int64_t matrix, int64_t row, const float* scores, float* __restrict weights) {"
        return [head, *indented(lines), "};"]

    def _convolve(self, convolution: Convolution) -> list[str]:
        image, weight, groups = convolution.image, convolution.weight, convolution.groups
        axes = [
            f"{{{self._numbers(size, axis.out, taps)}, {axis.stride}, {axis.padding}, {axis.dilation}}}"
            for axis, size, taps in zip(convolution.axes, image.shape[2:], weight.shape[2:], strict=True)
        ]
        channels = self._numbers(image.shape[1] // groups, self.nest.outer[1].extent // groups)
        winograd = self.schedule.winograd and convolution.may_transform
        flags = f"{convolution.transposed}, {winograd}".lower()
        tensors = [self._tensor(view) for view in (image, weight)]
        shape = f"{{{self.index(image.shape[0])}, {groups}, {channels}, {{{', '.join(axes)}}}, {flags}}}"
        return [f"convolve({tensors[0]},", f"         {tensors[1]},", f"         {shape}, threads, finish);"]

    def _matrix(self, view: View) -> str:
        place = self.address(view.buffer.name, view.start)
        return f"Matrix<{STORED[view.buffer.dtype]}>{{{place}, {self._numbers(*view.strides)}}}"

    def _tensor(self, view: View) -> str:
        place = self.address(view.buffer.name, view.start)
        return f"Tensor5<{STORED[view.buffer.dtype]}>{{{place}, {{{self._numbers(*view.strides)}}}}}"

    def _numbers(self, *numbers: Index) -> str:
        return ", ".join(map(self.index, numbers))
