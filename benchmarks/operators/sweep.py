"""Compiles many samples into one kernel, and runs it on each variant of them."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from agent_runtime.contracts.graph import GRAPH_VERSION, Graph
from agent_runtime.contracts.schedule import Schedule, Splitting
from benchmarks.operators.comparison import disagreement, passes_the_gates, run_eagerly
from benchmarks.operators.differentiating import Differentiated
from benchmarks.operators.samples import VARIANTS, Sample, batches, copy_of, varied
from gpu_runner.compiler import compile_graph
from gpu_runner.compiler.frontend.capture import at_fixed_shapes, quiet
from gpu_runner.compiler.frontend.guards.assumptions import argument_paths
from gpu_runner.compiler.frontend.guards.printer import Guards
from gpu_runner.compiler.lowering.nodes import tensors_of
from gpu_runner.compiler.passes.fuse import ExternCall, Program

BATCH = 40
SCHEDULES = (
    Schedule(products=True, width=1),
    Schedule(products=True, splitting=Splitting(chunk=16, min_rows=1000, strided_chunk=6), tile=32, width=1),
)
"""Batches take turns. The second makes small tensors take the paths of large ones. Winograd's transform and the algebra
round differently by design, so the gates' rule judges them, in tests/gpu_runner/compiler/test_templates.py."""


@dataclass
class Report:
    lowered: Counter[str] = field(default_factory=Counter)
    """By operator, the samples that the kernel computes with no call into PyTorch."""
    delegated: int = 0
    """Samples that are checked too, but of which PyTorch runs some or all, as it does for every empty tensor."""
    not_exported: int = 0
    compared: Counter[str] = field(default_factory=Counter)
    """By sample, the variants that were compared."""
    rounded: Counter[str] = field(default_factory=Counter)
    """By sample, the variants whose gradients agree only under the gates' rule."""
    refusals: int = 0
    """Variants on which eager raises an error, and so must the kernel."""
    failures: list[str] = field(default_factory=list)

    @property
    def comparisons(self) -> int:
        return self.compared.total()

    def __str__(self) -> str:
        return (
            f"{self.lowered.total()} samples of {len(self.lowered)} operators were lowered whole; {self.delegated} "
            f"more call PyTorch, and {self.not_exported} could not be exported. {self.comparisons} variants were "
            f"compared, and eager refuses {self.refusals} more. {len(self.failures)} disagree."
        )


class Batch(torch.nn.Module):
    def __init__(self, samples: Sequence[Sample]) -> None:
        super().__init__()
        self.samples = samples

    def forward(self, *tensors: Tensor) -> list[list[Tensor]]:
        given = iter(tensors)
        return [sample([next(given) for _ in sample.tensors]) for sample in self.samples]


@cache
def _no_settings() -> Guards:
    return Guards(torch.nn.ReLU(), [torch.zeros(1)], {})


def _graph(samples: Sequence[Sample]) -> Graph | None:
    """Exports at fixed shapes and with no guards on settings, which takes a fraction of `capture`'s time."""
    inputs = [copy_of(tensor) for sample in samples for tensor in sample.tensors]
    try:
        _, captured = at_fixed_shapes(Batch(samples), inputs, argument_paths({"args": inputs}), _no_settings())
        return Graph(version=GRAPH_VERSION, device="cpu", parameters=None, **captured.fields)
    except Exception:  # noqa: BLE001  Export has no one error type.
        return None


def _exported(samples: Sequence[Sample], report: Report) -> Iterator[tuple[Sequence[Sample], Graph]]:
    if graph := _graph(samples):
        yield samples, graph
    elif len(samples) == 1:
        report.not_exported += 1
    else:
        for half in batches(samples, (len(samples) + 1) // 2):
            yield from _exported(half, report)


def _count(samples: Sequence[Sample], program: Program, report: Report) -> None:
    calls = [step.node for step in program.steps if isinstance(step, ExternCall)]
    from_pytorch: set[str] = set()
    for node in program.graph.nodes:
        if node in calls or from_pytorch.intersection(tensors_of(node)):
            from_pytorch.update(result.name for result in node.results if result)
    outputs = iter(program.graph.outputs)
    for sample in samples:
        results = sample([copy_of(tensor) for tensor in sample.tensors])
        if from_pytorch & {next(outputs) for _ in results} or not all(result.numel() for result in results):
            report.delegated += 1
        else:
            report.lowered[sample.operator] += 1


class _CheckFailedError(Exception):
    """The kernel asked for the reference, which it does to raise eager's own error."""


class _NoReference(torch.nn.Module):
    def forward(self, *_: Tensor) -> None:
        raise _CheckFailedError


def _run(kernel: Callable[..., Any], inputs: Sequence[list[Tensor]]) -> list[list[Tensor]] | None:
    """Returns what `run_eagerly` gives for each sample, or None if the kernel raises an error."""
    given = [[copy_of(tensor) for tensor in tensors] for tensors in inputs]
    try:
        results = kernel(*(tensor for tensors in given for tensor in tensors))
    except (_CheckFailedError, RuntimeError, IndexError):
        return None
    return [[*own, *after] for own, after in zip(results, given, strict=True)]


def try_variant(samples: Sequence[Sample], kernel: Callable[..., Any], variant: str, seed: int, report: Report) -> None:
    own = [sample.tensors for sample in samples]
    accepted: dict[int, tuple[list[Tensor], list[Tensor]]] = {}

    def alone(k: int, tensors: list[Tensor]) -> list[list[Tensor]] | None:
        return _run(kernel, [*own[:k], tensors, *own[k + 1 :]])

    for k, sample in enumerate(samples):
        rng = random.Random(f"{sample.operator} {sample.label} {variant} {seed}")
        if (tensors := varied(sample, variant, rng)) is None:
            continue
        try:
            accepted[k] = tensors, run_eagerly(sample, tensors)
        except (RuntimeError, IndexError, ValueError) as error:
            report.refusals += 1
            if alone(k, tensors):
                report.failures.append(f"{sample} with {variant}: the kernel does not raise `{str(error)[:80]}`")
    together = _run(kernel, [accepted[k][0] if k in accepted else tensors for k, tensors in enumerate(own)])
    for k, (tensors, eager) in accepted.items():
        report.compared[str(samples[k])] += 1
        results = together or alone(k, tensors)
        fault = disagreement(samples[k], tensors, results[k], eager) if results else "the kernel raises an error"
        may_cancel = fault and isinstance(samples[k], Differentiated)
        if results and may_cancel and passes_the_gates(samples[k], tensors, results[k], eager):
            report.rounded[str(samples[k])] += 1
        elif fault:
            report.failures.append(f"{samples[k]} with {variant}: {fault}")


@torch.no_grad()
def sweep(samples: Sequence[Sample], seed: int, progress: Callable[[Report], None] = lambda _: None) -> Report:
    report = Report()
    for turn, batch in enumerate(batches(samples, BATCH)):
        with quiet():
            for part, graph in _exported(batch, report):
                compiled = compile_graph(graph, "cpp", SCHEDULES[(turn + seed) % len(SCHEDULES)])
                _count(part, compiled.program, report)
                kernel = type("Kernel", (compiled.load().ModelNew, _NoReference), {})()
                for variant in VARIANTS:
                    try_variant(part, kernel, variant, seed, report)
        progress(report)
    return report
