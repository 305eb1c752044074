"""The runner's jobs. It supervises; problems and kernels are loaded only in its children."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from types import TracebackType

from agent_runtime.contracts.graph import Graph
from agent_runtime.contracts.jobs import Assembled, AssembleJob, Candidate, TuneJob, VerifyJob
from agent_runtime.contracts.problem import Inspection, Machine, Prepared, Problem
from agent_runtime.contracts.schedule import Splitting
from agent_runtime.contracts.verdict import Strength, Verdict
from agent_runtime.errors import InputError, NoKernelError, UndecidedError
from gpu_runner.assembly import assemble
from gpu_runner.cascade import GATES, judge
from gpu_runner.codegen.fuse import fuse
from gpu_runner.codegen.module import render_unchanged
from gpu_runner.dsls import DSLS
from gpu_runner.gates.base import Gate, ask_reference, probe_of, readable_for
from gpu_runner.hints import Family, fixed_sizes
from gpu_runner.sandbox import Child, ChildError, Sandbox
from gpu_runner.settings import Settings
from gpu_runner.source import embeddable, on_cpu, with_overrides
from gpu_runner.strength import measure_strength
from gpu_runner.tuning import tune

ANALYSIS_LIMIT_S = 180


class Runner:
    dsls = tuple(DSLS)
    emulates = tuple(name for name, dsl in DSLS.items() if dsl.interpreted_module)

    def __init__(self, progress: Callable[[str], None] = lambda _: None, sandbox: Sandbox | None = None) -> None:
        self.progress = progress
        self.sandbox = sandbox or Sandbox(Settings.from_environment())
        self.isolation = str(self.sandbox.confinement)
        self._machines: dict[str, Machine] = {}

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.sandbox.close()

    def warm_up(self) -> None:
        """Build the probe in the background. If that fails, the job that needs it tries again and says why."""

        def build() -> None:
            with contextlib.suppress(UndecidedError, OSError):
                probe_of(self.sandbox)

        threading.Thread(target=build, daemon=True).start()

    def machine(self, dsl: str, or_emulated: bool = False) -> Machine:
        """Raises `UndecidedError` if this machine cannot run the DSL."""
        if dsl not in self._machines:
            with self.sandbox.child("inspector", "cpu", ANALYSIS_LIMIT_S) as child:
                self._machines[dsl] = _machine(child, dsl)[1]
        if not or_emulated:
            _require_native(dsl, self._machines[dsl])
        return self._machines[dsl]

    def prepare(self, problem: Problem) -> Prepared:
        """Apply the options, and make sure that the problem fits, runs and has one right answer."""
        with self.sandbox.child("inspector", "cpu", problem.timeout_s, readable_for(problem)) as child:
            return self._prepare(child, problem, or_emulated=True)

    def inspect(self, problem: Problem) -> Inspection:
        """Prepare the problem, export it, and partition its graph."""
        with self.sandbox.child("inspector", "cpu", problem.timeout_s, readable_for(problem)) as child:
            prepared = self._prepare(child, problem, or_emulated=False)
            self.progress("exporting the graph")
            graph, obstacle = (problem.live.graph, None) if problem.live else self._export(child)
        return Inspection(
            prepared=prepared,
            graph=graph,
            partition=fuse(graph, Splitting()).partition(),
            reference=render_unchanged(None if problem.live else embeddable(prepared.problem.source)),
            obstacle=obstacle,
        )

    def _export(self, child: Child) -> tuple[Graph, str | None]:
        try:
            text, obstacle = child.call("export", self.sandbox.settings.memory_bytes, at_least_s=ANALYSIS_LIMIT_S)
        except ChildError as error:
            raise NoKernelError(f"the graph could not be exported: {error}") from None
        return Graph.model_validate_json(text), obstacle

    def tune(self, job: TuneJob) -> Candidate:
        """Render the schedules, and return the one that is measured fastest."""
        return tune(self.sandbox, job, self.progress)

    def assemble(self, job: AssembleJob) -> Assembled:
        """Make a model's code into a kernel file. Nothing is run."""
        return assemble(job)

    def verify(self, job: VerifyJob, anchors: Sequence[Gate] = ()) -> Verdict:
        """Put a kernel through the gates, and then through any of the caller's own."""
        return judge(self.sandbox, self._here(job), self.progress, (*GATES, *anchors))

    def strength(self, job: VerifyJob, count: int) -> Strength:
        """Put up to `count` faults into an accepted kernel, one at a time, and see which the gates find."""
        return measure_strength(self.sandbox, self._here(job), count, self.progress)

    def _here(self, job: VerifyJob) -> VerifyJob:
        """A resumed run may have been prepared elsewhere, and the verdict must name where it was measured."""
        machine = self.machine(job.prepared.dsl, or_emulated=True)
        return job.model_copy(update={"prepared": job.prepared.model_copy(update={"machine": machine})})

    def _prepare(self, child: Child, problem: Problem, or_emulated: bool) -> Prepared:
        self.progress("loading the problem")
        overrides = fixed_sizes(problem.source, problem.filename, problem.overrides)
        source = with_overrides(problem.source, problem.filename, overrides)
        serves = [hint.text for hint in Family.of(source, problem.filename).hints]
        dsl, machine = _machine(child, problem.dsl)
        self._machines[dsl] = machine
        if not or_emulated:
            _require_native(dsl, machine)
        if problem.target not in (None, machine.device, machine.target):
            raise UndecidedError(
                f"cannot be decided: {dsl} kernels are measured on the hardware present, which is {machine.target}, "
                f"not {problem.target}"
            )
        notes, sizes = [], dict(overrides)
        if machine.device == "cpu" and (moved := on_cpu(source, problem.filename)) != source:
            source = moved
            notes.append("the problem asks for CUDA, and was run on the CPU")
        problem = problem.model_copy(update={"source": source, "dsl": dsl, "overrides": overrides})
        if problem.fit_bytes:
            source, shrunk = ask_reference(child, "shrink", problem.model_dump_json(), at_least_s=ANALYSIS_LIMIT_S)
            problem, sizes = problem.model_copy(update={"source": source}), sizes | shrunk
        problem = problem.model_copy(update={"overrides": {}, "fit_bytes": None})
        if not problem.live:
            ask_reference(
                child, "check_size", problem.model_dump_json(), machine.device, self.sandbox.settings.memory_bytes
            )
        shapes = ask_reference(child, "run_once", problem.model_dump_json(), machine.device)
        serves += ask_reference(child, "listed_shapes")
        return Prepared(
            problem=problem, machine=machine, sizes=sizes, input_shapes=shapes, notes=tuple(notes), serves=tuple(serves)
        )


def _require_native(dsl: str, machine: Machine) -> None:
    if machine.device != DSLS[dsl].device:
        raise UndecidedError(f"cannot be decided: {dsl} kernels need a {DSLS[dsl].device} device, and torch finds none")


def _machine(child: Child, wanted: str | None) -> tuple[str, Machine]:
    """The DSL's own device; or the CPU, where there is none."""
    if wanted is not None and wanted not in DSLS:
        raise InputError(f"unknown DSL {wanted!r}; choose from {', '.join(DSLS)}")
    try:
        devices = child.call("devices", at_least_s=ANALYSIS_LIMIT_S)
        dsl = DSLS[wanted] if wanted else next(d for d in DSLS.values() if d.device == devices[0])
        facts = child.call("machine", dsl.device if dsl.device in devices else "cpu", at_least_s=ANALYSIS_LIMIT_S)
    except ChildError as error:
        advice = "if it works outside Fusewright, try FUSEWRIGHT_CONFINE=0"
        raise UndecidedError(f"the device could not be opened: {error}; {advice}") from None
    return dsl.name, Machine(**{**facts, "toolchain": facts["toolchain"] | dsl.toolchain()})
