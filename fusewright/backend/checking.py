"""Compares a graph's first calls with eager's, and leaves the graph to PyTorch if they disagree."""

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor

from agent_runtime.contracts.graph import Graph
from fusewright.backend.agreement import Agreement, Call, Generators, sharing
from fusewright.backend.diagnosis import first_wrong_kernel
from fusewright.backend.examples import Example
from fusewright.backend.gradients import GRADIENT, GradientAgreement, refuse_second_derivatives
from fusewright.backend.records import GraphRecord, watched
from gpu_runner.problem.loading import describe

FIRST_CALLS, MOST_CHECKS = 2, 4
"""After its first calls, a graph with dynamic sizes is checked at sizes that are new to it."""


class CheckedGraph:
    def __init__(
        self,
        eager: fx.GraphModule,
        inputs: Sequence[Any],
        ours: Callable[..., Any] | None,
        record: GraphRecord,
        held: tuple[Tensor, ...] = (),
    ) -> None:
        """The `held` tensors are the last of the `inputs`, and the caller does not pass them."""
        self.eager, self.ours, self.record, self._held = eager, ours, record, held
        self.is_settled, self._lock = ours is None, threading.RLock()
        self._sizes_seen: set[tuple[int, ...]] = set()
        self._sizes = [k for k, value in enumerate(inputs) if isinstance(value, torch.SymInt)]
        self._updated: list[int] = [k for k, value in enumerate(inputs) if isinstance(value, Tensor)]
        self._errors: tuple[type[Exception], ...] = ()
        self._may_overlap: list[int] = []
        self._graph: Graph | None = None
        """The parsed graph, which is kept only for the first calls."""
        if executable := record.executable:
            self._errors = (executable.module.OutOfRangeError,)
            if executable.positions is not None:
                self._updated = [executable.positions[k] for k in executable.updated]
            if executable.updated:
                plain = (k for k, value in enumerate(inputs) if type(value) is Tensor)
                self._may_overlap = sorted({*plain, *(self._updated if executable.positions is not None else ())})
        self._sharing, self._has_warned = sharing([inputs[k] for k in self._may_overlap]), False

    def call(self, *args: Any) -> Any:
        args += self._held
        if not self.record.calls and self.ours and any(type(arg) is FakeTensor for arg in args):
            return self.ours(*args)  # DistributedDataParallel's splitter wants the shapes of a piece's results.
        record = self.record
        record.calls += 1
        if (called := watched.get()) is not None:
            called.append(record)
            record.example = Example(args) if self.ours else None
        if self.ours is None or (self._may_overlap and self._overlaps_anew(args)):
            if not record.fallbacks:
                record.note_owner()
            record.fallbacks += 1
            return self.eager.forward(*args)
        try:
            outputs = self.ours(*args) if self.is_settled else self._perhaps_checked(self.ours, args)
        except self._errors:
            return self.eager.forward(*args)  # To raise PyTorch's own error.
        if record.backward and not record.reason:
            refuse_second_derivatives(outputs)
        return outputs

    def _overlaps_anew(self, args: Sequence[Any]) -> bool:
        """Dynamo tells tensors apart by identity, so it misses a view of one that the graph updates."""
        found = sharing([args[k] for k in self._may_overlap])
        if found == self._sharing:
            return False
        updated = {j for j, k in enumerate(self._may_overlap) if k in self._updated}
        changes = set(found) ^ set(self._sharing)
        shared = updated | {first for k, first, _ in (*found, *self._sharing) if k in updated}
        if not any(first in shared for _, first, _ in changes):
            return False
        if not self._has_warned:
            self._has_warned = True
            reason = (
                "an input that it updates shares memory with another in a new way: "
                f"here {self._in_words(found)}, and it was compiled for a call in which {self._in_words(self._sharing)}"
            )
            message = f"Fusewright: a call of the graph at {self.record.place} runs in PyTorch, because {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return True

    def _in_words(self, shared: Sequence[tuple[int, int, int]]) -> str:
        names = [str(node.target) for node in self.eager.graph.find_nodes(op="placeholder")]
        names = [names[k].removeprefix("L_").rstrip("_") for k in self._may_overlap]
        pairs = [f"{names[k]} starts {gap:,} bytes from {names[first]} in the same memory" for k, first, gap in shared]
        return " and ".join(pairs[:3]) or "no inputs share memory"

    def _perhaps_checked(self, ours: Callable[..., Any], args: Sequence[Any]) -> Any:
        sizes = tuple(args[k] for k in self._sizes)
        if self.record.checks >= FIRST_CALLS and sizes in self._sizes_seen:
            return ours(*args)
        with self._lock:
            return self._checked(ours, args, sizes) if self.ours else self.eager.forward(*args)

    def _checked(self, ours: Callable[..., Any], args: Sequence[Any], sizes: tuple[int, ...]) -> Any:
        record = self.record
        assert record.executable
        graph = self._graph = self._graph or Graph.model_validate_json(record.executable.graph_json)
        call = Call(args, self._updated, Generators(args, _may_draw(graph)))
        record.note_owner()
        record.example = record.example or Example(args)
        try:
            agreement = (GradientAgreement if record.backward else Agreement)(self.eager, call, graph)
        except Exception as error:  # noqa: BLE001
            call.restore()
            outputs = self.eager.forward(*args)  # If the error is eager's own, this raises it with its side effects.
            self._give_up(f"it could not be checked against eager: {describe(error, alone=False)}", error)
            return outputs
        call.generators.restore()
        cause: Exception | None
        try:
            outputs = None if record.backward else ours(*args)
            results = agreement.run(ours, call.copied()) if outputs is None else call.results(outputs, args)
        except Exception as error:  # noqa: BLE001
            fault, cause = f"it fails where eager does not: {describe(error, alone=False)}", error
            call.restore()
        else:
            if not (found := agreement.compare(results)).mismatch:
                self._passed(found.used, sizes)
                if outputs is not None:
                    return outputs
                del agreement, results
                call.generators.restore()
                return ours(*args)
            call.restore()
            if suspects := record.kept.at_work:  # The next calls check the graph without them.
                for kept in suspects:
                    kept.switch_off(f"with it the graph disagrees with eager: {found.mismatch}")
                record.checks = 0
                return self.eager.forward(*args)
            is_forward = not found.mismatch.startswith(GRADIENT)
            with torch.no_grad():
                culprit = f". {first_wrong_kernel(record.executable, call.copied())}" if is_forward else ""
            fault, cause = f"it disagrees with eager: {found.mismatch}{culprit}", None
            call.generators.restore()
        self._give_up(fault, cause)
        return self.eager.forward(*args)

    def _give_up(self, fault: str, cause: Exception | None) -> None:
        self.ours, self.is_settled = None, True
        self.record.leave_to_pytorch(fault, cause)
        self.record.fallbacks += 1

    def _passed(self, used: float, sizes: tuple[int, ...]) -> None:
        record = self.record
        record.checks, record.tolerance_used = record.checks + 1, max(record.tolerance_used, used)
        self._sizes_seen.add(sizes)
        self.is_settled = record.checks >= (MOST_CHECKS if self._sizes else FIRST_CALLS)
        if record.checks >= FIRST_CALLS:
            self._graph = None


def _may_draw(graph: Graph) -> bool:
    names = {node.op for node in graph.nodes if node.args.get("dropout_p") != 0}
    operators: list[Any] = [functools.reduce(getattr, name.split("."), torch.ops) for name in names]
    return any(op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags for op in operators)
