"""The Python client: one method for each of a stack's operations."""

import inspect
import time
from collections.abc import Callable
from typing import Any, Generic, cast

from agent_runtime.contracts.envelope import Envelope
from agent_runtime.errors import UndecidedError
from fusewright.transport import Stack
from orchestrator.api.operations import fleet, messages, runs
from orchestrator.api.operations.base import Operation, Pending, Result

RETRY_FOR_S = 60
"""How long `wait` keeps trying a stack that has stopped answering."""


class _Method(Generic[Result]):
    """An operation as a method. It takes the operation's arguments by name, and the required ones also in order."""

    def __init__(self, operation: Operation[Result]) -> None:
        self.operation = operation

    def __get__(self, client: "Client | None", _: type) -> Callable[..., Result]:
        operation, required, optional = self.operation, [], []
        for name, field in operation.takes.model_fields.items():
            parameter = inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=field.annotation)
            if field.is_required():
                required.append(parameter)
            else:
                default = field.get_default(call_default_factory=True)
                optional.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY, default=default))
        signature = inspect.Signature([*required, *optional], return_annotation=operation.returns)

        def call(*args: Any, **kwargs: Any) -> Result:
            answer = cast(Client, client).stack.call(operation, signature.bind(*args, **kwargs).arguments)
            return operation.gives.validate_python(answer)

        call.__name__, call.__doc__ = operation.name, operation.summary
        vars(call)["__signature__"] = signature
        return call


class Client:
    """Talks to a running stack. With no `url`, to the one that FUSEWRIGHT_URL names, or else the local one.

    `url` may be a login link, which holds the token. A refusal raises `InputError`; a stack that is busy or does not
    answer, `UndecidedError`.
    """

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self.stack = Stack.find(url, token)

    optimize = _Method(runs.optimize)
    list_runs = _Method(runs.list_runs)
    get_run = _Method(runs.get_run)
    view_run = _Method(runs.view_run)
    download = _Method(runs.download)
    verify = _Method(runs.verify)
    list_verdicts = _Method(runs.list_verdicts)
    list_examples = _Method(runs.list_examples)
    send_message = _Method(messages.send_message)
    get_result = _Method(messages.get_result)
    get_trace = _Method(messages.get_trace)
    cancel = _Method(messages.cancel)
    list_dead_letters = _Method(messages.list_dead_letters)
    replay_dead_letter = _Method(messages.replay_dead_letter)
    discard_dead_letter = _Method(messages.discard_dead_letter)
    list_approvals = _Method(messages.list_approvals)
    decide_approval = _Method(messages.decide_approval)
    status = _Method(fleet.status)
    list_agents = _Method(fleet.list_agents)
    agent_logs = _Method(fleet.agent_logs)
    start_agent = _Method(fleet.start_agent)
    stop_agent = _Method(fleet.stop_agent)
    restart_agent = _Method(fleet.restart_agent)
    list_deployments = _Method(fleet.list_deployments)
    create_deployment = _Method(fleet.create_deployment)
    edit_deployment = _Method(fleet.edit_deployment)
    scale_deployment = _Method(fleet.scale_deployment)
    delete_deployment = _Method(fleet.delete_deployment)
    list_events = _Method(fleet.list_events)

    def wait(self, work: Envelope | Pending | str, *, timeout_s: float | None = None, check: bool = True) -> Envelope:
        """Waits for the result of submitted work, through restarts of the stack. With `check`, an error is raised."""
        started = answered = time.monotonic()
        work = Pending(id=work) if isinstance(work, str) else work
        while isinstance(work, Pending):
            left_s = 10 if timeout_s is None else started + timeout_s - time.monotonic()
            try:
                work, answered = self.get_result(work.id, wait_s=min(max(left_s, 0), 10)), time.monotonic()
            except UndecidedError:
                if time.monotonic() > answered + RETRY_FOR_S:
                    raise
                time.sleep(1)
            if left_s <= 0 and isinstance(work, Pending):
                raise TimeoutError(f"{work.id} has no result after {timeout_s:g} s; the work goes on")
        if check:
            work.raise_if_error()
        return work
