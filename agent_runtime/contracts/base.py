"""The base of every contract."""

from collections.abc import Sequence
from typing import Any, Protocol

from pydantic import BaseModel, ConfigDict, model_validator


class Contract(BaseModel):
    """Immutable, and tolerant of fields that a later release adds."""

    model_config = ConfigDict(frozen=True, extra="ignore")


class Declared(Contract):
    """Written by a person. A misspelt key is an error, and a key left empty takes its default."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: Any) -> Any:
        return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given or {}


class Invalid(Protocol):
    def errors(self) -> Sequence[Any]: ...


def explain(error: Invalid) -> str:
    """The first few faults on one line, without the values, which can be whole files."""
    faults = [(".".join(map(str, f["loc"])), f["msg"].removeprefix("Value error, ")) for f in error.errors()[:3]]
    return "; ".join(": ".join(filter(None, fault)) for fault in faults)
