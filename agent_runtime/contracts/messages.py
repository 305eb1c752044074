"""The payloads and records of the bus itself."""

from typing import Any, Literal

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt, field_validator, model_validator

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.conversation import SearchBudget
from agent_runtime.contracts.envelope import Envelope, now
from agent_runtime.contracts.own_files import FILES_HELP, KERNEL_FILES_HELP
from agent_runtime.contracts.problem import BACKWARD_HELP, FREEZE_HELP, FROM_HELP, Files, GivenKernel, Machine, Problem
from agent_runtime.contracts.receipt import Outcome, Receipt
from agent_runtime.contracts.search import Described
from agent_runtime.errors import InputError
from agent_runtime.units import parse_bytes

MAX_MESSAGE_BYTES = 4_000_000


class Chat(Contract):
    message: str = ""


class Drafted(Chat):
    """The planner's answer to a description."""

    reference: str | None = None
    """A problem file that is known to run."""
    described: Described | None = None


class Accepted(Contract):
    id: str
    """The id with which to fetch the result or cancel the work. It also names the run, if there is one."""


class Cancel(Contract):
    id: str = Field(coerce_numbers_to_str=True)


class Cancelled(Contract):
    id: str
    cancelled: bool
    """This is False if the work had already finished."""


class Optimize(Contract):
    """The payload of an `optimize` message, whose options are those of `fusewright optimize`."""

    source: str = Field(description="The text of a file with `Model` and `get_inputs()`.")
    filename: str = Field(default="problem.py", max_length=300)
    files: Files = Field(default={}, description=FILES_HELP)
    kernel: str | None = Field(default=None, description=f"The text of {FROM_HELP}.")
    kernel_filename: str = Field(default="kernel.py", max_length=300)
    kernel_files: Files = Field(default={}, description=KERNEL_FILES_HELP)
    dsl: str | None = None
    target: str | None = None
    set: dict[str, Any] = {}
    fit: str | PositiveInt | None = None
    eval: bool = False
    tf32: bool = False
    freeze: bool = Field(default=False, description=FREEZE_HELP)
    backward: bool = Field(default=False, description=BACKWARD_HELP)
    max_autotune: bool = Field(default=False, description="Also time Inductor with freezing and max-autotune.")
    airgap: bool = False
    timeout: float = Field(default=60, gt=0, le=3600)
    budget_s: PositiveFloat = 1800
    """Working time, checked between steps. Time in a queue is not counted."""
    budget: dict[str, Any] = {}
    """Fields of a `SearchBudget`, in place of the planner's own."""
    fresh: bool = False
    described: Described | None = None

    @field_validator("budget")
    @classmethod
    def _is_a_budget(cls, given: dict[str, Any]) -> dict[str, Any]:
        return SearchBudget.model_validate(given).model_dump(exclude_unset=True)

    @model_validator(mode="before")
    @classmethod
    def _set_as_on_the_command_line(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(pairs := given.get("set"), list | str):
            words = [pairs] if isinstance(pairs, str) else pairs
            return given | {"set": {n.strip(): v for n, _, v in (str(word).partition("=") for word in words)}}
        return given

    @classmethod
    def of(cls, problem: Problem) -> "Optimize":
        same = problem.model_dump(include=set(cls.model_fields))
        if given := problem.start_from:
            same |= {"kernel": given.source, "kernel_filename": given.filename}
        return cls(**same, set=problem.overrides, fit=problem.fit_bytes, timeout=problem.timeout_s)

    def problem(self) -> Problem:
        if not self.source.strip():
            raise InputError("`source` is empty; it takes the text of a problem file")
        return Problem(
            source=self.source,
            filename=self.filename,
            files=self.files,
            kernel_files=self.kernel_files,
            overrides={name: value if isinstance(value, str) else repr(value) for name, value in self.set.items()},
            fit_bytes=parse_bytes(self.fit) if isinstance(self.fit, str) else self.fit,
            eval=self.eval,
            tf32=self.tf32,
            freeze=self.freeze,
            backward=self.backward,
            dsl=self.dsl,
            target=self.target,
            timeout_s=self.timeout,
            max_autotune=self.max_autotune,
            start_from=None if self.kernel is None else GivenKernel.of(self.kernel, self.kernel_filename),
        )


class Optimized(Contract):
    run_id: str
    outcome: Outcome
    kernel: str
    """This is empty if the outcome is `failed`."""
    receipt: Receipt


class Limits(Contract):
    model_config = ConfigDict(extra="forbid")

    mailbox: PositiveInt = 10_000
    messages_per_minute: PositiveInt = 60_000
    """This limit applies to each sender separately."""
    requests_per_minute: PositiveInt = 6000
    """This limit applies to all HTTP requests together."""
    retention_days: float = Field(default=7, gt=0, le=36_500)

    @property
    def retention_s(self) -> int:
        return max(round(self.retention_days * 86_400), 1)


class Death(Contract):
    """A worker that had a message, and stopped renewing its lease."""

    worker: str
    at: str
    """When it was last heard from."""
    cause: str = ""


class DeadLetter(Contract):
    message: Envelope
    address: str
    pool: str
    deliveries: int
    died: str = Field(default_factory=now)
    deaths: tuple[Death, ...] = ()


class Offer(Contract):
    dsl: str
    machine: Machine
    emulates: tuple[str, ...] = ()
    """Other DSLs whose kernels this device can verify, but not time."""
    targets: dict[str, tuple[str, ...]] = {}
    """What each of those can be compiled for."""

    @property
    def address(self) -> str:
        return f"runner.{self.dsl}.{self.machine.target}"


class Work(Contract):
    """A replica's totals since it started, and its times and error rate over its last 200 messages."""

    errors: int = 0
    tokens: int = 0
    usd: float = 0
    median_s: float | None = None
    p95_s: float | None = None
    error_rate: float | None = None


class Heartbeat(Contract):
    at: float
    activity: Literal["executing", "waiting"]
    idle_s: float
    handled: int
    offers: tuple[Offer, ...] = ()
    work: Work = Work()
    approvals: int = 0
    """How many approvals the replica is waiting for."""
    waiting_for: dict[str, int] = {}
    """How many of its messages wait for each thing: "an approval", "a runner", or a teammate's name."""
    release: str = ""
