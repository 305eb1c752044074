"""The one place where the orchestrator reads its environment."""

import contextlib
import getpass
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import psutil

from agent_runtime.errors import InputError
from agent_runtime.llm.settings import VARIABLES
from agent_runtime.process import home, take_secret
from agent_runtime.units import parse_bytes, show_bytes

TOKEN, MCP_TOKEN = "FUSEWRIGHT_TOKEN", "FUSEWRIGHT_MCP_TOKEN"
AGENT_URL, RUNNER_URL = "FUSEWRIGHT_AGENT_REDIS_URL", "FUSEWRIGHT_RUNNER_REDIS_URL"
BACKUP_URL = "FUSEWRIGHT_BACKUP_REDIS_URL"
PROVIDER_KEYS = ("ANTHROPIC_API_KEY", "OPENAI_API_KEY")
DEFAULT_PORT = 8470
VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
REDIS_MEMORY, LEAST_REDIS_BYTES = "FUSEWRIGHT_REDIS_MEMORY", 16_000_000


def runs_folder() -> Path:
    return home() / "runs"


def stack_url() -> str | None:
    return os.environ.get("FUSEWRIGHT_URL")


def runners_address() -> str | None:
    return os.environ.get("FUSEWRIGHT_RUNNERS")


def own_team() -> str | None:
    """Whose turn the work that this process sends is taken in."""
    with contextlib.suppress(KeyError, OSError):
        return os.environ.get("FUSEWRIGHT_TEAM") or getpass.getuser()
    return None


def append_fsync() -> str:
    if (policy := os.environ.get("FUSEWRIGHT_FSYNC") or "always") not in ("always", "no"):
        raise InputError(f"FUSEWRIGHT_FSYNC is `always` or `no`, not {policy!r}")
    return policy


def redis_memory_bytes() -> int:
    """What Redis may use in all. By default a quarter of the machine's, since a runner takes the rest."""
    machine = int(psutil.virtual_memory().total)
    if (given := os.environ.get(REDIS_MEMORY, "").strip()) in ("", "0"):
        # A container's limit does not show in the machine's figures.
        for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                machine = min(machine, int(Path(path).read_text()))
        return machine // 4
    try:
        size = parse_bytes(given)
    except InputError as error:
        raise InputError(f"{REDIS_MEMORY}: {error}") from None
    if size < LEAST_REDIS_BYTES:
        raise InputError(f"{REDIS_MEMORY} is {show_bytes(size)}, and Redis needs {show_bytes(LEAST_REDIS_BYTES)}")
    return min(size, machine)


def visible_gpus() -> list[str] | None:
    """None if nothing restricts them. Like CUDA, it stops at the first entry that names no GPU."""
    if (given := os.environ.get(VISIBLE_GPUS)) is None:
        return None
    entries = (entry.strip() for entry in given.split(","))
    return list(dict.fromkeys(itertools.takewhile(re.compile(r"\d+|(GPU|MIG)-.+").fullmatch, entries)))


def allowed_hosts() -> list[str]:
    """Names, with or without a scheme and a port."""
    given = re.findall(r"[^\s,]+", os.environ.get("FUSEWRIGHT_HOSTS", "").lower())
    return [re.sub(r"^\w+://|(:\d+)?(/.*)?$", "", entry) for entry in given]


def egress_hosts() -> str:
    return os.environ.get("FUSEWRIGHT_EGRESS", "")


def inherited_environment(with_keys: bool) -> dict[str, str]:
    """For a child of the stack. It finds this copy of Fusewright, and only agents get anything that looks secret."""
    secret = r"FUSEWRIGHT_(TOKEN|.*REDIS_URL).*" + ("" if with_keys else r"|.*(API_KEY|TOKEN|SECRET|PASSWORD)(_.*)?")
    kept = {name: value for name, value in os.environ.items() if not re.fullmatch(secret, name)}
    root = Path(__file__).parent.parent
    if (root / "pyproject.toml").exists():
        kept["PYTHONPATH"] = os.pathsep.join(
            dict.fromkeys([str(root), *filter(None, kept.get("PYTHONPATH", "").split(os.pathsep))])
        )
    return kept


@dataclass(frozen=True)
class ReplicaUrls:
    """Redis URLs, each with its role's credentials."""

    agent: str
    runner: str

    def of(self, kind: str) -> str:
        return self.runner if kind == "runner" else self.agent


def replica_urls() -> ReplicaUrls:
    agent, runner = take_secret(AGENT_URL), take_secret(RUNNER_URL)
    if not (agent and runner):
        raise InputError(f"the reconciler needs {AGENT_URL} and {RUNNER_URL}")
    return ReplicaUrls(agent, runner)


@dataclass(frozen=True)
class DockerSettings:
    stack: str
    agent_image: str
    runner_image: str
    bus_network: str
    egress_network: str
    proxy: str
    deploy_folder: Path
    model_variables: dict[str, str]
    """The providers' keys, and the other variables that choose models."""


def docker_settings() -> DockerSettings:
    """The names are those that docker-compose.yml gives."""
    stack = os.environ.get("FUSEWRIGHT_STACK") or "fusewright"
    variables = {name: os.environ[name] for name in (*PROVIDER_KEYS, *VARIABLES) if os.environ.get(name)}
    return DockerSettings(
        stack,
        f"{stack}-agent",
        f"{stack}-runner",
        f"{stack}_bus",
        f"{stack}_egress",
        "http://proxy:8888",
        Path("/deploy"),
        variables,
    )


@contextlib.contextmanager
def environment_with(variables: Mapping[str, str]) -> Iterator[None]:
    """For trying settings as an agent would read them."""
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
