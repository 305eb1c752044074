"""The consume loop of every replica. Heartbeats and lease renewals come from it, so a wedged replica looks dead."""

import contextlib
import logging
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from agent_runtime.bus import keys
from agent_runtime.bus.connection import RETRY_S, BusError, Connection, patiently
from agent_runtime.bus.inbox import LEASE_MS, Inbox, Letter
from agent_runtime.bus.journal import Journal, RecentLog, Spending
from agent_runtime.bus.post import Post
from agent_runtime.bus.presence import Presence
from agent_runtime.contracts.conversation import ModelUse
from agent_runtime.contracts.envelope import Envelope, Failure
from agent_runtime.contracts.messages import Chat, DeadLetter, Heartbeat, Offer
from agent_runtime.errors import CancelledError, FusewrightError, LeaseLost, UndecidedError
from agent_runtime.process import show_life
from agent_runtime.tally import Tally
from agent_runtime.version import VERSION

MOST_DELIVERIES = 5
SUSPECT_DELIVERIES = 3
"""From this delivery on, a message is handled alone, so that it takes no neighbour with it to the dead letters."""
log = logging.getLogger(__name__)


@dataclass(eq=False)
class Job:
    """One message in hand."""

    letter: Letter
    post: Post
    charge: Callable[[ModelUse], None] = lambda _: None
    state: str = "held"
    started: bool = False
    pulsed: float = field(default_factory=time.monotonic)
    innocent: bool = False
    """It got as far as waiting for someone else, so it is not what killed its earlier workers."""
    is_draining: Callable[[], bool] = lambda: False
    approvals: set[str] = field(default_factory=set)
    """Those that it is waiting for."""
    is_in_a_run: bool = True
    """If not, its steps have a trace of their own."""
    afterwards: Callable[[], None] = lambda: None
    """Tidies up, once its result is stored."""
    is_guest: bool = False

    @property
    def message(self) -> Envelope:
        return self.letter.message

    @property
    def suspect(self) -> bool:
        return self.letter.deliveries >= SUSPECT_DELIVERIES and not self.innocent

    def pulse(self) -> None:
        """Long work calls this to show that it is not stuck, and learns here that it should stop."""
        self.pulsed = time.monotonic()
        if self.state == "cancelled":
            raise CancelledError("cancelled")
        if self.state == "lost":
            raise LeaseLost

    def waiting(self) -> None:
        self.innocent = True
        self.pulse()

    def emit(self, event: Envelope) -> None:
        patiently(lambda: (self.post.note if self.is_in_a_run else self.post.note_step)(event))
        if event.payload_type == "model":
            self.charge(event.read(ModelUse))


@dataclass
class Worker:
    connection: Connection
    name: str
    pool: str
    addresses: Sequence[str]
    handle: Callable[[Job], Envelope]
    introduction: str
    """Its answer to `chat`."""
    concurrency: int = 1
    offers: tuple[Offer, ...] = ()
    stall_s: float = 60
    """A job that has not pulsed for this long stops the heartbeat."""
    alone_s: float = 120
    """How long it waits for Redis before it exits."""
    lease_ms: int = LEASE_MS
    on_beat: Callable[[], None] = lambda: None
    converses: bool = False
    """Whether `chat` with some text in it is work for `handle`."""
    recent_log: RecentLog = field(default_factory=RecentLog)
    guests: int = 0
    """Places beyond `concurrency`, for teams that have less than their share of it. One team's long queue would
    otherwise fill every place with messages that are only waiting for a runner."""

    def __post_init__(self) -> None:
        self.identity = f"{self.name}/{secrets.token_hex(4)}"
        """Leases are held under it, since two processes may have one name, as orchestrators do."""
        kinds = {offer.address: offer.machine.kind for offer in self.offers} or None
        self._inbox = Inbox(self.connection, self.identity, self.addresses, self.lease_ms, kinds)
        self._post, self._presence = Post(self.connection), Presence(self.connection)
        self._jobs: list[Job] = []
        self._finished, self._beating = threading.Event(), threading.Lock()
        self._draining = False
        self._tally, self._journal = Tally(), Journal(self.connection)
        self._worked, self._next_beat = time.monotonic(), 0.0

    def drain(self) -> None:
        """Take nothing new, and return from `run` once the work in hand is done. Safe in a signal handler."""
        self._draining = True

    def fall_silent(self) -> None:
        """After this returns, no heartbeat is sent."""
        self._beating.acquire(timeout=2)

    def run(self) -> None:
        reached, ready, cause = time.monotonic(), False, ""
        while self._jobs or not self._draining:
            try:
                if not ready:
                    self._inbox.open()
                    ready, self._next_beat = True, 0
                self._turn()
                if cause:
                    log.info("reached Redis")
                reached, cause = time.monotonic(), ""
            except BusError as error:
                if str(error) != cause:  # It may come back with another password or certificate.
                    log.warning("lost Redis: %s", cause := str(error))
                if time.monotonic() > reached + self.alone_s:
                    raise UndecidedError(f"Redis has not answered for {self.alone_s:g} s: {error}") from None
                ready = False
                show_life()
                time.sleep(RETRY_S)
        with contextlib.suppress(BusError):
            self._inbox.flush()

    def _turn(self) -> None:
        self._finished.clear()
        if time.monotonic() >= self._next_beat:
            self._next_beat = time.monotonic() + self.lease_ms / 5000
            self._upkeep()
        self._start_jobs()
        wait_s = max(self._next_beat - time.monotonic(), 0)
        if room := self._room():
            for letter in self._inbox.take(room, wait_s):
                self._admit(letter)
        else:
            self._inbox.flush()
            self._finished.wait(wait_s if self._jobs else 0)

    def _room(self, beyond: int = 0) -> int:
        closed = self._draining or any(job.suspect for job in tuple(self._jobs))
        return 0 if closed else max(self.concurrency + beyond - len(self._jobs), 0)

    def _admit_guests(self) -> None:
        while self._room(self.guests) and not self._room():
            in_hand = Counter(keys.team_of(job.letter.box) for job in tuple(self._jobs))
            share = max(self.concurrency // max(len(in_hand), 2), 1)
            if not (letters := self._inbox.take_in_turn(1, [team for team, n in in_hand.items() if n >= share])):
                return
            self._admit(letters[0], is_guest=True)

    def _upkeep(self) -> None:
        now, jobs = time.monotonic(), tuple(self._jobs)
        if stuck := [job for job in jobs if job.started and now > job.pulsed + self.stall_s]:
            log.error("stuck on %s for more than %g s", stuck[0].message.id, self.stall_s)
            self.drain()
            return
        heartbeat = Heartbeat(
            at=time.time(),
            activity="executing" if any(not job.approvals for job in jobs) else "waiting",
            approvals=sum(len(job.approvals) for job in jobs),
            idle_s=0 if jobs else now - self._worked,
            handled=self._tally.handled,
            work=self._tally.work(),
            offers=self.offers,
            release=VERSION,
        )
        self.on_beat()
        show_life()
        with self._beating:
            self._presence.beat(self.name, heartbeat)
        if lines := self.recent_log.taken():
            self._journal.write_log(self.name, lines)
        for job in jobs:
            job.state = self._inbox.renew(job.letter, forgive=job.innocent)
        while self._room() and (letter := self._inbox.reclaim()):
            self._admit(letter)
        self._admit_guests()
        self._inbox.is_rung = True  # A ring may have gone to a worker that then died.

    def _admit(self, letter: Letter, is_guest: bool = False) -> None:
        message = letter.message
        if any((job.letter.box, job.letter.entry) == (letter.box, letter.entry) for job in tuple(self._jobs)):
            return
        if letter.deliveries > MOST_DELIVERIES:
            address = keys.address_of(letter.box)
            dead = DeadLetter(message=message, address=address, pool=self.pool, deliveries=MOST_DELIVERIES)
            cause = f"{MOST_DELIVERIES} workers died with {message.id} in hand; see `fusewright dead-letters`"
            self._commit(letter, message.reply("error", Failure.of(FusewrightError(cause))), dead)
        elif (
            message.payload_type == "chat"
            and not message.callers
            and not (self.converses and (str(message.payload.get("message", "")).strip() or "data" in message.payload))
        ):
            self._inbox.commit_soon(letter, message.reply("result", Chat(message=self.introduction)))
            self._count(0, failed=False)
        else:
            self._jobs.append(
                Job(letter, self._post, self._charge, is_draining=lambda: self._draining, is_guest=is_guest)
            )

    def _start_jobs(self) -> None:
        for job in [job for job in self._jobs if not job.started]:
            running = [other for other in tuple(self._jobs) if other.started]
            is_full = len(running) >= self.concurrency + self.guests * job.is_guest
            if running and any(j.suspect for j in (job, *running)):
                return
            if is_full:
                continue
            job.state = self._inbox.renew(job.letter)
            job.started, job.pulsed = True, time.monotonic()
            threading.Thread(target=self._work, args=(job,), daemon=True).start()

    def _work(self, job: Job) -> None:
        try:
            started, reply = time.monotonic(), self._answer(job)
            took_s = time.monotonic() - started
            stands = patiently(
                lambda: self._commit(job.letter, reply, None, took_s), lambda: setattr(job, "pulsed", time.monotonic())
            )
            with contextlib.suppress(BusError):
                job.afterwards()
            outcome = reply.payload.get("message") if reply.payload_type == "error" else "done"
            outcome = outcome if stands or reply.payload_type == "error" else "too late, so its result is discarded"
            log.info("%s %s: %s (%.2f s)", job.message.payload_type, job.message.id, outcome, took_s)
        except LeaseLost:
            log.warning("%s is left to another worker", job.message.id)
        finally:
            self._jobs.remove(job)
            self._finished.set()

    def _answer(self, job: Job) -> Envelope:
        try:
            job.pulse()
            return self.handle(job)
        except FusewrightError as error:
            return job.message.reply("error", Failure.of(error))
        except Exception as error:
            log.exception("failed on %s", job.message.id)
            fault = FusewrightError(f"a fault in {self.name} itself ({type(error).__name__}: {str(error)[:300]})")
            return job.message.reply("error", Failure.of(fault))

    def _commit(self, letter: Letter, reply: Envelope, dead: DeadLetter | None = None, took_s: float = 0) -> bool:
        stands = self._inbox.commit(letter, reply, dead, took_s)
        self._count(took_s, reply.payload_type == "error")
        return stands

    def _count(self, took_s: float, failed: bool) -> None:
        self._tally.count(took_s, failed)
        self._worked = time.monotonic()

    def _charge(self, use: ModelUse) -> None:
        self._tally.charge(use)
        patiently(lambda: self._journal.charge(self.pool, Spending.of(use)))
