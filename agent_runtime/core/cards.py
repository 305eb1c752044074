"""An agent's card: Markdown whose front matter says what the agent may do, and whose body is its role."""

import difflib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from agent_runtime.contracts.base import explain
from agent_runtime.contracts.card import Card
from agent_runtime.errors import InputError
from agent_runtime.text import utf8_text
from agent_runtime.yaml_text import load_yaml

MOST_BYTES = 1_000_000


def prompts_folder() -> Path:
    """Returns the prompts' folder, which is inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "prompts" if (package / "prompts").is_dir() else package.parent / "prompts"


def read_text(path: Path, kind: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise InputError(f"{path} is over the limit of 1 MB for a {kind}")
    return re.sub(r"\r\n?", "\n", utf8_text(data, path))


def read_front_matter(path: Path, kind: str) -> tuple[dict[str, Any], str]:
    """Returns the fields of a Markdown file, and its body."""
    text = read_text(path, kind)
    if not (parts := re.fullmatch(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|$)(.*)", text, re.DOTALL)):
        raise InputError(f"{path}: a {kind} starts with front matter between two `---` lines")
    # People write descriptions as sentences, with colons that YAML would take for structure.
    matter = re.sub(
        r"(?m)^description:[ \t]+([^\s'\"|>].*: .*)$(?!\n[ \t])",
        lambda m: f"description: {json.dumps(m[1].strip())}",
        parts[1],
    )
    try:
        fields = _with_wildcards(matter)
    except yaml.MarkedYAMLError as error:
        line = text[: parts.start(1)].count("\n") + (error.problem_mark.line if error.problem_mark else 0) + 1
        raise InputError(f"{path}, line {line}: the front matter is not YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: the front matter is not YAML: {error}") from None
    if not isinstance(fields, dict):
        raise InputError(f"{path}: the front matter must be `key: value` lines")
    return fields, parts[2].strip()


def _with_wildcards(matter: str) -> Any:
    """Parses YAML in which `*.example.com`, which YAML takes for a broken alias, needs no quotes."""
    try:
        return load_yaml(matter)
    except yaml.YAMLError:
        return load_yaml(re.sub(r"(?m)(\[|[\[,:-][ \t]+)(\*(?:\.[\w.:-]+)?)(?=[ \t]*(?:[,\]}#]|$))", r'\1"\2"', matter))


def read_card(path: Path) -> Card:
    fields, role = read_front_matter(path, "card")
    return card_of({"name": path.stem, **fields, "role": role}, str(path))


def card_of(fields: dict[str, Any], file: str) -> Card:
    try:
        return Card.model_validate(fields | {"file": file})
    except ValidationError as error:
        stray = next((f["loc"] for f in error.errors() if f["type"] == "extra_forbidden" and len(f["loc"]) == 1), None)
        hint = nearest(str(stray[0]), Card.model_fields) if stray else ""
        raise InputError(f"{file}: {explain(error)}{hint}") from None


def nearest(word: str, known: Iterable[str]) -> str:
    return "".join(f"; did you mean `{close}`?" for close in difflib.get_close_matches(word, list(known), 1))


def built_in_card(name: str) -> Card:
    return read_card(prompts_folder() / "agents" / f"{name}.md").model_copy(update={"file": ""})
