"""One's own agents in this process: `Agent`, and the `Registry` that makes a team of them."""

import asyncio
import builtins
import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from agent_runtime.contracts.asking import Approval, Ask, Result
from agent_runtime.contracts.base import explain
from agent_runtime.contracts.card import Effect
from agent_runtime.contracts.envelope import Envelope, new_id
from agent_runtime.core.cards import nearest
from agent_runtime.core.ranking import terms
from agent_runtime.core.waiting import LOOP_THREAD, aside, waited
from agent_runtime.custom.definition import Definition
from agent_runtime.custom.folder import listed
from agent_runtime.custom.loading import load, named
from agent_runtime.errors import CancelledError, ConflictError, InputError, NotFoundError
from agent_runtime.tools.functions import as_json
from fusewright.local_team import Home, LocalTeam

Messages = Sequence[Mapping[str, Any]]


class Agent(Definition):
    """An agent: a card's fields, and optionally tools, a handler and an LLM of your own."""

    _registry: "Registry | None" = None

    def run(
        self,
        message: str | Messages = "",
        *,
        data: Any = None,
        session: str | None = None,
        history: list[dict[str, Any]] | None = None,
        approver: Callable[[Approval], Any] | None = None,
        on_event: Callable[[Envelope], None] | None = None,
        id: str | None = None,
    ) -> Result:
        """Answers here and now. Raises `FusewrightError` if it cannot.

        `message` is text, or a list of `role` and `content` that ends with the user's. `history` is such a list, read
        in place of the session's transcript and then added to. `on_event` gets each node of the trace. With Redis,
        running an `id` again repeats none of its finished steps.
        """
        if threading.current_thread().name == LOOP_THREAD:
            raise InputError("`run` would block the loop that handlers run on; use `await agent.arun(...)`")
        with self._working(_asked(message, data, session, history), history, approver, on_event, id) as work:
            return waited(work, lambda: None)

    async def arun(
        self,
        message: str | Messages = "",
        *,
        data: Any = None,
        session: str | None = None,
        history: list[dict[str, Any]] | None = None,
        approver: Callable[[Approval], Any] | None = None,
        on_event: Callable[[Envelope], None] | None = None,
        id: str | None = None,
    ) -> Result:
        """Like `run`, but the handler and async tools run on the caller's loop, and cancelling stops the work."""
        asked, loop = _asked(message, data, session, history), asyncio.get_running_loop()
        with self._working(asked, history, approver, on_event, id, loop) as work:
            return await asyncio.wrap_future(work)

    @contextlib.contextmanager
    def _working(
        self,
        asked: Ask,
        history: list[dict[str, Any]] | None,
        approver: Callable[[Approval], Any] | None,
        on_event: Callable[[Envelope], None] | None,
        given_id: str | None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> "Iterator[Future[Result]]":
        """Answers on another thread, which is cancelled when the block ends."""
        stop, own_id = threading.Event(), given_id or new_id()
        payload = asked.model_dump(mode="json")
        request = Envelope(
            id=own_id, trace_id=own_id, sender="user", recipient=self.name, payload_type="chat", payload=payload
        )
        registry = self._registry = self._registry or Registry()
        team = LocalTeam(
            registry._home, registry._agents | {self.name: self}, approver, on_event or (lambda _: None), loop
        )

        def heartbeat() -> None:
            if stop.is_set():
                raise CancelledError("cancelled")

        def work() -> Result:
            reply = team.answer(request, heartbeat)
            reply.raise_if_error()
            result = reply.read(Result)
            if history is not None:
                history.extend(
                    [{"role": "user", "content": asked.message}, {"role": "assistant", "content": result.message}]
                )
            return result

        try:
            yield aside(work)
        finally:
            stop.set()


def _asked(message: str | Messages, data: Any, session: str | None, history: Messages | None) -> Ask:
    if not isinstance(message, str):
        last = message[-1] if isinstance(message, list | tuple) and message else None
        if not (isinstance(last, Mapping) and last.get("role") == "user"):
            raise InputError("a message is text, or a list of `role` and `content` that ends with the user's")
        message, history = last.get("content", ""), [*(history or ()), *message[:-1]]
    try:
        return Ask.model_validate({"message": message, "data": as_json(data), "session": session, "history": history})
    except ValidationError as error:
        raise InputError(explain(error)) from None


class Registry:
    """A team in this process. Its agents can delegate to each other and to the built-in four, and share a memory.

    `folder` is loaded at once. With `redis_url`, memory and journals are kept there and outlive the process, and a
    stack on that Redis is asked for any approval that no `approver` answers.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        team: str = "kernels",
        redis_url: str | None = None,
        approver: Callable[[Approval], Any] | None = None,
    ) -> None:
        self._home, self._agents = Home(team, redis_url, approver), dict[str, Agent]()
        if folder is not None:
            self.load(folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for agent in self._agents.values():
            agent.close()

    def __getitem__(self, name: str) -> Agent:
        if name not in self._agents:
            hint = nearest(name, self._agents) or f"; there are: {', '.join(self._agents) or 'none'}"
            raise NotFoundError(f"there is no agent {name[:100]}{hint}")
        return self._agents[name]

    def __contains__(self, name: object) -> bool:
        return name in self._agents

    def create(self, name: str, description: str = "", **options: Any) -> Agent:
        """Makes an `Agent` from these arguments, and registers it."""
        return self.register(Agent(name, description, **options))

    def register(self, agent: Agent, *, replace: bool = False) -> Agent:
        if (earlier := self._agents.get(agent.name, agent)) is not agent:
            if not replace:
                raise ConflictError(f"there is already an agent {earlier.name}; unregister it, or pass replace=True")
            self.unregister(agent.name)
        self._agents[agent.name], agent._registry = agent, self
        return agent

    def unregister(self, name: str) -> Agent:
        (agent := self[name]).close()
        del self._agents[name]
        agent._registry = None
        return agent

    def load(self, path: str | os.PathLike[str]) -> builtins.list[Agent]:
        """Loads a card, a Python file or a folder, replacing agents of those names. One fault loads none."""
        if not (given := Path(path).expanduser()).exists():
            raise InputError(f"there is no file or folder {given}")
        if given.is_dir():
            if (listing := listed(given)).faults:
                raise InputError("\n".join(listing.faults.values()))
            loaded = {file: load(given / file, Agent) for file in dict.fromkeys(listing.files.values())}
            found = {name: named(loaded[file], name, given / file) for name, file in listing.files.items()}
            self._home.guarded.add(given.absolute())
        else:
            found = load(given, Agent)
        return [self.register(agent, replace=True) for agent in found.values()]

    def list(self, scope: Effect | None = None, *, capability: str | None = None) -> builtins.list[Agent]:
        """Returns the agents in order of name: all of them, or those with that scope or capability."""
        if scope not in (None, "read", "write", "external"):
            raise InputError(f"scope: {scope!r} is not one of read, write, external")
        return [
            agent
            for _, agent in sorted(self._agents.items())
            if scope is None or scope in agent.card.scopes
            if capability is None or terms(capability) in map(terms, agent.card.capabilities)
        ]
