"""Measures how strong the check was, by running the gates on copies of a kernel that each have one small fault."""

import hashlib
import time
from collections.abc import Callable

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.verdict import Mutant, Strength, Verdict
from gpu_runner.sandbox.processes import Sandbox
from gpu_runner.verify.cascade import judge
from gpu_runner.verify.mutants import mutations

SHORTEST_LIMIT_S = 5


def measure_strength(sandbox: Sandbox, job: VerifyJob, count: int, progress: Callable[[str], None]) -> Strength:
    job = job.model_copy(update={"timing": False, "against": None, "seed": job.seed or 0})

    def judged(job: VerifyJob) -> tuple[Verdict, bytes]:
        digest = hashlib.blake2b()
        return judge(sandbox, job, lambda _: None, digest=digest), digest.digest()

    start = time.monotonic()
    _, own_results = judged(job)
    # A mutant that loops for ever should not cost the user's whole limit.
    limit_s = min(job.prepared.problem.timeout_s, max(3 * (time.monotonic() - start), SHORTEST_LIMIT_S))
    problem = job.prepared.problem.model_copy(update={"timeout_s": limit_s})
    job = job.model_copy(update={"prepared": job.prepared.model_copy(update={"problem": problem})})
    mutants, chosen = [], mutations(job.source, count, job.seed or 0)
    for k, mutation in enumerate(chosen):
        progress(f"judging mutant {k + 1} of {len(chosen)}")
        verdict, results = judged(job.model_copy(update={"source": mutation.source}))
        is_same = results == own_results
        mutant = Mutant(line=mutation.line, change=mutation.change, fate="same results" if is_same else "survived")
        if failure := verdict.failure:
            fate = "did not build" if failure.gate == "build" else "killed"
            mutant = mutant.model_copy(update={"fate": fate, "detail": f"{failure.gate}: {failure.detail}"})
        mutants.append(mutant)
    fates = [mutant.fate for mutant in mutants]
    built = len(fates) - fates.count("did not build")
    return Strength(mutants=tuple(mutants), killed=fates.count("killed"), built=built)
