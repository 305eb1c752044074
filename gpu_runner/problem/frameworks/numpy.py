"""NumPy: a plain class with `__call__`. The arrays among its attributes are its parameters."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from importlib import import_module
from typing import Any
from unittest import mock

from gpu_runner.packages import installed
from gpu_runner.problem.frameworks.base import Held, Watch, leaves_of
from gpu_runner.problem.source import imports

_FITS = """def _fits(array, dtype, shape, strides=None):
    return (
        isinstance(array, numpy.ndarray)
        and not isinstance(array, (numpy.matrix, numpy.ma.MaskedArray))
        and array.dtype == dtype
        and array.shape == shape
        and array.flags.aligned
        and (array.strides == tuple(s * array.itemsize for s in strides) if strides else array.flags.c_contiguous)
    )"""


class NumPy:
    name = "numpy"
    method = "__call__"
    compiler: str | None = None
    is_thread_safe = True
    imports: tuple[str, ...] = ("import numpy",)
    fits = _FITS

    def recognises(self, source: str, methods: Collection[str]) -> bool:
        return self.method in methods and imports(source, "numpy")

    def toolchain(self) -> dict[str, str]:
        return installed(("numpy",), self.name, "`pip install numpy`.")

    def seed(self, number: int) -> None:
        import_module("numpy").random.seed(number)

    def adopt(self, model: Any, in_eval: bool) -> None:
        if not callable(model):
            raise TypeError(f"{type(model).__name__} has no __call__")

    def held_by(self, model: Any) -> Iterator[Held]:
        for access, value, replace in leaves_of(model, "self", lambda _: None, set()):
            if isinstance(value, import_module("numpy").ndarray) and value.dtype.kind in "biufc":
                yield Held(access, value, False, replace)

    def wrap(self, array: Any) -> Any:
        return array

    def unwrap(self, value: Any) -> Any:
        numpy = import_module("numpy")
        if isinstance(value, numpy.generic):
            return numpy.array(value)
        return value if isinstance(value, numpy.ndarray) else None

    def compiled(self, model: Any) -> Callable[..., Any]:
        raise TypeError("NumPy has no compiler")

    def in_float64(self) -> contextlib.AbstractContextManager[Any]:
        numpy = import_module("numpy")
        return mock.patch.multiple(numpy, float32=numpy.float64, float16=numpy.float64, single=numpy.float64)

    def observe(self, watch: Watch) -> None:
        """Does nothing, since the probe watches NumPy for every framework."""
