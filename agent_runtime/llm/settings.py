"""Which LLMs to use. Flags come first, then the environment, the project's file and the user's.

A provider is used only if the user has named it. A vendor's key or base URL may be in the environment for another
program, so those name nothing; nor does a project's file.
"""

import math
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
from agent_runtime.contracts.conversation import DEFAULT_SUITE_USD, Effort, Level, SearchBudget, Usage
from agent_runtime.contracts.problem import sha256
from agent_runtime.errors import InputError
from agent_runtime.llm.project_file import ProjectFile
from agent_runtime.process import read_secret
from agent_runtime.text import utf8_text

PROJECT_FILE = "fusewright.toml"
USER_FILE_TEXT = "FUSEWRIGHT_MODEL_SETTINGS"
"""This variable holds the text of the user's file, for a container that has no such file."""
LEVELS: tuple[Level, ...] = ("complex", "standard", "fast")
VENDORS = {"anthropic": "https://api.anthropic.com", "openai": "https://api.openai.com/v1"}
"""The built-in hosted providers, and where their SDKs send by default."""
ADVISED_ROOM = 25_000
"""The tokens that OpenAI advises reserving for a reasoning model's reply. Unless it is set, no cap starts lower."""
CACHE_WRITE_FACTOR = 1.25
"""Both vendors charge this much more for input that they also write to their cache."""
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
    "FUSEWRIGHT_MAX_TOOL_CALLS": "budget.tool_calls",
    "FUSEWRIGHT_MAX_TOKENS": "budget.tokens",
    "FUSEWRIGHT_MAX_USD": "budget.usd",
    "FUSEWRIGHT_MAX_SUITE_USD": "budget.suite_usd",
    "FUSEWRIGHT_MAX_TIME": "budget.seconds",
    "ANTHROPIC_BASE_URL": "providers.anthropic.url",
    "OPENAI_BASE_URL": "providers.openai.url",
    "FUSEWRIGHT_LOCAL_URL": "providers.local.url",
    "FUSEWRIGHT_LOCAL_MODEL": "providers.local.models.standard",
    "FUSEWRIGHT_RELAY": "providers.relay.folder",
}


class _Strict(Contract):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True, allow_inf_nan=False)


class Price(_Strict):
    """A price in dollars for a million tokens. By default a cache read costs the same as input, and a write more."""

    input: NonNegativeFloat
    output: NonNegativeFloat
    cache_read: NonNegativeFloat | None = None
    cache_write: NonNegativeFloat | None = None

    def of(self, usage: Usage) -> float:
        read = self.input if self.cache_read is None else self.cache_read
        write = CACHE_WRITE_FACTOR * self.input if self.cache_write is None else self.cache_write
        cached = read * usage.cache_read_tokens + write * usage.cache_write_tokens
        return (self.input * usage.input_tokens + cached + self.output * usage.output_tokens) / 1e6


class Provider(_Strict):
    protocol: Literal["messages", "responses", "chat", "relay"]
    url: str | None = Field(default=None, pattern=r"^https?://")
    folder: str | None = None
    key_variable: str | None = None
    models: dict[Level, str] = {}
    """A level with no LLM takes that of another level. With none at all, the server is asked which it has."""
    timeout_s: PositiveFloat = 600
    max_output_tokens: PositiveInt | None = None
    """The cap on each reply, thinking included. It replaces the one that is worked out for each call."""
    effort: dict[Level, Effort] = {}
    check_truncation: bool = True
    """Turn this off for a server whose usage figures leave out the part of a prompt that it had cached."""

    @field_validator("effort", mode="before")
    @classmethod
    def _for_every_level(cls, effort: Any) -> Any:
        return dict.fromkeys(LEVELS, effort) if isinstance(effort, str) else effort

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

    def llm_for(self, level: Level) -> str | None:
        return next((self.models[name] for name in (level, "standard", *LEVELS) if name in self.models), None)

    def lack(self, name: str) -> str | None:
        """Returns what it needs before it can be used. Without a URL, an SDK would send to its own vendor."""
        if self.protocol == "relay":
            return None if self.folder else "a `folder` (FUSEWRIGHT_RELAY)"
        if not self.url and name not in VENDORS:
            return "a `url` (FUSEWRIGHT_LOCAL_URL)" if name == "local" else "a `url`"
        return self.key_variable if self.key_variable and not self.key() else None

    def is_self_hosted(self, name: str) -> bool:
        """A server that needs no key is taken to be the user's own."""
        return bool(self.url) and name not in VENDORS and not self.key_variable

    def is_vendors_own(self, name: str, vendor: str) -> bool:
        """Returns whether it is the server that the vendor's variables, such as `*_CUSTOM_HEADERS`, were set for."""
        meant = os.environ.get(f"{vendor.upper()}_BASE_URL", "").strip() or VENDORS[vendor]
        return name == vendor and (self.url or meant).rstrip("/") == meant.rstrip("/")


class LlmSettings(_Strict):
    providers: dict[str, Provider] = {}
    ladder: tuple[str, ...] = ()
    """The providers to try, in order. By default, those that the user has set up and that lack nothing."""
    stream: bool = True
    levels: dict[Literal["planner", "designer", "kernel-gen", "verifier"], Level] = {}
    """Maps an agent to the level that replaces its card's."""
    prices: dict[str, Price] = {}
    record: str | None = None
    replay: str | None = None
    skills: tuple[str, ...] = ()
    budget: SearchBudget = SearchBudget()

    @property
    def team(self) -> str:
        """Returns a digest that differs when other LLMs would answer, or would be told other things."""
        providers = [(name, self.providers[name].url, self.providers[name].models) for name in self.ladder]
        efforts = [effort for name in self.ladder if (effort := self.providers[name].effort)]
        return sha256(repr((providers, self.levels, self.skills, self.replay, *efforts)))[:16]

    @property
    def limits(self) -> dict[str, float]:
        """Returns every limit, by its dotted name."""
        budget = self.budget.model_dump() | {"suite_usd": self.budget.suite_usd or DEFAULT_SUITE_USD}
        limits = {f"budget.{key}": value for key, value in budget.items()}
        for name, provider in self.providers.items():
            limits[f"providers.{name}.timeout_s"] = provider.timeout_s
            limits[f"providers.{name}.max_output_tokens"] = provider.max_output_tokens or ADVISED_ROOM
        return {key: math.inf if value is None else value for key, value in limits.items()}


def load_settings(
    flags: Mapping[str, Any] | None = None, project: Path = Path(), to_diagnose: bool = False
) -> LlmSettings:
    """Merges the settings. `flags` have dotted names, and `model` sets the first provider's LLM at every level.

    With `to_diagnose`, the ladder keeps the named providers that lack a key or an address.
    """
    user_file = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser() / "fusewright" / "config.toml"
    from_user = _read(user_file, os.environ.get(USER_FILE_TEXT))
    ours = ProjectFile(project / PROJECT_FILE, _read(project / PROJECT_FILE), user_file)
    below = _merged({"providers": _BUILT_IN}, from_user)
    above = _merged(_from_environment("FUSEWRIGHT_"), _nested(flags or {}))
    users = _validated(_merged(below, above), "the model settings are wrong")
    ours.check_keys(users.providers)
    settings = _validated(_merged(_merged(below, ours.models), above), f"{ours.path} is wrong")
    ours.check_limits(settings.limits, users.limits)

    set_up = {*from_user.get("providers", ()), *above.get("providers", ())}
    named = list(dict.fromkeys([*users.ladder, *(name for name in users.providers if name in set_up)]))
    ours.check_ladder(settings.ladder, named)
    ladder = settings.ladder or users.ladder
    if "ladder" not in users.model_fields_set and not ladder:
        ladder = tuple(name for name in named if to_diagnose or not settings.providers[name].lack(name))
    providers = _with_base_urls(settings.providers, ladder)
    for name in ladder:
        if name not in providers:
            raise InputError(f"the ladder names {name!r}, and the providers are {', '.join(providers)}")
        if not (settings.replay or to_diagnose) and (lack := providers[name].lack(name)):
            raise InputError(f"the ladder names {name}, which needs {lack}")
    if ladder and (model := above.get("model") or from_user.get("model")):
        providers[ladder[0]] = providers[ladder[0]].model_copy(update={"models": {"standard": str(model)}})
    skills = settings.skills
    if (own_skills := user_file.with_name("skills")).is_dir():
        skills = (str(own_skills), *skills)
    return settings.model_copy(update={"ladder": ladder, "providers": providers, "skills": skills})


def _from_environment(prefix: str) -> dict[str, Any]:
    chosen = {name: variable for variable, name in VARIABLES.items() if variable.startswith(prefix)}
    return _nested({name: os.environ.get(variable, "").strip() or None for name, variable in chosen.items()})


def _nested(dotted: Mapping[str, Any]) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for name, value in dotted.items():
        if value is not None:
            for key in reversed(name.split(".")):
                value = {key: value}
            tables = _merged(tables, value)
    return tables


def _validated(given: Mapping[str, Any], fault: str) -> LlmSettings:
    fields = {key: value for key, value in given.items() if key != "model"}
    if isinstance(ladder := fields.get("ladder"), str):
        fields["ladder"] = ladder.replace(",", " ").split()
    if isinstance(skills := fields.get("skills"), str):
        fields["skills"] = list(filter(None, skills.split(os.pathsep)))
    try:
        return LlmSettings.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"{fault}: {explain(error)}") from None


def _with_base_urls(providers: Mapping[str, Provider], ladder: tuple[str, ...]) -> dict[str, Provider]:
    """A vendor's `*_BASE_URL` is read only if that vendor is used, so that a stray one breaks nothing."""
    found = dict(providers)
    for vendor in VENDORS:
        if vendor in ladder and (given := _from_environment(vendor.upper())):
            fields = _merged({vendor: providers[vendor].model_dump()}, given["providers"])
            found |= _validated({"providers": fields}, f"{vendor.upper()}_BASE_URL is wrong").providers
    return found


def _read(path: Path, text: str | None = None) -> dict[str, Any]:
    try:
        document = tomllib.loads(re.sub(r"\r\n?", "\n", text or utf8_text(path.read_bytes(), path)))
    except (FileNotFoundError, NotADirectoryError):
        if path.is_symlink():  # Its caps must not vanish unnoticed.
            raise InputError(f"{path} links to {path.readlink()}, which is not there") from None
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
