"""Makes a layer into a problem and a binding, and checks that the two together are that layer."""

import contextlib
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from agent_runtime.errors import NoKernelError
from fusewright.model.calls import Use
from fusewright.model.layers.binding import binding, bindings_file
from fusewright.model.layers.problem_text import ProblemText
from fusewright.model.layers.sizes import BATCH, LENGTH
from fusewright.model.layers.tracing import at_batch, isolated, trace
from fusewright.model.swaps import is_close, is_patched
from gpu_runner.problem.loading import tensors_in

FREEST = (BATCH, LENGTH)


@dataclass(frozen=True)
class Part:
    problem: ProblemText
    source: str
    bound: Any
    reference: Any

    @property
    def free(self) -> tuple[str, ...]:
        return tuple(self.problem.trace.sizes.ranges)

    def tensors_for(self, use: Use) -> list[Tensor] | None:
        """Returns the tensors that the kernel would get, uninitialised; or None if it does not serve this call."""
        if use.obstacle or type(use.layer) is not type(self.problem.trace.use.layer) or is_patched(use.layer):
            return None
        with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
            tensors: list[Tensor] | None = self.bound.takes(use.layer, *use.arguments(blank=True))
            return tensors if self.bound.is_unchanged(use.layer) else None
        return None

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        split = len(self.problem.given)
        weights = types.SimpleNamespace(**dict(zip(self.problem.weights, tensors[split:], strict=True)))
        return list(self.reference.forward(weights, *(t.contiguous() for t in tensors[:split])))

    def agrees(self, layer: torch.nn.Module, args: Any, kwargs: Any) -> bool:
        """Whether the exported problem gives the same results as the layer's own code, on the layer's weights."""
        with contextlib.suppress(NoKernelError), isolated(layer):
            tensors = self.bound.takes(layer, args, kwargs)
            ours = None if tensors is None else tensors_in(self.bound.gives(self.run(tensors)))
            theirs = tensors_in(layer(*args, **kwargs))
            return ours is not None and len(ours) == len(theirs) and all(map(is_close, ours, theirs))
        return False


def part_for(use: Use, free: Sequence[str] = FREEST) -> Part:
    """Exports the layer with as many sizes left free as its graph allows. Raises `NoKernelError`."""
    fixed = _part(use, (), 1)  # Most layers that cannot be a kernel fail here, and are traced only once.
    for fewer in range(len(free), 0, -1):
        for least_batch in (1, 2):
            with contextlib.suppress(NoKernelError):
                return _part(use, free[:fewer], least_batch)
    return fixed


def _part(use: Use, free: Sequence[str], least_batch: int) -> Part:
    problem = ProblemText(traced := trace(use, free, least_batch))
    source, code, bindings = str(problem), dict[str, Any](), dict[str, Any]()
    exec(compile(source, "problem.py", "exec"), code)
    exec(compile(bindings_file([("part", binding("part", [], problem))]), "bindings.py", "exec"), bindings)
    part = Part(problem, source, bindings["BINDINGS"][0], code["Model"])
    with isolated(use.layer):
        trials = [use.arguments()]
        # Export assumed that the batch is not 1.
        if traced.sizes.ranges.get(BATCH, (0,))[0] == 1 != traced.sizes.examples[BATCH]:
            trials.append(at_batch(traced, 1))
    if not all(part.agrees(use.layer, *arguments) for arguments in trials):
        raise NoKernelError("its exported graph does not give what its own code gives")
    return part
