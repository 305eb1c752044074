"""Tools: typed functions with an effect. The runner's jobs are the first of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from agent_runtime.cards import Effect
from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.jobs import Assembled, AssembleJob, Candidate, TuneJob, VerifyJob
from agent_runtime.contracts.problem import Inspection, Prepared, Problem
from agent_runtime.contracts.verdict import Verdict

Takes = TypeVar("Takes", bound=Contract)
Gives = TypeVar("Gives", bound=Contract)


@dataclass(frozen=True)
class Tool(Generic[Takes, Gives]):
    name: str
    effect: Effect
    takes: type[Takes]
    gives: type[Gives]
    description: str = ""
    """For a model that is offered it."""


Toolbox = dict[str, Callable[[Any], Contract]]
"""The function behind each tool's name."""

# The runner changes nothing outside its own scratch folders, so its jobs only read.
PREPARE = Tool("prepare", "read", Problem, Prepared)
INSPECT = Tool("inspect", "read", Problem, Inspection)
TUNE = Tool("tune", "read", TuneJob, Candidate)
VERIFY = Tool("verify", "read", VerifyJob, Verdict)
ASSEMBLE = Tool("assemble", "read", AssembleJob, Assembled)
RUNNER_JOBS: dict[str, Tool[Any, Any]] = {tool.name: tool for tool in (PREPARE, INSPECT, TUNE, ASSEMBLE, VERIFY)}


class Jobs(Protocol):
    def prepare(self, problem: Problem) -> Prepared: ...
    def inspect(self, problem: Problem) -> Inspection: ...
    def tune(self, job: TuneJob) -> Candidate: ...
    def assemble(self, job: AssembleJob) -> Assembled: ...
    def verify(self, job: VerifyJob) -> Verdict: ...


def runner_tools(runner: Jobs) -> Toolbox:
    return {
        PREPARE.name: runner.prepare,
        INSPECT.name: runner.inspect,
        TUNE.name: runner.tune,
        ASSEMBLE.name: runner.assemble,
        VERIFY.name: runner.verify,
    }
