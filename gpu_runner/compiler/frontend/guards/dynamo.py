"""Has Dynamo trace one forward pass, to learn what it reads besides its arguments."""

import ast
import builtins
import logging
import re
import time
import traceback
import types
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from agent_runtime.errors import NoKernelError
from gpu_runner.compiler.runtime.checks import _LIBRARIES, _package_of
from gpu_runner.compiler.runtime.function import _Function, _named
from gpu_runner.problem.keywords import split
from gpu_runner.problem.loading import located

_LOGGING = [
    getattr(owner, name) for owner in (logging, logging.Logger) for name in ("debug", "info", "warning", "error")
]
_CONFIG: dict[str, Any] = {
    "allow_rnn": True,
    "automatic_dynamic_shapes": False,
    "capture_dynamic_output_shape_ops": True,
    "capture_scalar_outputs": True,
    "ignore_logger_methods": {print, time.sleep, warnings.warn, *_LOGGING},  # They read nothing that bears on a result.
    "side_effect_replay_policy": "warn",
    "specialize_float": True,
    "specialize_int": True,
}


@dataclass(frozen=True)
class Read:
    """One of Dynamo's guards."""

    kind: str
    """Dynamo's name for the kind of guard, such as `CONSTANT_MATCH`."""
    source: Any
    """Dynamo's account of where the value was found. Its `name` is an expression, and its `base` another source."""
    details: Mapping[str, Any]


@dataclass(frozen=True)
class Trace:
    reads: list[Read]
    scope: dict[str, Any]
    """The namespace in which a source's name is evaluated."""
    home: dict[str, Any]
    """The globals that a source's `G` stands for."""
    codes: list[types.CodeType]
    """The code of every function that was traced."""
    operands: set[str]
    """The sources of the tensors that operators were given. Of any other, only the shape and the like were read."""
    unwrapped: set[str]
    """The sources of the tensors whose values became Python's or NumPy's numbers."""
    changed: list[str]
    """The sources of the objects that `forward` changed."""

    def value(self, source: Any) -> Any:
        return eval(source.name, self.scope)


def _call(self: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return self.__class__.forward(self, *args, **kwargs)


def is_library(thing: Any) -> bool:
    """Returns whether a function or a class is PyTorch's, NumPy's or Python's own."""
    return _package_of(thing) in _LIBRARIES


def trace(model: nn.Module, inputs: Sequence[Any]) -> Trace:
    """Traces a call without running it or changing `model`. Raises `NoKernelError`."""
    from torch._dynamo.convert_frame import fullgraph_capture
    from torch._dynamo.guards import _get_closure_vars
    from torch._dynamo.utils import get_metrics_context

    # Dynamo finds any globals but the outermost frame's by importing their module, which a script's may not allow.
    forwards = (_named(m.function) if isinstance(m, _Function) else type(m).forward for m in model.modules())
    homes = (f.__globals__ for f in forwards if hasattr(f, "__globals__") and not is_library(f))
    home = next(homes, {"__builtins__": builtins})
    before, (args, kwargs) = set(home), split(inputs)
    try:
        with (
            get_metrics_context(),
            torch._dynamo.config.patch(**_CONFIG),
            warnings.catch_warnings(record=True, action="always") as warned,
        ):
            captured = fullgraph_capture(types.FunctionType(_call.__code__, home), (model, args, kwargs))
        scope = {**_get_closure_vars(), "G": dict(home), "L": {"self": model, "args": args, "kwargs": kwargs}}
    except Exception as error:  # noqa: BLE001  Dynamo has no one error type.
        raise _refusal(error) from None
    finally:
        for name in set(home) - before:
            del home[name]
    output = captured.graph_capture_output
    guards = sorted(output.output_graph.guards, key=lambda guard: (guard.name, guard.create_fn_name()))
    reads = [_read(guard) for guard in guards if guard.name]
    nodes = list(captured.backend_input.graph_module.graph.nodes) if captured.backend_input else []
    through_numpy = any("numpy" in code.co_names for code in output.traced_code)
    numbers = [n for n in nodes if through_numpy or (n.op != "placeholder" and _is_number(n.meta.get("example_value")))]
    effects = (re.search(r"side effects.*?(\[.*\])", str(warning.message)) for warning in warned)
    changed = [source for found in effects if found for source in ast.literal_eval(found[1])]
    return Trace(reads, scope, home, output.traced_code, _fed(nodes), _fed(numbers), changed)


def _read(guard: Any) -> Read:
    kind, source, details = guard.create_fn_name(), guard.originating_source, getattr(guard.create_fn, "keywords", {})
    if kind == "HASATTR" and not details:  # In torch 2.11 the source is the attribute itself.
        while source.name == source.base.name:
            source = source.base
        return Read(kind, source.base, {"attr": source.member})
    return Read(kind, source, details)


def _refusal(error: Exception) -> NoKernelError:
    """Explains a failed trace. The user's line is in Dynamo's message, not in the traceback."""
    places = re.findall(r'File "(.*?)", line (\d+)', str(error).rpartition("from user code")[2])
    frames = [traceback.FrameSummary(path, int(line), "") for path, line in places if path != __file__]
    cause = str(error).strip().partition("\n")[0][:300]
    message = f"Dynamo cannot trace forward, so a kernel could not tell when it is out of date: {cause}"
    if (placed := located(message, frames)) == message and frames:  # A live module's file is not one that we loaded.
        placed = f"{frames[-1].filename}, line {frames[-1].lineno}: {message}"
    return NoKernelError(placed)


def _is_number(example: Any) -> bool:
    return isinstance(example, int | float | torch.SymInt | torch.SymFloat | torch.SymBool)


def _fed(nodes: list[torch.fx.Node]) -> set[str]:
    """Returns the sources of the graph's inputs that these nodes depend on."""
    seen, waiting = set(nodes), list(nodes)
    while waiting:
        earlier = set(waiting.pop().all_input_nodes) - seen
        seen |= earlier
        waiting += earlier
    return {node._dynamo_source.name for node in seen if hasattr(node, "_dynamo_source")}
