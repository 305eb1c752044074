"""An agent's card: Markdown whose front matter says what the agent may do, and whose body is its role."""

import re
from pathlib import Path
from typing import Literal

import yaml
from pydantic import ConfigDict, PositiveInt, ValidationError

from agent_runtime.contracts.base import Contract, explain
from agent_runtime.contracts.conversation import Level
from agent_runtime.errors import InputError

Effect = Literal["read", "write", "external"]


class Limits(Contract):
    model_config = ConfigDict(extra="forbid")

    tool_calls: PositiveInt = 8
    """For one message."""


class Card(Contract):
    model_config = ConfigDict(extra="forbid")  # A misspelt key must not pass for a default.

    name: str
    description: str
    capabilities: tuple[str, ...] = ()
    scopes: tuple[Effect, ...] = ("read",)
    """The effects that its tools may have."""
    tools: tuple[str, ...] = ()
    delegates: tuple[str, ...] = ()
    model: Level = "standard"
    limits: Limits = Limits()
    role: str


def prompts_folder() -> Path:
    """Inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / "prompts" if (package / "prompts").is_dir() else package.parent / "prompts"


def read_card(path: Path) -> Card:
    parts = re.fullmatch(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|$)(.*)", path.read_text(encoding="utf-8-sig"), re.DOTALL)
    if not parts:
        raise InputError(f"{path}: a card starts with front matter between two `---` lines")
    try:
        fields = yaml.safe_load(parts[1])
        if not isinstance(fields, dict):
            raise InputError(f"{path}: the front matter must be `key: value` lines")
        return Card.model_validate({**fields, "role": parts[2].strip()})
    except yaml.YAMLError as error:
        raise InputError(f"{path}: the front matter is not YAML: {error}") from None
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from None


def built_in_card(name: str) -> Card:
    return read_card(prompts_folder() / "agents" / f"{name}.md")
