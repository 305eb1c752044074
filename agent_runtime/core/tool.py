"""Tools: typed functions with an effect. The runner's jobs are the first of them."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.card import Effect
from agent_runtime.contracts.jobs import Assembled, AssembleJob, Candidate, DesignRequest, Schedules, TuneJob, VerifyJob
from agent_runtime.contracts.problem import Inspection, Prepared, Problem
from agent_runtime.contracts.verdict import Verdict
from agent_runtime.contracts.workbench import Draft, DraftJob, TryJob, TryResult
from agent_runtime.core.context import Context

Takes = TypeVar("Takes", bound=Contract)
Gives = TypeVar("Gives", bound=Contract)


@dataclass(frozen=True)
class Tool(Generic[Takes, Gives]):
    name: str
    effect: Effect
    takes: type[Takes]
    gives: type[Gives]
    description: str = ""
    """The description that an LLM sees."""
    function: Callable[[Context, Takes], Gives] | None = None
    """If this is None, the context's toolbox has the function."""
    group: str = ""
    """Its tool set or MCP server, which a card can name for all their tools."""
    needs_approval: bool | None = None
    """If this is None, a call asks when it deletes or reaches outside, unless the card says otherwise."""
    deletes: Callable[[Any], bool] | None = None
    """Says whether a call with these arguments deletes something."""
    preview: Callable[[Context, Takes], tuple[Takes, str]] | None = None
    """Returns, for an approval, the arguments with nothing left open to change, and what the call would do."""
    repeatable: bool = False
    """Whether doing it twice is the same as doing it once."""
    file: str = ""
    schema: dict[str, Any] | None = None
    """The JSON schema of its arguments, if `takes` does not give it."""

    @property
    def parameters(self) -> dict[str, Any]:
        return self.schema or self.takes.model_json_schema()

    def is_among(self, names: Collection[str]) -> bool:
        return self.name in names or self.group in names


class Returned(Contract):
    value: Any = None

    def __str__(self) -> str:
        return self.value if isinstance(self.value, str) else json.dumps(self.value, ensure_ascii=False)


def shown(result: Contract) -> str:
    """Returns the result as the text that an LLM sees."""
    return str(result) if "__str__" in vars(type(result)) else result.model_dump_json()


def plain(result: Contract) -> Any:
    """Returns the result as the JSON data that a program sees."""
    return result.value if isinstance(result, Returned) else result.model_dump(mode="json")


Toolbox = dict[str, Callable[[Any], Contract]]

# The runner changes nothing outside its own scratch folders, so its jobs only read.
PREPARE = Tool("prepare", "read", Problem, Prepared)
INSPECT = Tool("inspect", "read", Problem, Inspection)
SCHEDULES = Tool("schedules", "read", DesignRequest, Schedules)
TUNE = Tool("tune", "read", TuneJob, Candidate)
VERIFY = Tool("verify", "read", VerifyJob, Verdict)
ASSEMBLE = Tool("assemble", "read", AssembleJob, Assembled)
TRY_OUT = Tool("try_out", "read", TryJob, TryResult)
DRAFT = Tool("draft", "read", DraftJob, Draft)
RUNNER_JOBS: dict[str, Tool[Any, Any]] = {
    tool.name: tool for tool in (PREPARE, INSPECT, SCHEDULES, TUNE, ASSEMBLE, VERIFY, TRY_OUT, DRAFT)
}


class Jobs(Protocol):
    def prepare(self, problem: Problem) -> Prepared: ...
    def inspect(self, problem: Problem) -> Inspection: ...
    def schedules(self, request: DesignRequest) -> Schedules: ...
    def tune(self, job: TuneJob) -> Candidate: ...
    def assemble(self, job: AssembleJob) -> Assembled: ...
    def verify(self, job: VerifyJob) -> Verdict: ...
    def try_out(self, job: TryJob) -> TryResult: ...
    def draft(self, job: DraftJob) -> Draft: ...


def runner_tools(runner: Jobs) -> Toolbox:
    return {name: getattr(runner, name) for name in RUNNER_JOBS}
