"""A message that a worker has taken, and the slots that bound how many are worked on at once."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from agent_runtime.bus.connection import retry
from agent_runtime.bus.inbox import Letter
from agent_runtime.bus.producer import Producer
from agent_runtime.bus.spans import RedisSink
from agent_runtime.contracts.conversation import LlmUse
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.errors import CancelledError, LeaseLost
from agent_runtime.telemetry.spans import Scope

SUSPECT_DELIVERIES = 3
"""From this delivery on, a message is handled alone, so that it takes no neighbour with it to the dead letters."""
APPROVAL, RUNNER = "an approval", "a runner"


@dataclass(frozen=True, eq=False)
class Wait:
    reason: str
    """What is waited for, as `status` shows it."""
    keys: tuple[str, ...] = ()
    """The wait is over when one of these exists in Redis. A wait that has keys can be parked."""
    deadline: float = math.inf


class Slots:
    """A job holds a slot while it works, and gives it up while it waits for someone else."""

    def __init__(self, count: int, guests: int) -> None:
        self.count, self.guests = count, guests
        self.freed = threading.Event()
        self._holders: set[Job] = set()
        self._changed = threading.Condition()

    def take(self, job: "Job", wait_s: float = 0) -> bool:
        """Returns whether the job may go on. It needs no slot if another of its threads waits, or if it has ended."""

        def needs_one() -> bool:
            return not (job.waits or job.is_over)

        with self._changed:
            may_go_on = self._changed.wait_for(lambda: not needs_one() or self._has_room(job), wait_s)
            if may_go_on and needs_one():
                self._holders.add(job)
            return may_go_on

    def give_up(self, job: "Job") -> None:
        with self._changed:
            self._holders.discard(job)
            self._changed.notify_all()
        self.freed.set()

    def _has_room(self, job: "Job") -> bool:
        others = self._holders - {job}
        if others and any(each.suspect for each in (job, *others)):
            return False
        return len(others) < self.count + (self.guests if job.is_guest else 0)


@dataclass(eq=False)
class Job:
    letter: Letter
    producer: Producer
    slots: Slots
    charge: Callable[[LlmUse], None] = lambda _: None
    state: str = "held"
    started: bool = False
    last_heartbeat: float = field(default_factory=time.monotonic)
    innocent: bool = False
    """Whether it got as far as waiting for someone else, and so is not what killed its earlier workers."""
    is_draining: Callable[[], bool] = lambda: False
    waits: list[Wait] = field(default_factory=list)
    parked_on: tuple[Wait, ...] = ()
    """The worker sets this to have the job stop here, and start again when one of these waits is over."""
    is_over: bool = False
    is_in_a_run: bool = True
    """A job that is not in a run has a trace of its own."""
    afterwards: Callable[[], None] = lambda: None
    is_guest: bool = False

    @property
    def message(self) -> Envelope:
        return self.letter.message

    @property
    def suspect(self) -> bool:
        return self.letter.deliveries >= SUSPECT_DELIVERIES and not self.innocent

    def show_life(self) -> None:
        self.last_heartbeat = time.monotonic()

    def heartbeat(self) -> None:
        """Long work calls this to show that it is not stuck, and learns here that it should stop."""
        self.show_life()
        if self.state == "cancelled":
            raise CancelledError("cancelled")
        if self.state == "lost" or self.parked_on:
            raise LeaseLost

    def waiting(self) -> None:
        self.innocent = True
        self.heartbeat()

    @contextlib.contextmanager
    def waiting_for(self, wait: Wait) -> Iterator[None]:
        """Gives the job's slot to other work meanwhile, and afterwards waits for a free one."""
        self.innocent = True
        self.waits.append(wait)
        self.slots.give_up(self)
        try:
            yield
        finally:
            self.waits.remove(wait)
            self.heartbeat()
            while not self.slots.take(self, 0.2):
                self.heartbeat()

    def traced(self) -> contextlib.AbstractContextManager[Scope]:
        """Has the spans of the block go to the orchestrator, if it has a collector."""
        sink = RedisSink(self.producer.connection)
        return retry(lambda: sink.scope_of(self.message), self.heartbeat).entered()

    def emit(self, event: Envelope) -> None:
        retry(lambda: (self.producer.note if self.is_in_a_run else self.producer.note_step)(event))
        if event.payload_type == "model":
            self.charge(event.read(LlmUse))
