"""Redis's configuration and the stack's secrets, made on first start: `python -m orchestrator.redis_setup DIR`."""

import hashlib
import os
import secrets
import sys
from pathlib import Path
from urllib.parse import urlsplit

from agent_runtime.process import serve, take_secret
from orchestrator.settings import TOKEN, append_fsync

# With `everysec`, Redis can answer before it has written, and so lose accepted work when killed.
SETTINGS = """appendonly yes
appendfsync {fsync}
save ""
maxmemory-policy noeviction
proto-max-bulk-len 64mb
client-output-buffer-limit pubsub 256mb 128mb 60
# Nobody can log in as `default`, but it needs its rights: Redis 7.0 replays the log's transactions under them, and
# silently drops those that they forbid.
user default reset off ~* &* +@all
"""
_COMMANDS = "+@read +@write +@transaction +@connection +publish +eval +evalsha +script|load -@dangerous -function"
_WORKER = f"%R~fw:* ~fw:box:* ~fw:seen:* ~fw:result:* ~fw:beat:* ~fw:dead ~fw:log:* &agent.*.out {_COMMANDS}"
_CONTROL = f"{_WORKER} ~fw:version ~fw:limits ~fw:addresses ~fw:fleet:* ~fw:events"
ROLES = {
    "agent": f"{_WORKER} ~fw:trace:* ~fw:cancel:* ~fw:spending ~fw:events ~fw:approval:* ~fw:approvals ~fw:own:*",
    "runner": f"{_WORKER} ~fw:verdict:* ~fw:offer:* ~fw:offers ~fw:device:*",
    "reconciler": _CONTROL,
    "orchestrator": f"{_CONTROL} ~fw:trace:* ~fw:cancel:* ~fw:rate:* ~fw:run:* ~fw:runs ~fw:memory:* "
    "~fw:verification:* ~fw:verifications ~fw:approvals ~fw:decision:* &agent.*.in +psubscribe +info",
    # It can send and listen, but not answer in an agent's name.
    "client": "+@connection -@dangerous +get %R~fw:result:* (+publish &agent.*.in) "
    "(+subscribe +psubscribe +unsubscribe +punsubscribe &*)",
}
CONTAINER_OWNERS = {"orchestrator.url": 10001, "token": 10001, "client.url": 999}
"""By uid; the rest belong to root, which the reconciler runs as."""


def prepare(folder: Path, host: str, port: int, fsync: str) -> dict[str, str]:
    """Write `redis.conf`, a `<role>.url` for each role and `token`, keeping secrets that exist. Returns the URLs."""
    folder.mkdir(parents=True, exist_ok=True)
    urls, users = {}, []
    for role, rules in ROLES.items():
        path = folder / f"{role}.url"
        password = (path.exists() and urlsplit(path.read_text()).password) or secrets.token_hex(24)
        urls[role] = f"redis://{role}:{password}@{host}:{port}"
        write_secret(path, urls[role])
        users.append(f"user {role} reset on #{hashlib.sha256(password.encode()).hexdigest()} {rules}\n")
    # It holds only hashes of the passwords.
    write_secret(folder / "redis.conf", f"port {port}\n{SETTINGS.format(fsync=fsync)}{''.join(users)}", 0o644)
    return urls


def stack_token(folder: Path, given: str | None) -> str:
    path = folder / "token"
    token = given or (path.exists() and path.read_text()) or secrets.token_urlsafe(24)
    write_secret(path, token)
    return token


def write_secret(path: Path, text: str, mode: int = 0o600) -> None:
    staged = path.with_name(f".{path.name}")
    staged.unlink(missing_ok=True)
    with open(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    staged.replace(path)


def main() -> None:
    folder = Path(sys.argv[1])
    prepare(folder, "redis", 6379, append_fsync())
    stack_token(folder, take_secret(TOKEN))
    for name, owner in CONTAINER_OWNERS.items():
        os.chown(folder / name, owner, owner)


if __name__ == "__main__":
    serve(main)
