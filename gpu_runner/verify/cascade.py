"""Runs the gates in order and stops at the first failure. A fault of the harness decides nothing about the kernel."""

import contextlib
import hashlib
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import sha256
from agent_runtime.contracts.verdict import Evidence, GateResult, Verdict
from agent_runtime.errors import FusewrightError, InputError, UndecidedError
from agent_runtime.units import show_bytes
from gpu_runner.sandbox.processes import ChildError, Sandbox
from gpu_runner.verify.context import Gate, RejectedError, UncheckedError, VerificationContext
from gpu_runner.verify.gates.autograd import Autograd
from gpu_runner.verify.gates.behaviour import Behaviour
from gpu_runner.verify.gates.build import Build
from gpu_runner.verify.gates.compile import Compile
from gpu_runner.verify.gates.dropout import Dropout, find_masks
from gpu_runner.verify.gates.own_work import OwnWork
from gpu_runner.verify.gates.reduced import Largest, Processors, Shapes
from gpu_runner.verify.gates.regression import Regression, require_comparable
from gpu_runner.verify.gates.sizes import Sizes
from gpu_runner.verify.gates.timing import Speed
from gpu_runner.verify.gates.values import Values
from gpu_runner.verify.nsight import digest_of

GATES: tuple[Gate, ...] = (
    Compile(),
    Shapes(),
    Build(),
    Dropout(),
    Values(),
    Autograd(),
    Behaviour(),
    Sizes(),
    Largest(),
    Processors(),
    OwnWork(),
    Speed(),
    Regression(),
)
LEAST_FREE_BYTES = 32_000_000
"""Less than this counts as a full disk, since a compiler that ran out of room removes its files."""


def judge(
    sandbox: Sandbox,
    job: VerifyJob,
    progress: Callable[[str], None],
    gates: Sequence[Gate] = GATES,
    digest: hashlib.blake2b | None = None,
) -> Verdict:
    """Runs the gates on a kernel and returns the verdict. `digest` is fed every result that is checked in full."""
    require_comparable(job)
    prepared, problem = job.prepared, job.prepared.problem
    seed = secrets.randbits(31) if job.seed is None else job.seed
    results: list[GateResult] = []
    undecided = None
    with _harness_faults(sandbox, "setting up the gates"), contextlib.ExitStack() as children:
        context = VerificationContext(sandbox, job, seed, progress, children, digest)
        context.find_masks = find_masks
        try:
            for gate in gates:
                if all(result.passed for result in results) and gate.applies(context):
                    results.append(_run(gate, context))
        except UncheckedError as error:
            undecided = str(error)
        blind_spots = context.blind_spots()
    accepted = bool(results) and all(result.passed for result in results) and not undecided
    notes, evidence = list(prepared.notes), _evidence(context, undecided)
    if (absent := prepared.machine.emulates) and accepted:
        notes.append(f"there is no {absent.name} here, so the kernel was emulated on the CPU, and its speed is unknown")
        notes += blind_spots
    if gaps := sandbox.confinement.gaps:
        notes.append(f"the code was run with no confinement of {' or '.join(gaps)}")
    return Verdict(
        accepted=accepted,
        gates=tuple(results),
        evidence=evidence,
        undecided=undecided,
        framework=problem.framework,
        profile=digest_of(sandbox, job) if job.profile and accepted else "",
        isolation=str(sandbox.confinement) + ("; a live module's children can read any file" if problem.live else ""),
        seed=seed,
        machine=prepared.machine,
        problem_sha256=problem.digest,
        kernel_sha256=sha256(job.source),
        sizes=prepared.sizes,
        notes=tuple(notes),
        input_shapes=prepared.input_shapes,
        serves=prepared.serves,
        eval=problem.eval,
        tf32=problem.tf32,
        freeze=problem.freeze,
        backward=problem.backward,
        **{name: value for name, value in context.findings.items() if accepted or name not in ("timing", "outcome")},
    )


def _evidence(context: VerificationContext, undecided: str | None) -> Evidence:
    if undecided:
        return "compiled" if context.findings.get("resources") else "unchecked"
    return "emulated" if context.emulated else "measured"


def _run(gate: Gate, context: VerificationContext) -> GateResult:
    context.notes = []
    context.progress(f"running the {gate.name} gate")
    with _harness_faults(context.sandbox, f"the {gate.name} gate"):
        try:
            passed, detail, excerpt = True, gate.run(context), ""
        except RejectedError as error:
            _require_room(context.sandbox)
            passed, detail, excerpt = False, str(error), error.excerpt
    return GateResult(gate=gate.name, passed=passed, detail=detail, notes=tuple(context.notes), excerpt=excerpt)


@contextlib.contextmanager
def _harness_faults(sandbox: Sandbox, during: str) -> Iterator[None]:
    """Turns the harness's own failures into `UndecidedError`. A kernel's faults arrive as `RejectedError`, and the
    problem has been seen to run, so losing a process on the reference's side is the fault of neither."""
    try:
        yield
    except InputError as error:
        _require_room(sandbox)
        if not isinstance(error.__cause__, ChildError):
            raise
        raise UndecidedError(f"cannot be decided: during {during}, {error}") from None
    except (FusewrightError, UncheckedError):
        raise
    except Exception as error:  # noqa: BLE001
        _require_room(sandbox)
        cause = str(error) if isinstance(error, ChildError) else f"{type(error).__name__}: {error}"
        raise UndecidedError(
            f"cannot be decided: the harness failed during {during}, through no fault of the kernel's ({cause})"
        ) from None


def _require_room(sandbox: Sandbox) -> None:
    """Refuses to decide on a full disk, where a right kernel fails to build. The trial file detects a quota."""
    try:
        with sandbox.folder() as folder:
            Path(folder, "trial").write_bytes(bytes(4096))
            if (free := shutil.disk_usage(folder).free) >= LEAST_FREE_BYTES:
                return
        cause = f"only {show_bytes(free)} is free"
    except OSError as error:
        cause = error.strerror or str(error)
    raise UndecidedError(
        f"cannot be decided: there is no room for temporary files ({cause}); free some, or point TMPDIR elsewhere"
    )
