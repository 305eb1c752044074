"""Optimises a module or a function of the caller's process. Nothing here is sandboxed: it is the caller's own code."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch.utils._pytree import tree_map_only

from agent_runtime.contracts.call import Call
from agent_runtime.contracts.problem import LiveModule, Problem
from agent_runtime.errors import FusewrightError, InputError
from gpu_runner.compiler import load_source
from gpu_runner.compiler.frontend.examples.exporting import export_examples
from gpu_runner.compiler.frontend.examples.marks import marks_of
from gpu_runner.compiler.frontend.guards.assumptions import literal
from gpu_runner.compiler.frontend.sizes.moving import Instance
from gpu_runner.compiler.runtime.function import _as_function, _as_module, _Function, _named, _without_a_kernel
from gpu_runner.copying import functions_behind, pickled, with_settings
from gpu_runner.problem.keywords import TakesKeywords, as_inputs, split
from gpu_runner.problem.loading import adopt, blank_instance, describe, tensors_in
from gpu_runner.skeleton import skeleton_of
from gpu_runner.toolchains import DSLS


def problem_from(
    target: Any,
    example_inputs: Any,
    folder: Path,
    backward: bool = False,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> Problem:
    """Exports a module or a function here, and leaves a copy of it in `folder` for the gates' child processes."""
    if not callable(target) or isinstance(target, type):
        given = f"the class {target.__name__}" if isinstance(target, type) else type(target).__name__
        raise InputError(f"expected a function or a torch.nn.Module, not {given}")
    module = target if isinstance(target, torch.nn.Module) else _as_module(target)
    marked = [Instance(module, _inputs(module, call), None, {}) for call in _calls(example_inputs, kwargs)]
    marks = marks_of([each.binding().arguments for each in marked], marked[0].binding().names, dynamic_shapes)
    # Detaching also drops Dynamo's marks, which would make the baseline's kernels general.
    examples = [each._replace(inputs=tree_map_only(torch.Tensor, torch.Tensor.detach, each.inputs)) for each in marked]
    tensors = [*tensors_in([each.inputs for each in examples]), *module.parameters(), *module.buffers()]
    devices = {tensor.device.type for tensor in tensors}
    dsl = next((d for d in DSLS.values() if {d.device} == devices), None)
    if dsl is None:
        raise InputError(
            f"the module and its inputs must all be on the CPU or on one GPU; they are on {sorted(devices)}"
        )
    has_keywords = any(split(each.inputs)[1] for each in examples)
    copy = functools.partial(pickled, module)
    try:
        graph, checked = export_examples(examples, marks, dsl.device, backward)
    except FusewrightError:
        raise
    except Exception as error:
        raise InputError(f"the module fails on its example inputs: {describe(error)}") from error
    judged = with_settings(adopt(TakesKeywords, module) if has_keywords else module)
    with (path := folder / "module.pickle").open("wb") as file:
        cloudpickle.dump((sys.path, copy(judged), copy(examples[0].inputs)), file)
        file.write(copy(list(checked.values())))  # Together, so that a tensor which they share is stored once.
    live = LiveModule(path=str(path), graph=graph, skeleton=skeleton_of(module), calls=tuple(checked))
    name = type(module).__name__
    return Problem(source=_summary(module), filename=name, dsl=dsl.name, live=live, backward=backward)


def _calls(example_inputs: Any, kwargs: Mapping[str, Any] | None) -> list[Call]:
    if kwargs is not None and not (isinstance(kwargs, Mapping) and all(isinstance(name, str) for name in kwargs)):
        raise InputError("kwargs must be a dictionary of keyword arguments")
    given = [example_inputs] if isinstance(example_inputs, torch.Tensor | Call) else example_inputs
    if not isinstance(given, list | tuple) or not (given or kwargs):
        raise InputError(
            "example_inputs must be a tensor, or a tuple of forward's positional arguments, or a list of "
            "fusewright.Call. Keyword arguments go in `kwargs`"
        )
    calls = [each for each in given if isinstance(each, Call)]
    if not calls:
        return [Call(*given, **kwargs or {})]
    if len(calls) < len(given) or kwargs:
        raise InputError("if one example is a fusewright.Call, all must be, and each holds its own keyword arguments")
    return calls


def _inputs(module: torch.nn.Module, call: Call) -> list[Any]:
    """Returns a call's inputs in one form however they were passed: by position, wherever that is possible."""
    signature = inspect.signature(module.forward)
    try:
        bound = signature.bind(*call.args, **call.kwargs)
    except TypeError as error:
        if hasattr(module.function if isinstance(module, _Function) else module.forward, "__wrapped__"):
            return as_inputs(call.args, call.kwargs)  # A decorator may take other arguments than it says.
        names = ", ".join(signature.parameters)
        hint = " Several examples are a list of fusewright.Call." if all(type(a) is tuple for a in call.args) else ""
        raise InputError(f"an example does not fit {type(module).__name__}({names}): {error}.{hint}") from None
    for name, value in list(bound.arguments.items()):
        own = signature.parameters[name]
        # A kernel cannot take a function or an object, but it can tell that one is the default.
        is_opaque = value is own.default and literal(value) is None and not isinstance(value, torch.Tensor)
        if is_opaque and own.kind is not own.POSITIONAL_ONLY and len(call.args) <= len(signature.parameters):
            del bound.arguments[name]
    return as_inputs(bound.args, bound.kwargs)


def _summary(module: torch.nn.Module) -> str:
    """Describes the module in comments, for people and LLMs to read."""
    return "".join(f"# {line}\n" for line in "\n\n".join(_descriptions(module)).splitlines())


def _descriptions(module: torch.nn.Module) -> Iterator[str]:
    sources: Sequence[Any] = [] if type(module).__module__.startswith("torch.") else [type(module)]
    if isinstance(module, _Function):
        name = getattr(_named(module.function), "__name__", "the function")
        yield f"Model.forward takes {inspect.signature(module.forward)}, and only calls {name}, as `self.function`."
        sources = functions_behind(module.function)
    if not isinstance(module, _Function) or list(module.children()):
        yield repr(module)
    for each in sources:
        with contextlib.suppress(OSError, TypeError):
            yield inspect.getsource(each).rstrip()


def drop_in(source: str, module: Any) -> Any:
    """Our own kernel.py makes its drop-in, whose pickles need only torch. A user's own kernel has only `ModelNew`."""
    if hasattr(file := _loaded(source), "_wrap_module"):
        return file.wrap(module)
    if not isinstance(module, torch.nn.Module):
        function = _without_a_kernel(module)
        return _as_function(drop_in(source, _as_module(function)), function, functools.partial(drop_in, source))
    return adopt(file.ModelNew, module, _pickling(source, type(module)))


def original_of(module: Any) -> Any:
    """Returns what a drop-in replaced, from which optimising it again starts."""
    module = _without_a_kernel(module)
    if base := vars(type(module)).get("_fusewright_base"):
        original: Any = object.__new__(base)
        object.__setattr__(original, "__dict__", vars(module))
        return original
    return module


def restore(source: str, base: type) -> torch.nn.Module:
    """Earlier pickles of drop-in modules, and those of a user's own kernel, name this function. It must stay here."""
    return blank_instance(_loaded(source).ModelNew, base, _pickling(source, base))


def _pickling(source: str, base: type) -> dict[str, Any]:
    return {"_fusewright_base": base, "__reduce_ex__": lambda self, _: (restore, (source, base), self.__getstate__())}


@functools.cache
def _loaded(source: str) -> Any:
    return load_source(source)
