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
    replayed_usd: float = 0


@dataclass
class SuiteBudget:
    cap_usd: float = DEFAULT_SUITE_USD
    spent_usd: float = 0
    replayed_usd: float = 0
    """What replayed calls cost when they were recorded. Nobody pays it again, but it counts towards the cap."""

    @classmethod
    def of(cls, *budgets: SearchBudget) -> "SuiteBudget":
        """Takes the cap from the first of the budgets that sets one."""
        return cls(next(filter(None, (budget.suite_usd for budget in budgets)), DEFAULT_SUITE_USD))

    def share(self, ways: int = 1) -> dict[str, float]:
        """Returns the budget field that holds each of `ways` simultaneous runs to its part of what is left."""
        return {"suite_usd": max(round((self.cap_usd - self.spent_usd - self.replayed_usd) / ways, 9), LEAST_USD)}

    def charge(self, folder: RunFolder) -> None:
        """Adds a run's cost, from its trace, since a run that failed or was interrupted has no receipt."""
        self.add(Cost.of(use for uses in folder.record().uses.values() for use in uses))

    def add(self, cost: Cost) -> None:
        self.spent_usd += cost.priced_usd
        self.replayed_usd += cost.replayed_usd

    def save(self, out: Path) -> None:
        if self.spent_usd or self.replayed_usd or (out / SPENT).exists():
            save(out, {SPENT: _Spent(usd=self.spent_usd, replayed_usd=self.replayed_usd).model_dump_json()})

    def resume(self, out: Path) -> None:
        try:
            spent = _Spent.model_validate_json((out / SPENT).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return
        except (OSError, ValueError):
            raise InputError(f"{out / SPENT} cannot be read; delete it to count the suite's cost from zero") from None
        self.spent_usd, self.replayed_usd = spent.usd, spent.replayed_usd

    def __str__(self) -> str:
        replayed = f", which also counts ${self.replayed_usd:.4f} of replayed calls" if self.replayed_usd else ""
        return f"${self.spent_usd:.4f} of the ${self.cap_usd:g} that the suite may spend{replayed}"
