"""The base of every contract."""

from pydantic import BaseModel, ConfigDict


class Contract(BaseModel):
    """Immutable, and tolerant of fields that a later release adds."""

    model_config = ConfigDict(frozen=True, extra="ignore")
