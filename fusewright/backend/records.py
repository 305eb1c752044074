"""Remembers the graphs that were compiled, and for which model or function, without keeping any of them alive."""

import contextlib
import inspect
import itertools
import os
import re
import sys
import warnings
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import fx, nn
from torch._dynamo import OptimizedModule

from agent_runtime.text import shortened
from fusewright.backend.examples import Example
from fusewright.backend.executable import Executable
from fusewright.backend.kept.choosing import Uses
from fusewright.backend.options import Options
from gpu_runner.settings import is_strict

_all: "weakref.WeakValueDictionary[int, GraphRecord]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
watched: ContextVar[list["GraphRecord"] | None] = ContextVar("watched", default=None)
"""While this is a list, each graph that is called joins it, and takes that call as its example."""


@dataclass(eq=False)
class GraphRecord:
    place: str
    """The function that the graph starts in, with its file and line."""
    options: Options
    executable: Executable | None = None
    backward: Executable | None = None
    reason: str = ""
    """Why the graph runs in PyTorch, if it does."""
    calls: int = 0
    fallbacks: int = 0
    """The calls that ran in PyTorch."""
    checks: int = 0
    tolerance_used: float = 0.0
    example: Example | None = None
    kept: Uses = field(default_factory=Uses)
    owners: "weakref.WeakSet[Any]" = field(default_factory=weakref.WeakSet)
    """The models and functions that were passed to torch.compile, and were seen to reach this graph."""

    @staticmethod
    def of(module: fx.GraphModule, options: Options) -> "GraphRecord":
        traces = (node.meta.get("stack_trace") or "" for node in module.graph.nodes)
        frames = (found for trace in traces for found in re.findall(r'File "(.*?)", line (\d+), in (\S+)', trace))
        first = list(itertools.islice((frame for frame in frames if "/torch/_dynamo/" not in frame[0]), 8))
        # Decorators wrap the `forward` of many models.
        file, line, name = next((frame for frame in first if frame[2] == "forward"), first[0] if first else ("?",) * 3)
        record = _all[next(_numbers)] = GraphRecord(f"{name} ({os.path.basename(file)}:{line})", options)
        return record

    def note_owner(self) -> None:
        """Finds what torch.compile was given, in the wrappers on the stack."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if frame.f_code.co_name == "compile_wrapper":
                with contextlib.suppress(TypeError):  # Not every callable can be weakly referred to.
                    self.owners.add(_unwrapped(frame.f_locals.get("fn")))

    def leave_to_pytorch(self, reason: str, cause: Exception | None = None) -> None:
        self.reason = reason
        message = shortened(f"Fusewright: the graph at {self.place} runs in PyTorch, because {reason}")
        if is_strict():
            raise RuntimeError(f"{message}; and falling back is off (FUSEWRIGHT_STRICT)") from cause
        warnings.warn(message, RuntimeWarning, stacklevel=_users_level())


def records_of(compiled: Any) -> list[GraphRecord]:
    """Returns the graphs of what torch.compile returned, or of a model in which it compiled some layers."""
    own = _unwrapped(compiled)
    wanted = [_unwrapped(layer) for layer in own.modules()] if isinstance(own, nn.Module) else [own]
    ids, records = set(map(id, wanted)), [record for _, record in sorted(_all.items())]
    found = [record for record in records if any(id(owner) in ids for owner in record.owners)]
    # Dynamo serves a second model of one class with the first one's graphs, and does not say so.
    return found or [record for record in records if any(_kind(owner) is _kind(own) for owner in record.owners)]


@contextlib.contextmanager
def watching() -> Iterator[list[GraphRecord]]:
    """Lists the graphs that are called inside, once for each call."""
    token = watched.set(called := list[GraphRecord]())
    try:
        yield called
    finally:
        watched.reset(token)


def _unwrapped(thing: Any) -> Any:
    while True:
        if isinstance(thing, OptimizedModule):
            thing = thing._orig_mod
        elif isinstance(thing, nn.Module):
            return thing
        elif inspect.ismethod(thing):
            thing = thing.__self__ if isinstance(thing.__self__, nn.Module) else thing.__func__
        elif (inner := getattr(thing, "_torchdynamo_orig_callable", getattr(thing, "__wrapped__", None))) is not None:
            thing = inner
        else:
            return thing


def _kind(owner: Any) -> object:
    return getattr(owner, "__code__", type(owner))


def _users_level() -> int:
    """Returns the `stacklevel` of the first frame outside PyTorch and this package."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", "fusewright.", "contextlib")):
        level, frame = level + 1, frame.f_back
    return level
