"""Drives a run by calling the agents in this process, with no Redis and no Docker."""

import contextlib
import contextvars
import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from agent_runtime.builtin import AGENTS
from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.envelope import Envelope, Failure
from agent_runtime.core.tool import Toolbox
from agent_runtime.core.waiting import Value, waited
from agent_runtime.errors import CancelledError, FusewrightError
from agent_runtime.llm.settings import LlmSettings
from agent_runtime.process import home
from agent_runtime.telemetry.genai import note_delivery, run_span
from orchestrator.storage.recall import FolderMemory, Key, recall
from orchestrator.storage.record import Record
from orchestrator.storage.run_folder import RunFolder
from orchestrator.views.report import report
from orchestrator.views.run import view_of
from orchestrator.workflow.advance import Finished, advance
from orchestrator.workflow.conclusion import Delivery, conclude
from orchestrator.workflow.drivers.files import deliver, write_report
from orchestrator.workflow.learning import keep, learn
from orchestrator.workflow.steps import SENDER, Step

Observer = Callable[[Envelope], None]


def drive(
    folder: RunFolder,
    toolbox: Toolbox,
    out: Path,
    observe: Observer = lambda _: None,
    llms: LlmSettings | None = None,
    heartbeat: Callable[[], None] = lambda: None,
) -> Delivery:
    """Take the run from wherever its trace ends to the end. Every result is on disk before the next step starts.

    The caller must look at the delivery's `failure`.
    """
    with (
        folder.locked(),
        run_span(folder.run.id, folder.run.problem.filename, folder.path) as span,
        contextlib.closing(_Driver(folder, toolbox, observe, llms, heartbeat)) as driver,
    ):
        finished = driver.finish()
        learn(driver.memory, folder.run, finished)
        try:
            delivery, kept = deliver(keep(finished, conclude(folder.run, finished, out)), out)
        except FusewrightError as error:
            driver.announce("error", Failure.of(error).model_dump())
            view = view_of(folder.summary(), folder.trace(), None, True)
            page = write_report(report(view), folder.path, folder.run.id)
            error.add_note(f"its attempts are in {page}")
            raise
        note_delivery(span, delivery.receipt, delivery.speedup, delivery.failure)
        copies = " and ".join(map(str, kept)) or None
        driver.announce("delivered", {"outcome": delivery.receipt.outcome, "kept": copies})
        if delivery.failure:
            driver.announce("error", Failure.of(delivery.failure).model_dump())
    state, detail = delivery.ending
    summary = folder.summary().model_copy(update={"state": state, "detail": detail, "speedup": delivery.speedup})
    write_report(report(view_of(summary, folder.trace(), delivery.result, True)), out, folder.run.id)
    return delivery


def ask(
    step: Step, toolbox: Toolbox, emit: Observer = lambda _: None, llms: LlmSettings | None = None
) -> dict[str, object]:
    """Asks one agent for one step, outside any run."""
    emit(request := step.envelope(step.id))
    reply = AGENTS[step.agent].answer(request, toolbox, emit, llms)
    reply.raise_if_error()
    return reply.payload


@dataclass
class _Driver:
    """Steps that wait for an LLM each get a thread. All the runner's jobs are done on this one, one at a time."""

    folder: RunFolder
    toolbox: Toolbox
    observe: Observer
    llms: LlmSettings | None
    heartbeat: Callable[[], None]
    memory: FolderMemory = field(default_factory=lambda: FolderMemory(home() / "memory"))

    def __post_init__(self) -> None:
        # Steps that ended in an error before this drive are tried again.
        self._trace = [envelope for envelope in self.folder.trace() if envelope.payload_type != "error"]
        self._writing, self._is_closed = threading.Lock(), False
        self._is_stopping, self._threads = False, list[threading.Thread]()
        self._errands = queue.SimpleQueue[Callable[[], None]]()
        """What the other threads want done on this one. A step that ends puts something here too."""
        self._deadline = math.inf

    def close(self) -> None:
        """LLM calls that are under way are given up, and get a moment to put what they cost in the trace."""
        self._is_stopping = True
        for thread in self._threads:
            thread.join(1)
        with self._writing:
            self._is_closed = True

    def finish(self) -> Finished:
        begun: set[str] = set()
        while isinstance(steps := advance(Record.of(self.folder.run, tuple(self._trace))), tuple):
            steps = self._on_the_clock(steps)
            for step in steps:
                if step.consults and step.id not in begun:
                    begun.add(step.id)
                    in_trace = contextvars.copy_context().run
                    self._threads.append(threading.Thread(target=in_trace, args=(self._take_aside, step), daemon=True))
                    self._threads[-1].start()
            if own := next((step for step in steps if not step.consults), None):
                self._take(own, self.toolbox)
            else:
                self._errands.get()()
        return steps

    def _on_the_clock(self, steps: tuple[Step, ...]) -> tuple[Step, ...]:
        """Shortens the steps' time limits, since here their gates run one after another and not side by side."""
        now, limits = time.monotonic(), [step.time_limit_s for step in steps if step.time_limit_s is not None]
        self._deadline = min([self._deadline, *(now + limit_s for limit_s in limits)])
        return tuple(step.within(max(self._deadline - now, 0)) for step in steps)

    def announce(self, payload_type: str, payload: dict[str, object]) -> None:
        run_id = self.folder.run.id
        self._emit(
            Envelope(trace_id=run_id, sender=SENDER, recipient="user", payload_type=payload_type, payload=payload)
        )

    def _emit(self, envelope: Envelope) -> None:
        with self._writing:
            if not (self._is_closed or (self._is_stopping and envelope.payload_type == "error")):
                self.folder.append(envelope)
                self._trace.append(envelope)
                self.observe(envelope)

    def _heartbeat(self) -> None:
        self.heartbeat()
        if self._is_stopping:
            raise CancelledError("the run has ended")

    def _take(self, step: Step, toolbox: Toolbox) -> None:
        request, started = step.envelope(self.folder.run.id), time.monotonic()
        if isinstance(step.payload, Key):
            self._emit(request.reply("result", recall(self.memory, step.payload)))
            return
        self._emit(request)
        reply = AGENTS[step.agent].answer(request, toolbox, self._emit, self.llms, self._heartbeat)
        self._emit(reply.lasting(time.monotonic() - started))

    def _take_aside(self, step: Step) -> None:
        toolbox: Toolbox = {name: partial(self._on_the_drivers_thread, job) for name, job in self.toolbox.items()}
        ended = Future[None]()
        _settle(ended, lambda: self._take(step, toolbox))
        self._errands.put(ended.result)  # Which raises the step's fault there.

    def _on_the_drivers_thread(self, job: Callable[[Any], Contract], arguments: Contract) -> Contract:
        result = Future[Contract]()
        self._errands.put(lambda: _settle(result, lambda: job(arguments)))
        return waited(result, self._heartbeat)


def _settle(future: "Future[Value]", work: Callable[[], Value]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Exception as error:  # noqa: BLE001  It is raised again for whoever waits.
            future.set_exception(error)
