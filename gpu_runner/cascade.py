"""Runs the gates in order and stops at the first failure. A gate that crashes has failed."""

import secrets
from collections.abc import Callable, Sequence

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import sha256
from agent_runtime.contracts.verdict import GateResult, Verdict
from agent_runtime.errors import FusewrightError
from gpu_runner.gates.base import Bench, Gate, RejectedError
from gpu_runner.gates.build import Build
from gpu_runner.gates.timing import Speed
from gpu_runner.gates.values import Values
from gpu_runner.sandbox import ISOLATION, ChildError, Sandbox

GATES: tuple[Gate, ...] = (Build(), Values(), Speed())


def judge(sandbox: Sandbox, job: VerifyJob, progress: Callable[[str], None], gates: Sequence[Gate] = GATES) -> Verdict:
    prepared = job.prepared
    device, timeout_s = prepared.machine.device, prepared.problem.timeout_s
    seed = secrets.randbits(31) if job.seed is None else job.seed
    results: list[GateResult] = []
    with (
        sandbox.child("reference", device, timeout_s) as reference,
        sandbox.child("candidate", device, timeout_s) as candidate,
    ):
        bench = Bench(job, seed, reference, candidate, progress)
        for gate in gates:
            if gate.applies(job) and all(result.passed for result in results):
                results.append(_run(gate, bench))
    accepted = bool(results) and all(result.passed for result in results)
    return Verdict(
        accepted=accepted,
        gates=tuple(results),
        timing=bench.timing if accepted else None,
        evidence="measured",
        isolation=ISOLATION,
        seed=seed,
        machine=prepared.machine,
        problem_sha256=sha256(prepared.problem.source),
        kernel_sha256=sha256(job.source),
        sizes=prepared.sizes,
        notes=prepared.notes,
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
