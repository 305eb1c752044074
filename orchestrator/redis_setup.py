"""Redis's configuration and the stack's secrets, made on first start: `python -m orchestrator.redis_setup DIR`."""

import argparse
import contextlib
import hashlib
import ipaddress
import os
import re
import secrets
import socket
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from agent_runtime.errors import InputError
from agent_runtime.process import serve, take_secret, trusting
from agent_runtime.text import utf8_text
from orchestrator.os_errors import reported_as
from orchestrator.settings import TOKEN, RedisSettings

# With `everysec`, Redis can answer before it has written, and so lose accepted work when killed.
SETTINGS = """appendonly yes
appendfsync {fsync}
save ""
maxmemory {maxmemory}
maxmemory-policy noeviction
proto-max-bulk-len 64mb
client-output-buffer-limit pubsub {buffer} {half_buffer} 60
# Nobody can log in as `default`, but it needs its rights: Redis 7.0 replays the log's transactions under them, and
# silently drops those that they forbid.
user default reset off ~* &* +@all
"""
DATA_SHARE = 0.4
"""The share of Redis's memory for data. A log rewrite forks, which can double it, and some writes pass the limit."""
_COMMANDS = "+@read +@write +@transaction +@connection +publish +eval +evalsha +script|load -@dangerous -function"
_WORKER = f"%R~fw:* ~fw:box:* ~fw:seen:* ~fw:result:* ~fw:beat:* ~fw:dead ~fw:log:* &agent.*.out {_COMMANDS}"
_CONTROL = f"{_WORKER} ~fw:version ~fw:limits ~fw:addresses ~fw:fleet:* ~fw:events +info"
_JUDGE = "~fw:verdict:* ~fw:offer:* ~fw:offers ~fw:device:* ~fw:blob:* ~fw:runners"
ROLES = {
    "agent": f"{_WORKER} ~fw:trace:* ~fw:cancel:* ~fw:spending ~fw:events ~fw:approval:* ~fw:approvals ~fw:own:* "
    "~fw:blob:*",
    "runner": f"{_WORKER} {_JUDGE}",
    # A runner on someone's own machine. It sees jobs, and no other mail, result or memory; nor can it list keys.
    "remote": f"{_JUDGE} ~fw:box:runner.* ~fw:seen:job-* ~fw:result:job-* ~fw:beat:remote.* ~fw:log:remote.* "
    f"%W~fw:dead %R~fw:cancel:job-* %R~fw:limits %R~fw:version {_COMMANDS} -scan -randomkey",
    "reconciler": _CONTROL,
    "orchestrator": f"{_CONTROL} ~fw:trace:* ~fw:cancel:* ~fw:rate:* ~fw:run:* ~fw:runs ~fw:memory:* ~fw:heard:* "
    "~fw:bridges ~fw:verification:* ~fw:verifications ~fw:approvals ~fw:decision:* &agent.*.in +psubscribe",
    "backup": f"~fw:* {_COMMANDS}",
    # It can send and listen, but not answer in an agent's name.
    "client": "+@connection -@dangerous +get %R~fw:result:* (+publish &agent.*.in) "
    "(+subscribe +psubscribe +unsubscribe +punsubscribe &*)",
}
CERTIFICATE, KEY, TLS_PORT = "tls.crt", "tls.key", 6380
CONTAINER_OWNERS = {"orchestrator.url": 10001, "token": 10001, "client.url": 999, KEY: 999}
"""The uid that owns each secret under Compose. The rest belong to root, which the reconciler runs as."""


class TlsEndpoint(NamedTuple):
    """Where runners on other machines reach Redis, over TLS."""

    host: str
    port: int

    @staticmethod
    def at(address: str) -> "TlsEndpoint":
        with contextlib.suppress(ValueError):
            address = address.strip()
            is_bare_ipv6 = address.count(":") > 1 and "[" not in address and "/" not in address
            text = f"//[{address}]" if is_bare_ipv6 else address if "//" in address else f"//{address}"
            parts = urlsplit(text)
            if re.fullmatch(r"[\w.:-]+", host := parts.hostname or "") and host not in ("0.0.0.0", "::"):
                return TlsEndpoint(host.encode("idna").decode(), parts.port or TLS_PORT)
        raise InputError(f"{address[:100]!r} is not the HOST or HOST:PORT by which other machines reach this one")

    @property
    def interfaces(self) -> list[str]:
        """The interfaces to listen on. A host name, or an address behind NAT, may stand for any of them."""
        with contextlib.suppress(ValueError, OSError):
            family = socket.AF_INET6 if ipaddress.ip_address(self.host).version == 6 else socket.AF_INET
            socket.create_server((self.host, 0), family=family).close()
            return list(dict.fromkeys(["127.0.0.1", self.host]))
        return ["*", "-::*"]

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def prepare(folder: Path, host: str, port: int, fsync: str, tls_endpoint: TlsEndpoint | None = None) -> dict[str, str]:
    """Write `redis.conf` and a `<role>.url` for each role, keeping secrets that exist. Returns the URLs.

    With a `tls_endpoint` and a `port` of 0, all traffic goes over TLS.
    """
    folder.mkdir(parents=True, exist_ok=True)
    urls = {}
    for role in ROLES:
        path = folder / f"{role}.url"
        password = (path.exists() and urlsplit(path.read_text()).password) or secrets.token_hex(24)
        urls[role] = f"redis://{role}:{password}@{host}:{port}"
        if tls_endpoint and role == "remote":
            urls[role] = f"rediss://{role}:{password}@{tls_endpoint}"
        elif tls_endpoint and not port:
            urls[role] = f"rediss://{role}:{password}@{host}:{tls_endpoint.port}"
            urls[role] = urls[role] if role == "client" else trusting(urls[role], folder / CERTIFICATE)
        write_secret(path, urls[role])
    if tls_endpoint:
        _certify(folder, [tls_endpoint.host, host])
    tls = (tls_endpoint.port, folder) if tls_endpoint else None
    write_secret(folder / "redis.conf", configuration(urls, port, fsync, tls), 0o644)
    return urls


def configuration(urls: dict[str, str], port: int, fsync: str, tls: tuple[int, Path] | None) -> str:
    """Returns the text of redis.conf, which holds only hashes of the passwords."""
    memory = RedisSettings.read().memory_bytes()
    buffer = min(256 << 20, memory // 4)
    settings = SETTINGS.format(fsync=fsync, maxmemory=int(DATA_SHARE * memory), buffer=buffer, half_buffer=buffer // 2)
    lines = [f"port {port}", settings.strip()]
    if tls:
        files = (str(tls[1] / name).replace("\\", "\\\\").replace('"', '\\"') for name in (CERTIFICATE, KEY))
        lines += [f"tls-port {tls[0]}", 'tls-cert-file "{}"\ntls-key-file "{}"'.format(*files), "tls-auth-clients no"]
    for role, rules in ROLES.items():
        digest = hashlib.sha256(unquote(urlsplit(urls[role]).password or "").encode()).hexdigest()
        lines.append(f"user {role} reset on #{digest} {rules}")
    return "\n".join(lines) + "\n"


def _certify(folder: Path, hosts: list[str]) -> None:
    from orchestrator.certificate import needs_making, self_signed  # Late: it is slow to import, and rarely needed.

    if needs_making(folder / CERTIFICATE, hosts) or not (folder / KEY).exists():
        certificate, key = self_signed(hosts)
        write_secret(folder / KEY, key)
        write_secret(folder / CERTIFICATE, certificate, 0o644)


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


def _url_in(path: Path) -> str:
    """Reads a role's URL. One with no password is refused, since anyone could then log in as that role."""
    with reported_as(f"cannot read {path}", f"each of {', '.join(ROLES)} needs one"):
        url = utf8_text(path.read_bytes(), path).strip()
    with contextlib.suppress(ValueError):
        if urlsplit(url).password:
            return url
    raise InputError(f"{path} must hold a URL with a password, such as redis://{path.stem}:PASSWORD@HOST:6379")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--urls", type=Path, help="write only redis.conf, for the passwords in this folder's URLs")
    parser.add_argument("--tls", type=Path, help=f"with --urls, a folder that holds {CERTIFICATE} and {KEY}")
    args, settings = parser.parse_args(), RedisSettings.read()
    if args.urls:
        urls = {role: _url_in(args.urls / f"{role}.url") for role in ROLES}
        text = configuration(urls, 6379, settings.fsync, args.tls and (TLS_PORT, args.tls))
        with reported_as(f"cannot write {args.folder / 'redis.conf'}"):
            args.folder.mkdir(parents=True, exist_ok=True)
            return write_secret(args.folder / "redis.conf", text, 0o644)
    tls_endpoint = TlsEndpoint.at(settings.runners) if settings.runners else None
    with reported_as(f"cannot write in {args.folder}"):
        prepare(args.folder, "redis", 6379, settings.fsync, tls_endpoint)
        stack_token(args.folder, take_secret(TOKEN))
    for name, owner in CONTAINER_OWNERS.items():
        if (args.folder / name).exists():
            os.chown(args.folder / name, owner, owner)


if __name__ == "__main__":
    serve(main)
