"""Operations that make and judge kernels, and that read what came of it."""

from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, PositiveInt

from agent_runtime.builtin.planner import PLANNER
from agent_runtime.builtin.verifier import VERIFIER
from agent_runtime.bus.producer import Producer
from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.messages import Optimize
from agent_runtime.contracts.own_files import FILES_HELP, KERNEL_FILES_HELP
from agent_runtime.contracts.problem import BACKWARD_HELP, FREEZE_HELP, Files
from agent_runtime.contracts.steps import VerifyRequest
from agent_runtime.contracts.verdict import Earlier
from agent_runtime.errors import InputError
from orchestrator.api.history import History
from orchestrator.api.intake import check_depth, submit
from orchestrator.api.operations.base import File, Key, Limit, Offset, Page, Pending, Tenant, Wait, operation
from orchestrator.storage.run_store import RunSummary
from orchestrator.storage.verdict_store import VerdictStore, VerdictSummary
from orchestrator.views.report import DASHBOARD, FileName, file_of
from orchestrator.views.run import RunView, view_of


class Order(Optimize):
    """The options are those of `fusewright optimize`."""

    model_config = ConfigDict(extra="forbid")  # A misspelt `airgap` must not send the code to a provider.


class Verify(Contract):
    """The options are those of `fusewright verify`."""

    model_config = ConfigDict(extra="forbid")

    problem: str = Field(description="The text of a file with `Model` and `get_inputs()`.")
    kernel: str = Field(description="The text of a file with `ModelNew`.")
    problem_filename: str = Field(default="problem.py", max_length=300)
    kernel_filename: str = Field(default="kernel.py", max_length=300)
    files: Files = Field(default={}, description=FILES_HELP)
    kernel_files: Files = Field(default={}, description=KERNEL_FILES_HELP)
    timing: bool = True
    seed: int | None = Field(default=None, ge=0, lt=2**31)
    allow_ops: Annotated[
        tuple[str, ...], BeforeValidator(lambda ops: ops.split(",") if isinstance(ops, str) else ops)
    ] = ()
    against: Earlier | None = Field(default=None, description="A receipt, or an earlier verdict.")
    dsl: str | None = None
    target: str | None = None
    set: dict[str, Any] | list[str] | str = Field(default_factory=dict)
    fit: str | PositiveInt | None = None
    eval: bool = False
    tf32: bool = False
    freeze: bool = Field(default=False, description=FREEZE_HELP)
    backward: bool = Field(default=False, description=BACKWARD_HELP)
    max_autotune: bool = False
    timeout: float = Field(default=60, gt=0, le=3600)

    def request(self) -> VerifyRequest:
        if not (self.problem.strip() and self.kernel.strip()):
            raise InputError("`problem` and `kernel` each take the text of a file")
        check_depth(self.set)
        options = self.model_dump(include=set(Optimize.model_fields) - {"kernel", "kernel_filename"})
        problem = Optimize(source=self.problem, filename=self.problem_filename, **options).problem()
        checks = self.model_dump(include={"timing", "seed", "allow_ops", "against"})
        return VerifyRequest(problem=problem, source=self.kernel, filename=self.kernel_filename, **checks)


class RunDetail(Contract):
    summary: RunSummary
    trace: list[Envelope]


def _submitted(producer: Producer, agent: str, kind: str, body: Contract, key: Key, tenant: Tenant) -> Pending:
    fields = {"sender": "api", "payload_type": kind, "payload": body.model_dump(mode="json", exclude_defaults=True)}
    return Pending(id=str(submit(producer, agent, fields | {"team": tenant}, key)))


@operation("POST", "/runs", "run")
def optimize(
    producer: Producer, body: Order, idempotency_key: Key = None, wait_s: Wait = 0, team: Tenant = None
) -> Envelope | Pending:
    """Turn a problem's text into a verified kernel and its receipt. Uses models if they are set up, unless `airgap`."""
    check_depth(body.set)
    return _submitted(producer, PLANNER.name, "optimize", body, idempotency_key, team)


@operation("GET", "/runs", "read")
def list_runs(history: History, offset: Offset = 0, limit: Limit = 50) -> Page[RunSummary]:
    """The runs, newest first."""
    items, total = history.newest(offset, limit)
    return Page[RunSummary](items=items, total=total)


@operation("GET", "/runs/{run_id}", "read")
def get_run(history: History, run_id: str) -> RunDetail:
    """A run's raw trace: every envelope, which can be large."""
    return RunDetail(summary=history.summary(run_id), trace=history.trace(run_id))


@operation("GET", "/runs/{run_id}/view", "read")
def view_run(history: History, run_id: str, highlight: bool = False) -> RunView:
    """A run so far, as its page shows it: attempts, gates, timings, sketches, code and timeline."""
    view = view_of(history.summary(run_id), history.trace(run_id), history.delivered(run_id), highlight)
    return view if view.summary.state == "running" else view.model_copy(update={"order": history.order(run_id)})


@operation("GET", "/runs/{run_id}/files/{name}", "read")
def download(history: History, run_id: str, name: FileName) -> File:
    """One of a run's files. A cancelled run has the best kernel that it had verified."""
    text = file_of(name, history.summary(run_id), history.trace(run_id), history.delivered(run_id))
    return File(name=name, text=text)


@operation("POST", "/verdicts", "run")
def verify(
    producer: Producer, body: Verify, idempotency_key: Key = None, wait_s: Wait = 0, team: Tenant = None
) -> Envelope | Pending:
    """Judge anyone's kernel against a problem. A rejection is a result, with its gate and its cause."""
    return _submitted(producer, VERIFIER.name, "verify", body.request(), idempotency_key, team)


@operation("GET", "/verdicts", "read")
def list_verdicts(producer: Producer, offset: Offset = 0, limit: Limit = 50) -> Page[VerdictSummary]:
    """Verifications that were asked for outside runs, newest first. `get_result` has each in full."""
    items, total = VerdictStore(producer).newest(offset, limit)
    return Page[VerdictSummary](items=items, total=total)


@operation("GET", "/examples", "read")
def list_examples(_: History, offset: Offset = 0, limit: Limit = 50) -> Page[File]:
    """Problem files to start from."""
    files = sorted((DASHBOARD / "examples").glob("*.py"))
    return Page[File].of([File(name=file.name, text=file.read_text(encoding="utf-8")) for file in files], offset, limit)
