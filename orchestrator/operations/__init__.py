"""Everything that can be asked of a stack."""

from typing import Any

from orchestrator.operations import fleet, messages, runs
from orchestrator.operations.base import Operation

OPERATIONS: dict[str, Operation[Any]] = {
    found.name: found
    for file in (runs, messages, fleet)
    for found in vars(file).values()
    if isinstance(found, Operation)
}
