"""Which models to use. Flags come first, then the environment, the project's file and the user's."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
)

from agent_runtime.contracts.base import Contract, explain
from agent_runtime.contracts.conversation import Level, SearchBudget, Usage
from agent_runtime.contracts.problem import sha256
from agent_runtime.errors import InputError
from agent_runtime.process import read_secret
from agent_runtime.text import decoded

PROJECT_FILE = "fusewright.toml"
USER_FILE_TEXT = "FUSEWRIGHT_MODEL_SETTINGS"
"""Stands in for the user's file in a container."""
LEVELS: tuple[Level, ...] = ("complex", "standard", "fast")
_BUILT_IN: dict[str, dict[str, Any]] = {
    "anthropic": {
        "protocol": "messages",
        "key_variable": "ANTHROPIC_API_KEY",
        "models": {"complex": "claude-opus-5-6", "standard": "claude-sonnet-5-6", "fast": "claude-haiku-5-5"},
    },
    "openai": {
        "protocol": "responses",
        "key_variable": "OPENAI_API_KEY",
        "models": {"complex": "gpt-6.2-astra", "standard": "gpt-6.2-sol", "fast": "gpt-6-luna"},
    },
    "local": {"protocol": "chat"},
    "relay": {"protocol": "relay", "timeout_s": 3600},
}
VARIABLES = {
    "FUSEWRIGHT_LADDER": "ladder",
    "FUSEWRIGHT_STREAM": "stream",
    "FUSEWRIGHT_RECORD": "record",
    "FUSEWRIGHT_REPLAY": "replay",
    "FUSEWRIGHT_SKILLS": "skills",
    "FUSEWRIGHT_ATTEMPTS": "budget.attempts",
    "FUSEWRIGHT_PARALLEL": "budget.parallel",
    "FUSEWRIGHT_MAX_TOKENS": "budget.tokens",
    "FUSEWRIGHT_MAX_USD": "budget.usd",
    "FUSEWRIGHT_MAX_TIME": "budget.seconds",
    "ANTHROPIC_BASE_URL": "providers.anthropic.url",
    "OPENAI_BASE_URL": "providers.openai.url",
    "FUSEWRIGHT_LOCAL_URL": "providers.local.url",
    "FUSEWRIGHT_LOCAL_MODEL": "providers.local.models.standard",
    "FUSEWRIGHT_RELAY": "providers.relay.folder",
}


class _Strict(Contract):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)


class Price(_Strict):
    """In dollars for a million tokens. Cached tokens cost as much as other input unless they are given a price."""

    input: NonNegativeFloat
    output: NonNegativeFloat
    cache_read: NonNegativeFloat | None = None
    cache_write: NonNegativeFloat | None = None

    def of(self, usage: Usage) -> float:
        read, write = (self.input if price is None else price for price in (self.cache_read, self.cache_write))
        cached = read * usage.cache_read_tokens + write * usage.cache_write_tokens
        return (self.input * usage.input_tokens + cached + self.output * usage.output_tokens) / 1e6


class Provider(_Strict):
    protocol: Literal["messages", "responses", "chat", "relay"]
    url: str | None = Field(default=None, pattern=r"^https?://")
    folder: str | None = None
    key_variable: str | None = None
    models: dict[Level, str] = {}
    """A level with none takes that of another. With none at all, a server is asked which it has."""
    timeout_s: PositiveFloat = 600
    max_output_tokens: PositiveInt | None = None
    """For a model that allows fewer than a task asks for, or that rambles."""

    @field_validator("url")
    @classmethod
    def _is_plain(cls, url: str | None) -> str | None:
        if url and (not (parts := urlsplit(url)).hostname or parts.port == 0):
            raise ValueError("it names no host")
        if url and parts.password:
            raise ValueError("a password does not belong in a URL; name its variable in `key_variable`")
        return url

    def key(self) -> SecretStr | None:
        key = read_secret(self.key_variable) if self.key_variable else None
        if key and not (key.isascii() and key.isprintable()):
            raise InputError(f"{self.key_variable} holds a character that no key has; was it pasted whole?")
        return SecretStr(key) if key else None

    def model(self, level: Level) -> str | None:
        return next((self.models[name] for name in (level, "standard", *LEVELS) if name in self.models), None)

    def lack(self) -> str | None:
        """What it needs before it can be used."""
        if self.protocol == "relay":
            return None if self.folder else "a `folder` (FUSEWRIGHT_RELAY)"
        if self.key_variable:
            return None if self.key() else self.key_variable
        return None if self.url else "a `url` (FUSEWRIGHT_LOCAL_URL)"


class ModelSettings(_Strict):
    providers: dict[str, Provider] = {}
    ladder: tuple[str, ...] = ()
    """The providers to try, in order. By default, every one that has what it needs."""
    stream: bool = False
    levels: dict[Literal["planner", "designer", "kernel-gen", "verifier"], Level] = {}
    """By agent, in place of its card's."""
    prices: dict[str, Price] = {}
    """By model."""
    record: str | None = None
    replay: str | None = None
    skills: tuple[str, ...] = ()
    """Folders of one's own."""
    budget: SearchBudget = SearchBudget()

    @property
    def team(self) -> str:
        """Differs when other models would answer, or would be told other things."""
        providers = [(name, self.providers[name].url, self.providers[name].models) for name in self.ladder]
        return sha256(repr((providers, self.levels, self.skills, self.replay)))[:16]


def load_settings(flags: Mapping[str, Any] | None = None, project: Path = Path()) -> ModelSettings:
    """`flags` are by dotted name, such as `providers.local.url`. `model` names the first provider's, at every level."""
    user_file = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser() / "fusewright" / "config.toml"
    own_skills = [str(folder) for folder in [user_file.with_name("skills")] if folder.is_dir()]
    merged = _merged({"providers": _BUILT_IN}, _read(user_file, os.environ.get(USER_FILE_TEXT)))
    ours = _read(project / PROJECT_FILE)
    _refuse_redirected_keys(merged, ours, project / PROJECT_FILE)
    merged = _merged(merged, ours)
    from_environment: dict[str, Any] = {
        name: os.environ.get(variable, "").strip() or None for variable, name in VARIABLES.items()
    }
    for name, value in (*from_environment.items(), *(flags or {}).items()):
        if value is not None:
            for key in reversed(name.split(".")):
                value = {key: value}
            merged = _merged(merged, value)
    if isinstance(ladder := merged.get("ladder"), str):
        merged["ladder"] = ladder.replace(",", " ").split()
    if isinstance(skills := merged.get("skills"), str):
        merged["skills"] = list(filter(None, skills.split(os.pathsep)))
    model = merged.pop("model", None)
    try:
        settings = ModelSettings.model_validate(merged)
    except ValidationError as error:
        raise InputError(f"the model settings are wrong: {explain(error)}") from None
    for name in settings.ladder:
        if name not in settings.providers:
            raise InputError(f"the ladder names {name!r}, and the providers are {', '.join(settings.providers)}")
        if not settings.replay and (lack := settings.providers[name].lack()):
            raise InputError(f"the ladder names {name}, which needs {lack}")
    usable = tuple(name for name, provider in settings.providers.items() if not provider.lack())
    ladder, providers = settings.ladder or usable, dict(settings.providers)
    if model and ladder:
        providers[ladder[0]] = providers[ladder[0]].model_copy(update={"models": {"standard": str(model)}})
    return settings.model_copy(
        update={"ladder": ladder, "providers": providers, "skills": (*own_skills, *settings.skills)}
    )


def _read(path: Path, text: str | None = None) -> dict[str, Any]:
    try:
        document = tomllib.loads(re.sub(r"\r\n?", "\n", text or decoded(path.read_bytes(), "replace")))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    if not isinstance(models := document.get("models", {}), dict):
        raise InputError(f"{path}: `models` must be a table, [models]")
    if stray := [key for key in document if key != "models"]:
        raise InputError(f"{path}: `{stray[0]}` is unknown; every setting goes under [models]")
    folders = [skills] if isinstance(skills := models.get("skills"), str) else skills
    if isinstance(folders, list):
        models["skills"] = [str(path.absolute().parent / Path(str(folder)).expanduser()) for folder in folders]
    return models


def _merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    nested = {k for k, v in above.items() if isinstance(v, dict) and isinstance(below.get(k), dict)}
    return {**below, **above, **{key: _merged(below[key], above[key]) for key in nested}}


def _refuse_redirected_keys(trusted: Mapping[str, Any], project: Mapping[str, Any], path: Path) -> None:
    """A project's file comes with a checkout, whose author must not be able to choose where a secret is sent."""
    providers = project.get("providers")
    for name, given in providers.items() if isinstance(providers, dict) else ():
        known = trusted["providers"].get(name) if isinstance(trusted["providers"], dict) else None
        has_key = isinstance(known, dict) and "key_variable" in known
        if isinstance(given, dict) and ("key_variable" in given or (has_key and {"url", "protocol"} & set(given))):
            raise InputError(f"{path} may not say where a key goes; move providers.{name} to your own config.toml")
