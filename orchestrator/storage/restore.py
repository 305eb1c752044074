"""Puts a backup into Redis. It only adds, so the stack may be running, may have new work, and may get it twice."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import IO, Any, NamedTuple

from agent_runtime.bus import keys
from agent_runtime.bus.connection import Command, Connection
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.errors import InputError
from orchestrator.fleet.store import APPLIED, DEPLOYMENTS
from orchestrator.storage.backup import BATCH, MAIL, RESULTS, SEEN, Entry, entries, kind_of

_OF_A_MESSAGE = (SEEN, keys.run(""), keys.verification(""))
"""These are left out for a message that came while the backup was being made, and so is in neither place."""


class Restored(NamedTuple):
    held: Counter[str]
    """The backup's keys, by kind."""
    added: Counter[str]
    """The keys that the stack lacked, in whole or in part."""
    messages: int
    """How many messages were queued, since the stack had not seen them."""


def restore(connection: Connection, file: IO[bytes], name: str) -> Restored:
    """The whole file is checked before anything is written."""
    known, answered = set[str](), set[str]()
    fleet: dict[str, dict[str, str]] = {DEPLOYMENTS: {}, APPLIED: {}}
    for entry in entries(file, name):
        try:
            _commands(entry)
            known.update(message.id for message, _ in _messages(entry))
        except (ValueError, TypeError, LookupError) as error:
            raise InputError(f"{name} is damaged at {entry.key[:100]}: {str(error)[:200]}") from None
        if entry.key.startswith(RESULTS):
            answered.add(entry.key.removeprefix(RESULTS))
        if entry.key in fleet:
            fleet[entry.key] = _pairs(entry.value)
    known |= answered
    held, marks, messages = Counter[str](), dict[str, str](), 0
    added = {DEPLOYMENTS} if _keep_commands_given(connection, fleet) else set()
    for batch in _batches(entry for entry in entries(file, name) if not entry.key.startswith(MAIL)):
        wanted = []
        for entry in batch:
            is_mark = entry.key.startswith(SEEN) and "#" not in entry.key  # Not a record beside it, like its children.
            if is_mark and (message_id := entry.key.removeprefix(SEEN)) not in answered:
                marks[message_id] = entry.value.split()[0]
            elif not (entry.key.startswith(_OF_A_MESSAGE) and _message_of(entry.key) not in known):
                wanted.append(entry)
        added |= _add(connection, wanted)
        held.update(kind_of(entry.key) for entry in wanted)
    # Mail comes last, so that whoever takes it finds all that it refers to.
    for entry in (entry for entry in entries(file, name) if entry.key.startswith(MAIL)):
        for letters in _batches(letter for letter in _messages(entry) if letter[0].id not in answered):
            messages += len(letters) - connection.redis.exists(*(keys.seen(message.id) for message, _ in letters))
            connection.together(
                [_enqueue(connection, entry.key, message, fields, marks) for message, fields in letters]
            )
    return Restored(held, Counter(map(kind_of, added)), messages)


def _add(connection: Connection, wanted: list[Entry]) -> set[str]:
    """Returns the keys that changed."""
    exists = connection.together([("EXISTS", entry.key) for entry in wanted]) if wanted else []
    commands = [c for entry, is_there in zip(wanted, exists, strict=True) for c in _commands(entry, bool(is_there))]
    replies = connection.together([("MULTI",), *commands, ("EXEC",)])[-1] if commands else []
    if failure := next((reply for reply in replies if isinstance(reply, Exception)), None):
        raise failure
    return {str(command[1]) for command, reply in zip(commands, replies, strict=True) if reply}


def _keep_commands_given(connection: Connection, fleet: dict[str, dict[str, str]]) -> dict[str, str]:
    """A new stack has already applied its fleet file. What was changed by command still outlives that.

    Returns the deployments that changed.
    """
    deployed, applied = (connection.redis.hgetall(key) for key in (DEPLOYMENTS, APPLIED))
    changed = {
        name: saved
        for name, saved in fleet[DEPLOYMENTS].items()
        if name in deployed
        and deployed[name] == applied.get(name)
        and saved not in (fleet[APPLIED].get(name), deployed[name])
    }
    for name, saved in changed.items():
        connection.redis.hset(DEPLOYMENTS, name, saved)
    return changed


def _messages(entry: Entry) -> Iterator[tuple[Envelope, dict[str, str]]]:
    for _, flat in entry.value if entry.key.startswith(MAIL) else ():
        fields = _pairs(flat)
        if {"envelope", "channel"} <= fields.keys():
            yield Envelope.model_validate_json(fields["envelope"]), fields


def _enqueue(
    connection: Connection, box: str, message: Envelope, fields: dict[str, str], marks: dict[str, str]
) -> Command:
    """Returns the command that queues a message. It uses the bus's own script, which accepts each id once."""
    address, mailbox = keys.address_of(box), box.partition("#")[0]
    lane, digest = box.removeprefix(mailbox), marks.get(message.id, "internal")
    given = (mailbox, keys.seen(message.id), digest, fields["envelope"], fields["channel"], "", "", 0, 0, "")
    bell = keys.bell(address, lane.split("#")[1] if lane else "")
    return connection.call("enqueue", *given, keys.result(message.id), lane, bell, "", "", 0)


def _commands(entry: Entry, exists: bool = False) -> list[Command]:
    key, value = entry.key, entry.value
    commands: list[Command]
    match entry.type:
        case "string":
            commands = [("SET", key, "" + value, "NX")]
        case "hash":
            commands = [("HSETNX", key, field, text) for field, text in _pairs(value).items()]
        case "set":
            commands = [("SADD", key, *value)]
        case "zset":
            commands = [("ZADD", key, "NX", score, member) for member, score in _pairs(value).items()]
        case "list":
            commands = [] if exists else [("RPUSH", key, *value)]
        case _:
            commands = [] if exists else [("XADD", key, place, *flat) for place, flat in value]
    return [*commands, ("PEXPIRE", key, entry.ttl_ms)] if entry.ttl_ms > 0 and not exists else commands


def _pairs(flat: list[str]) -> dict[str, str]:
    return dict(zip(flat[::2], flat[1::2], strict=True))


def _batches(items: Iterable[Any]) -> Iterator[list[Any]]:
    rest = iter(items)
    while batch := list(islice(rest, BATCH)):
        yield batch


def _message_of(key: str) -> str:
    return key.split(":", 2)[2].partition("#")[0]
