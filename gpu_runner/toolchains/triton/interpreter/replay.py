"""Makes Triton's built-in functions quick. Each spends most of its time checking and promoting types, and what it then
asks of the builder depends only on those types. So its calls are recorded the first time, and replayed after that."""

import copy
import enum
from collections.abc import Callable, Hashable
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

from gpu_runner.toolchains.triton.interpreter.lockstep import Handle, tensor_with

_SEQUENCES = (tuple, list, getattr(tl, "tuple", tuple))
_FOLDED = ("create_make_range", "create_splat", "create_broadcast", "create_fp_trunc", "create_int_cast")
"""On constants, these give constants."""


class Builtins:
    def __init__(self, builder: Any) -> None:
        self._builder = builder
        self.recorder: _Recorder | None = None
        """It is set while Triton's own code runs, and not the kernel's."""

    def wrap(self, builtin: Callable[..., Any]) -> Callable[..., Any]:
        recordings: dict[Hashable, Callable[[list[Any]], Any]] = {}
        tensor = tl.tensor

        def call(*args: Any, **kwargs: Any) -> Any:
            if "_semantic" in kwargs or "_builder" in kwargs:  # Another built-in function is calling.
                return builtin(*args, **kwargs)
            values = (*args, *kwargs.values())
            try:
                key = (*[value.type.name if type(value) is tensor else _key(value) for value in values], *kwargs)
            except LookupError:
                return self._run(builtin, args, kwargs)[0]
            if replay := recordings.get(key):
                return replay([value.handle for value in values if type(value) is tensor])
            result, recorder = self._run(builtin, args, kwargs)
            if replay := recorder.recording(result):
                recordings[key] = replay
            return result

        return call

    def _run(self, builtin: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, "_Recorder"]:
        outer, recorder = self.recorder, _Recorder(self._builder)
        args, kwargs = list(map(recorder.given, args)), {name: recorder.given(v) for name, v in kwargs.items()}
        if hasattr(interpreter, "TritonSemantic"):
            kwargs["_semantic"] = interpreter.TritonSemantic(recorder)
        else:  # Triton-Ascend
            kwargs["_builder"] = recorder
        self.recorder = recorder
        try:
            return builtin(*args, **kwargs), recorder
        finally:
            self.recorder = outer


def _key(value: Any) -> tuple[Any, ...]:
    """Returns what stands for an argument that is known at compile time. Raises `LookupError` for any other."""
    if value is None or isinstance(value, int | str | enum.Enum | tl.PropagateNan):
        return type(value), value
    if isinstance(value, float):
        return float, value.hex()  # -0.0 equals 0.0, and NaN does not equal itself.
    if isinstance(value, slice):
        return slice, _key(value.start), _key(value.stop), _key(value.step)
    if isinstance(value, tl.dtype):
        return tl.dtype, value.name
    if isinstance(value, tl.constexpr):
        return tl.constexpr, _key(value.value)
    if isinstance(value, _SEQUENCES):
        return type(value), *map(_key, value)
    raise LookupError


class _Recorder:
    """Stands in for the builder. Each value has a slot: first the arguments, then constants and results."""

    def __init__(self, builder: Any) -> None:
        self._builder, self.is_replayable = builder, True
        self._values: list[Any] = []
        self._slots: dict[int, int] = {}
        self._variable: set[int] = set()
        self._steps: list[tuple[Callable[..., Any], list[int], int]] = []

    def given(self, value: Any) -> Any:
        """Gives a tensor a handle of its own, so that `x * x` is recorded with two arguments."""
        if type(value) is not tl.tensor:
            return value
        self._variable.add(self._add(handle := copy.copy(value.handle)))
        return tensor_with(vars(value), handle)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._builder, name)
        if not name.startswith(("create_", "get_")):
            return member

        def recorded(*args: Any, **kwargs: Any) -> Any:
            result = member(*args, **kwargs)
            slots = list(map(self._slot, args))
            self.is_replayable &= not kwargs
            if name.startswith("get_") or (name in _FOLDED and self._variable.isdisjoint(slots)):
                self._add(result)
            else:
                self._variable.add(slot := self._add(result))
                self._steps.append((member, slots, slot))
            return result

        return recorded

    def recording(self, result: Any) -> Callable[[list[Any]], Any] | None:
        """Returns a function that does the same again, given the handles of other tensors."""
        if type(result) is not tl.tensor:
            return None
        fields, last, steps = {**vars(result), "handle": None}, self._slot(result.handle), self._steps
        constants = [None if slot in self._variable else value for slot, value in enumerate(self._values)]

        def replay(values: list[Any]) -> Any:
            values += constants[len(values) :]
            for method, slots, slot in steps:
                values[slot] = method(*[values[k] for k in slots])
            return tensor_with(fields, values[last])

        return replay if self.is_replayable else None

    def _add(self, value: Any) -> int:
        self._values.append(value)
        if value is not None:
            self._slots[id(value)] = len(self._values) - 1
        return len(self._values) - 1

    def _slot(self, value: Any) -> int:
        if id(value) in self._slots:
            return self._slots[id(value)]
        # A handle that did not come from here, or one inside a list, would be mistaken for a constant.
        if any(isinstance(part, Handle) for part in (value if isinstance(value, list | tuple) else [value])):
            self.is_replayable = False
        return self._add(value)
