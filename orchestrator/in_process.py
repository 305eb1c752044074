"""Drives a run by calling the agents in this process, with no Redis and no Docker."""

import time
from collections.abc import Callable
from pathlib import Path

from agent_runtime.agents import AGENTS
from agent_runtime.contracts.envelope import Envelope, Failure
from agent_runtime.errors import FusewrightError
from agent_runtime.tools import Toolbox
from orchestrator.conclusion import Delivery, conclude
from orchestrator.files import deliver
from orchestrator.run_folder import RunFolder
from orchestrator.workflow import SENDER, Step, advance

Observer = Callable[[Envelope], None]


def drive(folder: RunFolder, toolbox: Toolbox, out: Path, observe: Observer = lambda _: None) -> Delivery:
    """Take the run from wherever its trace ends to the end. Every result is on disk before the next step starts."""

    def emit(envelope: Envelope) -> None:
        folder.append(envelope)
        observe(envelope)

    def announce(payload_type: str, payload: dict[str, object]) -> None:
        emit(
            Envelope(
                trace_id=folder.run.id, sender=SENDER, recipient="user", payload_type=payload_type, payload=payload
            )
        )

    with folder.locked():
        while isinstance(state := advance(folder.record()), Step):
            _take(state, folder.run.id, toolbox, emit)
        try:
            delivery = conclude(folder.run, state)
            kept = deliver(delivery, out)
        except FusewrightError as error:
            announce("error", Failure.of(error).model_dump())
            raise
        announce("delivered", {"outcome": delivery.receipt.outcome, "kept": kept and str(kept)})
    return delivery


def ask(step: Step, toolbox: Toolbox) -> dict[str, object]:
    """One agent alone, outside any run."""
    return _take(step, step.id, toolbox, lambda _: None)


def _take(step: Step, trace_id: str, toolbox: Toolbox, emit: Observer) -> dict[str, object]:
    emit(request := step.envelope(trace_id))
    started = time.monotonic()
    reply = AGENTS[step.agent].answer(request, toolbox, emit).lasting(time.monotonic() - started)
    emit(reply)
    reply.raise_if_error()
    return reply.payload
