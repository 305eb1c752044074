"""The dollar cap on a suite as a whole: all the problems of `bench`, or all the kernels of a model."""

from dataclasses import dataclass
from pathlib import Path

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.conversation import DEFAULT_SUITE_USD, SearchBudget
from agent_runtime.contracts.search import Cost
from agent_runtime.errors import InputError
from fusewright.suite.progress import save
from orchestrator.storage.run_folder import RunFolder

SPENT = ".spent.json"
LEAST_USD = 1e-9
"""A cap must be positive. This one pays for no call, and still lets a run use its memory and free LLMs."""


class _Spent(Contract):
    version: int = 1
    usd: float


@dataclass
class SuiteBudget:
    cap_usd: float = DEFAULT_SUITE_USD
    spent_usd: float = 0

    @classmethod
    def of(cls, *budgets: SearchBudget) -> "SuiteBudget":
        """Takes the cap from the first of the budgets that sets one."""
        return cls(next(filter(None, (budget.suite_usd for budget in budgets)), DEFAULT_SUITE_USD))

    def share(self, ways: int = 1) -> dict[str, float]:
        """Returns the budget field that holds each of `ways` simultaneous runs to its part of what is left."""
        return {"suite_usd": max(round((self.cap_usd - self.spent_usd) / ways, 9), LEAST_USD)}

    def charge(self, folder: RunFolder) -> None:
        """Adds a run's cost, from its trace, since a run that failed or was interrupted has no receipt."""
        self.spent_usd += Cost.of(use for uses in folder.record().uses.values() for use in uses).priced_usd

    def save(self, out: Path) -> None:
        if self.spent_usd or (out / SPENT).exists():
            save(out, {SPENT: _Spent(usd=self.spent_usd).model_dump_json()})

    def resume(self, out: Path) -> None:
        try:
            self.spent_usd = _Spent.model_validate_json((out / SPENT).read_bytes()).usd
        except (FileNotFoundError, NotADirectoryError):
            return
        except (OSError, ValueError):
            raise InputError(f"{out / SPENT} cannot be read; delete it to count the suite's cost from zero") from None

    def __str__(self) -> str:
        return f"${self.spent_usd:.4f} of the ${self.cap_usd:g} that the suite may spend"
