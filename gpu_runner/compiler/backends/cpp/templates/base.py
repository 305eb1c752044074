"""What the C++ templates share: a call into runtime/, with a lambda for the epilogue."""

from abc import abstractmethod

from gpu_runner.compiler.backends.cpp.loops import CppNest
from gpu_runner.compiler.backends.cpp.values import STORED
from gpu_runner.compiler.backends.scopes import Code, Scope, indented
from gpu_runner.compiler.ir.index import Index
from gpu_runner.compiler.ir.templates import View


class CppTemplate(CppNest):
    def body(self) -> list[str]:
        return ["const int threads = omp_get_num_threads();", *self.call()]

    @abstractmethod
    def call(self) -> list[str]: ...

    def finish(self) -> list[str]:
        *rows, column = self.nest.outer
        assert self.nest.total
        self.scopes, self.lane_var = [Scope(frozenset(rows))], column
        with self._lanes(column, "begin", "end", self.schedule.width, "", self.nest.inner_loops[-1]):
            self.line("const vf total = load(values + (col - begin), lanes);")
            self.scopes[-1].known[self.nest.total] = Code("total")
            self.load_other_results()
            for store in self.nest.stores:
                self.line(f"store({self.address(store.buffer.name, store.offset)}, {self.vector(store.value)}, lanes);")
        parameters = "".join(f"int64_t {v.name}, " for v in rows) + "int64_t begin, int64_t end, const float* values"
        return [f"const auto finish = [=]({parameters}) {{", *indented(self.scopes[0].lines), "};"]

    def load_other_results(self) -> None:
        """Defines, inside the epilogue's loop, any results that it has besides the total."""

    def matrix(self, view: View) -> str:
        place = self.address(view.buffer.name, view.start)
        return f"Matrix<{STORED[view.buffer.dtype]}>{{{place}, {self.numbers(*view.strides)}}}"

    def numbers(self, *numbers: Index) -> str:
        return ", ".join(map(self.index, numbers))
