"""Calls a kernel as a careful user would, and notices what else the call did."""

import contextlib
import os
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gpu_runner.measure.clock import Watcher, unwatched
from gpu_runner.problem.backward.step import UPSTREAM, Step, TrainingStep, is_gradient, split_request
from gpu_runner.problem.cases import copied, copied_all, distinct_elements
from gpu_runner.problem.dropout import seeded
from gpu_runner.problem.loading import tensors_in
from gpu_runner.problem.memory import bytes_of, is_large, same_bits
from gpu_runner.problem.results import form_of, mutable_state, named_inputs, outputs_of, sharing
from gpu_runner.verify.candidate.conduct import Snapshot
from gpu_runner.verify.candidate.renaming import adopt_names
from gpu_runner.verify.draws import generator_digest

Reply = dict[str, Any]
"""The `form` of what a call returned, its `results` and their `sharing`, and the `faults` of its conduct."""
_HEAD_START_CYCLES = 2_000_000
_TORCHS_GENERATOR = "torch's random generator"


class Caller:
    def __init__(self, model: torch.nn.Module, device: str, watch: Watcher = unwatched) -> None:
        self.model, self.device, self.watch = model, device, watch
        self.inputs: list[Any] = []
        """The tensors that the kernel is handed."""
        self.given: list[Any] = []
        """A private copy of the values of `inputs`, which the kernel never sees."""
        self.results: dict[str, Tensor] = {}
        self.updated: list[str] = []
        self.seed: int | None = None
        """If the reference samples, what torch's generator is seeded with before the call."""
        self.restored: dict[str, Tensor] = {}
        self.renamed: list[str] = []
        self._first: Snapshot | None = None
        self._previous: Snapshot | None = None

    def prepare(
        self,
        inputs: list[Any],
        state: dict[str, Tensor] | None,
        updated: list[str],
        in_place: bool,
        seed: int | None = None,
    ) -> None:
        self.given, self.updated, self.seed = inputs, updated, seed
        if not in_place:
            self.inputs, self.results = [], {}  # Freed first, since they may be large.
            self.inputs = copied_all(inputs)
        if state is not None:
            if not self._first:
                self._adopt_names(state)
            self.restored = {name: state[name] for name in updated if name in state}
            # A model that is used as constructed must work too, so the first call loads nothing that it has already.
            if self._first or not _has_state(self.model, state):
                self.model.load_state_dict(state)
        if in_place:
            self.refill(self.inputs, inputs)

    def _adopt_names(self, state: dict[str, Tensor]) -> None:
        if isinstance(self.model, TrainingStep):
            self.renamed += adopt_names(self.model.model, state)
            self.model.find_parameters()
        else:
            self.renamed += adopt_names(self.model, state)

    def refill(self, inputs: list[Any], values: list[Any]) -> None:
        for tensor, value in zip(tensors_in(inputs), tensors_in(values), strict=True):
            bytes_of(tensor).copy_(bytes_of(value))
        self.restore()

    def restore(self) -> None:
        """Puts back the state that a call updates."""
        if self.restored:
            self.model.load_state_dict(self.restored, strict=False)

    def overwrite(self, state: dict[str, Tensor]) -> None:
        """Writes new weights through `.data`, which changes no tensor's address or version."""
        self.restored = {name: state[name] for name in self.restored}
        for name, tensor in mutable_state(self.model, []).items():
            if name in state:
                distinct_elements(tensor.data).copy_(distinct_elements(state[name]))

    def forward(self, inputs: list[Any], seed: int | None = None) -> Any:
        with contextlib.nullcontext() if seed is None else seeded(seed):
            self.watch(True)
            try:
                return self.model(*inputs)
            finally:
                self.watch(False)

    def call(self, around: contextlib.AbstractContextManager[Any] | None = None) -> Reply:
        """Calls the kernel once and reports what it did. `around` encloses the forward pass alone."""
        given = mutable_state(self.model, self.inputs)
        snapshot, settings = Snapshot({k: t for k, t in given.items() if k not in self.updated}), _ambient_state()
        if self.device == "cuda":  # Work on a stream that the caller's does not wait for then finishes too late.
            torch.cuda._sleep(_HEAD_START_CYCLES)
        with around or contextlib.nullcontext():
            returned = self.forward(self.inputs, self.seed)
        form = form_of(returned)
        outputs = outputs_of(returned)
        if not all(map(_is_plain, outputs.values())):
            return {"form": form, "results": {}, "sharing": {}, "faults": []}
        at_once, after = Snapshot(outputs), mutable_state(self.model, self.inputs)
        if self.device != "cpu":
            torch.get_device_module(self.device).synchronize()
        shared = sharing(outputs, after)
        faults = [f"it changed {change}{_harm_of(change)}" for change in snapshot.changes(after)]
        if isinstance(returned, Step):
            faults += [
                f"{name} is not zero, and the reference has none" for name, t in returned.unused.items() if t.any()
            ]
        if torch.is_grad_enabled():
            faults.append("it turned gradients on")
        if self._first:  # The first call may build the kernel, with whatever that takes.
            if self.seed is not None or "seed" in (split_request(self.inputs)[1] or ()):  # It samples, or drops out.
                del settings[_TORCHS_GENERATOR]
            now = _ambient_state()
            faults += [f"it changed {name}" for name, value in settings.items() if value != now[name]]
        for earlier in filter(None, (self._first, self._previous)):
            faults += [f"{_its(name)} is in the memory of an earlier call's" for name in earlier.sharing_with(outputs)]
        faults += [*self.harm_to_held(), *(f"after returning, it changed {change}" for change in at_once.changes())]
        self.results = at_once.copies | {name: copied(after[name]) for name in self.updated}
        self._previous = at_once.only([name for name in outputs if not set(shared[name]) & set(after)])
        if not self._first:  # A pool of buffers shows in the outputs, so large inputs are not worth two more copies.
            inputs = {name: t for name, t in named_inputs(self.inputs).items() if name not in self.updated}
            self._first = self._previous if is_large(inputs.values()) else Snapshot(self._previous.live | inputs)
        reply = {"form": form, "results": self.results, "sharing": shared, "faults": faults, "renamed": self.renamed}
        return reply if self.seed is None else reply | {"generator": generator_digest(self.device)}

    def harm_to_held(self) -> Iterator[str]:
        """Yields changes to earlier calls' tensors. The first call's are held to the end, to expose a buffer pool."""
        for snapshot in filter(None, (self._previous, self._first)):
            yield from (f"it changed an earlier call's {change}" for change in snapshot.changes())


def _its(name: str) -> str:
    return name if is_gradient(name) else f"its {name}"


def _harm_of(change: str) -> str:
    if not change.startswith(UPSTREAM):
        return ""
    return ". Autograd may hand the same tensor to another operator, as it does after a residual addition"


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not tensor.is_meta


def _has_state(model: torch.nn.Module, state: dict[str, Tensor]) -> bool:
    own = model.state_dict()
    return list(own) == list(state) and all(torch.is_tensor(v) and same_bits(v, state[k]) for k, v in own.items())


def _ambient_state() -> dict[str, Any]:
    return {
        _TORCHS_GENERATOR: torch.get_rng_state().numpy().tobytes(),
        "Python's random generator": random.getstate(),
        "the environment's variables": dict(os.environ),
    }
