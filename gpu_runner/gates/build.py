"""The kernel imports, compiles, and constructs from the reference's arguments."""

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import Problem
from gpu_runner.gates.base import Bench


class Build:
    name = "build"

    def applies(self, job: VerifyJob) -> bool:
        return True

    def run(self, bench: Bench) -> str:
        job, problem = bench.job, bench.job.prepared.problem
        init_args = bench.ask_reference("load", problem.model_dump_json())
        bench.candidate.call("load", 0, job.source, job.filename, init_args, options_of(problem))
        return "imported and constructed"


def options_of(problem: Problem) -> str:
    """What a kernel's process may know of the problem."""
    return problem.model_copy(update={"source": ""}).model_dump_json()
