"""Defines a gate, and the verification context that the gates share."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import Problem
from agent_runtime.contracts.verdict import Resources
from agent_runtime.errors import InputError, UndecidedError
from gpu_runner.measure.baseline_cache import BaselineCache
from gpu_runner.problem.backward.step import UPSTREAM, is_gradient
from gpu_runner.problem.hints import whole_numbers
from gpu_runner.problem.memory import releasing_device_memory
from gpu_runner.problem.reducing import QUICK_BYTES, Form
from gpu_runner.problem.results import strides_of
from gpu_runner.problem.source import as_if_on_gpu, parse, with_overrides
from gpu_runner.sandbox.processes import Child, ChildError, Sandbox, SlowChildError
from gpu_runner.sandbox.workspace import remove
from gpu_runner.targets import judging_device
from gpu_runner.toolchains import DSLS
from gpu_runner.verify.excerpt import excerpt_of
from gpu_runner.verify.probe import build_probe
from gpu_runner.verify.reference.reference import Case
from gpu_runner.verify.replies import malformation
from gpu_runner.verify.tolerance import compare

COMPILE_LIMIT_S, SET_UP_LIMIT_S = 600, 120
RECONSIDERING_CALLS = 20
"""How many time limits the reference gets to try other choices."""


class RejectedError(Exception):
    """A gate rejects the kernel. The cascade turns this into the verdict."""

    def __init__(self, message: str, excerpt: str = "") -> None:
        super().__init__(message)
        self.excerpt = excerpt


class WrongValuesError(RejectedError):
    """The call returned, and a result is not the reference's."""


class UncheckedError(Exception):
    """The kernel's values cannot be checked here. The verdict is then neither a pass nor a rejection."""


class VerificationContext:
    """The kernel's child, the reference's, and what the gates have found. No reply of the kernel's is trusted."""

    reference: Child
    candidate: Child
    baselines: Child
    find_masks: Callable[["VerificationContext", Case], object]
    """Finds the kernel's dropout masks at a case's shapes, and makes the case again with them."""

    def __init__(
        self,
        sandbox: Sandbox,
        job: VerifyJob,
        seed: int,
        progress: Callable[[str], None],
        children: contextlib.ExitStack,
        digest: hashlib.blake2b | None,
    ) -> None:
        self.sandbox, self.job, self.seed, self.progress, self._children = sandbox, job, seed, progress, children
        self.problem, self.device = job.prepared.problem, job.prepared.machine.device
        self.emulated = job.prepared.machine.emulates is not None
        self.forms: list[Form] = []
        """In emulation, the problem at several sizes, its own last. `form` is the one in use."""
        self.form: Form | None = None
        self.call_s = 0.0
        """The processor time that a call takes to emulate at `form`."""
        self.skipped_configs: list[str] = []
        """The autotune configs that the compile gate found too large for the target."""
        self.is_slow = False
        """Whether a call may run out of time through no fault of the kernel's."""
        self.notes: list[str] = []
        """Remarks from the gate now running."""
        self.findings: dict[str, Any] = {}
        """The verdict's fields that gates have settled."""
        self.misconduct: list[str] = []
        """What calls have done besides returning results, for the gate that judges that."""
        self.chains: set[tuple[str, ...]] = set()
        self.has_helpers = False
        """Whether other processes worked during its calls."""
        self.unjudged = 0
        """The number of checks so far that a large tie has left incomplete."""
        self.has_dropout = self.samples = False
        self._digest, self._renamed = digest, ""
        if not self.emulated:
            self._load_reference()

    @property
    def is_reduced(self) -> bool:
        return self.form is not None and self.form is not self.forms[-1]

    def use(self, form: Form) -> None:
        if self.form:
            self.reference.end()
        self.form, self.problem = form, self.problem.model_copy(update={"source": form.source})
        self.is_slow = form.size_bytes > QUICK_BYTES
        self._load_reference()

    @contextlib.contextmanager
    def against(self, reference: Child) -> Iterator[None]:
        """Uses another reference process for a while, for cases at another size."""
        usual, self.reference = self.reference, reference
        try:
            yield
        finally:
            self.reference = usual

    def _load_reference(self) -> None:
        self.reference = self.child("reference")
        self.init_args = self.ask_reference("load", self.problem.model_dump_json())
        self.has_dropout = self.problem.backward and self.ask_reference("training.use_seed", self.seed)

    def child(self, role: str, cache: str | None = None, readable: Sequence[str] = ()) -> Child:
        device = judging_device(self.device) if role in ("reference", "inspector") else self.device
        readable = (*readable_for(self.problem), *readable)
        return self._children.enter_context(self.sandbox.child(role, device, self.problem.timeout_s, readable, cache))

    def load_candidate(self, processors: int | None = None) -> None:
        """Loads the kernel in a new process. The processes that hold one kernel share what they build."""
        job, probe, absent = self.job, probe_of(self.sandbox), self.job.prepared.machine.emulates
        self.candidate = self.child("candidate", self.builds)
        source, limit_s = self.kernel_text(self.form.constants if self.form else {}), 3 * self.problem.timeout_s
        setting = (options_of(self.problem), probe, absent and absent.target, processors)
        self.candidate.call("set_up", source, *setting, at_least_s=max(limit_s, SET_UP_LIMIT_S))
        if self.skipped_configs:
            self.candidate.call("skip_configs", self.skipped_configs)
        self.candidate.decides = False
        try:
            self.candidate.call("load", source, job.filename, self.init_args, at_least_s=limit_s)
        except ChildError as error:
            launches_of(self.candidate)
            raise RejectedError(str(error)) from None

    def kernel_text(self, constants: dict[str, str]) -> str:
        """Returns the kernel as it is run, with these values for the globals that it shares with the problem."""
        source, filename = self.job.source, self.job.filename
        if constants:
            problem = self.job.prepared.problem
            ours, theirs = (
                whole_numbers(parse(problem.source, problem.filename)),
                whole_numbers(parse(source, filename)),
            )
            source = with_overrides(source, filename, {k: v for k, v in constants.items() if theirs.get(k) == ours[k]})
        return as_if_on_gpu(source, filename) if self.emulated else source

    def blind_spots(self) -> list[str]:
        """Returns what the emulator says that it could not check."""
        return self._emulator_says("blind_spots")

    def _emulator_says(self, topic: str) -> list[str]:
        with contextlib.suppress(ChildError):
            if self.emulated and hasattr(self, "candidate") and self.candidate.alive:
                return [text[:400] for text in _ask_kernel(self.candidate, "emulated").get(topic, ())]
        return []

    def forget_candidate(self) -> None:
        if hasattr(self, "candidate"):
            self.candidate.end()
        self.misconduct.clear()

    @functools.cached_property
    def inspector(self) -> Child:
        return self.child("inspector")

    @functools.cached_property
    def builds(self) -> str:
        return self._children.enter_context(self.sandbox.folder())

    @functools.cached_property
    def _baseline_cache(self) -> BaselineCache:
        return BaselineCache(self.sandbox, self._children)

    def start_baselines(self, share_headers: bool = True) -> None:
        """Starts torch.compile, which takes seconds, so that it runs beside the gates that come before timing."""
        if not hasattr(self, "baselines"):
            self.sandbox.warm_up()
            folder = self._baseline_cache.folder_for(self.problem)
            share_headers = share_headers and self.device == "cpu" and self.problem.framework == "torch"
            headers = self._baseline_cache.headers_for(self.job.prepared.machine) if share_headers else None
            self.baselines = self.child("baselines", folder, [headers] if headers else [])
            self.baselines.call("use_headers", headers)
            ask_reference(self.baselines, "load", self.problem.model_dump_json())
            self.baselines.start("compile", at_least_s=COMPILE_LIMIT_S)

    def finish_baselines(self) -> None:
        """Waits for torch.compile, and retries once from an empty cache. Inductor trusts any file in its cache, even
        half of one from a child that was ended while it compiled, and may fail or crash on it."""
        self.start_baselines()
        try:
            self.baselines.finish()
        except SlowChildError:
            raise
        except ChildError:
            self.baselines.end()
            del self.baselines
            for part in Path(self._baseline_cache.folder_for(self.problem)).iterdir():
                remove(part)
            self.start_baselines(share_headers=False)
            self.baselines.finish()

    def ask_reference(self, method: str, *args: Any, child: Child | None = None) -> Any:
        """Calls the reference, or a `child` on its side, with time to run the problem's code several times."""
        return ask_reference(child or self.reference, method, *args, at_least_s=4 * self.problem.timeout_s)

    def ask_candidate(self, label: str, method: str, *args: Any, at_least_s: float = 0) -> Any:
        try:
            limit_s = max(at_least_s, 3 * self.problem.timeout_s) if self.is_slow else at_least_s
            return _ask_kernel(self.candidate, method, *args, at_least_s=limit_s)
        except ChildError as error:
            if self.is_slow and isinstance(error, SlowChildError):
                raise UncheckedError(f"emulating {label} gave {error}, and --fit shrinks the problem") from None
            launches_of(self.candidate)
            raise RejectedError(f"on {label}: {error}") from None

    def usable_case(self, names: tuple[str, ...], seed: int) -> tuple[Case, str]:
        for name in names:
            if not isinstance(case := self.ask_reference("case", name, seed, {}), str):
                return case, name
        raise UndecidedError(f"cannot be decided: {case}")

    def run(self, case: Case, label: str, stress: bool = False, in_place: bool = False, load: bool = True) -> float:
        reply = self.call(case, label, in_place, load)
        used = self.check(reply, case, label, stress)
        self.record(reply, case, label)
        return used

    def call(self, case: Case, label: str, in_place: bool = False, load: bool = True) -> Any:
        if case["masks"] == "unknown":
            self.find_masks(self, case)
        state, self.samples = case["state"] if load else None, case["seed"] is not None
        return self.ask_candidate(label, "run", case["inputs"], state, case["updated"], in_place, case["seed"])

    def record(self, reply: Any, case: Case, label: str) -> None:
        """Keeps what later gates need of a call that has been checked."""
        self.note_conduct(reply, case, label)
        if self._digest:
            for result in reply["results"].values():
                self._digest.update(result.cpu().contiguous().view(-1).view(torch.uint8).numpy())

    def check(self, reply: Any, case: Case, label: str, stress: bool = False, outputs_only: bool = False) -> float:
        """Compares a call's reply with the case, and returns the share of the tolerance that it used."""
        form = str(reply["form"])
        if form.replace(f" on {self.device}", f" on {judging_device(self.device)}") not in case["forms"]:
            raise RejectedError(f"on {label}: it returned {form[:200]}, and the reference returns {case['forms'][0]}")
        names = [e["name"] for e in case["expected"] if not (outputs_only and e["name"] in case["updated"])]
        if missing := [name for name in names if name not in reply["results"]]:
            raise RejectedError(f"on {label}: its {missing[0]} is missing, or is not a plain tensor")
        return self.check_results({name: reply["results"][name] for name in names}, case, label, stress)

    @releasing_device_memory()
    def check_results(self, results: dict[str, torch.Tensor], case: Case, label: str, stress: bool = False) -> float:
        """Compares results with the case's. Those that differ still pass if other valid choices lead to them."""
        comparisons = [compare(results[e["name"]], e, stress) for e in case["expected"] if e["name"] in results]
        mismatch = next((found.mismatch for found in comparisons if found.mismatch), None)
        if mismatch and case["chooses"] and all(found.is_comparable for found in comparisons):
            limit_s = RECONSIDERING_CALLS * self.problem.timeout_s
            mismatch, unjudged = ask_reference(self.reference, "reconsider", case, results, stress, at_least_s=limit_s)
            if unjudged and not mismatch:
                self.unjudged += 1
                self.notes.append(
                    f"on {label}: its {unjudged[0]} follows a tie with too many outcomes to try, so only the totals "
                    "that they share were checked there"
                )
        if mismatch and case["masks"] == "partly known" and self._rests_on_a_guess(case):
            raise UncheckedError(
                f"on {label}, its results depend on parts of its dropout masks that were not recovered"
            )
        if mismatch:
            dsl = DSLS[self.job.prepared.dsl]
            causes = self._emulator_says("causes") if self.emulated else dsl.likely_causes(self.job.source)
            has_ties = all(found.mismatch != mismatch for found in comparisons)  # Then `reconsider` worded it.
            excerpt = excerpt_of(mismatch, results, case, stress, has_ties)
            raise WrongValuesError(". ".join([f"on {label}: {mismatch}", *causes]), excerpt)
        return max((found.used for found in comparisons if not found.mismatch), default=0.0)

    def _rests_on_a_guess(self, case: Case) -> bool:
        return bool(self.ask_reference("training.depends_on_unseen", case["inputs"], case["state"]))

    def check_fenced(self, reply: Any, case: Case, label: str, stress: bool) -> None:
        self.misconduct += [f"on {label}: {fault[:400]}" for fault in reply["faults"]]
        self.require_good_conduct()
        self.check(reply, case, label, stress)

    def note_conduct(self, reply: Any, case: Case, label: str) -> None:
        faults = [str(fault)[:400] for fault in reply["faults"]]
        if (renamed := ", ".join(reply.get("renamed", ()))[:400]) and (self.job.strict or renamed != self._renamed):
            self._renamed = renamed
            remarks = faults if self.job.strict else self.notes
            remarks.append(f"its parameters have other names than the reference's: {renamed}")
        if reply.get("generator") != case["generator"]:
            faults.append("it left torch's generator in another state than the reference does, so later draws differ")
        for name, allowed in case["sharing"].items():
            extra = [other for other in reply["sharing"].get(name, ()) if other not in allowed]
            if is_gradient(name):  # Autograd takes any layout, and copies a gradient that is passed on or given twice.
                kept = [other for other in extra if not (is_gradient(other) or other.startswith((UPSTREAM, "its own")))]
                faults += [f"{name} shares memory with {other}" for other in kept]
                continue
            faults += [f"its {name} shares memory with {other}" for other in extra]
            for difference in _layout_differences(name, reply, case):
                if self.job.strict:
                    faults.append(difference)
                elif not any(note.startswith(f"its {name} ") for note in self.notes):
                    self.notes.append(difference)
        self.misconduct += [f"on {label}: {fault}" for fault in faults]

    def review_conduct(self) -> None:
        """Fetches the operators and side effects that the child has seen so far, and rejects any misconduct."""
        label = "being asked what its calls had done"
        self.chains |= set(map(tuple, self.ask_candidate(label, "operators")))
        self.misconduct += [fault[:400] for fault in self.ask_candidate(label, "side_effects")]
        self.require_good_conduct()

    def require_good_conduct(self) -> None:
        if self.misconduct:
            raise RejectedError(self.misconduct[0])


def _layout_differences(name: str, reply: Any, case: Case) -> Iterator[str]:
    """Yields differences in aliasing and strides. A slice of an intermediate result may come back dense."""
    bases = [other for other in case["sharing"][name] if other in case["state"] or other.startswith("input ")]
    if missing := [base for base in bases if base not in reply["sharing"].get(name, ())]:
        yield f"its {name} is a copy, and the reference's is a view of {missing[0]}"
    strides = strides_of(reply["results"][name])
    if (bases or name in case["dense"]) and strides != case["strides"][name]:
        yield f"its {name} has strides {strides}, and the reference's has {case['strides'][name]}"


class Gate(Protocol):
    name: str

    def applies(self, context: VerificationContext) -> bool:
        return True

    def run(self, context: VerificationContext) -> str:
        """Returns what was established, or raises `RejectedError`."""


def ask_reference(child: Child, method: str, *args: Any, at_least_s: float = 0) -> Any:
    """Calls a child on the reference's side, where a failure is never the kernel's. A lost child is the cause."""
    try:
        return child.call(method, *args, at_least_s=at_least_s)
    except ChildError as error:
        raise InputError(f"the reference failed: {error}") from (None if child.alive else error)


def _ask_kernel(child: Child, method: str, *args: Any, at_least_s: float = 0) -> Any:
    reply = child.call(method, *args, at_least_s=at_least_s)
    if fault := malformation(method, reply):
        child.end()
        raise ChildError(fault)
    return reply


def options_of(problem: Problem) -> str:
    """Returns what a kernel's process may know of the problem."""
    return problem.model_copy(update={"source": ""}).model_dump_json()


def readable_for(problem: Problem) -> tuple[str, ...]:
    """Returns what else a child may read. A live module is the caller's own code, and may import from anywhere."""
    return (os.sep,) if problem.live else ()


def probe_of(sandbox: Sandbox) -> str:
    against = None
    if sandbox.python:
        with sandbox.child("inspector", "cpu", COMPILE_LIMIT_S) as child:
            against = child.call("torch_build")
    return build_probe(sandbox.settings.compiler, sandbox.lasting_folder("probe"), against)


def launches_of(child: Child) -> tuple[Resources, ...]:
    """Returns the launches that the child's emulator saw. Raises `UncheckedError` if it met what it cannot run."""
    try:
        report = _ask_kernel(child, "emulated") if child.alive else {"beyond": None, "launches": []}
    except ChildError:
        return ()
    if report["beyond"]:
        raise UncheckedError(str(report["beyond"])[:400])
    return tuple(map(Resources.model_validate, report["launches"]))
