"""The base of every contract."""

from pydantic import BaseModel, ConfigDict, ValidationError


class Contract(BaseModel):
    """Immutable, and tolerant of fields that a later release adds."""

    model_config = ConfigDict(frozen=True, extra="ignore")


def explain(error: ValidationError) -> str:
    """The first few faults on one line, without the values, which can be whole files."""
    faults = error.errors()[:3]
    return "; ".join(": ".join(filter(None, (".".join(map(str, f["loc"])), f["msg"]))) for f in faults)
