"""Deployments, and the YAML file that declares them."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from agent_runtime.builtin import POOLS
from agent_runtime.bus import keys
from agent_runtime.contracts.base import Declared, explain
from agent_runtime.contracts.card import Name, checked_name
from agent_runtime.contracts.messages import Limits
from agent_runtime.custom.folder import listed
from agent_runtime.errors import InputError
from agent_runtime.text import utf8_text
from agent_runtime.units import Size
from agent_runtime.yaml_text import load_yaml

MOST_REPLICAS = 200
MAX_FILE_BYTES = 1_000_000
_RESERVED = re.compile(rf"({keys.ORCHESTRATOR}|{keys.RECONCILER})|(.*-)?({'|'.join(POOLS)})-\d+")


def _type(text: str) -> str:
    """Normalises a type's name. `check_types` says whether it exists, which depends on the folder of agents."""
    return kind if (kind := text.strip().lower().replace("_", "-")) in POOLS else checked_name(text.strip())


def _labels(given: Any) -> Any:
    """Turns label values back into text, since YAML reads `true` as a boolean and `80` as a number."""
    if not isinstance(given, dict):
        return given
    return {key: str(v).lower() if isinstance(v, bool | int | float) else v for key, v in given.items()}


Count = Annotated[int, Field(ge=0, le=MOST_REPLICAS, strict=False)]


class Resources(Declared):
    """The limits on one replica. None leaves a limit to the backend."""

    memory: Annotated[int | None, Size, Field(ge=32_000_000)] = None
    cpus: float | None = Field(default=None, ge=0.01, le=4096)
    pids: int | None = Field(default=None, ge=16)
    gpus: int | None = Field(default=None, ge=0, le=64)


def _in_order(bounds: Any) -> Any:
    if (bounds.min or 0) > bounds.max:
        raise ValueError(f"min {bounds.min} is above max {bounds.max}")
    return bounds


class Replicas(Declared):
    min: Count = 1
    max: Count

    @model_validator(mode="before")
    @classmethod
    def _none_at_most(cls, given: Any) -> Any:
        return {"min": 0} | given if isinstance(given, dict) and given.get("max") == 0 else given

    _ordered = model_validator(mode="after")(_in_order)


class Scaling(Declared):
    """A change to a deployment's replicas."""

    min: Count | None = Field(default=None, description="If left out, it stays as it is, or comes down to `max`.")
    max: Count

    def applied_to(self, current: Replicas) -> Replicas:
        return Replicas(min=min(current.min, self.max) if self.min is None else self.min, max=self.max)

    _ordered = model_validator(mode="after")(_in_order)


CountOrRange = BeforeValidator(lambda n: n if isinstance(n, dict | Declared) else {"min": n, "max": n})


class Template(Declared):
    type: Annotated[str, AfterValidator(_type)]
    replicas: Annotated[Replicas, CountOrRange] = Replicas(max=1)
    limits: Resources = Resources()
    concurrency: int = Field(default=8, ge=1, le=32)
    """Messages that one agent works on at once; those that only wait do not count. A runner always has one."""
    node_selector: Annotated[dict[str, str], BeforeValidator(_labels)] = {}
    """The labels that a Kubernetes node must have."""


class Deployment(Template):
    team: Name | None = None
    name: str = ""
    """It is `{team}-{type}`, or a standalone agent's own name."""

    @model_validator(mode="after")
    def _named(self) -> Self:
        if self.team:
            if self.name not in ("", f"{self.team}-{self.type}"):
                raise ValueError(f"in a team it is named {self.team}-{self.type}; leave out the name or the team")
            object.__setattr__(self, "name", f"{self.team}-{self.type}")
        elif not self.name:
            raise ValueError("give it a team, or a name if it stands alone")
        elif _RESERVED.fullmatch(checked_name(self.name)) or self.name in POOLS:
            raise ValueError(f"the name {self.name} is kept for a pool, a team's replica or the stack itself")
        elif self.replicas != Replicas(max=1):
            raise ValueError(f"{self.name} stands alone, so it has one replica; stop it, or put it in a team")
        return self

    def replica_names(self, count: int) -> list[str]:
        return [f"{self.name}-{n}" for n in range(1, count + 1)] if self.team else [self.name]

    def clash(self, other: "Deployment") -> str | None:
        """Returns why the two cannot be in one fleet, if one name would then stand for both."""
        if self.name == other.name:
            return None if self.team == other.team else f"{self.name} names both {self._role} and {other._role}"
        for one, two in ((self, other), (other, self)):
            if one.name == two.team:
                return f"a team and a standalone agent cannot both be named {one.name}"
            if not one.team and one.name == two.type:
                return f"the name {one.name} is kept for the pool of that agent, so no standalone agent can have it"
            for name in (one.name, one.type):
                if two.team and name.rpartition("-")[0] == two.name and name.rpartition("-")[2].isdigit():
                    return f"the name {name} is kept for a replica of {two.name}"
        return None

    @property
    def _role(self) -> str:
        return f"a deployment of the team {self.team}" if self.team else "a standalone agent"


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
        if clash := first_clash(found.values(), found.values()):
            raise ValueError(clash)
        return found

    def with_agents(self, own: Iterable[str]) -> "Fleet":
        """Each of the team's own agents that the file does not place joins its first team."""
        placed = {deployment.type for deployment in self.deployments().values()}
        if not (added := tuple(Template(type=name) for name in own if name not in placed)):
            return self
        name, team = next(iter(self.teams.items()), ("agents", Team()))
        return self.model_copy(update={"teams": self.teams | {name: Team(deployments=(*team.deployments, *added))}})


def first_clash(added: Iterable[Deployment], others: Collection[Deployment]) -> str | None:
    return next((clash for one in added for other in others if (clash := one.clash(other))), None)


def check_types(deployments: Iterable[Deployment], own: Collection[str]) -> None:
    for deployment in deployments:
        if deployment.type not in (*POOLS, *own):
            raise ValueError(f"unknown type {deployment.type!r}; choose from {', '.join((*POOLS, *own))}")
        if deployment.name in own:
            raise ValueError(f"the name {deployment.name} is kept for the pool of that agent")


DEFAULT_FLEET = Fleet(teams={"kernels": Team(deployments=tuple(Template(type=pool) for pool in POOLS))})


def check_fleet_file(path: Path, agents: Path) -> None:
    """Checks the file before a stack starts. It may name an agent whose own file is broken for now."""
    try:
        found = listed(agents)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    read_fleet(path, [*found.files, *(Path(file).stem for file in found.faults)])


def read_fleet(path: Path, own: Collection[str] = ()) -> Fleet:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError("a fleet file may be at most 1 MB")
        # An editor's half-written file must not read as a wish for no agents.
        if not (declared := load_yaml(utf8_text(data, path))):
            raise ValueError("it is empty; write `teams: {}` for a fleet of none")
        fleet = Fleet.model_validate(declared)
        check_types(fleet.deployments().values(), own)
        return fleet
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: {error.problem}") from None
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from None
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None
