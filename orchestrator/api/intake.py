"""Parses and checks an incoming message, and puts it in the right mailbox."""

import contextlib
import re
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from agent_runtime.analysis.agents.analysts import ANALYSTS
from agent_runtime.analysis.contracts import Inquiry
from agent_runtime.builtin import AGENTS, POOLS
from agent_runtime.builtin.planner import PLANNER
from agent_runtime.bus import keys
from agent_runtime.bus.approvals import Approvals
from agent_runtime.bus.producer import Producer, Submission
from agent_runtime.bus.roster import Roster
from agent_runtime.contracts.asking import Ask
from agent_runtime.contracts.base import Contract, explain
from agent_runtime.contracts.envelope import Envelope, new_id
from agent_runtime.contracts.messages import MAX_MESSAGE_BYTES, Accepted, Cancel, Cancelled, Chat, Drafted, Optimize
from agent_runtime.contracts.problem import sha256
from agent_runtime.contracts.steps import VerifyRequest
from agent_runtime.core.agent import Agent
from agent_runtime.errors import InputError, NotFoundError, TooLargeError
from agent_runtime.text import utf8_text
from agent_runtime.units import show_bytes
from orchestrator.api.spelling import check_fields, check_near_misses
from orchestrator.storage.run_store import RunStore
from orchestrator.storage.verdict_store import VerdictStore

MAX_NAME, DEEPEST = 200, 40
_ID = re.compile(r"[\w.:@+=-]+")
_CONFIRMATION = re.compile(rf"\s*`?confirm\s+({_ID.pattern})`?\s*", re.IGNORECASE)
STEP_ID, JOB_ID = re.compile(rf".+\.\d+\.({'|'.join(AGENTS)})"), re.compile("job-[0-9a-f]{32}")
_INTERNAL_ID = re.compile(f"{STEP_ID.pattern}|{JOB_ID.pattern}")
_ENVELOPE_FIELDS = (*Envelope.model_fields, "message")
_WITH_OPTIONS: dict[str, type[Contract]] = {"optimize": Optimize, "verify": VerifyRequest, "chat": Ask}
_PASSED_ALONG = ("chat", "design", "generate")
"""Payloads that may hold more than their agent reads, such as the whole of another agent's result."""


def check_size(data: bytes) -> None:
    if len(data) > MAX_MESSAGE_BYTES:
        raise TooLargeError(f"the message is {show_bytes(len(data))}, and the limit is {show_bytes(MAX_MESSAGE_BYTES)}")


def fields_of(data: bytes) -> dict[str, Any]:
    """Returns the fields of a JSON envelope. Text that does not start like one is a chat message."""
    check_size(data)
    if "\0" in (text := utf8_text(data, "the message").strip()):
        raise InputError("the message is not UTF-8 text, as it holds a zero byte; send it as UTF-8")
    if not re.match(r"'?\[?\s*\{", text):
        return {"payload": text}
    if text.startswith("'"):
        raise InputError("the message is JSON inside single quotes, which cmd.exe does not remove; leave them out")
    try:
        fields = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise InputError(f"the message is broken JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InputError("the message is a JSON list; publish each envelope by itself")
    return fields


def salvaged(data: bytes) -> dict[str, Any]:
    """Returns the fields that can be read of a message that is too large or cut short, so that its error finds it."""
    try:
        fields = from_json(data.decode("utf-8-sig", "replace").strip(), allow_partial=True)
    except ValueError:
        return {}
    return fields if isinstance(fields, dict) else {}


def address_label(fields: dict[str, Any], recipient: str) -> Envelope:
    """Returns an empty envelope with the sender's ids, so that even a malformed message can be answered."""

    def name(key: str) -> str:
        value = fields.get(key)
        return str(value)[:MAX_NAME] if type(value) in (str, int, float) else ""

    return Envelope(
        id=name("id") or new_id(),
        trace_id=name("trace_id") or new_id(),
        sender=name("sender") or "anonymous",
        recipient=recipient,
        payload_type="chat",
        payload={},
    )


def envelope_of(fields: dict[str, Any], label: Envelope) -> Envelope:
    """Builds and checks the envelope. The channel, not the `recipient` field, says who it is for."""
    given = {key: value for key, value in fields.items() if value is not None}
    if str(given.get("version", 1)).partition(".")[0] != "1":
        raise InputError(f"unknown envelope version {str(given['version'])[:20]!r}; this stack speaks 1.0")
    for key in ("id", "trace_id"):
        if given.get(key, "") != "" and str(given[key]) != getattr(label, key):
            raise InputError(f"`{key}` must be text of at most {MAX_NAME} characters")
    if not _ID.fullmatch(label.id) or not label.id.strip("."):
        raise InputError("`id` may hold only letters, digits and _.:@+=-")
    if _INTERNAL_ID.fullmatch(label.id):
        raise InputError(f"ids like {label.id} are kept for the steps and jobs of runs")
    kind, payload = given.get("payload_type", "chat"), given.get("payload", {"message": given.get("message", "")})
    if isinstance(payload, str) and kind == "chat":
        payload = {"message": payload}
    if isinstance(payload, dict):
        if "payload_type" not in given and {"source", "problem"} & {*payload, *given}:
            raise InputError("this looks like work, but it has no `payload_type`, such as `optimize`")
        payload = {key: value for key, value in payload.items() if value is not None}
    check_near_misses(given, _ENVELOPE_FIELDS, "an envelope")
    options = _WITH_OPTIONS.get(str(kind), Chat).model_fields
    if misplaced := [name for name in given if name in options and name not in _ENVELOPE_FIELDS]:
        raise InputError(f"`{misplaced[0]}` belongs inside `payload`")
    check_depth(payload)
    optional = ["timestamp", "parent_id", "traceparent"]
    stated = {key: str(given[key])[:MAX_NAME] for key in optional if key in given}
    if tenant := str(given.get("team", "")).strip()[:MAX_NAME] or (label.sender != "anonymous" and label.sender):
        stated["team"] = tenant
    try:
        return Envelope.model_validate(vars(label) | stated | {"payload_type": kind, "payload": payload})
    except ValidationError as error:
        raise InputError(f"bad envelope: {explain(error)}") from None


def check_depth(value: Any, left: int = DEEPEST) -> None:
    """Refuses deep nesting, which could be stored and then not read back."""
    if isinstance(value, dict | list | tuple):
        if not left:
            raise InputError(f"the payload is nested more than {DEEPEST} deep")
        for part in value.values() if isinstance(value, dict) else value:
            check_depth(part, left - 1)


def route(producer: Producer, message: Envelope) -> Submission | Envelope:
    """Returns where to store the message, or the reply to one that must not queue, such as a `cancel`."""
    address, analyst = message.recipient, None
    pool = address if address in POOLS else producer.redis.hget(keys.ADDRESSES, address)
    if not pool and (pool := address) not in (own := Roster(producer.connection).names()):
        if address not in ANALYSTS:
            known = f"the pools are {', '.join((*POOLS, *own))}, and the analysts {', '.join(ANALYSTS)}"
            raise NotFoundError(f"there is no agent {address[:MAX_NAME]}; {known}")
        analyst = ANALYSTS[address].agent  # Only now, so that one's own agent of that name keeps its address.
    agent = analyst or AGENTS.get(pool)
    accepts = agent.payload_types if agent else ("chat", "cancel")
    if message.payload_type not in accepts:
        raise InputError(f"{address} accepts {', '.join(accepts)}; not {message.payload_type[:MAX_NAME]!r}")
    _check_payload(message, agent)
    if message.payload_type == "cancel":
        target = message.read(Cancel).id
        return message.reply("result", Cancelled(id=target, cancelled=producer.cancel(target)))
    if analyst:
        return _for_an_analyst(message)
    if pool not in POOLS:
        message.read(Ask)
    sent = message
    if pool == PLANNER.name and message.payload_type == "chat":
        message = _confirmed(producer, message)
    accepted = sent.reply("accepted", Accepted(id=message.id))
    if message.payload_type == "optimize":
        message.read(Optimize).problem()
        return Submission(message, keys.ORCHESTRATOR, ack=accepted)
    return Submission(message, address, to_replica=address != pool, ack=accepted)


def _check_payload(message: Envelope, agent: Agent[Any, Any] | None) -> None:
    kind = message.payload_type
    takes = _WITH_OPTIONS.get(kind) or (agent.takes if agent and kind != "cancel" else Cancel)
    if kind in _PASSED_ALONG:
        check_near_misses(message.payload, takes.model_fields, f"the `{kind}` payload")
    else:
        check_fields(message.payload, [takes], f"the `{kind}` payload")


def _for_an_analyst(message: Envelope) -> Submission | Envelope:
    """Analysts have no replicas of their own, so the planner's replicas answer for them."""
    if message.payload_type == "chat":
        return message.reply("result", Chat(message=ANALYSTS[message.recipient].introduction))
    message.read(Inquiry)
    return Submission(message, PLANNER.name, ack=message.reply("accepted", Accepted(id=message.id)))


def submit(producer: Producer, recipient: str, fields: dict[str, Any], key: str | None = None) -> Envelope | str:
    """Stores a message and returns its id, or returns its immediate reply. An idempotency key stands for the id."""
    if key and fields.get("id") in (None, ""):
        is_fit = re.fullmatch(r"\w[\w.:@+=-]*", key, re.ASCII) and not _INTERNAL_ID.fullmatch(key)
        fields = fields | {"id": key if is_fit else f"key-{sha256(key)[:32]}"}
    message = envelope_of(fields, address_label(fields, recipient))
    if isinstance(routed := route(producer, message), Envelope):
        return routed
    producer.send(routed)
    index(producer, routed.message)
    return routed.message.id


def starts_a_run(fields: dict[str, Any]) -> bool:
    """Whether this message would start a run if it were sent to the planner."""
    message = envelope_of(fields, address_label(fields, PLANNER.name))
    return message.payload_type == "optimize" or bool(_CONFIRMATION.fullmatch(str(message.payload.get("message", ""))))


def index(producer: Producer, message: Envelope) -> None:
    """Adds an accepted message to the list of runs or of verdicts."""
    if message.payload_type == "optimize":
        RunStore(producer).note(message)
    elif message.payload_type == "verify":
        VerdictStore(producer).note(message)


def _confirmed(producer: Producer, message: Envelope) -> Envelope:
    """`confirm ID` becomes a run of the reference that the planner wrote in answer to that message.

    However often it is confirmed, there is one run, which has the id of the first confirmation.
    """
    if not (found := _CONFIRMATION.fullmatch(str(message.payload.get("message", "")))):
        return message
    answer = producer.result(found[1]) or producer.result(found[1].rstrip("."))
    draft = answer.read(Drafted) if answer and answer.payload_type == "result" else None
    if not (answer and draft and draft.reference):
        raise NotFoundError(f"the planner has written no reference under the id {found[1][:MAX_NAME]}")
    with contextlib.suppress(NotFoundError):
        Approvals(producer).decide(answer.parent_id or "", True)
    order = Optimize(source=draft.reference, described=draft.described).model_dump(mode="json", exclude_defaults=True)
    run_id, _, recipient = _first_confirmation(producer, answer.parent_id or "", message).partition(" ")
    return message.model_copy(
        update={"id": run_id, "recipient": recipient, "payload_type": "optimize", "payload": order}
    )


def _first_confirmation(producer: Producer, draft_id: str, message: Envelope) -> str:
    """Returns the first confirmation's id and recipient. An id that another message has used cannot be the run's."""
    key, own = keys.confirmation(draft_id), f"{message.id} {message.recipient}"
    if producer.was_accepted(message.id):
        return str(producer.redis.get(key) or own)
    return str(producer.redis.set(key, own, nx=True, get=True, ex=producer.retention_s()) or own)
