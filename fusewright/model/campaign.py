"""Optimises a model step by step: plans, has kernels made, tries each in the model, and keeps those that help."""

import contextlib
import functools
import importlib
import itertools
import os
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from agent_runtime.contracts.envelope import now
from agent_runtime.contracts.messages import Optimized
from agent_runtime.contracts.problem import Machine, sha256
from agent_runtime.contracts.verdict import NO_GAIN, Interval
from agent_runtime.contracts.whole_model import (
    Decision,
    ModelOutcome,
    ModelPlan,
    ModelReceipt,
    ModelTiming,
    OutputCheck,
    Paired,
    Swap,
)
from agent_runtime.errors import FusewrightError, InputError, NoKernelError
from agent_runtime.version import VERSION
from fusewright.model import folder
from fusewright.model.bounds import LayerBounds
from fusewright.model.calls import Use, profile
from fusewright.model.copies import buffers_guarded, shallow_copy
from fusewright.model.folder import BuiltKernel
from fusewright.model.layers.parts import part_for
from fusewright.model.layers.sizes import BATCH, LENGTH
from fusewright.model.outputs import Reference, WrongOutputError
from fusewright.model.pairing import ratio_at_sites, time_interleaved
from fusewright.model.summary import LIMIT_REACHED, summary
from fusewright.model.survey import Candidate, Survey, inside
from fusewright.model.swaps import swap_of, unwrapped
from fusewright.model.workload import Forward, Workload
from gpu_runner.measure.contention import Monitor
from gpu_runner.measure.intervals import interval, ratio
from gpu_runner.problem.loading import describe

SWAP_S, FINAL_S = 4, 15
"""How long each swap is timed for, and how long the finished model is."""
NO_WHOLE_GAIN = 1.03
"""A whole model is called no faster only if its interval rules out a larger speed-up than this."""
Maker = Callable[[Sequence[tuple[str, str]]], Sequence[Optimized | FusewrightError]]
"""A function that returns a verified kernel, or the reason for none, for each problem's name and text."""


class Campaign:
    def __init__(
        self, model: Any, inputs: Any, run: Forward | None, progress: Callable[[str], None], freeze: bool = False
    ) -> None:
        if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
            raise InputError(f"expected a torch.nn.Module with Python code, not {type(model).__name__}")
        self.workload = Workload.of(model := unwrapped(model), inputs, run)
        self.original, self.progress, self.freeze = shallow_copy(model), progress, freeze
        self.best = self.original
        self.kept: list[BuiltKernel] = []
        self.swaps: list[Swap] = []
        self.notes: list[str] = []
        self._waiting = functools.cache(lambda: progress("waiting for another timing on this device"))  # Said once.

    def sharing(self) -> contextlib.AbstractContextManager[None]:
        """Keeps other jobs' timings off the device while the model runs untimed."""
        return self.workload.sharing(self._waiting)

    def plan(self, machine: Machine, min_gain: float) -> ModelPlan:
        self.progress("profiling the model")
        with buffers_guarded(self.original):
            try:
                self.workload(self.original)
            except Exception as error:
                raise InputError(f"the model fails on its example inputs: {describe(error, alone=False)}") from error
        self.reference = Reference(self.original, self.workload)
        with self.workload.lease(self._waiting):
            with Monitor([os.getpid()]).watching(os.getpid()) as stretch:
                found = profile(self.original, self.workload)
            self._order, bounds = found.order, LayerBounds(self.original, self.workload.device)
            self.survey = Survey(bounds, min_gain * found.total_ms, self.progress)
            self.waiting = self.survey.among(found.outermost)
        if self.original.training:
            self.notes.append("the model is in training mode, and its kernels may serve no call after model.eval()")
        if weak := self.reference.weak:
            self.notes.append(f"rounding moves {weak[0]} by as much as its own size, so its check says little")
        groups = tuple(candidate.group for candidate in self.waiting)
        least_ms = max(found.total_ms - sum(group.gain_ms for group in groups), sum(g.floor_ms for g in groups))
        return ModelPlan(
            model=type(self.original).__name__,
            machine=machine,
            time_ms=found.total_ms,
            attainable_speedup=found.total_ms / least_ms,
            groups=groups,
            left=self.survey.left,
            contention=stretch.disturbance,
        )

    def pursue(self, make: Maker, max_kernels: int) -> None:
        """Makes and tries kernels in waves, so that none is timed while others build. A layer with none is split."""
        made: dict[str, Optimized | FusewrightError] = {}
        while self.waiting:
            wave, self.waiting, wanted = self.waiting, [], dict[str, str]()
            for candidate in wave:
                if candidate.part.source not in made and len(made) + len(wanted) < max_kernels:
                    wanted.setdefault(candidate.part.source, candidate.group.name)
            with self.workload.without_lease(self._waiting):  # The runners time their kernels.
                made |= zip(wanted, make([(name, source) for source, name in wanted.items()]), strict=True)
            broken = defaultdict[Use, float](float)
            for candidate in wave:
                swap = self._tried(candidate, made.get(candidate.part.source))
                self.swaps.append(swap)
                outcome = f"{swap.decision}; {swap.reason}" if swap.reason else swap.decision
                self.progress(f"{candidate.group.name}: {outcome}")
                if swap.decision == "no kernel" and (fixed := self._at_one_length(candidate)):
                    self.waiting.append(fixed)
                elif swap.decision in ("no kernel", "wrong"):
                    for use, count in inside(candidate.calls).items():
                        broken[use] += count
            with self.workload.lease(self._waiting):
                self.waiting += self.survey.among(broken)

    def conclude(self, plan: ModelPlan, out: Path, against_compile: bool) -> tuple[nn.Module, ModelReceipt]:
        """Times the result afresh, since the times that chose the swaps are biased by that, and exports it."""
        models = {"original": self.original} | ({"optimized": self.best} if self.kept else {})
        outputs: OutputCheck | None = self.reference.check(self.best) if self.kept else None
        if against_compile and (compiled := self._compiled()) is not None:
            models["compiled"] = compiled
        self.progress("timing the whole model")
        times, contention = time_interleaved(self.workload, models, FINAL_S if len(models) > 1 else 0, self._waiting)
        paired = {
            name: Paired(time_ms=interval(own.whole), speedup=ratio(times["original"].whole, own.whole))
            for name, own in times.items()
        }
        optimized = paired.get("optimized")
        if optimized and not contention and optimized.speedup.low <= 1 and optimized.speedup.high <= NO_WHOLE_GAIN:
            reason = f"with all the swaps that seemed to help, the whole model is {optimized.speedup}"
            dropped = {"decision": "no faster", "reason": reason}
            self.swaps = [s.model_copy(update=dropped) if s.decision == "kept" else s for s in self.swaps]
            self.kept, self.best, optimized, outputs = [], self.original, None, None
        outcome: ModelOutcome = "unchanged"
        if optimized:
            outcome = "faster" if optimized.speedup.low > 1 and not contention else "inconclusive"
        timing = ModelTiming(
            rounds=len(times["original"].whole),
            original_ms=paired["original"].time_ms,
            optimized=optimized,
            compiled=paired.get("compiled"),
            contention=contention,
        )
        if outcome == "inconclusive":
            self.notes.append("to time it again, repeat the command or the call on a quiet machine")
        files = folder.files_for(self.kept)
        if earlier := folder.keep_earlier(out, files):
            self.notes.append(f"the export that was in the folder before is kept in {earlier.relative_to(out)}")
        receipt = ModelReceipt(
            fusewright=VERSION,
            created=now(),
            outcome=outcome,
            summary=summary(outcome, plan, self.swaps, timing, self.freeze),
            plan=plan,
            swaps=tuple(self._counted(self.best, swap) if swap.decision == "kept" else swap for swap in self.swaps),
            outputs=outputs,
            timing=timing,
            notes=tuple(self.notes),
            freeze=self.freeze,
            folder=str(out.absolute()),
            files={name: sha256(text) for name, text in files.items()},
        )
        folder.write(out, files | {folder.RECEIPT: receipt.model_dump_json(indent=2) + "\n"})
        return folder.load(out).apply(shallow_copy(self.original)), receipt

    @contextlib.contextmanager
    def scratch(self) -> Iterator[None]:
        """Provides a temporary folder for the exports that are tried."""
        with tempfile.TemporaryDirectory(prefix="fusewright-") as path:
            self._folders = (Path(path, str(k)) for k in itertools.count())
            yield

    def _tried(self, candidate: Candidate, result: Optimized | FusewrightError | None) -> Swap:
        def decided(decision: Decision, reason: str, **more: Any) -> Swap:
            return Swap(group=candidate.group, decision=decision, reason=reason, **found, **more)

        found: dict[str, Any] = {}
        if result is None:
            return decided("not tried", LIMIT_REACHED)
        if isinstance(result, FusewrightError):
            return decided("no kernel", str(result))
        timing = result.receipt.timing
        found = {"run_id": result.run_id}
        if timing and timing.steady and not timing.is_inconclusive:
            found["alone"] = timing.baselines["eager"].speedup
        if result.outcome not in ("kernel", "partial"):
            return decided(_without_a_kernel(result), result.receipt.summary)
        self.progress(f"trying {candidate.group.name} in the model")
        made = BuiltKernel(candidate, result.kernel, result.receipt)
        folder.write(path := next(self._folders), folder.files_for([*self.kept, made]))
        try:
            with warnings.catch_warnings(action="ignore"):
                trial = folder.load(path).apply(shallow_copy(self.original))
                for swap in filter(None, map(swap_of, trial.modules())):
                    swap.is_on_trial = True
                self.reference.check(trial)
                self.reference.check(trial)  # The first call of each kernel was checked, and may have been replaced.
        except WrongOutputError as error:
            return decided("wrong", str(error))
        except Exception as error:  # noqa: BLE001  The model's own code may object to what a kernel hands it.
            return decided("wrong", f"the model fails with it: {describe(error, alone=False)}")
        swaps = [swap_of(trial.get_submodule(site)) for site in candidate.group.sites]
        if any(slot.is_wrong for swap in swaps for slot in swap.slots):
            return decided("wrong", "it disagrees with the layer's own code on the real inputs")
        if not self._counted(trial, decided("kept", "")).hits:
            return decided("no kernel", "it served none of the model's calls")
        decision, reason, figures = self._timed(candidate, trial)
        if decision == "kept":
            self.kept.append(made)
            self.best = trial
        return decided(decision, reason, **figures)

    def _timed(self, candidate: Candidate, trial: nn.Module) -> tuple[Decision, str, dict[str, Interval]]:
        """Decides by timing whether to keep a correct kernel. It is dropped only if it is shown to bring no gain."""
        models, sites = {"old": self.best, "new": trial}, candidate.group.sites
        times, contention = time_interleaved(self.workload, models, SWAP_S, self._waiting, sites)
        if contention:
            return "kept", f"it is right, but its timing decided nothing: {contention}", {}
        whole = ratio(times["old"].whole, times["new"].whole)
        is_served = [use in candidate.calls for site in sites for use in self._order[site]]
        local = ratio_at_sites(times["old"], times["new"], is_served)
        figures = {"end_to_end": whole, "in_model": local}
        # A gain of 2% is lost in the whole model's noise, and plain at the layers themselves.
        if whole.low > 1 or (local.low > 1 and whole.high >= 1):
            return "kept", "", figures
        if whole.high < 1 or local.high <= NO_GAIN:
            return "no faster", f"its calls are {local} in the model, and the whole is {whole}", figures
        span = f"its calls may have anything from {local.low:.2f} to {local.high:.2f} times their speed"
        return "kept", f"it is right, but its timing decided nothing: {span}", {}

    def _counted(self, model: nn.Module, swap: Swap) -> Swap:
        def totals() -> tuple[int, int]:
            counts = [swap_of(model.get_submodule(site)).counts() for site in swap.group.sites]
            return sum(hits[swap.group.name] for hits, _ in counts), sum(fallbacks for _, fallbacks in counts)

        before = totals()
        self.workload(model)
        hits, fallbacks = (after - was for after, was in zip(totals(), before, strict=True))
        return swap.model_copy(update={"hits": hits, "fallbacks": fallbacks})

    def _at_one_length(self, candidate: Candidate) -> Candidate | None:
        """Returns the candidate with its length fixed, since the generator may serve one length but not a range."""
        with contextlib.suppress(NoKernelError):
            if LENGTH in candidate.part.free:
                part = part_for(candidate.part.problem.trace.use, (BATCH,))
                return self.survey.candidate(part, candidate.calls)
        return None

    def _compiled(self) -> nn.Module | None:
        """Returns the original under torch.compile. Only `forward` is compiled, so that `generate` uses it too."""
        self.progress("compiling the whole model with torch.compile")
        shallow = shallow_copy(self.original)
        options: dict[str, Any] = {"freezing": True} if self.freeze else {}
        vars(shallow)["forward"] = torch.compile(shallow.forward, options=options)
        try:
            with importlib.import_module("torch._inductor.config").patch(options):  # Dynamo reads it while it traces.
                for _ in range(2):
                    self.workload(shallow)
        except Exception as error:  # noqa: BLE001  It is only a comparison.
            self.notes.append(f"torch.compile failed on the original: {describe(error, alone=False)}")
            return None
        return shallow


def _without_a_kernel(result: Optimized) -> Decision:
    """Explains a result with no kernel. `unchanged` may mean that one lost, or that nothing could be fused."""
    receipt = result.receipt
    written = receipt.search.attempts if receipt.search else ()
    if result.outcome != "unchanged":
        return "no kernel"
    if any(attempt.timing for attempt in receipt.attempts) or any(attempt.timing for attempt in written):
        return "no faster"
    return "no kernel" if receipt.attempts or written else "not tried"
