"""The state of one agent at work on one message."""

import contextlib
import functools
import inspect
import threading
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar, cast

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.card import Card
from agent_runtime.contracts.envelope import Caller, Envelope, new_id
from agent_runtime.contracts.problem import sha256
from agent_runtime.core.dependencies import Dependencies, HeartbeatCallback
from agent_runtime.llm.settings import LlmSettings
from agent_runtime.telemetry.spans import Scope

Method = TypeVar("Method", bound=Callable[..., Coroutine[Any, Any, Any]])


class Clock:
    """Measures working time. It stands still while the agent waits for a person or another agent."""

    def __init__(self) -> None:
        self._lock, self._pauses = threading.Lock(), 0
        self._banked_s, self._since = 0.0, time.monotonic()

    @property
    def spent_s(self) -> float:
        with self._lock:
            return self._banked_s + (0 if self._pauses else time.monotonic() - self._since)

    def reach(self, seconds: float) -> None:
        """Moves the clock forward to `seconds`, so that delegates who worked side by side are not added up."""
        behind_s = max(seconds - self.spent_s, 0)
        with self._lock:
            self._banked_s += behind_s

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            now = time.monotonic()
            self._banked_s += 0 if self._pauses else now - self._since
            self._pauses, self._since = self._pauses + change, now


@dataclass
class Progress:
    """What all the threads that work on one message share."""

    calls: int = 0
    steps: Counter[str] = field(default_factory=Counter)
    sources: list[str] = field(default_factory=list)
    clock: Clock = field(default_factory=Clock)
    lock: threading.Lock = field(default_factory=threading.Lock)


class ToolSource(Protocol):
    def tools(self, context: "Context") -> Mapping[str, Any]:
        """Returns each of the agent's `Tool`s by its name."""


@dataclass(frozen=True)
class Context:
    card: Card
    message: Envelope
    toolbox: Mapping[str, Callable[[Any], Contract]]
    emit: Callable[[Envelope], None]
    llms: LlmSettings | None = None
    heartbeat: HeartbeatCallback = lambda: None
    dependencies: Dependencies = field(default_factory=Dependencies)
    toolkit: ToolSource | None = None
    """Only a custom agent has one."""
    progress: Progress = field(default_factory=Progress)
    node: str = ""
    """The step that this work is part of, if it is not the message itself."""
    scope: Scope = field(default_factory=Scope)
    """The OpenTelemetry span that this work is part of."""

    @property
    def place(self) -> str:
        return self.node or self.message.id

    def step(self, kind: str, content: str) -> str:
        """Returns an id that is the same on every delivery of the message, in whatever order other steps are taken."""
        digest = sha256(f"{self.place}\n{kind}\n{content}")
        with self.progress.lock:
            self.progress.steps[digest] += 1
            return f"{kind}-{sha256(f'{digest} {self.progress.steps[digest]}')[:24]}"

    def under(self, node: str) -> "Context":
        return replace(self, node=node)

    def unless(self, stop: Callable[[], BaseException | None]) -> "Context":
        """Returns a context whose heartbeat raises what `stop` returns."""

        def heartbeat() -> None:
            self.heartbeat()
            if error := stop():
                raise error

        return replace(self, heartbeat=heartbeat)

    def note(self, kind: str, payload: Contract, node: str | None = None) -> None:
        place: dict[str, object] = {"parent_id": self.place, "id": node or new_id()}
        if self.node:  # Its parent is recorded only when that ends, so it names the message too.
            place["callers"] = (Caller(agent=self.card.name, id=self.message.id, depth=self.card.limits.depth),)
        self.emit(self.message.reply(kind, payload).model_copy(update=place))


class Facade:
    """The base of the context that users' code sees."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._begun: list[Any] = []

    def _check_awaited(self) -> None:
        """Python only warns of a forgotten `await`, and the work would be lost."""
        idle = [call for call in self._begun if inspect.getcoroutinestate(call) == inspect.CORO_CREATED]
        for call in idle:
            call.close()
        if idle:
            raise TypeError(f"`context.{idle[0].__name__}` was not awaited; use `await`, in an `async def`")


def must_be_awaited(method: Method) -> Method:
    @functools.wraps(method)
    def begin(self: Facade, /, *arguments: Any, **named: Any) -> Any:
        self._begun.append(call := method(self, *arguments, **named))
        return call

    return cast(Method, begin)
