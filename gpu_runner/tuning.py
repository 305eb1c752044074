"""The search over schedules: render each, build them side by side, and race them."""

import contextlib
import statistics
import time
from collections.abc import Callable

from agent_runtime.contracts.jobs import Candidate, Trial, TuneJob
from agent_runtime.contracts.schedule import Splitting
from agent_runtime.errors import NoKernelError
from gpu_runner.codegen.fuse import Program, fuse
from gpu_runner.codegen.module import render_excerpt, render_module
from gpu_runner.dsls import DSLS
from gpu_runner.gates.base import ask_reference, options_of, probe_of, readable_for
from gpu_runner.lease import device_lease
from gpu_runner.sandbox import Child, ChildError, Sandbox
from gpu_runner.source import embeddable

BUILD_LIMIT_S = 300
BUILD_BUDGET_S = 15
"""Schedules not started by then are left out; the designer lists the likeliest first."""
MOST_BUILDERS = 8
ROUNDS = 3


def tune(sandbox: Sandbox, job: TuneJob, progress: Callable[[str], None]) -> Candidate:
    problem, device = job.prepared.problem, job.prepared.machine.device
    candidates = render_candidates(job)
    readable = readable_for(problem)
    with sandbox.child("reference", device, problem.timeout_s, readable) as reference:
        init_args = ask_reference(reference, "load", problem.model_dump_json())
        inputs = ask_reference(reference, "own_inputs")
    failures: dict[int, str] = {}
    times: dict[int, list[float]] = {}
    with contextlib.ExitStack() as children:
        cache = children.enter_context(sandbox.folder())

        def spawn() -> Child:
            child = children.enter_context(sandbox.child("racer", device, problem.timeout_s, readable, cache))
            child.call("use", inputs)
            return child

        def start(child: Child, slot: int) -> None:
            child.start(
                "try_out", slot, candidates[slot].source, init_args, options_of(problem), at_least_s=BUILD_LIMIT_S
            )

        # Builds fill the cache in parallel. The race is then run in one process, alone.
        builders = [spawn() for _ in range(min(job.prepared.machine.threads, len(candidates), MOST_BUILDERS))]
        stop = time.monotonic() + BUILD_BUDGET_S
        for first in range(0, len(candidates), len(builders)):
            if times and time.monotonic() > stop:
                break
            progress(f"building schedule {first + 1} of {len(candidates)}")
            batch = list(enumerate(range(first, min(first + len(builders), len(candidates)))))
            for k, slot in batch:
                start(builders[k], slot)
            for k, slot in batch:
                try:
                    builders[k].finish()
                    times[slot] = []
                except ChildError as error:
                    failures[slot] = str(error)
                    builders[k].end()  # After a CUDA error, every later call in that process fails too.
                    builders[k] = spawn()
        if not times:
            raise NoKernelError(f"no schedule could be built: {failures[0]}")
        racer, *idle = builders
        for builder in idle:
            builder.end()
        progress(f"racing {len(times)} schedules")
        try:
            for slot in times:
                start(racer, slot)
                racer.finish()
            racer.call("get_set", probe_of(sandbox))
            with device_lease(device, sandbox.pulse):
                best = _race(racer, times)
        except ChildError as error:
            raise NoKernelError(f"a generated kernel failed while being timed: {error}") from None
    trials = [
        Trial(schedule=candidates[slot].schedule, time_ms=statistics.median(taken)) for slot, taken in times.items()
    ]
    trials += [Trial(schedule=candidates[slot].schedule, failure=why) for slot, why in failures.items()]
    schedule = candidates[best].schedule
    excerpt = render_excerpt(fuse(job.graph, schedule.splitting), DSLS[job.prepared.dsl], schedule)
    return candidates[best].model_copy(update={"trials": tuple(trials), "excerpt": excerpt})


def render_candidates(job: TuneJob) -> list[Candidate]:
    """One candidate for each schedule that gives different code."""
    problem = job.prepared.problem
    reference = None if problem.live else embeddable(problem.source)
    programs: dict[Splitting, Program] = {}
    by_code: dict[str, Candidate] = {}
    for schedule in job.schedules:
        if schedule.splitting not in programs:
            programs[schedule.splitting] = fuse(job.graph, schedule.splitting)
        program = programs[schedule.splitting]
        source = render_module(program, DSLS[job.prepared.dsl], schedule, reference)
        code = source.split('"""', 2)[2]  # The header names the schedule, even where it made no difference.
        by_code.setdefault(code, Candidate(source=source, schedule=schedule, partition=program.partition()))
    return list(by_code.values())


def _race(racer: Child, times: dict[int, list[float]]) -> int:
    """Successive halving: the slower half drops out after each heat, so the close ones get the most rounds."""
    running = list(times)
    while True:
        for _ in range(ROUNDS):
            for slot in running:
                times[slot].append(racer.call("time", slot))
        running.sort(key=lambda slot: statistics.median(times[slot]))
        running = running[: (len(running) + 1) // 2]
        if len(running) == 1:
            return running[0]
