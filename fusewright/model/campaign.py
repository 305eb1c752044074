"""Optimises a model step by step: compiles it, checks and profiles it, tries the agents' kernels, and exports it."""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from agent_runtime.contracts.envelope import now
from agent_runtime.contracts.problem import FROZEN, sha256
from agent_runtime.contracts.whole_model import (
    Decision,
    Left,
    ModelOutcome,
    ModelPlan,
    ModelReceipt,
    ModelTiming,
    Paired,
    Swap,
)
from agent_runtime.errors import InputError
from agent_runtime.version import VERSION
from fusewright.backend.options import Options
from fusewright.model.copies import shallow_copy
from fusewright.model.export import folder
from fusewright.model.export.forwards import unwrapped
from fusewright.model.journal import Journal
from fusewright.model.outputs import Reference
from fusewright.model.pairing import time_interleaved
from fusewright.model.planning import Profile
from fusewright.model.recording import Recorded, Recording
from fusewright.model.summary import account, headline
from fusewright.model.trials import Maker, Trials
from fusewright.model.workload import Forward, Workload
from gpu_runner.measure.contention import Monitor
from gpu_runner.measure.intervals import interval, medians_agree, ratio, speedup
from gpu_runner.problem.loading import describe
from gpu_runner.settings import is_strict

PROFILE_RUNS, FINAL_S = 3, 8
"""The plan takes the best of this many runs, and the finished model is timed for this long."""
NO_WHOLE_GAIN = 1.03
"""A whole model is called no faster only if its interval rules out a larger speed-up than this."""
UNFINISHED = "this export was written before the graphs for other sizes; repeat the command or the call to add them"


class Campaign:
    def __init__(
        self,
        model: Any,
        inputs: Any,
        run: Forward | None,
        progress: Callable[[str], None],
        freeze: bool = False,
        allow_model_code: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
            raise InputError(f"expected a torch.nn.Module with Python code, not {type(model).__name__}")
        self.workload = Workload.of(model := unwrapped(model), inputs, run)
        self.original, self.progress, self.freeze = shallow_copy(model), progress, freeze
        self._options = Options(freeze=freeze, allow_model_code=allow_model_code)
        self.notes: list[str] = []
        self.verdict: Decision = "kept"
        self.fault = ""
        """Why the compiled model is not handed over, if its `verdict` is not `kept`."""
        self.exported: Path | None = None
        """The folder, once it serves the example's sizes while others are still being compiled."""
        self._tried: list[Swap] = []
        self._kernel_files: dict[str, str] = {}
        self._waiting = functools.cache(lambda: progress("waiting for another timing on this device"))  # Said once.

    def sharing(self) -> contextlib.AbstractContextManager[None]:
        """Keeps other jobs' timings off the device while the model runs untimed."""
        return self.workload.sharing(self._waiting)

    def plan(self, min_gain: float) -> ModelPlan:
        self.progress("running the original model, for its outputs and their tolerance")
        machine = self.workload.machine()
        try:
            self.workload = self.workload.surveyed(self.original)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"the model fails on its example inputs: {describe(error, alone=False)}") from error
        self.reference = Reference(self.original, self.workload)
        self.kit = Recording(self.original, self.workload, self._options, self.progress)
        if self.workload.state:
            self.notes.append("the run is a training step, and what it changes was undone after each run")
        elif self.original.training:
            self.notes.append("the model is in training mode, and its graphs may serve no call after model.eval()")
        if weak := self.reference.weak:
            self.notes.append(f"rounding moves {weak[0]} by as much as its own size, so its check says little")
        self._compile()
        self.progress("profiling the model")
        models = [self.original] if self.fault else [self.original, self.kit.model]
        with self.workload.lease(self._waiting):
            self._profile = Profile(self.kit.recorded, list(self.kit.sites))
            with Monitor([os.getpid()]).watching(os.getpid()) as stretch:
                times = [min(self.workload.time_ms(model) for _ in range(PROFILE_RUNS)) for model in models]
        self.notes += self._profile.notes
        self._hot, left = self._profile.ranked(times[-1], min_gain)
        left += [
            Left(layer=each.record.place, time_ms=0, reason=each.reason) for each in self.kit.recorded if each.reason
        ]
        groups = tuple(hot.group for hot in self._hot)
        return ModelPlan(
            model=type(self.original).__name__,
            machine=machine,
            time_ms=times[0],
            compiled_ms=None if self.fault else times[-1],
            attainable_speedup=max(times[0] / max(times[-1] - sum(group.gain_ms for group in groups), 1e-6), 1),
            groups=groups,
            left=(Left(layer="the whole model", time_ms=times[0], reason=self.fault),) if self.fault else tuple(left),
            contention=stretch.disturbance,
            kept=self._kept_notes(),
        )

    def pursue(self, make: Maker, max_kernels: int, journal: Journal | None = None) -> None:
        trials = Trials(self.kit.model, self.reference, self.progress, self._waiting)
        self._tried, self._kernel_files = trials.run(self._hot, make, max_kernels, journal or Journal()), trials.files

    def conclude(
        self, plan: ModelPlan, out: Path, against_compile: bool, other_sizes: bool
    ) -> tuple[nn.Module, ModelReceipt]:
        """Times the result afresh, since the times that chose the kernels are biased by that, and exports it."""
        outcome, timing = self._timed(against_compile)
        if other_sizes and not self.fault:
            if not folder.earlier_files(out):  # An earlier export may serve more sizes, and stays until this one does.
                self._export(plan, out, outcome, timing, UNFINISHED)
                self.exported = out
                self.progress(f"{out} now serves the example's sizes")
            self._compile_other_sizes()
        receipt = self._export(plan, out, outcome, timing)
        return self.original if self.fault else self.kit.finish(), receipt

    def _export(
        self, plan: ModelPlan, out: Path, outcome: ModelOutcome, timing: ModelTiming, *notes: str
    ) -> ModelReceipt:
        self.progress(f"checking the outputs, and writing {out}")
        outputs = None if self.fault else self.reference.check(self.kit.model)
        files = folder.files_for(None) if self.fault else folder.files_for(self.kit) | self._kernel_files
        if earlier := folder.keep_earlier(out, files):
            self.notes.append(f"the export that was in the folder before is kept in {earlier.relative_to(out)}")
        dropped = {"decision": self.verdict, "reason": self.fault, "hits": 0}
        tried = [s.model_copy(update=dropped) if self.fault and s.decision == "kept" else s for s in self._tried]
        told = [headline(outcome, plan.model, timing, self.fault), account(tried)]
        receipt = ModelReceipt(
            fusewright=VERSION,
            created=now(),
            outcome=outcome,
            summary=" ".join(filter(None, [*told, FROZEN if self.freeze and not self.fault else ""])),
            plan=plan,
            swaps=(*map(self._swap_of, self.kit.recorded), *tried),
            outputs=outputs,
            timing=timing,
            notes=(*self.notes, *self._kept_notes(), *notes),
            freeze=self.freeze,
            folder=str(out.absolute()),
            files={name: sha256(text) for name, text in files.items()},
        )
        folder.write(out, files | {folder.RECEIPT: receipt.model_dump_json(indent=2) + "\n"})
        return receipt

    def _kept_notes(self) -> tuple[str, ...]:
        graphs = (each for each in self.kit.recorded if each.graph.program)
        return tuple(f"in {each.graph.name}, {line}" for each in graphs for line in each.record.kept.lines())

    def _compile(self) -> None:
        self.progress("compiling the model")
        try:
            self.kit.capture(self.workload)
        except Exception as error:
            if is_strict():
                raise
            self._give_up("no kernel", f"torch.compile fails on it: {describe(error, alone=False)}")
            return
        self.kit.drop_idle_sites()
        self.progress("comparing the compiled model's outputs with the original's")
        if not self.kit.sites:
            reasons = (each.reason for each in self.kit.recorded if each.reason)
            self._give_up("no kernel", next(reasons, "Dynamo finds nothing in it to compile"))
        elif fault := self.reference.fault_of(self.kit.model):
            self._give_up("wrong", f"it gives other results when compiled: {fault}")

    def _give_up(self, verdict: Decision, fault: str) -> None:
        self.verdict, self.fault = verdict, fault
        self.kit.drop(self.kit.recorded)

    def _compile_other_sizes(self) -> None:
        """Adds graphs with dynamic sizes, for one row and for several. They are checked, and not timed."""
        own = dict(self.kit.sites)
        self.kit.sites.update(dict.fromkeys(own))
        runs = {"other sizes": self.workload if any(own.values()) else None}
        for what, workload in (runs | {"another batch size": self.workload.at_another_batch()}).items():
            if not workload:
                continue
            self.progress(f"compiling the model for {what}")
            known = len(self.kit.recorded)
            try:
                reference = self.reference if workload is self.workload else Reference(self.original, workload)
                self.kit.capture(workload)
                fault = reference.fault_of(self.kit.model)
            except Exception as error:  # noqa: BLE001  The model need not take other sizes at all.
                fault = f"it fails there: {describe(error, alone=False)}"
            if fault:
                self.kit.drop(self.kit.recorded[known:], fault)
                self.notes.append(f"the export has no graphs for {what}, because {fault}")
        self.kit.sites.update(own)

    def _timed(self, against_compile: bool) -> tuple[ModelOutcome, ModelTiming]:
        models = {"original": self.original} | ({} if self.fault else {"optimized": self.kit.model})
        if against_compile and (compiled := self._under_inductor()) is not None:
            models["compiled"] = compiled
        self.progress("timing the whole model")
        runs = {name: functools.partial(self.workload.time_ms, model) for name, model in models.items()}
        times, contention = time_interleaved(self.workload, runs, FINAL_S if len(runs) > 1 else 0, self._waiting)
        paired = {n: self._paired(n, times["original"], own) for n, own in times.items()}
        outcome: ModelOutcome = "unchanged"
        if optimized := paired.get("optimized"):
            if optimized.speedup.low > 1 and not contention:
                outcome = "faster"
            elif contention or optimized.speedup.high > NO_WHOLE_GAIN:
                outcome = "inconclusive"
                self.notes.append("to time it again, repeat the command or the call on a quiet machine")
            else:
                why = self._profile.why_slow(paired["original"].time_ms.median, optimized.time_ms.median)
                self._give_up("no faster", f"when compiled it is {optimized.speedup} the speed of the original. {why}")
        return outcome, ModelTiming(
            rounds=len(times["original"]),
            original_ms=paired["original"].time_ms,
            optimized=None if self.fault else optimized,
            compiled=paired.get("compiled"),
            contention=contention,
        )

    def _paired(self, name: str, original: list[float], own: list[float]) -> Paired:
        if medians_agree(original, own):
            return Paired(time_ms=interval(own), speedup=speedup(original, own, bias=1))
        self.notes.append(
            f"the machine's speed changed between rounds, so the {name} model's speed-up is the median of the rounds' "
            "ratios, and not the quotient of the times"
        )
        return Paired(time_ms=interval(own), speedup=ratio(original, own))

    def _swap_of(self, each: Recorded) -> Swap:
        group = self._profile.group_of(each)
        if each.reason:
            return Swap(group=group, decision="no kernel", reason=each.reason)
        return Swap(
            group=group, decision=self.verdict, reason=self.fault, hits=group.calls if each.graph.program else 0
        )

    def _under_inductor(self) -> nn.Module | None:
        """Returns the original under torch.compile. Only `forward` is compiled, so that `generate` uses it too."""
        self.progress("compiling the whole model with torch.compile")
        shallow = shallow_copy(self.original)
        options: dict[str, Any] = {"freezing": True} if self.freeze else {}
        for layer in map(shallow.get_submodule, self.kit.sites or [""]):
            vars(layer)["forward"] = torch.compile(layer.forward, options=options)
        try:
            with (
                importlib.import_module("torch._inductor.config").patch(options),  # Dynamo reads it while it traces.
                torch._dynamo.config.patch(recompile_limit=64),  # Our own traces count towards the limit.
            ):
                for _ in range(2):
                    self.workload(shallow)
        except Exception as error:  # noqa: BLE001  It is only a comparison.
            self.notes.append(f"torch.compile failed on the original: {describe(error, alone=False)}")
            return None
        return shallow
