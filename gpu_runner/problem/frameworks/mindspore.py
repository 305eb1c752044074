"""MindSpore on the CPU: an `nn.Cell` with `construct`. Its protobuf conflicts with AutoGen's."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from importlib import import_module
from typing import Any
from unittest import mock

from gpu_runner.packages import installed
from gpu_runner.problem.frameworks.base import Held, Watch, leaves_of
from gpu_runner.problem.source import imports

_FITS = """def _fits(tensor, dtype, shape, strides=None):
    return (
        isinstance(tensor, mindspore.Tensor)
        and tensor.dtype == getattr(mindspore, dtype)
        and tensor.shape == shape
        and tensor.is_contiguous()
        and str(tensor.device).startswith("CPU")
        and not mindspore.common.api._pynative_executor.requires_grad()
    )"""


class MindSpore:
    name = "mindspore"
    method = "construct"
    compiler: str | None = "mindspore.jit"
    is_thread_safe = False  # Now and then, `ops.Custom` gives one thread the result for the other's arguments.
    imports: tuple[str, ...] = ("import mindspore",)
    fits = _FITS

    @functools.cached_property
    def _ms(self) -> Any:
        (module := import_module("mindspore")).set_device("CPU")
        return module

    def recognises(self, source: str, methods: Collection[str]) -> bool:
        return imports(source, "mindspore") and self.method in methods

    def toolchain(self) -> dict[str, str]:
        advice = "It conflicts with the [models] extra, so `pip install mindspore 'numpy<2'` in a new environment."
        return installed(("mindspore",), self.name, advice)

    def seed(self, number: int) -> None:
        self._ms.set_seed(number)
        import_module("numpy").random.seed(number)

    def adopt(self, model: Any, in_eval: bool) -> None:
        if not isinstance(model, self._ms.nn.Cell):
            raise TypeError(f"{type(model).__name__} is not a mindspore.nn.Cell")
        if in_eval:
            model.set_train(False)

    def held_by(self, model: Any) -> Iterator[Held]:
        cells = list(model.cells_and_names())
        seen, bookkeeping = {id(cell) for _, cell in cells}, set(vars(self._ms.nn.Cell()))
        for path, cell in cells:
            access = "self" + "".join(f"[{p}]" if p.isdigit() else f".{p}" for p in path.split(".") if p)
            own = {name: value for name, value in vars(cell).items() if name not in bookkeeping}
            groups = (own, cell._params_list, cell._params, cell._buffers)
            known: set[int] = set()
            for group, name in [(each, key) for each in groups for key in each]:
                put = functools.partial((vars(cell) if group is own else group).__setitem__, name)
                for place, tensor, replace in leaves_of(group[name], f"{access}.{name}", put, seen):
                    if isinstance(tensor, self._ms.Tensor) and id(tensor) not in known:
                        known.add(id(tensor))
                        is_learnt = isinstance(tensor, self._ms.Parameter) and tensor.requires_grad
                        rebind = functools.partial(self._replace, tensor, replace)
                        yield Held(place, tensor.asnumpy(), is_learnt, rebind)

    def _replace(self, old: Any, replace: Callable[[Any], None], array: Any) -> None:
        """Rebinds a tensor to the array's memory. A parameter's dtype is fixed, and a new one would copy the array."""
        new = self.wrap(array)
        if isinstance(old, self._ms.Parameter):
            holder = old if old.dtype == new.dtype else self._ms.Parameter(new, old.name, old.requires_grad)
            holder.assign_value(new)
            new = holder
        replace(new)

    def wrap(self, array: Any) -> Any:
        return self._ms.Tensor.from_numpy(array)

    def unwrap(self, value: Any) -> Any:
        return value.asnumpy() if isinstance(value, self._ms.Tensor) else None

    def compiled(self, model: Any) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            return model(*arguments)

        graph: Callable[..., Any] = self._ms.jit(call)
        return graph

    def in_float64(self) -> contextlib.AbstractContextManager[Any]:
        stack = contextlib.ExitStack()
        for owner in (self._ms, self._ms.common.dtype):
            stack.enter_context(mock.patch.multiple(owner, float32=self._ms.float64, float16=self._ms.float64))
        return stack

    def observe(self, watch: Watch) -> None:
        def dispatch(_: Any, func: Any, args: Any = (), kwargs: Any = None) -> Any:
            watch.saw(f"mindspore::{func.name}")
            return func(*args, **(kwargs or {}))

        def reporting(owner: Any, method: str) -> None:
            run = getattr(owner, method)

            def reported(*args: Any, **kwargs: Any) -> Any:
                watch.saw("mindspore::jit")
                return run(*args, **kwargs)

            setattr(owner, method, reported)

        ms = self._ms
        type("Watching", (ms.MsDispatchMode,), {"__ms_dispatch__": dispatch})().__enter__()
        reporting(import_module("mindspore.graph.api")._JitExecutor, "__call__")
        reporting(ms.nn.Cell, "compile_and_run")
        plain = ms.Tensor.asnumpy
        ms.Tensor.asnumpy = lambda tensor: watch.watched(plain(tensor))
