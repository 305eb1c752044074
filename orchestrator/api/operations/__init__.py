"""Everything that can be asked of a stack."""

from typing import Any

from orchestrator.api.operations import fleet, messages, runs
from orchestrator.api.operations.base import Operation

OPERATIONS: dict[str, Operation[Any]] = {
    found.name: found
    for file in (runs, messages, fleet)
    for found in vars(file).values()
    if isinstance(found, Operation)
}
