"""Checks that a changed model still gives the original's outputs."""

import contextlib
import dataclasses
import numbers
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from agent_runtime.contracts.whole_model import OutputCheck
from agent_runtime.errors import InputError
from fusewright.backend.gradients import KINKED, floor_of, judge_gradient
from fusewright.backend.kept.kept_call import is_close
from fusewright.model.copies import nudged, nudged_copy, nudged_in_place
from fusewright.model.training import first_gradients, masks_are_fixed, with_fixed_masks
from fusewright.model.workload import Forward, Workload, layers_of, wrapped
from gpu_runner.problem.loading import describe
from gpu_runner.problem.results import as_real
from gpu_runner.verify.tolerance import Expected, compare, expect, zeros_pass

DEEPEST = 8
FIRST, LAST = "the first forward pass", "the last forward pass"
Outputs = dict[str, Tensor | str]


class WrongOutputError(Exception):
    """An output differs from the original's. The message says which element, and by how much."""


class Reference:
    """The original's outputs. The tolerance grows with how far they move when weights and inputs move by one ulp."""

    def __init__(self, model: nn.Module, workload: Workload) -> None:
        self.workload = workload
        self.own, self._gradients = _in_eager(model, workload)
        if not (self.own or self._gradients):
            raise InputError("the model returns no tensor, number or text, so there is nothing to check")
        with _noting_autocast(model, workload.device.type) as casts:
            again, _ = _in_eager(model, workload)
        for name in self.own.keys() | again.keys():
            own, other = self.own.get(name, ""), again.get(name, "")
            if not is_close(other, own) if _is_float(own) else _differs(other, own):
                raise InputError(f"two runs of the model on the same inputs differ in {name}, so none can be checked")
        cast = max(casts, key=lambda dtype: torch.finfo(dtype).eps, default=None)
        nearby = workload.with_tensors(lambda t: nudged(t.detach(), cast).requires_grad_(t.requires_grad))
        with nudged_in_place(model, cast) if workload.state else nullcontext(nudged_copy(model, cast)) as nudged_model:
            moved, self._moved_gradients = _in_eager(nudged_model, nearby)
        # Once it has chosen another token, that run differs by more than rounding.
        strayed = moved.keys() != self.own.keys() or any(
            _differs(moved[name], own) for name, own in self.own.items() if not _is_float(own)
        )
        self.expected: dict[str, Expected] = {}
        for name, own in self.own.items():
            if isinstance(own, Tensor) and _is_float(own) and not (strayed and name.startswith(LAST)):
                near = moved.get(name)
                near = near if isinstance(near, Tensor) and near.shape == own.shape else own
                self.expected[name] = expect(name, own, own, near)

    @property
    def weak(self) -> list[str]:
        """The names of outputs that rounding moves so far that zeros would pass for them."""
        return [name for name, each in self.expected.items() if each["exact"].any() and zeros_pass(each, stress=False)]

    def fault_of(self, model: nn.Module) -> str:
        """Returns what is wrong with the model's outputs, or nothing if they are right."""
        try:
            self.check(model)
        except WrongOutputError as error:
            return str(error)
        except Exception as error:  # noqa: BLE001  The model's own code may object to what a kernel hands it.
            return f"the model fails: {describe(error, alone=False)}"
        return ""

    def check(self, model: nn.Module) -> OutputCheck:
        """Runs the model and compares its outputs with the original's. Raises `WrongOutputError`."""
        token = masks_are_fixed.set(self.workload.draws)
        try:
            found, gradients = _results(model, self.workload)
        finally:
            masks_are_fixed.reset(token)
        if odd := sorted(found.keys() ^ self.own.keys() | self._gradients.keys() - gradients.keys()):
            raise WrongOutputError(f"only one of the two gives {odd[0]}")
        values, exact, used, largest, floor = 0, 0, 0.0, 0.0, floor_of(self._gradients.values())
        for name, right in self._gradients.items():
            near = self._moved_gradients.get(name, right)
            if (comparison := judge_gradient(name, gradients[name], right, right, near, KINKED, floor)).mismatch:
                raise WrongOutputError(comparison.mismatch)
            values, used = values + right.numel(), max(used, comparison.used)
        for name, own in self.own.items():
            got = found[name]
            if not _is_float(own) or not isinstance(got, Tensor):
                if _differs(got, own):
                    raise WrongOutputError(f"{name} is not the same")
                exact += own.numel() if isinstance(own, Tensor) else 1
            elif name in self.expected and isinstance(own, Tensor):
                if (comparison := compare(got, self.expected[name], stress=False)).mismatch:
                    raise WrongOutputError(comparison.mismatch)
                values, used = values + own.numel(), max(used, comparison.used)
                largest = max(largest, float((got - own).abs().nan_to_num(0, 0, 0).max()))
        return OutputCheck(values=values, exact=exact, allowance_used=used, largest_error=largest)


@contextlib.contextmanager
def _noting_autocast(model: nn.Module, device: str) -> Iterator[set[torch.dtype]]:
    """Collects the types that autocast has while the model's layers run."""
    casts: set[torch.dtype] = set()

    def noting(_: str, forward: Forward) -> Forward:
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.is_autocast_enabled(device):
                casts.add(torch.get_autocast_dtype(device))
            return forward(*args, **kwargs)

        return call

    with wrapped(layers_of(model), noting):
        yield casts


def _is_float(value: Tensor | str) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() > 0


def _differs(one: Tensor | str, other: Tensor | str) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.dtype != other.dtype or not torch.equal(one, other)
    return type(one) is not type(other) or bool(one != other)


def _in_eager(model: nn.Module, workload: Workload) -> tuple[Outputs, dict[str, Tensor]]:
    with with_fixed_masks() if workload.draws else nullcontext():
        return _results(model, workload)


def _results(model: nn.Module, workload: Workload) -> tuple[Outputs, dict[str, Tensor]]:
    if not workload.state:
        return _outputs(model, workload), {}
    with first_gradients(model) as gradients:
        return _outputs(model, workload), gradients


def _outputs(model: nn.Module, workload: Workload) -> Outputs:
    """Returns a run's outputs by name. `run` may return little, so the first and last forward passes count too."""
    passes: dict[str, Outputs] = {}

    def keeping(_: str, forward: Forward) -> Forward:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = forward(*args, **kwargs)
            name = LAST if passes else FIRST
            passes[name] = dict(_named(result, name))
            return result

        return call

    with wrapped({"": model} if workload.run else {}, keeping):
        result, _ = workload(model)
    return passes.get(FIRST, {}) | passes.get(LAST, {}) | dict(_named(result, "the output"))


def _named(value: Any, name: str, depth: int = DEEPEST) -> Iterator[tuple[str, Tensor | str]]:
    parts: Mapping[str, Any] = {}
    if isinstance(value, Tensor):
        if value.is_nested:
            parts = {f"[{k}]": item for k, item in enumerate(value.unbind())}
        else:
            plain = value.dequantize() if value.is_quantized else value.detach().to_dense()
            yield name, as_real(plain).clone()
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        yield from _named(torch.from_numpy(np.array(value)), name)
    elif isinstance(value, float):
        yield name, torch.tensor(value, dtype=torch.float32)  # It is most likely a float32's `item()`.
    elif isinstance(value, str | bytes | numbers.Integral):
        yield name, repr(value)
    elif isinstance(value, Mapping):
        parts = {f"[{key!r}]": item for key, item in value.items()}
    elif isinstance(value, list | tuple) and value and all(isinstance(item, float) for item in value):
        yield name, torch.tensor(value, dtype=torch.float32)
    elif isinstance(value, list | tuple):
        parts = {f"[{k}]": item for k, item in enumerate(value)}
    elif dataclasses.is_dataclass(value):
        parts = {f".{field.name}": getattr(value, field.name, None) for field in dataclasses.fields(value)}
    elif not callable(value):  # Such as a cache of keys and values.
        held = getattr(value, "__dict__", {}).items()
        parts = {f".{key}": item for key, item in held if not isinstance(item, numbers.Number | str)}
    for step, part in parts.items() if depth else ():
        yield from _named(part, name + step, depth - 1)
