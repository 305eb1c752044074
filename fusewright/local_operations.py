"""Carries out, in this process, the operations that need no stack."""

import contextlib
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from agent_runtime.analysis.agents.analysts import ANALYSTS
from agent_runtime.builtin import AGENTS
from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.envelope import Envelope, Failure, new_id
from agent_runtime.contracts.messages import Chat, Optimize
from agent_runtime.core.dependencies import Dependencies, HeartbeatCallback
from agent_runtime.core.loop.readiness import ready_llms
from agent_runtime.core.tool import RUNNER_JOBS, Toolbox, runner_tools
from agent_runtime.core.waiting import waited
from agent_runtime.errors import (
    CancelledError,
    ConflictError,
    FusewrightError,
    InputError,
    NotFoundError,
    UndecidedError,
)
from agent_runtime.llm.settings import LlmSettings
from fusewright.local import start_runner
from orchestrator.api.history import DiskHistory
from orchestrator.api.operations import runs
from orchestrator.api.operations.base import KEY, TENANT, WAIT, Operation
from orchestrator.api.operations.messages import Outgoing
from orchestrator.settings import runs_folder
from orchestrator.storage.record import Run
from orchestrator.storage.run_folder import RunFolder
from orchestrator.views.narration import gist
from orchestrator.workflow.drivers.in_process import drive

if TYPE_CHECKING:
    from gpu_runner.service.runner import Runner

Value = TypeVar("Value")


class Local:
    """Reads runs from disk, and does other work one job at a time, through the method named after its operation."""

    def __init__(self) -> None:
        # One lasting thread, since the runner's processes die with the thread that started them.
        self._worker = ThreadPoolExecutor(1)
        self._is_closed = False
        self._progress: Callable[[str], None] = lambda _: None
        self._done: dict[str, tuple[dict[str, Any], Contract]] = {}
        self._runner: Runner | None = None

    def close(self) -> None:
        self._is_closed = True
        self._worker.shutdown(cancel_futures=True)
        if self._runner:
            self._runner.sandbox.close()

    def call(
        self, operation: Operation[Any], arguments: dict[str, Any], progress: Callable[[str], None]
    ) -> dict[str, Any]:
        if operation.reads_history:
            return dict(operation.function(DiskHistory(), **operation.bind(arguments)).model_dump(mode="json"))
        if not (method := getattr(self, operation.name, None)):
            raise UndecidedError(f"{operation.name} needs a running stack: start `fusewright up`, or pass --url")
        given = operation.bind(arguments)
        key, *_ = (given.pop(name, None) for name in (KEY, WAIT, TENANT))

        def work() -> Contract:
            if key in self._done:
                if self._done[key][0] != given:
                    raise ConflictError(f"the key {key} was already used for a different request")
                return self._done[key][1]
            self._progress = progress
            self._tell("")
            result: Contract = method(**given)
            is_cancelled = getattr(result, "payload", {}).get("kind") == CancelledError.__name__
            if key and not is_cancelled:
                self._done[key] = given, result
            return result

        return self._worker.submit(work).result().model_dump(mode="json")

    def deliver(
        self,
        message: Envelope,
        emit: Callable[[Envelope], None],
        heartbeat: HeartbeatCallback,
        dependencies: Dependencies,
    ) -> Envelope:
        """Answers a message that another agent has sent to a built-in one."""

        def work() -> Envelope:
            if message.payload_type == "optimize":
                done = self.optimize(message.read(Optimize))
                return message.reply(done.payload_type, Chat()).model_copy(update={"payload": done.payload})
            toolbox: Toolbox = {name: partial(self._job, name) for name in RUNNER_JOBS}
            return AGENTS[message.recipient].answer(message, toolbox, emit, usable_llms(), heartbeat, dependencies)

        return self._in_turn(work, heartbeat)

    def job(self, name: str, heartbeat: HeartbeatCallback, arguments: Contract) -> Contract:
        """Runs one of the runner's jobs."""
        return self._in_turn(lambda: self._job(name, arguments), heartbeat)

    def result(self, run_id: str) -> Envelope | None:
        with contextlib.suppress(NotFoundError):
            if done := DiskHistory().delivered(run_id):
                return _message("planner", "optimize", {}, run_id).reply("result", done)
        return None

    def _in_turn(self, work: Callable[[], Value], heartbeat: HeartbeatCallback) -> Value:
        def begun() -> Value:
            self._progress = lambda _: heartbeat()
            return work()

        in_trace = contextvars.copy_context().run
        return waited(self._worker.submit(lambda: in_trace(begun)), heartbeat)

    def _job(self, name: str, arguments: Contract) -> Contract:
        return self._tools()[name](arguments)

    def optimize(self, body: Optimize) -> Envelope:
        run = Run.ordered(body).model_copy(update={"project": str(Path.cwd())})
        llms, folder = None if body.airgap else usable_llms(), RunFolder.create(runs_folder(), run)
        asked, requests = _message("planner", "optimize", {}, run.id), dict[str, Envelope]()

        def observe(envelope: Envelope) -> None:
            requests[envelope.id] = envelope
            with contextlib.suppress(CancelledError):
                line = gist(requests.get(envelope.parent_id or ""), envelope)
                self._tell(f"{envelope.sender}: {line}" if line else "")

        try:
            delivery = drive(folder, self._tools(), folder.path, observe, llms, lambda: self._tell(""))
        except FusewrightError as error:
            return asked.reply("error", Failure.of(error))
        return delivery.as_reply(asked)

    def verify(self, body: runs.Verify) -> Envelope:
        return self._answer(_message("verifier", "verify", body.request().model_dump(mode="json")))

    def send_message(self, name: str, body: Outgoing) -> Envelope:
        if name not in AGENTS and name not in ANALYSTS:
            known = ", ".join((*AGENTS, *ANALYSTS))
            raise NotFoundError(f"with no stack there is no agent {name[:100]}; there are {known}")
        message = _message(name, body.payload_type or "chat", body.payload or {"message": body.message or ""}, body.id)
        if (analyst := ANALYSTS.get(name)) and message.payload_type == "chat":
            return message.reply("result", Chat(message=analyst.introduction))
        if analyst:
            return analyst.agent.answer(message, {}, lambda _: None, usable_llms(), lambda: self._tell(""))
        if message.payload_type == "optimize" and "optimize" in AGENTS[name].payload_types:
            return self.optimize(message.read(Optimize))
        if message.payload_type not in AGENTS[name].payload_types:
            accepts = ", ".join(AGENTS[name].payload_types)
            raise InputError(f"{name} accepts {accepts}; not {message.payload_type[:100]!r}")
        if message.payload_type == "chat" and not usable_llms():
            return message.reply("result", Chat(message=AGENTS[name].introduction(name, has_llm=False)))
        return self._answer(message)

    def _answer(self, message: Envelope) -> Envelope:
        llms = usable_llms() if message.payload_type == "chat" else None
        return AGENTS[message.recipient].answer(message, self._tools(), lambda _: None, llms, lambda: self._tell(""))

    def _tools(self) -> Toolbox:
        if self._runner and not self._runner.sandbox.alive:
            self._runner.sandbox.close()
            self._runner = None
        if not self._runner:
            self._runner = start_runner(self._tell)
            self._runner.sandbox.heartbeat = lambda: self._tell("")
        return runner_tools(self._runner)

    def _tell(self, text: str) -> None:
        if self._is_closed:
            raise CancelledError("the server is stopping")
        self._progress(text)


def usable_llms() -> LlmSettings | None:
    return None if isinstance(found := ready_llms(), str) else found


def _message(agent: str, kind: str, payload: dict[str, Any], message_id: str | None = None) -> Envelope:
    own = message_id or new_id()
    return Envelope(id=own, trace_id=own, sender="mcp", recipient=agent, payload_type=kind, payload=payload)
