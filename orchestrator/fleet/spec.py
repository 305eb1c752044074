"""Deployments, and the YAML file that declares them."""

import contextlib
import re
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from agent_runtime.agents import POOLS
from agent_runtime.bus import keys
from agent_runtime.contracts.base import Contract, explain
from agent_runtime.contracts.messages import Limits
from agent_runtime.errors import InputError
from agent_runtime.text import decoded
from agent_runtime.units import parse_bytes

MOST_REPLICAS = 200
MAX_FILE_BYTES = 1_000_000


def _size(value: Any) -> Any:
    try:
        return parse_bytes(value) if isinstance(value, str) else value
    except InputError as error:
        raise ValueError(str(error)) from None


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}", text):
        raise ValueError(f"{text[:70]!r} is not a name: use up to 63 letters, digits, - and _")
    return text


def _known_type(text: str) -> str:
    if (kind := text.strip().lower().replace("_", "-")) not in POOLS:
        raise ValueError(f"unknown type {text[:70]!r}; choose from {', '.join(POOLS)}")
    return kind


Name = Annotated[str, AfterValidator(_name)]
Count = Annotated[int, Field(ge=0, le=MOST_REPLICAS, strict=False)]


class Declared(Contract):
    """A misspelt key is an error, and a key left empty takes its default."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: Any) -> Any:
        return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given or {}


class Resources(Declared):
    """None leaves it to the backend."""

    memory: Annotated[int | None, BeforeValidator(_size), Field(ge=32_000_000)] = None
    cpus: float | None = Field(default=None, ge=0.01, le=4096)
    pids: int | None = Field(default=None, ge=16)


class Replicas(Declared):
    min: Count = 1
    max: Count

    @model_validator(mode="before")
    @classmethod
    def _none_at_most(cls, given: Any) -> Any:
        return {"min": 0} | given if isinstance(given, dict) and given.get("max") == 0 else given

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min {self.min} is above max {self.max}")
        return self


Scale = Annotated[Replicas, BeforeValidator(lambda n: n if isinstance(n, dict | Replicas) else {"min": n, "max": n})]


class Template(Declared):
    type: Annotated[str, AfterValidator(_known_type)]
    replicas: Scale = Replicas(max=1)
    limits: Resources = Resources()
    concurrency: int = Field(default=8, ge=1, le=32)
    """Messages that one agent has in hand at once. A runner always has one."""


class Deployment(Template):
    team: Name | None = None
    name: str = ""
    """`{team}-{type}`, or a standalone agent's own."""

    @model_validator(mode="after")
    def _named(self) -> Self:
        if self.team:
            if self.name not in ("", f"{self.team}-{self.type}"):
                raise ValueError(f"in a team it is named {self.team}-{self.type}; leave out the name or the team")
            object.__setattr__(self, "name", f"{self.team}-{self.type}")
        elif not self.name:
            raise ValueError("give it a team, or a name if it stands alone")
        elif (
            re.fullmatch(rf"({keys.ORCHESTRATOR}|{keys.RECONCILER})|(.*-)?({'|'.join(POOLS)})-\d+", _name(self.name))
            or self.name in POOLS
        ):
            raise ValueError(f"the name {self.name} is kept for a pool, a team's replica or the stack itself")
        elif self.replicas != Replicas(max=1):
            raise ValueError(f"{self.name} stands alone, so it has one replica; stop it, or put it in a team")
        return self

    def replica_names(self, count: int) -> list[str]:
        return [f"{self.name}-{n}" for n in range(1, count + 1)] if self.team else [self.name]


class Team(Declared):
    deployments: tuple[Template, ...] = ()


class Fleet(Declared):
    version: int = Field(default=1, ge=1, le=1)
    teams: dict[Name, Team] = {}
    agents: dict[Name, Template] = {}
    limits: Limits = Limits()

    def deployments(self) -> dict[str, Deployment]:
        placed = [(t, {"team": name}) for name, team in self.teams.items() for t in team.deployments]
        placed += [(template, {"name": name}) for name, template in self.agents.items()]
        if both := sorted(self.teams.keys() & self.agents.keys()):
            raise ValueError(f"a team and a standalone agent cannot both be named {both[0]}")
        found: dict[str, Deployment] = {}
        for template, place in placed:
            deployment = Deployment.model_validate(template.model_dump() | place)
            if found.setdefault(deployment.name, deployment) is not deployment:
                raise ValueError(f"{deployment.name} is declared twice")
        return found


DEFAULT_FLEET = Fleet(teams={"kernels": Team(deployments=tuple(Template(type=pool) for pool in POOLS))})


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Keys are text as typed, so a team can be called `no` or `2024`; and the last of two must not win silently."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


def _load(text: str) -> Any:
    """YAML forbids tabs, but editors write them. A wrong guess at their width misplaces a key, which is an error."""
    for width in (2, 4, 8) if "\t" in text else ():
        with contextlib.suppress(yaml.YAMLError):
            return yaml.load(text.expandtabs(width), _Loader)
    return yaml.load(text, _Loader)


def read_fleet(path: Path) -> Fleet:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError("a fleet file may be at most 1 MB")
        # Names are ASCII, so bytes in another encoding can only be in comments.
        text = decoded(data, errors="replace")
        # An editor's half-written file must not read as a wish for no agents.
        if not (declared := _load(text.replace("\u00a0", " "))):
            raise ValueError("it is empty; write `teams: {}` for a fleet of none")
        fleet = Fleet.model_validate(declared)
        fleet.deployments()
        return fleet
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        raise InputError(
            f"{path}, line {error.problem_mark.line + 1 if error.problem_mark else 1}: {error.problem}"
        ) from None
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from None
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None
