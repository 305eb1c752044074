"""Runs the gates in order and stops at the first failure. A gate that crashes has failed."""

import contextlib
import hashlib
import secrets
from collections.abc import Callable, Sequence

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import sha256
from agent_runtime.contracts.verdict import GateResult, Verdict
from agent_runtime.errors import FusewrightError
from gpu_runner.gates.base import Bench, Gate, RejectedError
from gpu_runner.gates.behaviour import Behaviour
from gpu_runner.gates.build import Build
from gpu_runner.gates.own_work import OwnWork
from gpu_runner.gates.regression import Regression, require_comparable
from gpu_runner.gates.sizes import Sizes
from gpu_runner.gates.timing import Speed
from gpu_runner.gates.values import Values
from gpu_runner.sandbox import ChildError, Sandbox

GATES: tuple[Gate, ...] = (Build(), Values(), Behaviour(), Sizes(), OwnWork(), Speed(), Regression())


def judge(
    sandbox: Sandbox,
    job: VerifyJob,
    progress: Callable[[str], None],
    gates: Sequence[Gate] = GATES,
    digest: hashlib.blake2b | None = None,
) -> Verdict:
    """`digest` is fed every result that is checked in full."""
    require_comparable(job)
    prepared, problem = job.prepared, job.prepared.problem
    seed = secrets.randbits(31) if job.seed is None else job.seed
    results: list[GateResult] = []
    with contextlib.ExitStack() as children:
        bench = Bench(sandbox, job, seed, progress, children, digest)
        for gate in gates:
            if all(result.passed for result in results) and gate.applies(bench):
                results.append(_run(gate, bench))
    accepted = bool(results) and all(result.passed for result in results)
    notes = list(prepared.notes)
    if bench.emulated:
        notes.append("there is no GPU, so the kernel ran in an interpreter, which cannot show its speed or TF32's loss")
    if gaps := sandbox.confinement.gaps:
        notes.append(f"the code was run with no confinement of {' or '.join(gaps)}")
    return Verdict(
        accepted=accepted,
        gates=tuple(results),
        evidence="emulated" if bench.emulated else "measured",
        isolation=str(sandbox.confinement) + ("; a live module's children can read any file" if problem.live else ""),
        seed=seed,
        machine=prepared.machine,
        problem_sha256=sha256(problem.source),
        kernel_sha256=sha256(job.source),
        sizes=prepared.sizes,
        notes=tuple(notes),
        input_shapes=prepared.input_shapes,
        serves=prepared.serves,
        eval=problem.eval,
        tf32=problem.tf32,
        **{name: value for name, value in bench.findings.items() if accepted or name not in ("timing", "outcome")},
    )


def _run(gate: Gate, bench: Bench) -> GateResult:
    bench.notes = []
    bench.progress(f"running the {gate.name} gate")
    try:
        passed, detail = True, gate.run(bench)
    except (RejectedError, ChildError) as error:
        passed, detail = False, str(error)
    except FusewrightError:
        raise
    except Exception as error:  # noqa: BLE001
        passed, detail = False, f"the gate itself failed: {type(error).__name__}: {error}"
    return GateResult(gate=gate.name, passed=passed, detail=detail, notes=tuple(bench.notes))
