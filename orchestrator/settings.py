"""The one place where the orchestrator reads its environment."""

import contextlib
import getpass
import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from agent_runtime.errors import InputError
from agent_runtime.llm.settings import PROJECT_FILE, USER_FILE_TEXT, VARIABLES
from agent_runtime.process import home, take_secret
from agent_runtime.text import decoded

TOKEN, MCP_TOKEN = "FUSEWRIGHT_TOKEN", "FUSEWRIGHT_MCP_TOKEN"
AGENT_URL, RUNNER_URL = "FUSEWRIGHT_AGENT_REDIS_URL", "FUSEWRIGHT_RUNNER_REDIS_URL"
BACKUP_URL = "FUSEWRIGHT_BACKUP_REDIS_URL"
PROVIDER_KEYS = ("ANTHROPIC_API_KEY", "OPENAI_API_KEY")
DEFAULT_PORT = 8470
SECRETS_FILE = "agents.env"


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
    provider_keys: dict[str, str]
    """And the other variables that choose models."""
    models_file: Path | None = None

    def for_agents(self) -> dict[str, str]:
        """The file is read each time, so that saving it rolls the agents."""
        with contextlib.suppress(OSError):
            if self.models_file:
                return self.provider_keys | {USER_FILE_TEXT: decoded(self.models_file.read_bytes(), "replace")}
        return self.provider_keys

    def for_own_agents(self) -> dict[str, str]:
        """The NAME=VALUE lines of `agents.env`, beside the models' file."""
        try:
            text = decoded(self.models_file.with_name(SECRETS_FILE).read_bytes(), "replace") if self.models_file else ""
        except OSError:
            return {}
        lines = (
            re.fullmatch(r"""(?:export\s+)?(\w+)\s*=\s*(?:(["'])(.*)\2|(.*?))(?:\s+#.*)?""", line.strip())
            for line in text.splitlines()
        )
        return {found[1]: found[3] or found[4] or "" for found in lines if found}


def docker_settings() -> DockerSettings:
    """The names are those that docker-compose.yml gives."""
    stack = os.environ.get("FUSEWRIGHT_STACK") or "fusewright"
    keys = {name: os.environ[name] for name in (*PROVIDER_KEYS, *VARIABLES) if os.environ.get(name)}
    return DockerSettings(
        stack,
        f"{stack}-agent",
        f"{stack}-runner",
        f"{stack}_bus",
        f"{stack}_egress",
        "http://proxy:8888",
        keys,
        Path("/deploy", PROJECT_FILE),
    )


def login_link(port: int, token: str) -> str:
    """A browser sends no fragment, so the token stays out of every log but this one."""
    return f"http://127.0.0.1:{port}/#token={quote(token, safe='')}"
