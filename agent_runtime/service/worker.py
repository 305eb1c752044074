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
from agent_runtime.bus.connection import RETRY_S, BusError, Connection, retry
from agent_runtime.bus.inbox import LEASE_MS, MOST_DELIVERIES, Inbox, Letter
from agent_runtime.bus.journal import Journal, RecentLog, Spending
from agent_runtime.bus.presence import Presence
from agent_runtime.bus.producer import Producer
from agent_runtime.contracts.conversation import LlmUse
from agent_runtime.contracts.envelope import Envelope, Failure
from agent_runtime.contracts.messages import Chat, DeadLetter, Heartbeat, Offer
from agent_runtime.errors import FusewrightError, LeaseLost, UndecidedError
from agent_runtime.process import show_life
from agent_runtime.service.job import APPROVAL, Job, Slots
from agent_runtime.service.tally import Tally
from agent_runtime.version import VERSION

MOST_WAITING_BYTES = 16_000_000
"""The size of all the messages that wait in one replica's memory."""
log = logging.getLogger(__name__)


@dataclass
class Worker:
    connection: Connection
    name: str
    pool: str
    addresses: Sequence[str]
    handle: Callable[[Job], Envelope]
    introduction: str
    concurrency: int = 1
    """How many messages it works on at once. One that waits for a runner, a teammate or a person does not count."""
    offers: tuple[Offer, ...] = ()
    stall_s: float = 60
    """If a job shows no life for this long, the worker stops its heartbeat."""
    alone_s: float = 120
    """How long it waits for Redis before it exits."""
    lease_ms: int = LEASE_MS
    on_beat: Callable[[], None] = lambda: None
    converses: bool = False
    """Whether `chat` with some text in it is work for `handle`."""
    recent_log: RecentLog = field(default_factory=RecentLog)
    most_waiting: int = 0
    """How many waiting messages it keeps in memory. Further waits for a teammate or a person are parked in Redis."""
    guests: int = 0
    """Extra room beyond those two limits, for tenants that have less than their share.

    Without it, one tenant's long queue would keep the others out until one of its messages ended.
    """

    def __post_init__(self) -> None:
        self.identity = f"{self.name}/{secrets.token_hex(4)}"
        """The name under which it holds leases, since two processes may share `name`, as orchestrators do."""
        kinds = {offer.address: offer.machine.kind for offer in self.offers} or None
        self._inbox = Inbox(self.connection, self.identity, self.addresses, self.lease_ms, kinds)
        self._producer, self._presence = Producer(self.connection), Presence(self.connection)
        self._jobs: list[Job] = []
        self._slots, self._beating = Slots(self.concurrency, self.guests), threading.Lock()
        self._draining = self._looks_back = False
        self._tally, self._journal = Tally(), Journal(self.connection)
        self._worked, self._next_beat = time.monotonic(), 0.0

    def drain(self) -> None:
        """Takes nothing new, so that `run` returns once the current work is done. It is safe in a signal handler."""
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
        self._slots.freed.clear()
        if time.monotonic() >= self._next_beat:
            self._next_beat = time.monotonic() + self.lease_ms / 5000
            self._upkeep()
        self._start_jobs()
        self._park_excess()
        wait_s = max(self._next_beat - time.monotonic(), 0)
        if room := self._room():
            for letter in self._earlier_work(room) or self._inbox.take(room, wait_s):
                self._admit(letter)
        else:
            self._inbox.flush()
            self._slots.freed.wait(wait_s if self._jobs else 0)

    def _earlier_work(self, room: int) -> list[Letter]:
        """Returns a dead worker's messages or parked ones, which go before new mail. It looks once in each beat."""
        if not self._looks_back:
            return []
        stale = self._inbox.reclaim()
        letters = [stale] if stale else self._inbox.wake(room) if self.most_waiting else []
        self._looks_back = bool(letters)
        return letters

    def _room(self, beyond: int = 0) -> int:
        jobs = tuple(self._jobs)
        if self._draining or any(job.suspect or not (job.started or beyond) for job in jobs):
            return 0
        waiting = [job for job in jobs if job.waits]
        most_waiting = 0 if _are_too_large(waiting) and not beyond else self.most_waiting
        return max(self.concurrency + beyond + min(len(waiting), most_waiting) - len(jobs), 0)

    def _park_excess(self) -> None:
        """Parks the waits that exceed the limits. A wait for a runner always ends, and is never parked."""
        waiting = [job for job in tuple(self._jobs) if job.waits and not job.parked_on]
        for job in waiting[::-1]:
            if len(waiting) <= self.most_waiting and not _are_too_large(waiting):
                return
            if (waits := tuple(job.waits)) and all(wait.keys for wait in waits):
                job.parked_on = waits
                waiting.remove(job)

    def _admit_guests(self) -> None:
        while self._room(self.guests) and not self._room():
            in_hand = Counter(keys.tenant_of(job.letter.box) for job in tuple(self._jobs))
            share = max(self.concurrency // max(len(in_hand), 2), 1)
            if not (letters := self._inbox.take_in_turn(1, [tenant for tenant, n in in_hand.items() if n >= share])):
                return
            self._admit(letters[0], is_guest=True)

    def _upkeep(self) -> None:
        now, jobs = time.monotonic(), tuple(self._jobs)
        if stuck := [job for job in jobs if job.started and now > job.last_heartbeat + self.stall_s]:
            log.error("stuck on %s for more than %g s", stuck[0].message.id, self.stall_s)
            self.drain()
            return
        waits = [wait for job in jobs for wait in tuple(job.waits)]
        heartbeat = Heartbeat(
            at=time.time(),
            activity="executing" if any(not job.waits for job in jobs) else "waiting",
            approvals=sum(wait.reason == APPROVAL for wait in waits),
            waiting_for=Counter(wait.reason for wait in waits),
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
        self._renew(jobs)
        self._admit_guests()
        self._looks_back = True
        self._inbox.is_rung = True  # A ring may have gone to a worker that then died.

    def _renew(self, jobs: Sequence[Job]) -> None:
        for job, state in zip(jobs, self._inbox.renew({job.letter: job.innocent for job in jobs}), strict=True):
            job.state = state

    def _admit(self, letter: Letter, is_guest: bool = False) -> None:
        message = letter.message
        in_hand = [(job.letter.box, job.letter.entry) for job in tuple(self._jobs) if not job.parked_on]
        if (letter.box, letter.entry) in in_hand:
            return
        if letter.deliveries > MOST_DELIVERIES:
            address = keys.address_of(letter.box)
            deaths = self._inbox.deaths(letter)
            dead = DeadLetter(
                message=message, address=address, pool=self.pool, deliveries=MOST_DELIVERIES, deaths=deaths
            )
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
            job = Job(letter, self._producer, self._slots, self._charge, is_guest=is_guest)
            job.is_draining = lambda: self._draining
            self._jobs.append(job)

    def _start_jobs(self) -> None:
        new = [job for job in tuple(self._jobs) if not job.started]
        is_held_up = any(job.suspect for job in new)  # The others must not keep a suspect from its turn alone.
        if not (ready := [job for job in new if job.suspect == is_held_up and self._slots.take(job)]):
            return
        self._renew(ready)
        for job in ready:
            job.show_life()
            with contextlib.suppress(RuntimeError):  # At the limit on threads, it starts when another job has ended.
                threading.Thread(target=self._work, args=(job,), daemon=True).start()
                job.started = True

    def _work(self, job: Job) -> None:
        try:
            started, reply = time.monotonic(), self._answer(job)
            took_s = time.monotonic() - started
            stands = retry(lambda: self._commit(job.letter, reply, None, took_s), job.show_life)
            with contextlib.suppress(BusError):
                job.afterwards()
            outcome = reply.payload.get("message") if reply.payload_type == "error" else "done"
            outcome = outcome if stands or reply.payload_type == "error" else "too late, so its result is discarded"
            log.info("%s %s: %s (%.2f s)", job.message.payload_type, job.message.id, outcome, took_s)
        except LeaseLost:
            self._let_go(job)
        finally:
            job.is_over = True
            self._jobs.remove(job)
            self._slots.give_up(job)

    def _let_go(self, job: Job) -> None:
        if not job.parked_on:
            log.warning("%s is left to another worker", job.message.id)
            return
        awaited = [key for wait in job.parked_on for key in wait.keys]
        with contextlib.suppress(BusError):  # Its lease runs out instead, and it is delivered again.
            self._inbox.park(job.letter, awaited, min(wait.deadline for wait in job.parked_on))
            log.info("%s is parked while it waits for %s", job.message.id, job.parked_on[0].reason)

    def _answer(self, job: Job) -> Envelope:
        try:
            job.heartbeat()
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

    def _charge(self, use: LlmUse) -> None:
        self._tally.charge(use)
        retry(lambda: self._journal.charge(self.pool, Spending.of(use)))


def _are_too_large(jobs: Sequence[Job]) -> bool:
    return sum(job.letter.size_bytes for job in jobs) > MOST_WAITING_BYTES
