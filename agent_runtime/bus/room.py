"""What happens when Redis runs out of memory or disk.

Past `maxmemory` Redis refuses every write that adds data, including heartbeats and the results that empty a mailbox.
Only a new message should be refused. Every other write is bounded by the work in hand, so the client here repeats it
in a script that may pass the limit, into the memory that the stack's Redis keeps in reserve.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import redis
from redis.client import Pipeline

from agent_runtime.errors import BusyError
from agent_runtime.process import redis_folder
from agent_runtime.units import show_bytes

PAST_THE_LIMIT = "#!lua flags=allow-oom\n"
NEW_WORK_SHARE = 0.8
"""New work is refused beyond this share of `maxmemory`, so that accepted work has room to finish."""
LARGEST_ARRIVAL_BYTES = 16_000_000
"""Redis counts a message several times over while it arrives, so large ones are refused this much sooner."""
LEAST_DISK_BYTES = 64_000_000
_ONE = f"{PAST_THE_LIMIT}return redis.call(unpack(ARGV))"
_ALL = f"""{PAST_THE_LIMIT}
local replies, at = {{}}, 1
while at <= #ARGV do -- Each command follows the count of its words.
  table.insert(replies, redis.call(unpack(ARGV, at + 1, at + ARGV[at])))
  at = at + ARGV[at] + 1
end
return replies
"""


class NoRoomError(BusyError, redis.RedisError):
    """Redis refused a write for lack of memory or disk. The same write succeeds once there is room."""


def memory_is_full(used_bytes: int | None = None, most_bytes: int | None = None) -> str:
    sizes = f" ({show_bytes(used_bytes)} used of {show_bytes(most_bytes)})" if used_bytes and most_bytes else ""
    return (
        f"Redis's memory is full{sizes}, so it refuses new work; what it has accepted is kept. "
        "Wait for old results to expire, or give it more with FUSEWRIGHT_REDIS_MEMORY"
    )


def full_disk(folder: Path | None) -> str | None:
    """Redis exits when it cannot write its log, so only a look at its folder can tell why it does not answer."""
    try:
        disk = os.statvfs(folder) if folder else None
    except OSError:
        return None
    if not disk:
        return None
    free, total = disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize
    if free < min(LEAST_DISK_BYTES, total / 10):
        return f"the disk is full ({show_bytes(free)} free in {folder}); free some space"
    if disk.f_files and not disk.f_favail:
        return f"the disk is full (no free inodes in {folder}); delete some files"
    return None


def shortages(client: redis.Redis) -> list[str]:
    """Returns what a Redis that still answers is short of."""
    info: Any = {}
    with contextlib.suppress(redis.exceptions.NoPermissionError):
        info = client.info("memory", "persistence")
    found = []
    if most := info.get("maxmemory"):
        room = NEW_WORK_SHARE * most - info["used_memory"]
        if room < min(LARGEST_ARRIVAL_BYTES, most / 5):
            found.append(memory_is_full(info["used_memory"], most))
    if disk := full_disk(redis_folder()):
        found.append(f"Redis cannot go on storing work: {disk}")
    elif "err" in (info.get("aof_last_write_status"), info.get("aof_last_bgrewrite_status")):
        found.append("Redis cannot write its log; its disk is probably full")
    return found


@contextlib.contextmanager
def causes_named() -> Iterator[None]:
    try:
        yield
    except redis.ConnectionError as error:
        if not isinstance(error, redis.AuthenticationError) and (disk := full_disk(redis_folder())):
            raise redis.ConnectionError(f"{disk}, and Redis starts again with nothing lost") from error
        raise
    except redis.ResponseError as error:
        if _is_out_of_memory(error):
            raise NoRoomError(memory_is_full()) from error
        if "MISCONF " in str(error):
            cause = full_disk(redis_folder()) or str(error).partition("MISCONF ")[2][:300]
            raise NoRoomError(f"Redis cannot write to its disk: {cause}") from error
        raise


def past_the_limit(words: Sequence[Any]) -> tuple[Any, ...]:
    """Returns the same command, in a form that a full Redis takes."""
    return ("EVAL", _ONE, 0, *_split(words))


class Client(redis.Redis):
    def execute_command(self, *words: Any, **options: Any) -> Any:
        execute: Any = super().execute_command
        with causes_named():
            try:
                return execute(*words, **options)
            except redis.ResponseError as error:
                if not (_is_out_of_memory(error) and _is_ours(words)):
                    raise
            return _parsed(self, words, options, execute(*past_the_limit(words)))

    def pipeline(self, transaction: Any = True, shard_hint: Any = None) -> Pipeline:
        return _Batch(self.connection_pool, self.response_callbacks, transaction, shard_hint)


class _Batch(Pipeline):
    def execute(self, raise_on_error: bool = True) -> list[Any]:
        commands: list[Any] = list(self.command_stack)
        is_transaction = vars(self)["transaction"]  # The flag hides a method of that name.
        with causes_named():
            try:
                return super().execute(raise_on_error)
            except redis.ResponseError as error:
                # Only a transaction is known to have done nothing.
                if not (_is_out_of_memory(error) and is_transaction and _is_ours(commands[0][0])):
                    raise
            counted = [word for words, _ in commands for word in (len(_split(words)), *_split(words))]
            replies: Any = redis.Redis(connection_pool=self.connection_pool).eval(_ALL, 0, *counted)
        return [_parsed(self, words, options, reply) for (words, options), reply in zip(commands, replies, strict=True)]


def _is_out_of_memory(error: redis.ResponseError) -> bool:
    return isinstance(error, redis.OutOfMemoryError) or "OOM command not allowed" in str(error)


def _is_ours(words: Sequence[Any]) -> bool:
    return len(words) > 1 and str(words[1]).startswith("fw:")


def _split(words: Sequence[Any]) -> list[Any]:
    """The library keeps a command's name in one piece, as in `XGROUP CREATE`."""
    return [*words[0].split(), *words[1:]]


def _parsed(client: Any, words: Sequence[Any], options: dict[str, Any], reply: Any) -> Any:
    parse = client.response_callbacks.get(words[0])
    return parse(reply, **{name: value for name, value in options.items() if name != "keys"}) if parse else reply
