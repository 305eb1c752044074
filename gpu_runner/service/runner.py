"""The runner's jobs. It supervises; problems and kernels are loaded only in its children."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from agent_runtime.contracts.graph import GRAPH_VERSION, Graph
from agent_runtime.contracts.jobs import Assembled, AssembleJob, Candidate, DesignRequest, Schedules, TuneJob, VerifyJob
from agent_runtime.contracts.problem import Inspection, Machine, Prepared, Problem
from agent_runtime.contracts.verdict import Strength, Verdict
from agent_runtime.contracts.workbench import Draft, DraftJob, TryJob, TryResult
from agent_runtime.errors import BudgetError, InputError, NoKernelError, UndecidedError
from gpu_runner.compiler.backends.module import render_unchanged
from gpu_runner.compiler.pipeline import partition_of
from gpu_runner.compiler.tuning.space import schedules_for
from gpu_runner.problem.frameworks import FRAMEWORKS, framework_of
from gpu_runner.problem.hints import Family, fixed_sizes
from gpu_runner.problem.imports.naming import is_unwrapped
from gpu_runner.problem.imports.showing import reference_of, used_code
from gpu_runner.problem.source import on_cpu, with_overrides
from gpu_runner.sandbox.processes import Child, ChildError, Sandbox
from gpu_runner.service.assembly import assemble
from gpu_runner.service.drafts import editable
from gpu_runner.service.given import own_code, wanted_dsl
from gpu_runner.service.placement import Toolchains, recognised
from gpu_runner.service.tuning import tune
from gpu_runner.service.workbench.jobs import try_out
from gpu_runner.service.workbench.warm import WarmProblems
from gpu_runner.settings import Settings
from gpu_runner.targets import canonical, judging_device
from gpu_runner.toolchains import DSLS, GENERATED
from gpu_runner.verify.cascade import GATES, judge
from gpu_runner.verify.context import Gate, ask_reference, probe_of, readable_for
from gpu_runner.verify.strength import measure_strength

ANALYSIS_LIMIT_S = 180


class Runner:
    dsls = tuple(DSLS)

    def __init__(self, progress: Callable[[str], None] = lambda _: None, sandbox: Sandbox | None = None) -> None:
        self.progress = progress
        self.sandbox = sandbox or Sandbox(Settings.from_environment())
        self.isolation = str(self.sandbox.confinement)
        self.toolchains = Toolchains(self.sandbox)
        self._warm = WarmProblems(self.sandbox)

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        self._warm.close()
        self.sandbox.close()

    def warm_up(self) -> None:
        """Build the probe in the background. If that fails, the job that needs it tries again and says why."""

        def build() -> None:
            with contextlib.suppress(UndecidedError, OSError):
                probe_of(self.sandbox)

        threading.Thread(target=build, daemon=True).start()

    def machine(self, dsl: str, or_emulated: bool = False) -> Machine:
        """Raises `UndecidedError` if this machine cannot run the DSL."""
        machine = self.toolchains.machine(dsl)
        if machine.emulates and not or_emulated:
            device = DSLS[dsl].device
            raise UndecidedError(f"cannot be decided: {dsl} kernels need a {device} device, and torch finds none")
        return machine

    def prepare(self, problem: Problem) -> Prepared:
        """Apply the options, and make sure that the problem fits, runs and has one right answer."""
        with self._inspecting(problem) as (_, prepared):
            return prepared

    def inspect(self, problem: Problem) -> Inspection:
        """Prepare the problem, export it, and partition its graph."""
        with self._inspecting(problem) as (child, prepared):
            self.progress("exporting the graph")
            graph, obstacle = (problem.live.graph, None) if problem.live else self._export(child, prepared)
        graph = graph.on(prepared.machine.aim.device)
        if prepared.dsl not in GENERATED:
            written = " and ".join(GENERATED)
            obstacle = f"{prepared.dsl} kernels are written by models, and the generator writes {written}"
        return Inspection(
            prepared=prepared,
            graph=graph,
            partition=partition_of(graph),
            reference=render_unchanged(reference_of(prepared.problem)),
            obstacle=obstacle,
            given_code=own_code(problem.start_from.source, prepared.dsl) if problem.start_from else "",
            imported_code=used_code(prepared.problem),
        )

    def _export(self, child: Child, prepared: Prepared) -> tuple[Graph, str | None]:
        given = (self.sandbox.settings.memory_bytes, bool(prepared.machine.emulates))
        try:
            text, obstacle = child.call("export", *given, at_least_s=ANALYSIS_LIMIT_S)
        except ChildError as error:
            raise NoKernelError(f"the graph could not be exported: {error}") from None
        return Graph.model_validate_json(text), obstacle

    def schedules(self, request: DesignRequest) -> Schedules:
        """List the schedules that are worth measuring."""
        return Schedules(schedules=schedules_for(request))

    def tune(self, job: TuneJob) -> Candidate:
        """Render the schedules, and return the one that is measured fastest; or, with no hardware, that fits it."""
        prepared = self._here(job.prepared, job.prepared.dsl)
        job = job.model_copy(update={"prepared": prepared, "graph": self._current(job.graph, prepared)})
        return tune(self._sandbox_for(prepared), job, self.progress)

    def assemble(self, job: AssembleJob) -> Assembled:
        """Make an LLM's code into a kernel file. That code is not run."""
        return assemble(job.model_copy(update={"graph": self._current(job.graph, job.prepared)}))

    def draft(self, job: DraftJob) -> Draft:
        """Render one schedule as code that an LLM can edit."""
        return Draft(code=editable(job.prepared, self._current(job.graph, job.prepared), job.schedule))

    def try_out(self, job: TryJob) -> TryResult:
        """Build, check, time or profile an LLM's draft, quickly and with no verdict."""
        if (assembled := self.assemble(job)).fault:
            return TryResult(passed=False, text=assembled.fault)
        given = VerifyJob(
            prepared=job.prepared,
            source=assembled.source,
            timing=False,
            other_batches=job.graph.other_batches(),
            allow_ops=job.allow_ops,
            strict=True,
        )
        given = self._recognised(given)
        rival = job.rival and self.assemble(job.model_copy(update={"code": job.rival})).source
        with self._within(job.time_limit_s):
            return try_out(self._sandbox_for(given.prepared), self._warm.of(given.prepared), given, job.action, rival)

    def _current(self, graph: Graph, prepared: Prepared) -> Graph:
        """Exports the graph again if it is in an older format, as a resumed run's may be."""
        return graph if graph.version >= GRAPH_VERSION else self.inspect(prepared.problem).graph

    def verify(self, job: VerifyJob, anchors: Sequence[Gate] = ()) -> Verdict:
        """Put a kernel through the gates, and then through any of the caller's own."""
        with self._within(job.time_limit_s):
            return self._verdict(job, anchors)

    @contextlib.contextmanager
    def _within(self, limit_s: float | None) -> Iterator[None]:
        """Cancels the job when its time runs out, so that no gate takes that for the kernel's fault."""
        if limit_s is None:
            yield
            return
        outer, deadline = self.sandbox.heartbeat, time.monotonic() + limit_s

        def heartbeat() -> None:
            outer()
            if time.monotonic() >= deadline:
                raise BudgetError("the time budget ran out during the gates")

        self.sandbox.heartbeat = heartbeat
        try:
            yield
        finally:
            self.sandbox.heartbeat = outer

    def _verdict(self, job: VerifyJob, anchors: Sequence[Gate]) -> Verdict:
        def judged(job: VerifyJob) -> Verdict:
            return judge(self._sandbox_for(job.prepared), job, self.progress, (*GATES, *anchors))

        verdict = judged(self._recognised(job))
        if verdict.machine.emulates and not (job.prepared.machine.emulates or verdict.resources):
            # It has the look of a language and launched nothing in it, so it may be for this machine after all.
            if verdict.gates[:1] and verdict.gates[0].passed:
                native = judged(self._as(job, job.prepared.dsl))
                return native if native.gates[:1] and native.gates[0].passed else verdict
            if not verdict.machine.emulates.has_stand_in:
                native = judged(self._as(job, job.prepared.dsl))
                return native if native.accepted else verdict
        return verdict

    def strength(self, job: VerifyJob, count: int) -> Strength:
        """Put up to `count` faults into an accepted kernel, one at a time, and see which the gates find."""
        job = self._recognised(job)
        return measure_strength(self._sandbox_for(job.prepared), job, count, self.progress)

    def _recognised(self, job: VerifyJob) -> VerifyJob:
        """Sets the job's DSL to the one that the kernel is written in, whichever was expected."""
        other = None if job.prepared.problem.framework in FRAMEWORKS else recognised(job.source, job.prepared.dsl)
        return self._as(job, other.name if other else job.prepared.dsl)

    def _as(self, job: VerifyJob, dsl: str) -> VerifyJob:
        return job.model_copy(update={"prepared": self._here(job.prepared, dsl)})

    def _here(self, prepared: Prepared, dsl: str) -> Prepared:
        """Describes this machine, since a resumed run may have been prepared elsewhere and a verdict names its own."""
        problem, absent = prepared.problem, prepared.machine.emulates
        target = problem.target if dsl != prepared.dsl or absent else None
        machine = self.toolchains.machine(dsl, target, problem.framework)
        return prepared.model_copy(update={"machine": machine, "problem": problem.model_copy(update={"dsl": dsl})})

    def _sandbox_for(self, prepared: Prepared) -> Sandbox:
        return self.toolchains.sandbox(prepared.dsl, prepared.problem.framework)

    @contextlib.contextmanager
    def _inspecting(self, problem: Problem) -> Iterator[tuple[Child, Prepared]]:
        self.progress("loading the problem")
        framework = "torch" if problem.live else framework_of(problem.source, problem.filename, problem.files.values())
        if problem.backward and problem.freeze:
            raise InputError("--backward and --freeze exclude each other, since training changes the weights")
        target = canonical(problem.target) if problem.target else None
        dsl = self.toolchains.dsl(wanted_dsl(problem, framework), target, framework)
        machine = self.toolchains.machine(dsl, target, framework, fresh=True)
        problem = problem.model_copy(update={"dsl": dsl, "target": target, "framework": framework, "start_from": None})
        sandbox = self.toolchains.sandbox(dsl, framework)
        device = judging_device(machine.device)
        with sandbox.child("inspector", device, problem.timeout_s, readable_for(problem)) as child:
            yield child, self._prepare(child, problem, machine)

    def _prepare(self, child: Child, problem: Problem, machine: Machine) -> Prepared:
        overrides = fixed_sizes(problem.source, problem.filename, problem.overrides)
        source = with_overrides(problem.source, problem.filename, overrides)
        serves = [hint.text for hint in Family.of(source, problem.filename).hints]
        notes, sizes, device = [], dict(overrides), judging_device(machine.device)
        if machine.aim.device == "cpu" and (moved := on_cpu(source, problem.filename)) != source:
            source = moved
            notes.append("the problem asks for CUDA, and was run on the CPU")
        problem = problem.model_copy(update={"source": source, "overrides": overrides})
        if is_unwrapped(source):
            source, usage = ask_reference(child, "wrap", problem.model_dump_json(), device)
            problem = problem.model_copy(update={"source": source})
            notes.append(usage)
        if problem.fit_bytes:
            source, shrunk = ask_reference(child, "shrink", problem.model_dump_json(), at_least_s=ANALYSIS_LIMIT_S)
            problem, sizes = problem.model_copy(update={"source": source}), sizes | shrunk
        problem = problem.model_copy(update={"overrides": {}, "fit_bytes": None})
        if not (problem.live or machine.emulates):
            ask_reference(child, "check_size", problem.model_dump_json(), device, self.sandbox.settings.memory_bytes)
        shapes = ask_reference(child, "run_once", problem.model_dump_json(), device)
        serves += problem.live.calls if problem.live else ask_reference(child, "listed_shapes")
        return Prepared(
            problem=problem,
            machine=machine,
            sizes=sizes,
            input_shapes=shapes,
            strided_outputs=ask_reference(child, "strided_outputs"),
            notes=tuple(notes),
            serves=tuple(serves),
        )
