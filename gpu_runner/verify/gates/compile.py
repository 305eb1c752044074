"""This gate checks, without the hardware, that every launch compiles at the real shapes and fits the target."""

from typing import NamedTuple

from pydantic import StrictStr, TypeAdapter, ValidationError

from agent_runtime.contracts.problem import Prepared, Problem
from agent_runtime.contracts.scorecard import Scorecard
from agent_runtime.contracts.verdict import Resources
from agent_runtime.errors import InputError
from agent_runtime.units import counted, show_bytes
from gpu_runner.problem.source import as_if_on_gpu
from gpu_runner.sandbox.processes import Child, ChildError, Sandbox
from gpu_runner.toolchains import DSLS
from gpu_runner.verify.context import (
    COMPILE_LIMIT_S,
    Gate,
    RejectedError,
    UncheckedError,
    VerificationContext,
    ask_reference,
    launches_of,
)

_SKIPS = TypeAdapter(tuple[list[StrictStr], list[StrictStr]])


class _Compiled(NamedTuple):
    launches: tuple[Resources, ...]
    skipped_configs: list[str]
    remarks: list[str]
    scorecard: Scorecard | None


_TUNED: dict[object, _Compiled] = {}
"""The kernel that the tuner compiled last, which is usually the one that it hands to the gates."""


class Compile(Gate):
    name = "compile"

    def applies(self, context: VerificationContext) -> bool:
        return context.emulated

    def run(self, context: VerificationContext) -> str:
        job, target = context.job, context.job.prepared.machine.aim.target
        DSLS[job.prepared.dsl].prepare(job.source, context.sandbox.lasting_folder("probe"), context.builds)
        given = (context.sandbox, job.prepared, job.source, job.filename)
        launches, context.skipped_configs, remarks, scorecard = _compiled(*given, context.builds)
        context.findings |= {"resources": launches, "scorecard": scorecard}
        if not launches:
            return f"it launches nothing that is written in {job.prepared.dsl}"
        spilling = [launch for launch in launches if launch.spilled_bytes]
        context.notes += [*(f"{r.label} keeps {r.spilled_bytes} bytes a thread in memory" for r in spilling), *remarks]
        registers, shared = (max(getattr(r, field) or 0 for r in launches) for field in ("registers", "shared_bytes"))
        spills = "some spills" if spilling else "no spills"
        usage = f": up to {registers} registers and {show_bytes(shared)} of shared memory, {spills}"
        done = f"{counted(len(launches), 'launch config')} compiled for {target} at the real shapes"
        return done + usage if registers else done


def compile_for_target(sandbox: Sandbox, prepared: Prepared, source: str, filename: str) -> tuple[Resources, ...]:
    """Compiles each launch at the problem's own shapes. Raises `RejectedError` or `UncheckedError`."""
    return _compiled(sandbox, prepared, source, filename).launches


def scorecard_of(sandbox: Sandbox, prepared: Prepared, source: str, filename: str) -> Scorecard | None:
    """Compiles as `compile_for_target` does. Returns None if the call could not be counted."""
    return _compiled(sandbox, prepared, source, filename).scorecard


def grids_for_target(context: VerificationContext, prepared: Prepared) -> tuple[Resources, ...]:
    """Returns the kernel's launches on another form of its problem, for their grids. They need not be compiled."""
    job, target = context.job, prepared.machine.aim.target
    return _in_child(context.sandbox, prepared.problem, target, job.source, job.filename, context.builds, True).launches


def _compiled(sandbox: Sandbox, prepared: Prepared, source: str, filename: str, builds: str | None = None) -> _Compiled:
    problem, target = prepared.problem, prepared.machine.aim.target
    if not DSLS[prepared.dsl].emulator:
        raise UncheckedError(f"nothing can compile or run {prepared.dsl} without its own toolchain and an {target}")
    key = (sandbox, problem.model_dump_json(), target, source, filename)
    found = _TUNED.pop(key, None) or _in_child(sandbox, problem, target, source, filename, builds)
    if not builds:
        _TUNED.clear()
        _TUNED[key] = found
    return found


def _in_child(
    sandbox: Sandbox,
    problem: Problem,
    target: str,
    source: str,
    filename: str,
    builds: str | None,
    grids_only: bool = False,
) -> _Compiled:
    timeout_s = problem.timeout_s
    try:
        source = as_if_on_gpu(source, filename)
    except InputError as error:  # A syntax error rejects a kernel, as it does where the hardware is present.
        raise RejectedError(str(error)) from None
    with sandbox.child("compiler", "cpu", timeout_s, cache=builds) as child:
        ask_reference(child, "load", problem.model_dump_json(), target, at_least_s=4 * timeout_s)
        child.decides = False
        try:
            limit_s = min(COMPILE_LIMIT_S, 5 * timeout_s)
            reply = child.call("compile", source, filename, grids_only, at_least_s=limit_s)
            skipped, remarks = _SKIPS.validate_python(reply)
        except ValidationError:
            raise RejectedError("its process sent a malformed reply") from None
        except ChildError as error:
            launches_of(child)
            raise RejectedError(str(error)) from None
        launches = launches_of(child)
        scorecard, why_none = (None, []) if grids_only else _scored(child)
        return _Compiled(launches, skipped, [remark[:400] for remark in (*remarks, *why_none)], scorecard)


def _scored(child: Child) -> tuple[Scorecard | None, list[str]]:
    """Returns the scorecard, or a note on why there is none. A kernel is no less right for lacking one."""
    try:
        return Scorecard.model_validate_json(child.call("score")), []
    except (ChildError, ValidationError) as error:
        return None, [f"it has no scorecard, since counting its call failed: {error}"]
