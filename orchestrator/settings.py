"""The one place where the orchestrator reads its environment."""

import contextlib
import getpass
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote

import psutil
from pydantic import BeforeValidator, field_validator

from agent_runtime.environment import Environment
from agent_runtime.errors import InputError
from agent_runtime.llm.settings import VARIABLES
from agent_runtime.process import home, take_secret
from agent_runtime.units import Size, show_bytes

TOKEN, MCP_TOKEN = "FUSEWRIGHT_TOKEN", "FUSEWRIGHT_MCP_TOKEN"
AGENT_URL, RUNNER_URL = "FUSEWRIGHT_AGENT_REDIS_URL", "FUSEWRIGHT_RUNNER_REDIS_URL"
BACKUP_URL = "FUSEWRIGHT_BACKUP_REDIS_URL"
PROVIDER_KEYS = ("ANTHROPIC_API_KEY", "OPENAI_API_KEY")
DEFAULT_PORT = 8470
VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
LEAST_REDIS_BYTES = 16_000_000


def runs_folder() -> Path:
    return home() / "runs"


class ClientSettings(Environment):
    url: str | None = None
    team: str | None = None

    @property
    def tenant(self) -> str | None:
        """The name that this process's work is queued under, for fair shares. By default it is the user's."""
        with contextlib.suppress(KeyError, OSError):
            return self.team or getpass.getuser()
        return None


class ServerSettings(Environment):
    hosts: str = ""
    egress: str = ""
    stack: str = "fusewright"
    """Compose's project, which the names of its images, networks and containers start with."""

    @property
    def host_names(self) -> list[str]:
        """The names that the HTTP server answers to, without any scheme, port or path."""
        return [re.sub(r"^\w+://|(:\d+)?(/.*)?$", "", entry) for entry in re.findall(r"[^\s,]+", self.hosts.lower())]


class RedisSettings(Environment):
    fsync: Literal["always", "no"] = "always"
    runners: str | None = None
    redis_memory: Annotated[int, Size, BeforeValidator(lambda text: 0 if str(text).strip() in ("", "0") else text)] = 0
    """Kubernetes gives 0 for a container that has no limit."""

    @field_validator("redis_memory")
    @classmethod
    def _is_enough(cls, size: int) -> int:
        if 0 < size < LEAST_REDIS_BYTES:
            raise ValueError(f"it is {show_bytes(size)}, and Redis needs {show_bytes(LEAST_REDIS_BYTES)}")
        return size

    def memory_bytes(self) -> int:
        """Returns what Redis may use in all: by default a quarter of the machine's, since a runner takes the rest."""
        machine = int(psutil.virtual_memory().total)
        if self.redis_memory:
            return min(self.redis_memory, machine)
        # A container's limit does not show in the machine's figures.
        for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                machine = min(machine, int(Path(path).read_text()))
        return machine // 4


def llm_variables() -> dict[str, str]:
    """Returns the providers' keys, and the other variables that choose LLMs."""
    return {name: os.environ[name] for name in (*PROVIDER_KEYS, *VARIABLES) if os.environ.get(name)}


def visible_gpus() -> list[str] | None:
    """Returns the GPUs that CUDA would see, or None for all. CUDA stops at the first entry that names no GPU."""
    if (given := os.environ.get(VISIBLE_GPUS)) is None:
        return None
    entries = (entry.strip() for entry in given.split(","))
    return list(dict.fromkeys(itertools.takewhile(re.compile(r"\d+|(GPU|MIG)-.+").fullmatch, entries)))


def inherited_environment(with_keys: bool) -> dict[str, str]:
    """Returns a child's environment. It finds this copy of Fusewright, and only agents get what looks secret."""
    secret = r"FUSEWRIGHT_(TOKEN|.*REDIS_URL).*" + ("" if with_keys else r"|.*(API_KEY|TOKEN|SECRET|PASSWORD)(_.*)?")
    kept = {name: value for name, value in os.environ.items() if not re.fullmatch(secret, name)}
    root = Path(__file__).parent.parent
    if (root / "pyproject.toml").exists():
        earlier = filter(None, kept.get("PYTHONPATH", "").split(os.pathsep))
        kept["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([str(root), *earlier]))
    return kept


@dataclass(frozen=True)
class ReplicaUrls:
    """The Redis URLs that replicas are given, each with its role's credentials."""

    agent: str
    runner: str

    def of(self, kind: str) -> str:
        return self.runner if kind == "runner" else self.agent


def replica_urls() -> ReplicaUrls:
    agent, runner = take_secret(AGENT_URL), take_secret(RUNNER_URL)
    if not (agent and runner):
        raise InputError(f"the reconciler needs {AGENT_URL} and {RUNNER_URL}")
    return ReplicaUrls(agent, runner)


@contextlib.contextmanager
def environment_with(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets variables for a while, to check settings as an agent would read them."""
    earlier = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            if name in earlier:
                os.environ[name] = earlier[name]
            else:
                del os.environ[name]


def login_link(port: int, token: str) -> str:
    """A browser sends no fragment, so the token stays out of every log but this one."""
    return f"http://127.0.0.1:{port}/#token={quote(token, safe='')}"
