"""What the user does with a model, as something that can be repeated and timed."""

import contextlib
import copy
import functools
import gc
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from agent_runtime.contracts.problem import Machine
from agent_runtime.errors import InputError
from fusewright.backend.agreement import Generators
from fusewright.model.copies import buffers_guarded
from fusewright.model.training import StepState, StopAtBackward, TrainsError
from gpu_runner.measure.device_unit import unit_of
from gpu_runner.problem.cases import copied, resized
from gpu_runner.problem.loading import tensors_in
from gpu_runner.sandbox.lease import device_lease, without_lease
from gpu_runner.service.inspector import Inspector
from gpu_runner.toolchains import DSLS

Forward = Callable[..., Any]


@dataclass(frozen=True)
class Workload:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    run: Forward | None
    device: torch.device
    state: StepState | None = None
    """This is set if the run is a training step."""
    draws: bool = False
    """Whether the run draws random numbers."""

    @staticmethod
    def of(model: nn.Module, inputs: Any, run: Forward | None) -> "Workload":
        if isinstance(inputs, Mapping):  # A tokenizer's result is one, though no dict.
            args, kwargs = (), dict(inputs)
        elif isinstance(inputs, Tensor | list | tuple):
            args, kwargs = (inputs,) if isinstance(inputs, Tensor) else tuple(inputs), {}
        else:
            wanted = "a tensor, a tuple of positional arguments or a mapping of keyword arguments"
            raise InputError(f"example_inputs must be {wanted}, not {type(inputs).__name__}")
        if run is not None and not callable(run):
            raise InputError(f"run must be a function of the model and the inputs, not {type(run).__name__}")
        placed = tensors_in([*model.parameters()]) or tensors_in([[*model.buffers()], args, kwargs])
        devices = {tensor.device for tensor in placed}
        device = next(iter(devices), torch.device("cpu"))
        if len(devices) > 1 or device.type not in ("cpu", "cuda"):
            raise InputError(f"the model must be on the CPU or on one GPU; it is on {sorted(map(str, devices))}")
        return Workload(args, kwargs, run, device)

    def surveyed(self, model: nn.Module) -> "Workload":
        """Runs the model once, to learn whether the run trains it and whether it draws random numbers."""
        has_drawn = []

        def run(*args: Any, **kwargs: Any) -> None:
            generators = Generators(())
            try:
                (self.run or (lambda own, *rest, **named: own(*rest, **named)))(*args, **kwargs)
            finally:
                has_drawn.append(generators.have_moved)

        state = StepState(model)
        try:
            with buffers_guarded(model), _gradients_kept(model), StopAtBackward():
                replace(self, run=run)(model)
        except TrainsError:
            replace(self, run=run, state=state)(model)
            return replace(self, state=state, draws=has_drawn[-1])
        return replace(self, draws=has_drawn[-1])

    @property
    def dsl(self) -> str:
        return next(dsl.name for dsl in DSLS.values() if dsl.device == self.device.type)

    def machine(self) -> Machine:
        facts = Inspector(self.device.type, "").machine(self.device.type)
        tools = facts["toolchain"] | DSLS[self.dsl].toolchain(True)
        return Machine.model_validate(facts | {"toolchain": tools, "unit": unit_of(self.device)})

    def lease(self, waiting: Callable[[], None]) -> contextlib.AbstractContextManager[object]:
        """Takes the same lease that a runner takes to time a kernel on this device."""
        return device_lease(self.device.type + unit_of(self.device), waiting)

    @contextlib.contextmanager
    def sharing(self, waiting: Callable[[], None]) -> Iterator[None]:
        """Shares a GPU's lease, for work that is not timed. On a CPU, a timing detects other work by itself."""
        if self.device.type == "cpu":
            yield
            return
        with device_lease(self.device.type + unit_of(self.device), waiting, shared=True):
            yield
            torch.cuda.synchronize(self.device)

    def without_lease(self, waiting: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
        return without_lease(self.device.type + unit_of(self.device), waiting)

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> "Workload":
        args, kwargs = tree_map(lambda v: change(v) if isinstance(v, Tensor) else v, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def at_another_batch(self) -> "Workload | None":
        """Returns the run with several rows if it has one, and else with one, since Dynamo traces those apart."""
        batch = next((len(tensor) for tensor in tensors_in([self.args, self.kwargs]) if tensor.dim()), 0)
        if not batch:
            return None
        rows = 3 if batch == 1 else 1
        other = self.with_tensors(lambda t: resized(t, rows) if t.dim() and len(t) == batch else t)
        mask = other.kwargs.get("attention_mask")
        if rows == 1 and isinstance(mask, Tensor) and mask.dim() == 2:
            # One row is not padded in use, and `generate` takes another path if there is no padding.
            other.kwargs["attention_mask"] = torch.ones_like(mask)
        return other

    def time_ms(self, model: nn.Module) -> float:
        return self(model)[1]

    def __call__(self, model: nn.Module) -> tuple[Any, float]:
        """Returns a run's result and its time in ms. Each run has the same seed and its own copy of the inputs."""
        args, kwargs = tree_map(_own_copy, (self.args, self.kwargs))
        accelerators = [] if self.device.type == "cpu" else [self.device]
        with (
            self.state.undone() if self.state else contextlib.nullcontext(),
            torch.set_grad_enabled(bool(self.state)),
            torch.random.fork_rng(accelerators),
            _no_collection(),
        ):
            torch.default_generator.manual_seed(0)
            for device in accelerators:
                torch.cuda.default_generators[device.index].manual_seed(0)
            started = self._now_ms()
            result = self.run(model, *args, **kwargs) if self.run else model(*args, **kwargs)
            return result, self._now_ms() - started

    def _now_ms(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter() * 1000


def _own_copy(value: Any) -> Any:
    """Copies an input, since a run may write to it or, if it is a cache, grow it."""
    if isinstance(value, Tensor):
        is_plain = type(value) is Tensor and value.layout == torch.strided
        return copied(value.detach()).requires_grad_(value.requires_grad) if is_plain else value
    with contextlib.suppress(TypeError, RuntimeError), warnings.catch_warnings(action="ignore"):
        return value if callable(value) else copy.deepcopy(value)
    return value


@contextlib.contextmanager
def _gradients_kept(model: nn.Module) -> Iterator[None]:
    """A step may clear the gradients before it is seen to be one."""
    kept = [(weight, weight.grad) for weight in model.parameters()]
    model.zero_grad()
    try:
        yield
    finally:
        for weight, gradient in kept:
            weight.grad = gradient


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Turns the garbage collector off, since a full collection can take longer than a run."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def layers_of(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the layers whose `forward` is Python, and so can be wrapped."""
    return {name: layer for name, layer in model.named_modules() if not isinstance(layer, torch.jit.ScriptModule)}


@contextlib.contextmanager
def wrapped(layers: Mapping[str, nn.Module], wrap: Callable[[str, Forward], Forward]) -> Iterator[None]:
    """Wraps each `forward`. Hooks are no substitute: models notice them, and a direct call of `forward` skips them."""
    before = {name: vars(layer).get("forward") for name, layer in layers.items()}
    for name, layer in layers.items():
        vars(layer)["forward"] = functools.wraps(layer.forward, updated=())(wrap(name, layer.forward))
    try:
        yield
    finally:
        for name, layer in layers.items():
            if before[name] is None:
                del vars(layer)["forward"]
            else:
                vars(layer)["forward"] = before[name]
