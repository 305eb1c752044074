"""Watches the kernel's operators and page faults through the native probe, and its use of NumPy too."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from gpu_runner.problem.frameworks.base import Framework

_MOST_FAULTS = 64
_METHODS = "argmax argmin sort argsort partition argpartition searchsorted nonzero take dot"
"""The methods of an array that compute without a ufunc."""


class Probe:
    def __init__(self, library: str, framework: Framework | None = None) -> None:
        # PyDLL keeps the interpreter's lock, so that no thread of the kernel's gains time between two of our steps.
        self._native = ctypes.PyDLL(library)
        self._native.chains.restype = ctypes.c_char_p
        self._native.install()
        self.watching = self._fenced = False
        self._others: set[str] = set()
        self._watch_numpy()
        if framework:
            framework.observe(self)
            self._watch_allocations()
        for switch in ("_enable_record_function", "_clear_callbacks"):
            setattr(torch._C._autograd, switch, self._refuse)
            setattr(torch.autograd, switch, self._refuse)

    def watch(self, on: bool) -> None:
        self.watching = on
        self._native.watch(on)

    def saw(self, operator: str) -> None:
        if self.watching:
            self._others.add(operator)

    def watched(self, array: Any) -> Any:
        return array.view(self._watched) if self.watching else array

    def chains(self) -> list[list[str]]:
        """Returns each distinct nesting of operators seen while watching, outermost first."""
        lines = self._native.chains().decode(errors="replace").splitlines()
        return [line.split("\t") for line in lines] + [[name] for name in sorted(self._others)]

    @contextlib.contextmanager
    def trapping_faults(self) -> Iterator[None]:
        self._native.trap_faults(True)
        self._fenced = True
        try:
            yield
        finally:
            self._fenced = False
            self._native.trap_faults(False)

    def faults(self) -> list[int]:
        """Returns the addresses trapped since this was last asked."""
        addresses = (ctypes.c_void_p * _MOST_FAULTS)()
        return [address or 0 for address in addresses[: self._native.take_faults(addresses)]]

    def _refuse(self, *_: Any) -> None:
        """Does nothing, so the operators that the kernel meant to hide are seen."""

    def _watch_numpy(self) -> None:
        """Makes arrays that come from tensors report the arithmetic done on them and on their results."""
        probe, plain = self, torch.Tensor.numpy

        class Watched(np.ndarray[Any, Any]):
            def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
                probe.saw(f"numpy::{ufunc.__name__}")
                if "out" in kwargs:
                    kwargs["out"] = tuple(map(unwatched, kwargs["out"]))
                result = getattr(ufunc, method)(*map(unwatched, inputs), **kwargs)
                return result.view(Watched) if isinstance(result, np.ndarray) else result

            def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
                probe.saw(f"numpy::{func.__name__}")
                return super().__array_function__(func, types, args, kwargs)

        def reporting(name: str) -> Any:
            def method(array: Any, *args: Any, **kwargs: Any) -> Any:
                probe.saw(f"numpy::{name}")
                return getattr(np.ndarray, name)(array, *args, **kwargs)

            return method

        for name in _METHODS.split():
            setattr(Watched, name, reporting(name))
        self._watched = Watched

        def unwatched(value: Any) -> Any:
            return value.view(np.ndarray) if isinstance(value, Watched) else value

        def numpy(tensor: torch.Tensor, **options: Any) -> Any:
            return probe.watched(plain(tensor, **options))

        def keeping(convert: Any) -> Any:
            """Wraps `np.asarray` or the like, which would turn a watched array or a tensor into a plain array."""

            def converted(*args: Any, **kwargs: Any) -> Any:
                array = convert(*args, **kwargs)
                is_data = probe.watching and args and isinstance(args[0], Watched | torch.Tensor)
                return array.view(Watched) if is_data else array

            return converted

        torch.Tensor.numpy = numpy  # type: ignore[method-assign,assignment]
        for name in ("array", "asarray", "ascontiguousarray", "from_dlpack"):
            setattr(np, name, keeping(getattr(np, name)))

    def _watch_allocations(self) -> None:
        """Watches a kernel's new arrays too. In a fenced call torch allocates them, so that they get fences."""

        def allocating(make: Any, is_blank: bool) -> Any:
            def made(*args: Any, **kwargs: Any) -> Any:
                array = make(*args, **kwargs)
                if self._fenced and array.dtype.kind in "biufc":
                    tensor = torch.from_numpy(array)
                    return (torch.empty_like(tensor) if is_blank else tensor.clone()).numpy()
                return self.watched(array)

            return made

        for name in ("empty", "zeros", "ones", "full"):
            for each in (name, f"{name}_like"):
                setattr(np, each, allocating(getattr(np, each), name == "empty"))
