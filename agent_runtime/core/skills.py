"""Skills: folders with a SKILL.md. Code filters them by their tags, and the LLM chooses among the rest."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError, field_validator

from agent_runtime.contracts.base import Contract, explain
from agent_runtime.contracts.problem import Machine
from agent_runtime.core.cards import prompts_folder, read_front_matter
from agent_runtime.core.tool import Tool
from agent_runtime.errors import InputError

STAGES = ("plan", "design", "write", "diagnose")
MOST_SKILL_CHARACTERS = 18_000


class Skill(Contract):
    name: str = Field(pattern=r"^[\w][\w .-]{0,63}$", coerce_numbers_to_str=True)
    description: str = Field(min_length=1, max_length=1024)
    category: str | None = None
    """A `fundamental` skill is loaded without being asked for."""
    metadata: dict[str, Any] = {}  # noqa: RUF012  Pydantic copies it.
    text: str = Field(min_length=1, max_length=MOST_SKILL_CHARACTERS)

    @field_validator("metadata", mode="before")
    @classmethod
    def _empty_is_none(cls, given: Any) -> Any:
        return given or {}

    @property
    def is_fundamental(self) -> bool:
        return (self.category or "").lower() in ("fundamental", "fundamentals")

    def tags(self, key: str) -> set[str]:
        """Returns the tags under a key, which may be a list or words between commas."""
        return set(re.findall(r"[\w.+-]+", str(self.metadata.get(key) or "").lower()))

    def suits(self, dsl: str, machine: Machine, stage: str, framework: str = "torch", backward: bool = False) -> bool:
        aim = machine.aim
        wanted = {"dsl": {dsl}, "target": {aim.device, aim.target}, "stage": {stage}, "framework": {framework}}
        wanted["task"] = {"training" if backward else "inference"}
        return all(not (tags := self.tags(key)) or tags & values for key, values in wanted.items())


class SkillName(Contract):
    name: str


class SkillText(Contract):
    text: str

    def __str__(self) -> str:
        return self.text


READ_SKILL = Tool("read_skill", "read", SkillName, SkillText, "Returns the text of a skill from the catalogue.")


def named_skill(skills: Mapping[str, Skill], name: str) -> Skill:
    if not (skill := skills.get(name.strip())):
        raise InputError(f"there is no skill {name[:80]!r}; there are: {', '.join(skills)}")
    return skill


def read_skill(path: Path) -> Skill:
    fields, text = read_front_matter(path, "skill")
    try:
        skill = Skill.model_validate({**fields, "text": text})
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from None
    if unknown := sorted(skill.tags("stage") - set(STAGES)):
        raise InputError(f"{path}: there is no stage {unknown[0]!r}; the stages are {', '.join(STAGES)}")
    return skill


def load_skills(folders: Iterable[str] = ()) -> dict[str, Skill]:
    """Each folder is a skill or holds skills. A later skill replaces an earlier one of its name."""
    skills = {}
    for folder in (prompts_folder() / "skills", *(Path(given).expanduser() for given in folders)):
        if not folder.is_dir():
            raise InputError(f"there is no folder of skills at {folder}")
        homes = [folder, *(home for home in sorted(folder.iterdir()) if home.is_dir() and home.name[0] not in "._")]
        for path in (path for home in homes for path in home.iterdir() if path.name.lower() == "skill.md"):
            skill = read_skill(path)
            skills[skill.name] = skill
    return skills
