"""Everything that a stack has stored, as one gzipped file of JSON lines: a header, a line for each key, and an end.

Values are written out, not dumped, so that any Redis or Valkey can take them back.
"""

import gzip
import json
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

from agent_runtime.bus import keys
from agent_runtime.bus.connection import Connection
from agent_runtime.contracts.envelope import now
from agent_runtime.errors import InputError
from agent_runtime.version import VERSION

NAME, FORMAT = "fusewright-backup", 1
PASSING = (
    *("fw:beat:", "fw:offer", "fw:device:", "fw:rate:", "fw:heard:", keys.BRIDGES, keys.REMOTE_RUNNERS),
    *(keys.LEADER, keys.fleet("replicas"), keys.fleet("fault")),
)
"""The prefixes of keys that describe running processes, and are not backed up."""
MAIL, RESULTS, SEEN = keys.box(""), keys.result(""), keys.seen("")
BATCH = 64
_IF_REDIRECTED = "if it was saved as text, as PowerShell's `>` does, have that command write the file itself"
_READ: dict[str, tuple[str | int, ...]] = {
    "string": ("GET",),
    "hash": ("HGETALL",),
    "set": ("SMEMBERS",),
    "zset": ("ZRANGE", 0, -1, "WITHSCORES"),
    "list": ("LRANGE", 0, -1),
    "stream": ("XRANGE", "-", "+"),
}


class Entry(NamedTuple):
    key: str
    type: str
    ttl_ms: int
    """The time that was left until it expired, or -1."""
    value: Any
    """The value in the form that Redis replies with."""


def back_up(connection: Connection, file: IO[bytes]) -> Counter[str]:
    """Writes a backup, even of a running stack. Returns how many keys there were of each kind.

    Work moves from a mailbox to a result, and what a result needs is written before it. So reading in that order
    loses nothing that was accepted before the backup began.
    """
    counts = Counter[str]()
    with gzip.GzipFile(filename="", fileobj=file, mode="wb", compresslevel=3) as packed:
        header = {"format": NAME, "version": FORMAT, "data": keys.FORMAT, "fusewright": VERSION, "created": now()}
        packed.write(_line(header))
        for prefix in (MAIL, RESULTS, "fw:"):
            names = (name for name in set(connection.redis.scan_iter(f"{prefix}*", 1000)) if _is_kept(name, prefix))
            for entry in _read(connection, sorted(names)):
                packed.write(_line(entry._asdict()))
                counts[kind_of(entry.key)] += 1
        packed.write(_line({"end": counts.total()}))
    return counts


def entries(file: IO[bytes], name: str) -> Iterator[Entry]:
    """Raises `InputError` at the first thing that is wrong, which for a file that was cut off is its end."""
    file.seek(0)
    is_packed = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    lines: Iterable[bytes] = gzip.GzipFile(fileobj=file, mode="rb") if is_packed else file
    count, is_ended = -1, False
    try:
        for line in filter(bytes.strip, lines):
            record = json.loads(line)
            if count < 0:
                _check_header(record, name)
            elif is_ended or "end" in record:
                if is_ended or record["end"] != count:
                    raise ValueError("lines have been added or removed")
                is_ended = True
                continue
            elif (entry := Entry(**record)).key.startswith("fw:") and entry.type in _READ:
                yield entry
            else:
                raise ValueError(f"{entry.key[:100]} is not one of Fusewright's keys")
            count += 1
    except EOFError:
        pass
    except (ValueError, TypeError, AttributeError, OSError, zlib.error) as error:
        if count < 0:
            raise InputError(f"{name} is not a backup that `fusewright backup` wrote; {_IF_REDIRECTED}") from None
        raise InputError(f"{name} is damaged after {count:,} keys: {error}") from None
    if not is_ended:
        raise InputError(f"{name} is cut off after {count:,} keys" if count >= 0 else f"{name} is empty or cut off")


def kind_of(key: str) -> str:
    """Returns what a key holds, such as `run`. A record that lies beside a run or a message is a kind of its own."""
    kind = key.split(":")[1]
    return f"{kind}'s record" if "#" in key and not key.startswith(MAIL) else kind


def _check_header(record: Any, name: str) -> None:
    if record.get("format") != NAME:
        raise ValueError
    if record["version"] > FORMAT or record["data"] > keys.FORMAT:
        raise InputError(f"{name} was written by Fusewright {record['fusewright']}; upgrade to open it")


def _is_kept(key: str, prefix: str) -> bool:
    if key.startswith(MAIL):  # Of a mailbox's keys, only the streams of messages.
        return prefix == MAIL and key.count("#") in (0, 2)
    return key.startswith(RESULTS) == (prefix == RESULTS) and not key.startswith(PASSING)


def _read(connection: Connection, names: list[str]) -> Iterator[Entry]:
    for first in range(0, len(names), BATCH):
        batch = names[first : first + BATCH]
        kinds = connection.together([("TYPE", name) for name in batch])
        present = [(name, kind) for name, kind in zip(batch, kinds, strict=True) if kind in _READ]
        commands = [c for name, kind in present for c in ((_READ[kind][0], name, *_READ[kind][1:]), ("PTTL", name))]
        replies = connection.together(commands) if commands else []
        for (name, kind), value, ttl_ms in zip(present, replies[::2], replies[1::2], strict=True):
            if ttl_ms != -2 and value not in (None, []):
                yield Entry(name, kind, ttl_ms, value)


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"
