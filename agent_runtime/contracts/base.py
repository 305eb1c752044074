"""The base classes of every contract, and the wording of their validation errors."""

from collections.abc import Sequence
from typing import Any, Protocol

from pydantic import BaseModel, ConfigDict, model_validator


class Contract(BaseModel):
    """A value that is immutable, and that ignores the fields that a later release adds."""

    model_config = ConfigDict(frozen=True, extra="ignore")


class Declared(Contract):
    """A value that a person writes. A misspelt key is an error, and a key left empty takes its default."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given or {}
        return {key: value for key, value in given.items() if value is not None or key not in cls.model_fields}


class Invalid(Protocol):
    def errors(self) -> Sequence[Any]: ...


def explain(error: Invalid) -> str:
    """Returns the first few faults on one line, without the values, which can be whole files."""
    faults = [(".".join(map(str, f["loc"])), f["msg"].removeprefix("Value error, ")) for f in error.errors()[:3]]
    return "; ".join(": ".join(filter(None, fault)) for fault in faults)
