"""Compares gradients with eager's. Many samples make one joint graph, which is cut and compiled as the product does."""

import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.aot_autograd import aot_function
from torch._subclasses.fake_tensor import unset_fake_temporarily

from agent_runtime.contracts.schedule import Splitting
from agent_runtime.errors import NoKernelError
from benchmarks.operators.differentiating import Differentiated, with_gradients
from benchmarks.operators.samples import copy_of
from benchmarks.operators.sweep import Report, try_variant
from gpu_runner.compiler import compile_graph
from gpu_runner.compiler.backends import cpp
from gpu_runner.compiler.frontend.aten import Origin, encode_aten
from gpu_runner.compiler.frontend.capture import quiet
from gpu_runner.compiler.frontend.decompositions import decomposing
from gpu_runner.compiler.frontend.training.partitioning import differentiating, partition
from gpu_runner.compiler.lowering.nodes import op_of, tensors_of
from gpu_runner.compiler.passes.fuse import ExternCall, Program
from gpu_runner.compiler.pipeline import load_source
from gpu_runner.compiler.tuning.kernels import graph_schedule

BATCH = 32
VARIANTS = ("own", "zeros", "whole", "-1")
"""The last three put inputs on kinks, make ties, and repeat indices or move them out of range."""
_IN_ONE_UNIT = replace(cpp.CPP, render=lambda runs, schedule, _: cpp.render(runs, schedule, False))
"""This builds hundreds of small kernels faster. Template kernels are better off with their cached units."""


@dataclass
class Outcome:
    operator: str
    label: str
    left: list[str] = field(default_factory=list)
    """What PyTorch runs, and why. The library's matmuls and convolutions do not count."""
    comparisons: int = 0
    rounded: int = 0
    """The comparisons that pass under the gates' rule, and not element by element."""
    failures: list[str] = field(default_factory=list)


class _Batch:
    """The samples as one function that trains. For Triton it is lowered as for a GPU, and needs the emulator."""

    def __init__(self, samples: Sequence[Differentiated], dsl: str, splits: bool) -> None:
        self.samples, self.dsl, self.programs = samples, dsl, list[Program]()
        self.schedule = graph_schedule(dsl, 2, False, False).model_copy(update={"width": 1, "algebra": False})
        if splits:  # Small tensors then take the paths of large ones.
            splitting = Splitting(chunk=16, min_rows=1000, strided_chunk=6)
            self.schedule = self.schedule.model_copy(update={"splitting": splitting})
        with decomposing(training=True) as table, differentiating():
            self._outputs = aot_function(self._forward, self._compile, self._compile, partition, table)
            self._counts = list(map(len, self._outputs(self._leaves(copy_of(t) for s in samples for t in s.tensors))))

    def _forward(self, leaves: list[list[Tensor]]) -> list[list[Tensor]]:
        return [sample.outputs(own) for sample, own in zip(self.samples, leaves, strict=True)]

    def _leaves(self, tensors: Iterable[Tensor]) -> list[list[Tensor]]:
        given = iter(tensors)
        return [sample.leaves_from([next(given) for _ in sample.wanted]) for sample in self.samples]

    def _compile(self, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
        graph = encode_aten(gm, "cpu", [Origin("x")] * len(gm.graph.find_nodes(op="placeholder")), {})
        with unset_fake_temporarily():
            compiled = compile_graph(graph if self.dsl == "cpp" else graph.on("cuda"), self.dsl, self.schedule)
            if self.dsl == "cpp" and not any(nest.template for nest in compiled.program.nests):
                compiled = replace(compiled, backend=_IN_ONE_UNIT)
            call = load_source(compiled.function().replace('"cuda"', '"cpu"').replace("'cuda'", "'cpu'")).call
        self.programs.append(compiled.program)
        return make_boxed_func(lambda *args: call(list(args)))

    @torch.enable_grad()
    def __call__(self, *tensors: Tensor) -> list[list[Tensor]]:
        leaves = self._leaves(tensors)
        return with_gradients(self._outputs(leaves), leaves)

    def left(self) -> Iterator[list[str]]:
        """Yields the extern calls behind each sample's outputs and gradients."""
        outputs, gradients = map(_calls_behind, self.programs)
        for sample, count in zip(self.samples, self._counts, strict=True):
            own = [*itertools.islice(outputs, count), *itertools.islice(gradients, len(sample.wanted))]
            yield sorted(set().union(*own))


def _calls_behind(program: Program) -> Iterator[set[str]]:
    behind: dict[str, set[str]] = {}
    calls = (step for step in program.steps if isinstance(step, ExternCall) and not step.why.library)
    own = {r.name: f"{op_of(call.node)} ({call.why.reason})" for call in calls for r in call.node.results if r}
    for node in program.graph.nodes:
        earlier = set[str]().union(*(behind.get(name, ()) for name in tensors_of(node)))
        behind |= {r.name: earlier | {own[r.name]} if r.name in own else earlier for r in node.results if r}
    for result in program.graph.returns.strip("[]").split(", "):
        yield behind.get(program.graph.outputs[int(result[1:-1])], set()) if result.startswith("{") else set()


def _outcomes(samples: Sequence[Differentiated], seed: int, dsl: str, splits: bool) -> Iterator[Outcome]:
    try:
        batch = _Batch(samples, dsl, splits)
    except Exception as error:  # noqa: BLE001  Tracing has no one error type.
        if len(samples) == 1:
            yield _not_compiled(samples[0], error)
            return
        groups = [list(group) for _, group in itertools.groupby(samples, lambda sample: sample.operator)]
        for group in groups if len(groups) > 1 else [[sample] for sample in samples]:
            yield from _outcomes(group, seed, dsl, splits)
        return
    report = Report()
    for variant in VARIANTS if dsl == "cpp" else VARIANTS[:1]:
        try_variant(samples, batch, variant, seed, report)
    for sample, left in zip(samples, batch.left(), strict=True):
        failures = [text for text in report.failures if text.startswith(f"{sample} with ")]
        yield Outcome(
            sample.operator, sample.label, left, report.compared[str(sample)], report.rounded[str(sample)], failures
        )


def _not_compiled(sample: Differentiated, error: Exception) -> Outcome:
    """The product runs such a graph in PyTorch. That is a fault unless the compiler or AOTAutograd declines it."""
    outcome = Outcome(sample.operator, sample.label)
    if isinstance(error, NoKernelError):
        outcome.left.append(f"the whole graph ({error})")
    elif not _can_be_traced(sample):
        outcome.left.append(f"the whole graph (AOTAutograd raises {type(error).__name__})")
    else:
        outcome.failures.append(f"{sample}: it does not compile: {type(error).__name__}: {str(error)[:300]}")
    return outcome


def _can_be_traced(sample: Differentiated) -> bool:
    def as_it_is(gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
        return make_boxed_func(gm)

    traced = aot_function(sample.outputs, as_it_is)
    try:
        traced(sample.leaves_from([copy_of(tensor) for tensor in sample.tensors]))
    except Exception:  # noqa: BLE001
        return False
    return True


def sweep_backward(
    samples: Iterable[Differentiated], seed: int, record: Path | None = None, dsl: str = "cpp"
) -> Iterator[Outcome]:
    """Yields each sample's outcome, and adds it to `record`. A sample that passed there is not run again."""
    lines = record.read_text().splitlines() if record and record.exists() else []
    known = {(outcome.operator, outcome.label): outcome for outcome in (Outcome(**json.loads(line)) for line in lines)}
    turns = itertools.count(seed)

    def run(batch: list[Differentiated]) -> list[Outcome]:
        with quiet():
            outcomes = list(_outcomes(batch, seed, dsl, splits=next(turns) % 2 == 1))
        if record:
            with record.open("a") as file:
                file.writelines(json.dumps(asdict(outcome)) + "\n" for outcome in outcomes)
        return outcomes

    pending: dict[bool, list[Differentiated]] = {False: [], True: []}
    for sample in samples:
        if (earlier := known.get((sample.operator, sample.label))) and not earlier.failures:
            yield earlier
            continue
        pending[sample.has_matmul].append(sample)
        if len(pending[sample.has_matmul]) == BATCH:
            yield from run(pending[sample.has_matmul])
            pending[sample.has_matmul] = []
    for batch in filter(None, pending.values()):
        yield from run(batch)


def summary(outcomes: Sequence[Outcome]) -> str:
    operators, mixed = ({o.operator for o in some} for some in (outcomes, (o for o in outcomes if o.left)))
    reasons = Counter(reason for outcome in outcomes for reason in outcome.left)
    return "\n".join(
        [
            *(f"{count:5} samples leave to PyTorch {reason}" for reason, count in reasons.most_common()),
            f"{len(outcomes)} samples of {len(operators)} operators. {sum(not o.left for o in outcomes)} samples, and "
            f"all those of {len(operators - mixed)} operators, are lowered whole, forward and backward. "
            f"{sum(o.comparisons for o in outcomes)} variants were compared, and "
            f"{sum(o.rounded for o in outcomes)} of them needed the gates' rule. "
            f"{sum(bool(o.failures) for o in outcomes)} samples disagree.",
        ]
    )
