"""Runs one launch: converts its arguments, and takes its programs through the kernel in batches."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves

from agent_runtime.contracts.verdict import Resources
from gpu_runner.toolchains.triton.interpreter.builder import Builder, WaitingError
from gpu_runner.toolchains.triton.interpreter.lockstep import (
    Array,
    DivergedError,
    TooWideError,
    as_tensor,
    numpy_type,
    tensor_of,
)
from gpu_runner.toolchains.triton.interpreter.memory import Buffer, Memory, RestartError

MOST_PROGRAMS = 8192
MOST_SPLITS = 4
"""A batch that has been split this often runs one program at a time, which bounds the work that is undone."""
_RENAMED = {"bool": "int1", "float8_e4m3fn": "float8e4nv", "float8_e5m2": "float8e5"}
_RENAMED |= {"float8_e4m3fnuz": "float8e4b8", "float8_e5m2fnuz": "float8e5b16"}


@dataclass
class _Habits:
    """What earlier launches have shown of a kernel."""

    written: dict[str, int] = field(default_factory=dict)
    widths: dict[str, int] = field(default_factory=dict)
    """The programs in a batch, for each set of constexpr arguments."""
    is_ordered: bool = False
    """Whether its programs wait for each other, or share elements by way of atomics. They then run in turn."""


class Launcher:
    def __init__(self, builder: Builder) -> None:
        self.builder, self.hardware = builder, builder.hardware
        self.observe: Callable[[list[Buffer]], None] | None = None
        """It is shown the arguments at the end of each launch."""
        self._habits: dict[Any, _Habits] = defaultdict(_Habits)

    def launch(self, executor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        kernel, kwargs = executor.fn, {name: value for name, value in kwargs.items() if name in executor.arg_names}
        for hook in getattr(executor, "pre_run_hooks", ()):
            hook(*args, **kwargs)
        bound = inspect.signature(kernel).bind(*args, **kwargs)
        bound.apply_defaults()
        given = dict(bound.arguments)
        grid = (*map(int, executor.grid(given) if callable(executor.grid) else executor.grid), 1, 1)[:3]
        self.hardware.launch(Resources(kernel=kernel.__name__, grid=grid))
        self.builder.kernel = kernel.__name__
        try:
            with np.errstate(all="ignore"):
                memory = self._run(kernel, given, executor.constexprs, grid)
        except (AttributeError, TypeError, ValueError, NotImplementedError) as error:
            # The compiler has accepted the code, so a Python error is the interpreter's failing.
            self.hardware.give_up(f"Triton's interpreter cannot run {kernel.__name__}: {error}")
        excused = memory.excused if self.hardware.target.device == "cuda" else {"within", *memory.excused}
        if race := next((told for kind, told in memory.races.items() if kind not in excused), None):
            raise RuntimeError(race)  # An NPU has no threads, and so no race within a program.
        if memory.races.keys() - {"within"}:
            spot = f"{kernel.__name__}'s programs share elements, and its atomics are trusted to order them"
            self.hardware.blind_spots[spot] = None
        if self.observe:
            self.observe(memory.buffers)

    def _run(self, kernel: Any, given: dict[str, Any], constexprs: list[str], grid: tuple[int, ...]) -> Memory:
        habits, constants = self._habits[kernel], repr([given[name] for name in constexprs])
        tensors = [(name, tensor) for name, value in given.items() for tensor in _tensors_in(value)]
        types = kernel.__annotations__
        args = {name: v if name in constexprs else _converted(v, types.get(name)) for name, v in given.items()}
        programs = np.arange(math.prod(grid))[:: -1 if self.hardware.backwards else 1]
        while True:
            self.builder.memory = memory = Memory(tensors, habits.written)
            try:
                self._in_batches(lambda: kernel(**args), grid, programs, habits, constants)
                return memory
            except RestartError:
                memory.undo_launch()

    def _in_batches(
        self, run: Callable[[], None], grid: tuple[int, ...], programs: Array, habits: _Habits, constants: str
    ) -> None:
        """Runs the programs. One that waits for another is undone, and tried again after the rest."""
        while len(programs):
            blocked = self._try_each(run, grid, programs, habits, constants)
            if len(blocked) == len(programs):
                raise NotImplementedError("its programs all wait for each other, so they would have to run at once")
            programs = np.array(blocked[::-1], np.int64)

    def _try_each(
        self, run: Callable[[], None], grid: tuple[int, ...], programs: Array, habits: _Habits, constants: str
    ) -> list[int]:
        """Returns the programs that had to wait."""
        memory, pending, blocked = self.builder.memory, [(programs, 0)], list[int]()
        while pending:
            programs, splits = pending.pop()
            width = 1 if habits.is_ordered or splits >= MOST_SPLITS else habits.widths.get(constants, MOST_PROGRAMS)
            if len(programs) > width:
                pending.append((programs[width:], splits))
            self.builder.begin(grid, batch := programs[:width])
            try:
                run()
            except DivergedError as diverged:
                memory.undo_batch()
                pending += [(batch[group], splits + 1) for group in reversed(diverged.groups)]
            except TooWideError as wide:
                memory.undo_batch()
                habits.widths[constants] = min(wide.programs, len(batch) - 1)
                pending.append((batch, splits))
            except WaitingError:
                memory.undo_batch()
                blocked += batch.tolist()
            # A lock is held for a while, so its holders cannot be in lockstep.
            is_ordered = blocked or "store" in memory.excused or (memory.excused and memory.races)
            if is_ordered and not habits.is_ordered:
                habits.is_ordered = True
                raise RestartError
        return blocked


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Yields an argument's tensors. A descriptor holds one, and so does any other object that passes for a pointer."""
    for leaf in tree_leaves(value):
        yield from filter(torch.is_tensor, [leaf] if torch.is_tensor(leaf) else getattr(leaf, "__dict__", {}).values())


def _converted(value: Any, annotation: Any = None) -> Any:
    """Returns an argument as the kernel sees it."""
    if hasattr(value, "data_ptr"):
        name = str(value.dtype).removeprefix("torch.")
        element = value.dtype if isinstance(value.dtype, tl.dtype) else getattr(tl, _RENAMED.get(name, name))
        return tensor_of(np.array([value.data_ptr()], np.uint64), tl.pointer_type(element))
    if hasattr(value, "block_shape"):
        shape, strides = (list(map(_converted, sizes)) for sizes in (value.shape, value.strides))
        block = list(map(tl.constexpr, value.block_shape))
        descriptor = tl.make_tensor_descriptor(_converted(value.base), shape, strides, block, value.padding)
        descriptor.handle.rounds_to_tf32 = getattr(value, "round_f32_to_tf32", False)
        return descriptor
    if isinstance(value, tuple):
        parts = list(map(_converted, value))
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    if isinstance(value, int | float) and type(annotation) is tl.dtype:
        return tl.full((), value, annotation)
    if isinstance(value, float):
        return tensor_of(np.array([value], numpy_type(tl.float32)), tl.float32)
    if isinstance(value, int) and 2**31 <= value < 2**63:
        return tl.full((), value, tl.int64)
    return as_tensor(value) if isinstance(value, int) else value
