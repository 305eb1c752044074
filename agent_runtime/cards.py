"""An agent's card: Markdown whose front matter says what the agent may do, and whose body is its role."""

import json
import re
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import ConfigDict, PositiveInt, ValidationError

from agent_runtime.contracts.base import Contract, explain
from agent_runtime.contracts.conversation import Level
from agent_runtime.errors import InputError
from agent_runtime.text import decoded

Effect = Literal["read", "write", "external"]
MOST_BYTES = 1_000_000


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


def read_front_matter(path: Path, kind: str) -> tuple[dict[str, Any], str]:
    """The fields of a Markdown file, and its body."""
    try:
        with path.open("rb") as file:
            text = re.sub(r"\r\n?", "\n", decoded(file.read(MOST_BYTES), "replace"))
            if file.read(1):
                raise InputError(f"{path} is over the limit of 1 MB for a {kind}")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not (parts := re.fullmatch(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|$)(.*)", text, re.DOTALL)):
        raise InputError(f"{path}: a {kind} starts with front matter between two `---` lines")
    # People write descriptions as sentences, with colons that YAML would take for structure.
    matter = re.sub(
        r"(?m)^description:[ \t]+([^\s'\"|>].*: .*)$(?!\n[ \t])",
        lambda m: f"description: {json.dumps(m[1].strip())}",
        parts[1],
    )
    try:
        fields = yaml.safe_load(matter)
    except yaml.YAMLError as error:
        raise InputError(f"{path}: the front matter is not YAML: {error}") from None
    if not isinstance(fields, dict):
        raise InputError(f"{path}: the front matter must be `key: value` lines")
    return fields, parts[2].strip()


def read_card(path: Path) -> Card:
    fields, role = read_front_matter(path, "card")
    try:
        return Card.model_validate({**fields, "role": role})
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from None


def built_in_card(name: str) -> Card:
    return read_card(prompts_folder() / "agents" / f"{name}.md")
