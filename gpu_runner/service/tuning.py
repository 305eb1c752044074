"""Searches the schedules: it renders each, builds them side by side, and benchmarks them."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import median
from typing import Any

from agent_runtime.contracts.jobs import Candidate, Trial, TuneJob
from agent_runtime.errors import NoKernelError
from gpu_runner.compiler import CompiledGraph, compile_graph
from gpu_runner.compiler.tuning.costs import HOPELESS, estimate
from gpu_runner.measure.contention import Monitor
from gpu_runner.measure.rounds import REPEATING_S
from gpu_runner.problem.imports.showing import reference_of
from gpu_runner.problem.loading import tensors_in
from gpu_runner.sandbox.processes import Child, ChildError, Sandbox
from gpu_runner.verify.context import RejectedError, UncheckedError, ask_reference, options_of, probe_of, readable_for
from gpu_runner.verify.gates.compile import compile_for_target

BUILD_LIMIT_S = 300
BUILD_BUDGET_S = 15
"""Schedules not started by then are left out; the designer lists the likeliest first."""
MOST_BUILDERS = 8
BUILDERS_BYTES = 8_000_000_000
"""Each builder calls its kernel on a copy of the inputs. Together their tensors may take about this much."""
MOST_SPILLING = 8
ROUNDS, MOST_TRIES = 3, 3


def tune(sandbox: Sandbox, job: TuneJob, progress: Callable[[str], None]) -> Candidate:
    problem, device = job.prepared.problem, job.prepared.machine.device
    candidates = render_candidates(job)
    if job.prepared.machine.emulates:
        return _first_that_fits(sandbox, job, candidates, progress)
    readable = readable_for(problem)
    with sandbox.child("reference", device, problem.timeout_s, readable) as reference:
        init_args = ask_reference(reference, "load", problem.model_dump_json())
        inputs = ask_reference(reference, "own_inputs")
    failures: dict[int, str] = {}
    times: dict[int, list[float]] = {}
    with contextlib.ExitStack() as children:
        cache = children.enter_context(sandbox.folder())

        def spawn() -> Child:
            child = children.enter_context(sandbox.child("timer", device, problem.timeout_s, readable, cache))
            child.call("use", inputs)
            return child

        def start(child: Child, slot: int) -> None:
            child.start(
                "try_out", slot, candidates[slot].source, init_args, options_of(problem), at_least_s=BUILD_LIMIT_S
            )

        # Builds fill the cache in parallel. The schedules are then timed in one process, alone.
        count = min(job.prepared.machine.threads, builders_for(candidates, inputs, sandbox.settings.memory_bytes))
        builders = [spawn() for _ in range(count)]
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
        timer, *idle = builders
        for builder in idle:
            builder.end()
        progress(f"racing {len(times)} schedules")
        try:
            for slot in times:
                start(timer, slot)
                timer.finish()
            timer.call("get_set", probe_of(sandbox))
            with sandbox.lease(device):
                best = _benchmark(timer, times)
        except ChildError as error:
            raise NoKernelError(f"a generated kernel failed while being timed: {error}") from None
    trials = [Trial(schedule=candidates[slot].schedule, time_ms=median(taken)) for slot, taken in times.items()]
    trials += [Trial(schedule=candidates[slot].schedule, failure=why) for slot, why in failures.items()]
    return _chosen(job, candidates[best], trials)


def builders_for(candidates: list[Candidate], inputs: list[Any], memory_bytes: int) -> int:
    """Returns how many builders there is work and memory for."""
    moved = (sum(r.bytes_read + r.bytes_written for r in candidate.partition.regions) for candidate in candidates)
    each_bytes = max(1, sum(tensor.nbytes for tensor in tensors_in(inputs)), *moved)
    return min(len(candidates), MOST_BUILDERS, max(min(BUILDERS_BYTES, memory_bytes // 2) // each_bytes, 1))


def _first_that_fits(
    sandbox: Sandbox, job: TuneJob, candidates: list[Candidate], progress: Callable[[str], None]
) -> Candidate:
    """Chooses without timing: the first schedule that compiles and spills nothing, or else spills least."""
    trials, spills = [], {}
    for slot, candidate in enumerate(candidates):
        progress(f"compiling schedule {slot + 1} for {job.prepared.machine.aim.target}")
        try:
            launches = compile_for_target(sandbox, job.prepared, candidate.source, "kernel.py")
        except (RejectedError, UncheckedError) as error:
            trials.append(Trial(schedule=candidate.schedule, failure=str(error)))
            continue
        spills[slot] = max((launch.spilled_bytes or 0 for launch in launches), default=0)
        trials.append(
            Trial(schedule=candidate.schedule, failure=f"it spills {spills[slot]} bytes" if spills[slot] else None)
        )
        if not spills[slot] or len(spills) == MOST_SPILLING:
            break
    if not spills:
        raise NoKernelError(f"no schedule could be compiled: {trials[0].failure}")
    return _chosen(job, candidates[min(spills, key=spills.__getitem__)], trials)


def _chosen(job: TuneJob, candidate: Candidate, trials: list[Trial]) -> Candidate:
    excerpt = compile_graph(job.graph, job.prepared.dsl, candidate.schedule).excerpt
    return candidate.model_copy(update={"trials": tuple(trials), "excerpt": excerpt})


def render_candidates(job: TuneJob) -> list[Candidate]:
    """Returns one candidate for each schedule that gives different code and is not hopelessly slow."""
    problem = job.prepared.problem
    reference = reference_of(problem)
    by_passes: dict[object, CompiledGraph] = {}
    by_code: dict[str, Candidate] = {}
    for proposed in job.schedules:
        schedule = proposed.model_copy(update={"holds": problem.freeze})
        # The passes read only these fields, so schedules that agree on them share a program.
        key = schedule.splitting, schedule.algebra, schedule.products, schedule.winograd, schedule.flash, schedule.sdpa
        if key not in by_passes:
            by_passes[key] = compile_graph(job.graph, job.prepared.dsl, schedule, reference)
        compiled = by_passes[key]
        has_nests = any(half.nests for half in (compiled.program, *compiled.backwards))
        if by_code and not has_nests:  # That is the reference again.
            continue
        source = replace(compiled, schedule=schedule).source
        code = source.split('"""', 2)[2]  # The header names the schedule, even where it made no difference.
        by_code.setdefault(code, Candidate(source=source, schedule=schedule, partition=compiled.partition))
    found = list(by_code.values())
    if job.prepared.machine.aim.device != "cpu":
        return found
    times_us = [estimate(candidate.partition, job.prepared.machine.threads).total_us for candidate in found]
    # What a library call reads is not counted, so its estimate is too low to judge the others by.
    whole = [time_us for candidate, time_us in zip(found, times_us, strict=True) if candidate.schedule.products]
    limit_us = HOPELESS * min(whole or times_us)
    return [candidate for candidate, time_us in zip(found, times_us, strict=True) if time_us <= limit_us]


def _benchmark(timer: Child, times: dict[int, list[float]]) -> int:
    """Finds the fastest by successive halving, so that the close ones get the most rounds."""
    running, monitor, spare_s = list(times), Monitor([timer.pid]), REPEATING_S

    def quiet_time(slot: int) -> float:
        """Times a schedule, and again if disturbed while spare time lasts. Noise only adds, so the least counts."""
        nonlocal spare_s
        taken: list[float] = []
        while True:
            start = time.monotonic()
            with monitor.watching(timer.pid) as stretch:
                taken.append(timer.call("time", slot))
            if stretch.disturbance:
                spare_s -= time.monotonic() - start
            if not stretch.disturbance or spare_s <= 0 or len(taken) == MOST_TRIES:
                return min(taken)

    while True:
        for _ in range(ROUNDS):
            for slot in running:
                times[slot].append(quiet_time(slot))
        running.sort(key=lambda slot: median(times[slot]))
        running = running[: (len(running) + 1) // 2]
        if len(running) == 1:
            return running[0]
