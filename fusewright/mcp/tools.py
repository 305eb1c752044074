"""Which tools there are, who may call them, and where a call goes: to a stack if there is one, else to this process."""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from agent_runtime.analysis.agents.analysts import ANALYSTS
from agent_runtime.analysis.contracts import Inquiry
from agent_runtime.builtin import AGENTS
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.errors import CancelledError, InputError, NotFoundError, UndecidedError
from agent_runtime.process import CALLERS_META, callers_of_this_process
from fusewright.analysts import answer as analysed
from fusewright.client import Client
from fusewright.local_operations import Local
from fusewright.transport import named_stack
from orchestrator.api.intake import starts_a_run
from orchestrator.api.operations import OPERATIONS
from orchestrator.api.operations.base import KEY, WAIT, Access, Operation, Pending
from orchestrator.api.operations.messages import decide_approval, get_result, send_message
from orchestrator.api.operations.runs import optimize, verify
from orchestrator.settings import ClientSettings

DEEPEST = 4
Progress = Callable[[str], None]
"""A callback for a line of progress, which may be empty. It raises when the client has given the call up."""
_FLAGS = {"run": "--allow-run", "write": "--allow-write"}
_TO_THE_END = "With a stack, seconds to wait before giving back the id. Leave it out to wait for the result."


@dataclass(frozen=True)
class Offered:
    name: str
    description: str
    access: Access
    schema: dict[str, Any]
    gives: dict[str, Any] | None = None


def every_tool() -> Iterator[Offered]:
    for operation in OPERATIONS.values():
        schema = operation.takes.model_json_schema()
        if WAIT in operation.parameters and operation is not get_result:
            schema["properties"][WAIT] = {"type": "number", "minimum": 0, "maximum": 60, "description": _TO_THE_END}
        yield Offered(operation.name, operation.summary, operation.access, schema)
    for agent in AGENTS.values():
        fields = ", ".join(agent.takes.model_json_schema()["required"])
        properties = {
            "message": {"type": "string", "description": "Words, which its model answers."},
            "request": {"type": "object", "description": f"Or a `{agent.accepts}` payload, which needs {fields}."},
        }
        schema = {"type": "object", "properties": properties, "additionalProperties": False}
        description = f"Ask the {agent.name} alone. {agent.card.description}"
        yield Offered(agent.name.replace("-", "_"), description, "run", schema)
    for name, analyst in ANALYSTS.items():
        description = f"{analyst.agent.card.description} It takes the files' contents, and runs nothing."
        yield Offered(name, description, "read", Inquiry.model_json_schema(), analyst.gives.model_json_schema())


class Toolset:
    def __init__(self, allowed: Collection[str], url: str | None = None, is_local: bool = False) -> None:
        self._known = {tool.name: tool for tool in every_tool()}
        self.offered = [tool for tool in self._known.values() if tool.access in allowed]
        self._url, self._is_local, self._local = url, is_local, Local()

    def close(self) -> None:
        self._local.close()

    def call(self, name: str, arguments: dict[str, Any], callers: Any, progress: Progress) -> dict[str, Any]:
        if not (tool := self._known.get(name)):
            raise NotFoundError(f"there is no tool {name[:100]}")
        if tool not in self.offered:
            raise InputError(f"{name} is off; start `fusewright mcp` with {_FLAGS[tool.access]}")
        if name in ANALYSTS:
            return self._analyse(name, arguments, progress)
        operation, arguments = (OPERATIONS[name], arguments) if name in OPERATIONS else _as_message(name, arguments)
        if arguments.get("payload_type") == "cancel" and self._known["cancel"] not in self.offered:
            raise InputError(f"cancelling is off; start `fusewright mcp` with {_FLAGS['write']}")
        client = self._stack()
        if tool.access == "run":
            _refuse_recursion(operation, arguments, callers, client)
        if not client:
            return self._local.call(operation, arguments, progress)
        follows = WAIT in operation.parameters and operation is not get_result and arguments.get(WAIT) is None
        may_retry = bool(arguments.get(KEY) or arguments.get("id"))
        answer: dict[str, Any] = client.stack.call(operation, arguments | ({WAIT: 0} if follows else {}))
        return _followed(client, answer["id"], progress, may_retry) if follows and "payload" not in answer else answer

    def _analyse(self, name: str, arguments: dict[str, Any], progress: Progress) -> dict[str, Any]:
        """An analyst always runs in this process, since it needs nothing of a stack."""
        given = {key: value for key, value in arguments.items() if value is not None}
        if given.get("explain") and self._known[optimize.name] not in self.offered:
            raise InputError(f"`explain` spends on a model; start `fusewright mcp` with {_FLAGS['run']}")
        return dict(analysed(ANALYSTS[name], given, lambda: progress("")).model_dump(mode="json"))

    def _stack(self) -> Client | None:
        """Returns the stack to use, if any. A named one must answer; one that only left its link may have died."""
        if self._is_local or not named_stack(self._url):
            return None
        client = Client(self._url)
        return client if self._url or ClientSettings.read().url or client.stack.is_listening() else None


def _as_message(name: str, arguments: dict[str, Any]) -> tuple[Operation[Any], dict[str, Any]]:
    agent = AGENTS[name.replace("_", "-")]
    given = {key: value for key, value in arguments.items() if value is not None}
    if list(given) not in (["message"], ["request"]):
        raise InputError(f"{name} takes either `message` or `request`")
    content = given if "message" in given else {"payload_type": agent.accepts, "payload": given["request"]}
    return send_message, {"name": agent.name, "sender": "mcp", **content}


def _refuse_recursion(
    operation: Operation[Any], arguments: dict[str, Any], claimed: Any, client: Client | None
) -> None:
    """The agents that this call comes through are those that started this server, and any that the call names."""
    if not isinstance(claimed, list | tuple):
        raise InputError(f"`{CALLERS_META}` is a list of agents' names, not {json.dumps(claimed)[:100]}")
    if not (callers := [*callers_of_this_process(), *map(str, claimed)]):
        return
    if operation is decide_approval:
        raise InputError(f"refused: this call comes from {callers[-1]}, and approvals are for people to give")
    kinds = {name.replace("-", "_"): name for name in AGENTS}
    kinds |= {agent.id: agent.type for agent in client.list_agents().items if agent.team} if client else {}
    reached = {"verifier"} if operation is verify else set(AGENTS)
    if operation is send_message and not starts_a_run(arguments):
        reached = {kinds.get(name := str(arguments.get("name")), name)}
    if again := [caller for caller in callers if kinds.get(caller, caller) in reached]:
        raise InputError(f"refused: this call comes from {again[0]}, and would come back to it")
    if len(callers) >= DEEPEST:
        raise InputError(f"refused: this call has come through {len(callers)} agents, which is the limit")


def _followed(client: Client, message_id: str, progress: Progress, may_retry: bool) -> dict[str, Any]:
    """Waits for the result. If the MCP client gives up, the work is cancelled, unless it has an idempotency key."""
    work: Envelope | Pending = Pending(id=message_id)
    told = ""
    try:
        progress(f"accepted as {message_id}")
        while isinstance(work, Pending):
            with contextlib.suppress(TimeoutError):
                work = client.wait(work, timeout_s=0.5, check=False)
            with contextlib.suppress(UndecidedError):
                doing = next((run.detail for run in client.list_runs(limit=200).items if run.id == message_id), told)
                progress("" if doing == told else (told := doing))
    except CancelledError:
        if not may_retry:
            client.cancel(message_id)
        raise
    return work.model_dump(mode="json")
