"""The base of every contract."""

from collections.abc import Sequence
from typing import Any, Protocol

from pydantic import BaseModel, ConfigDict


class Contract(BaseModel):
    """Immutable, and tolerant of fields that a later release adds."""

    model_config = ConfigDict(frozen=True, extra="ignore")


class Invalid(Protocol):
    def errors(self) -> Sequence[Any]: ...


def explain(error: Invalid) -> str:
    """The first few faults on one line, without the values, which can be whole files."""
    faults = [(".".join(map(str, f["loc"])), f["msg"].removeprefix("Value error, ")) for f in error.errors()[:3]]
    return "; ".join(": ".join(filter(None, fault)) for fault in faults)
