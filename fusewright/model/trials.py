"""Has the agents make kernels for a compiled model's hottest pieces, and keeps those that make the model faster."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from agent_runtime.contracts.messages import Optimized
from agent_runtime.contracts.whole_model import Decision, Swap
from agent_runtime.errors import FusewrightError, NoKernelError
from fusewright.backend.diagnosis import values_of
from fusewright.backend.executable import Executable, load_function
from fusewright.backend.explain import examples_of
from fusewright.backend.kept.replacing import Piece
from fusewright.model.export.folder import RECEIPT
from fusewright.model.export.graphs import Kernel, Program
from fusewright.model.journal import Journal
from fusewright.model.outputs import Reference
from fusewright.model.pairing import time_interleaved
from fusewright.model.pieces import source_with
from fusewright.model.planning import HotKernel
from fusewright.model.problem_text import ProblemText
from fusewright.model.summary import LIMIT_REACHED, why_no_gain
from gpu_runner.measure.intervals import ratio

TRIAL_S = 4
Maker = Callable[[Sequence[tuple[str, str]]], Sequence[Optimized | FusewrightError]]
"""A function that returns a verified kernel, or the reason for none, for each problem's name and text."""


@dataclass(frozen=True)
class _Problem:
    pieces: list[Piece]
    text: ProblemText
    source: str


class Trials:
    def __init__(
        self, model: nn.Module, reference: Reference, progress: Callable[[str], None], waiting: Callable[[], None]
    ) -> None:
        self.model, self.reference, self.workload = model, reference, reference.workload
        self.progress, self._waiting = progress, waiting
        self.files: dict[str, str] = {}
        """The problem, the code and the receipt of each kernel that was kept."""
        self._replaced = defaultdict[Executable, list[Piece]](list)

    def run(self, kernels: Sequence[HotKernel], make: Maker, max_kernels: int, journal: Journal) -> list[Swap]:
        """Makes all the kernels first, so that none is timed while others build."""
        problems, wanted = list[_Problem | NoKernelError](), dict[str, str]()
        for hot in kernels:
            self.progress(f"writing {hot.group.name} as a problem")
            try:
                problems.append(problem := _problem_for(hot, journal))
            except NoKernelError as error:
                problems.append(error)
                continue
            if len(wanted) < max_kernels:
                wanted.setdefault(problem.source, hot.group.name)
        with self.workload.without_lease(self._waiting):  # The runners time their kernels.
            made = dict(zip(wanted, make([(name, source) for source, name in wanted.items()]), strict=True))
        swaps = []
        for hot, each in zip(kernels, problems, strict=True):
            result = each if isinstance(each, NoKernelError) else made.get(each.source)
            if isinstance(result, Optimized) and isinstance(each, _Problem):
                swap = self._tried(hot, each, result)
            else:
                decision: Decision = "no kernel" if result else "not tried"
                swap = Swap(group=hot.group, decision=decision, reason=str(result or LIMIT_REACHED))
            gain = f"with it, the whole model is {swap.end_to_end}" if swap.decision == "kept" else ""
            self.progress(f"{hot.group.name}: {'; '.join(filter(None, (swap.decision, swap.reason or gain)))}")
            swaps.append(swap)
        return swaps

    def _tried(self, hot: HotKernel, problem: _Problem, result: Optimized) -> Swap:
        def decided(decision: Decision, reason: str = "", **more: Any) -> Swap:
            return Swap(group=hot.group, decision=decision, reason=reason, run_id=result.run_id, alone=alone, **more)

        def time_with(program: Program) -> float:
            setattr(graph, slot, program)
            return self.workload.time_ms(self.model)

        timing, name = result.receipt.timing, hot.group.name
        alone = timing.baselines["eager"].speedup if timing and timing.steady and not timing.is_inconclusive else None
        if result.outcome not in ("kernel", "partial"):
            return decided("no kernel", result.receipt.summary)
        self.progress(f"trying {name} in the model")
        graph, slot = hot.recorded.graph, "backward" if hot.half.role == "backward" else "program"
        old, pieces = getattr(graph, slot), [*self._replaced[hot.half], *problem.pieces]
        added = (Kernel(name, result.kernel, problem.text.weights, problem.text.limits) for _ in problem.pieces)
        try:
            new = Program(source_with(hot.half, pieces), [*old.kernels, *added], load_function, kept=old.kept)
        except NoKernelError as error:
            return decided("no kernel", str(error))
        try:
            setattr(graph, slot, new)
            self.workload(self.model)  # Its first call is compared with the graph in PyTorch, and returns that result.
            if fault := graph.fault or self.reference.fault_of(self.model):
                return decided("wrong", fault)
            runs = {"old": lambda: time_with(old), "new": lambda: time_with(new)}
            times, contention = time_interleaved(self.workload, runs, TRIAL_S, self._waiting)
        finally:
            setattr(graph, slot, old)
            graph.fault = ""
        if contention:
            return decided("no faster", f"it is right, but its timing decided nothing: {contention}")
        if (gain := ratio(times["old"], times["new"])).low <= 1:
            why = why_no_gain(hot.group, timing, statistics.median(times["old"]))
            return decided("no faster", f"with it, the whole model is {gain}. {why}", end_to_end=gain)
        setattr(graph, slot, new)
        self._replaced[hot.half] = pieces
        self.files |= {f"{name}/problem.py": problem.source, f"{name}/kernel.py": result.kernel}
        self.files[f"{name}/{RECEIPT}"] = result.receipt.model_dump_json(indent=2) + "\n"
        return decided("kept", end_to_end=gain, hits=hot.recorded.calls * len(problem.pieces))


def _problem_for(hot: HotKernel, journal: Journal) -> _Problem:
    """Calls of one library operator may differ in their shapes. The problem is then for the commonest."""
    graph, record = hot.cutter.graph, hot.recorded.record
    alike = defaultdict[str, list[ProblemText]](list)
    for piece in hot.cutter.pieces_of(hot.kernel):
        alike[(text := ProblemText(piece, graph.symbols)).key].append(text)
    texts = max(alike.values(), key=len)
    with torch.no_grad(), torch.random.fork_rng([]):
        args = next(given for half, given in examples_of(record) if half is hot.half)
    wanted = {value.name for value in (*texts[0].piece.arguments, *texts[0].piece.weights)}
    scope = {"args": args, "torch": torch}
    tensors = {i.value.name: eval(i.access, scope) for i in graph.inputs if i.value.name in wanted}
    with torch.no_grad(), torch.random.fork_rng([]):
        computed = values_of(graph, args, wanted)
        while len(tensors) < len(wanted):
            tensors.update([next(computed)])
    source = journal.source_of(texts[0].identity, texts[0].source(tensors))
    return _Problem([text.piece for text in texts], texts[0], source)
