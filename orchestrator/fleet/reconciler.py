"""Level-triggered: each pass compares what is wanted with what the backend finds, and takes one step per replica."""

import contextlib
import hashlib
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from agent_runtime.bus.connection import BusError
from agent_runtime.bus.journal import LogLine
from agent_runtime.text import indented, one_line
from orchestrator.fleet.autoscale import Autoscaler
from orchestrator.fleet.backends.base import Backend, BackendError, Found, KeepsOutput
from orchestrator.fleet.store import FleetStore, Notes, Wanted

STARTUP_S = 90
"""How long a new replica may take to send its first heartbeat."""
SILENCE_S = 4
"""The grace after a heartbeat has expired. It counts only while Redis answers, since an outage expires them all."""
DRAIN_S = 300
QUICK_DEATH_S = 10
"""A death this soon after the first heartbeat counts towards a crash loop."""
FREE_RESTARTS = 3
LONGEST_BACKOFF_S = 60
LONGEST_OUTPUT = 8000
GONE: dict[str, Any] = {"present": False, "draining_since": None}
"""The change to the notes of a replica that no longer exists."""
log = logging.getLogger(__name__)


class Reconciler:
    def __init__(
        self,
        store: FleetStore,
        backend: Backend,
        clock: Callable[[], float] = time.time,
        may_act: Callable[[], None] = lambda: None,
    ) -> None:
        """`may_act` is asked before each replica's step, and ends the pass by raising."""
        self.store, self.backend, self.clock, self.may_act = store, backend, clock, may_act
        self.presence, self.autoscaler = store.presence, Autoscaler(store)
        self.silent_since: dict[str, float] = {}

    def reconcile(self) -> None:
        self.autoscaler.adjust(self.store.wanted(), self.clock())
        wanted, found, notes = self.store.wanted(), self.backend.list(), self.store.notes()
        addresses, beating = self.store.addresses(), set(self.presence.heartbeats(list(found)))
        for name in sorted({*wanted, *found, *notes, *addresses}):
            self.may_act()
            want, have, before = wanted.get(name), found.get(name), notes.get(name, Notes())
            if want and addresses.get(name) != want.deployment.type:
                self.store.register(want.deployment, [name])
            if not want and not have:
                if name in addresses:
                    self.store.producer.retire(name, addresses[name])
                self.store.forget(name)
                continue
            try:
                if have is None:
                    assert want
                    changes = self._absent(want, before)
                elif self.backend.supervises:
                    settled = {name for name in beating if found[name].is_settled}
                    may_roll = name not in beating or not want or _siblings_are_up(want, wanted, settled, notes)
                    changes = self._supervised(want, have, before, name in beating, may_roll)
                    if "revision" in changes:
                        found[name] = replace(have, is_settled=False)
                elif not have.running:
                    changes = self._ended(want, have, before)
                else:
                    may_roll = not want or _siblings_are_up(want, wanted, beating, notes)
                    changes = self._alive(want, have, before, name in beating, may_roll)
            except BackendError as error:
                changes = self._failure(name, before, str(error)) | {"present": have is not None}
            if (after := before.model_copy(update=changes)) != before:
                self.store.note(name, after)
                notes[name] = after

    def revision(self, want: Wanted) -> str:
        """Returns a hash of all that a replica must be replaced for. The number of its siblings is not part of it."""
        spec = want.deployment.model_dump_json(exclude={"replicas"}, exclude_defaults=True)
        text = f"{spec} {want.generation} {self.backend.fingerprint(want.deployment)}"
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def _absent(self, want: Wanted, notes: Notes) -> dict[str, Any]:
        if want.stopped:
            return GONE | {"quick_deaths": 0, "not_before": 0}
        if notes.present and notes.draining_since is None:
            return self._death(want.name, notes, "it was removed by someone else")
        revision = self.revision(want)
        # A changed spec may be the cure, so it does not wait out the back-off.
        if self.clock() < notes.not_before and revision == notes.revision:
            return {}
        self.presence.leave(want.name)
        self.silent_since.pop(want.name, None)
        fresh = {"launched": self.clock(), "first_beat": None, "draining_since": None, "revision": revision}
        try:
            self.backend.launch(want.name, want.deployment, revision)
        except BackendError as error:
            return fresh | self._failure(want.name, notes.model_copy(update=fresh), f"it could not be started: {error}")
        self._tell(want.name, logging.INFO, "started")
        return fresh | {"present": True, "not_before": 0}

    def _ended(self, want: Wanted | None, have: Found, notes: Notes) -> dict[str, Any]:
        expected = not want or want.stopped or notes.draining_since is not None
        cause = self.backend.explain(have)
        if not expected:
            self._keep_output(have)
            self._remove(have)
            return self._death(have.name, notes, cause)
        if not cause.startswith(("it exited with status 0", "it ended")):
            self._keep_output(have)
            self._note_exit(have.name, f"{cause}, while draining")
        self._remove(have)
        return GONE

    def _alive(self, want: Wanted | None, have: Found, notes: Notes, beating: bool, may_roll: bool) -> dict[str, Any]:
        now = self.clock()
        # With no notes it is being adopted, and gets the time that a new one would.
        changes: dict[str, Any] = {} if notes.present else {"present": True, "launched": now, "first_beat": None}
        notes = notes.model_copy(update=changes)
        if beating:
            self.silent_since.pop(have.name, None)
            changes["first_beat"] = notes.first_beat or now
        elif now > self.silent_since.setdefault(have.name, now) + (SILENCE_S if notes.first_beat else STARTUP_S):
            self._keep_output(have)
            self._remove(have)
            cause = "its heartbeat stopped" if notes.first_beat else f"no heartbeat within {STARTUP_S} s of starting"
            return self._death(have.name, notes, f"{cause}, so the reconciler killed it")
        if notes.draining_since is not None:
            if now > notes.draining_since + DRAIN_S:
                self._remove(have)
                cause = f"still busy after {DRAIN_S} s of draining, so the reconciler killed it"
                self._note_exit(have.name, cause)
                return GONE | {"last_error": cause}
        elif not want or want.stopped or (have.revision != self.revision(want) and (may_roll or not beating)):
            self._tell(have.name, logging.INFO, "draining")
            changes["draining_since"] = now
        else:
            return changes
        self.backend.drain(have)  # Repeated, since a process that is only just starting can miss it.
        return changes

    def _supervised(
        self, want: Wanted | None, have: Found, notes: Notes, beating: bool, may_roll: bool
    ) -> dict[str, Any]:
        """The backend deals with death and silence: a pod may wait for a GPU for hours. They are only reported."""
        now = self.clock()
        if not want or want.stopped:
            if not beating or now > (notes.draining_since or now) + DRAIN_S:
                if beating:
                    self._note_exit(have.name, f"still busy after {DRAIN_S} s of draining, so it was removed")
                self._remove(have)
                return GONE
            if have.running:
                self._tell(have.name, logging.INFO, "draining")
                self.backend.drain(have)
            return {"draining_since": notes.draining_since or now}
        revision = self.revision(want)
        if not have.running or (have.revision != revision and may_roll):
            if now < notes.not_before:
                return {}
            self.backend.launch(want.name, want.deployment, revision)
            self._tell(want.name, logging.INFO, "rolling")
            fresh = {"launched": now, "first_beat": None, "draining_since": None, "quick_deaths": 0, "not_before": 0}
            return fresh | {"present": True, "revision": revision}
        if have.trouble and have.trouble != notes.last_error:
            self._tell(have.name, logging.WARNING, have.trouble)
        if have.restarts > notes.restarts:
            self._note_exit(have.name, have.trouble or "it exited or failed its liveness probe, and was restarted")
        return {
            "present": True,
            "first_beat": notes.first_beat or (now if beating and have.is_settled else None),
            "restarts": have.restarts,
            "quick_deaths": int(bool(have.trouble) and not beating),
            "last_error": have.trouble or notes.last_error,
        }

    def _tell(self, name: str, level: int, text: str) -> None:
        log.log(level, "%s: %s", name, text)
        line = LogLine(level=logging.getLevelName(level).lower(), text=f"reconciler: {one_line(text)}")
        with contextlib.suppress(BusError):  # What was just done must still reach the notes.
            self.store.journal.write_log(name, [line])
            self.store.journal.event("fleet", name, text)

    def _keep_output(self, have: Found) -> None:
        """Copies the replica's last output to its log in Redis, since a container's own log goes with it."""
        with contextlib.suppress(BusError, BackendError):
            if isinstance(self.backend, KeepsOutput) and (output := self.backend.output(have)):
                text = indented(f"reconciler: its last output was\n{output[-LONGEST_OUTPUT:]}")
                self.store.journal.write_log(have.name, [LogLine(level="warning", text=text)])

    def _note_exit(self, name: str, cause: str) -> None:
        with contextlib.suppress(BusError):
            self.store.journal.note_exit(name, cause)

    def _death(self, name: str, notes: Notes, cause: str) -> dict[str, Any]:
        self._note_exit(name, cause)
        return self._failure(name, notes, cause)

    def _remove(self, have: Found) -> None:
        self.backend.remove(have)
        self.presence.leave(have.name)

    def _failure(self, name: str, notes: Notes, cause: str) -> dict[str, Any]:
        now = self.clock()
        quick = notes.quick_deaths + 1 if now < (notes.first_beat or now) + QUICK_DEATH_S else 0
        delay_s = min(2 ** min(quick - FREE_RESTARTS, 10), LONGEST_BACKOFF_S) if quick > FREE_RESTARTS else 0
        self._tell(name, logging.WARNING, cause)
        counts = {"restarts": notes.restarts + 1, "quick_deaths": quick}
        return GONE | counts | {"not_before": now + delay_s, "last_error": cause}


def _siblings_are_up(want: Wanted, wanted: Mapping[str, Wanted], beating: set[str], notes: Mapping[str, Notes]) -> bool:
    """A deployment rolls one replica at a time, so a bad spec takes down only the first."""
    return all(
        name in beating and (noted := notes.get(name, Notes())).present and noted.draining_since is None
        for name, other in wanted.items()
        if other.deployment.name == want.deployment.name and name != want.name and not other.stopped
    )
