"""Optimises a module that lives in the caller's process. Nothing here is sandboxed: it is the caller's own code."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import cloudpickle
import torch

from agent_runtime.contracts.problem import LiveModule, Problem
from agent_runtime.errors import FusewrightError, InputError
from gpu_runner.compiler import load_source
from gpu_runner.compiler.frontend.capture import capture
from gpu_runner.compiler.frontend.guards.paths import INSTALLED
from gpu_runner.problem.loading import adopt, blank_instance, describe, tensors_in
from gpu_runner.skeleton import skeleton_of
from gpu_runner.toolchains import DSLS


def problem_from(module: Any, example_inputs: Any, folder: Path, backward: bool = False) -> Problem:
    """Export the module here, and leave a copy of it in `folder` for the gates' child processes."""
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"expected a torch.nn.Module, not {type(module).__name__}")
    if not isinstance(example_inputs, torch.Tensor | list | tuple):
        raise InputError("example_inputs must be a tensor, or a tuple of forward's positional arguments")
    inputs = [example_inputs] if isinstance(example_inputs, torch.Tensor) else list(example_inputs)
    devices = {t.device.type for t in [*tensors_in(inputs), *module.parameters(), *module.buffers()]}
    dsl = next((d for d in DSLS.values() if {d.device} == devices), None)
    if dsl is None:
        raise InputError(
            f"the module and its inputs must all be on the CPU or on one GPU; they are on {sorted(devices)}"
        )
    try:
        graph = capture(module, inputs, dsl.device, backward=backward)
    except FusewrightError:
        raise
    except Exception as error:
        raise InputError(f"the module fails on its example inputs: {describe(error)}") from error
    path = folder / "module.pickle"
    path.write_bytes(_pickled(module, inputs))
    name, live = type(module).__name__, LiveModule(path=str(path), graph=graph, skeleton=skeleton_of(module))
    return Problem(source=_summary(module), filename=name, dsl=dsl.name, live=live, backward=backward)


def _summary(module: torch.nn.Module) -> str:
    """Describes the module in comments, for people and LLMs to read."""
    text = repr(module)
    with contextlib.suppress(OSError, TypeError):
        text += "" if type(module).__module__.startswith("torch.") else f"\n\n{inspect.getsource(type(module))}"
    return "".join(f"# {line}\n" for line in text.splitlines())


def _pickled(module: torch.nn.Module, inputs: Sequence[Any]) -> bytes:
    """Pickles the caller's own classes by value, since importing their file in a child would run its script."""
    homes = {sys.modules.get(type(layer).__module__) for layer in module.modules()}
    own = [home for home in homes if home and not str(getattr(home, "__file__", "")).startswith(INSTALLED)]
    with contextlib.ExitStack() as registered:
        for home in own:
            if (
                home.__name__.split(".")[0] != "torch"
                and home.__name__ not in cloudpickle.list_registry_pickle_by_value()
            ):
                cloudpickle.register_pickle_by_value(home)
                registered.callback(cloudpickle.unregister_pickle_by_value, home)
        try:
            return bytes(cloudpickle.dumps((sys.path, cloudpickle.dumps(module), cloudpickle.dumps(list(inputs)))))
        except Exception as error:
            raise InputError(f"the gates need a copy of the module, and it cannot be pickled: {error}") from error


def drop_in(source: str, module: torch.nn.Module) -> torch.nn.Module:
    return adopt(_mixin(source), module, _pickling(source, type(module)))


def original_of(module: Any) -> Any:
    """Returns the module that a drop-in replaced, from which optimising it again starts."""
    if base := vars(type(module)).get("_fusewright_base"):
        original: Any = object.__new__(base)
        object.__setattr__(original, "__dict__", vars(module))
        return original
    return module


def restore(source: str, base: type) -> torch.nn.Module:
    """Pickles of drop-in modules name this function, so it must stay here."""
    return blank_instance(_mixin(source), base, _pickling(source, base))


def _pickling(source: str, base: type) -> dict[str, Any]:
    return {"_fusewright_base": base, "__reduce_ex__": lambda self, _: (restore, (source, base), self.__getstate__())}


@functools.cache
def _mixin(source: str) -> type:
    return cast(type, load_source(source).ModelNew)
