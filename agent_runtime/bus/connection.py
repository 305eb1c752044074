"""The connection to Redis, and its scripts."""

import hashlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import redis

from agent_runtime.bus import keys
from agent_runtime.bus.room import PAST_THE_LIMIT, Client, NoRoomError, causes_named, past_the_limit
from agent_runtime.errors import InputError, UndecidedError

Result = TypeVar("Result")
Command = tuple[str | int, ...]
UNREACHABLE = (redis.ConnectionError, redis.TimeoutError, NoRoomError)
"""These mean that Redis is down, still loading or full. Every write on the bus is safe to repeat."""
BusError = redis.RedisError
RETRY_S = 0.2
_WITHIN_THE_LIMIT = ("enqueue", "backlog")
"""The one script that adds work, and the one that only reads. A full Redis runs all the others."""
_ADDING = ("SET", "HSET", "SADD", "ZADD", "XADD", "LPUSH", "RPUSH")
_ADVICE = {
    "mismatch": "use the name that the certificate was made for",
    "CERTIFICATE_VERIFY_FAILED": "give the stack's certificate with --ca-file",
    "Connection refused": "start the stack, or check the address",
    "reset by peer": "if it speaks TLS, the URL must start with rediss://",
    "closed by server": "if it speaks TLS, the URL must start with rediss://",
    "Timeout connecting": "check the address, the firewall, and that this port speaks TLS if the URL is rediss://",
}


class Connection:
    def __init__(self, url: str) -> None:
        # `from_url` never retries by itself, so only `together` and `retry` repeat a write.
        options = {"socket_timeout": 10, "socket_connect_timeout": 2, "max_connections": 1000, "protocol": 2}
        try:
            self.redis: Any = Client.from_url(url, decode_responses=True, encoding_errors="replace", **options)
            self.raw: Any = redis.Redis.from_url(url, **options)
        except ValueError as error:
            raise InputError(f"bad Redis URL: {error}") from None
        self._scripts = {
            path.stem: (b"" if path.stem in _WITHIN_THE_LIMIT else PAST_THE_LIMIT.encode()) + path.read_bytes()
            for path in Path(__file__).with_name("scripts").glob("*.lua")
        }
        self._digests = {name: hashlib.sha1(text).hexdigest() for name, text in self._scripts.items()}
        self._idle_links: list[Any] = []

    def script(self, name: str, *args: str | int) -> Any:
        return self.together([self.call(name, *args)])[0]

    def call(self, script: str, *args: str | int) -> Command:
        return ("EVALSHA", self._digests[script], 0, *args)

    def together(self, commands: Sequence[Command]) -> list[Any]:
        """Sends the commands in one write, which takes one sync of Redis's log, and returns the raw replies."""
        # A batch that a full Redis refused in part could not be repeated. A transaction is refused whole.
        if ("MULTI",) not in commands:
            commands = [past_the_limit(command) if command[0] in _ADDING else command for command in commands]
        with causes_named():
            return self._exchange(commands)

    def _exchange(self, commands: Sequence[Command], retried: bool = False) -> list[Any]:
        try:
            link = self._idle_links.pop()
        except IndexError:
            link = self.redis.connection_pool.make_connection()
        try:
            link.send_packed_command([b"".join(link.pack_commands(commands))])
            return [link.read_response() for _ in commands]
        except BaseException as error:
            link.disconnect()  # Unread replies must not reach the next caller.
            # A link that sat idle while Redis restarted fails once, and that says nothing about Redis now.
            if not isinstance(error, (redis.exceptions.NoScriptError, redis.ConnectionError)) or retried:
                raise
        finally:
            self._idle_links.append(link)
        self.load_scripts()
        return self._exchange(commands, retried=True)

    def load_scripts(self) -> None:
        for text in self._scripts.values():
            self.redis.script_load(text)

    def answers(self) -> bool:
        try:
            return bool(self.redis.ping())
        except redis.RedisError:
            return False

    def check_access(self) -> None:
        """Says what is wrong with a URL that a user gave. It needs no more rights than any role has."""
        try:
            stored = self.redis.get(keys.VERSION)
        except (redis.AuthenticationError, redis.exceptions.NoPermissionError) as error:
            raise InputError(f"Redis refuses the user or the password in this URL: {error}") from None
        except (redis.RedisError, OSError, TypeError) as error:
            advice = next((text for sign, text in _ADVICE.items() if sign in str(error)), "")
            cause = "; ".join(filter(None, [str(error).rstrip("."), advice]))
            raise UndecidedError(f"cannot reach Redis: {cause}") from None
        if stored not in (None, str(keys.FORMAT)):
            raise UndecidedError(f"this Redis holds data in format {stored}; upgrade Fusewright to open it")

    def check(self) -> list[str]:
        """Refuses a server that cannot hold the bus, and returns warnings about one that only just can."""
        try:
            info = self.redis.info()
            self.redis.set(keys.VERSION, keys.FORMAT, nx=True)
            stored = self.redis.get(keys.VERSION)
        except redis.RedisError as error:
            raise UndecidedError(f"cannot use Redis: {error}") from None
        if int(str(info["redis_version"]).partition(".")[0]) < 7:
            raise UndecidedError(f"Redis 7.0 or later is needed, and this is {info['redis_version']}")
        if stored != str(keys.FORMAT):
            raise UndecidedError(f"this Redis holds data in format {stored}; upgrade Fusewright to open it")
        warnings = (
            [] if info["aof_enabled"] else ["Redis has appendonly off, so accepted work will not survive its death"]
        )
        if info["maxmemory"] and info["maxmemory_policy"] != "noeviction":
            warnings.append("Redis may evict keys; set maxmemory-policy to noeviction")
        return warnings


def retry(action: Callable[[], Result], waiting: Callable[[], None] = lambda: None) -> Result:
    """Repeats `action` until Redis answers and has room. `waiting` can give up by raising."""
    while True:
        try:
            return action()
        except UNREACHABLE:
            waiting()
            time.sleep(RETRY_S)
