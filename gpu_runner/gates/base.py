"""What a gate is, and what it has to work with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.verdict import Timing
from agent_runtime.errors import InputError
from gpu_runner.child.cases import INPUT_SETS
from gpu_runner.sandbox import Child, ChildError
from gpu_runner.tolerance import compare


class RejectedError(Exception):
    """Raised inside a gate; the cascade turns it into the verdict."""


@dataclass
class Bench:
    """One kernel under examination, and the reference beside it."""

    job: VerifyJob
    seed: int
    reference: Child
    candidate: Child
    progress: Callable[[str], None]
    notes: list[str] = field(default_factory=list)
    """Remarks from the gate now running."""
    timing: Timing | None = None

    def ask_reference(self, method: str, *args: Any, at_least_s: float = 0) -> Any:
        return ask_reference(self.reference, method, *args, at_least_s=at_least_s)

    def check(self, results: Any, case: dict[str, Any], name: str, label: str) -> float:
        """The share of the allowance that the results used. Nothing a child sends is taken on trust."""
        wanted = [expected["name"] for expected in case["expected"]]
        if not isinstance(results, dict) or list(results) != wanted or not all(map(torch.is_tensor, results.values())):
            count = len(results) - len(case["updated"]) if isinstance(results, dict) else 0
            raise RejectedError(
                f"on {label}: {count} output(s), and the reference has {len(wanted) - len(case['updated'])}"
            )
        used = 0.0
        for expected in case["expected"]:
            comparison = compare(results[expected["name"]], expected, INPUT_SETS[name].stress)
            if comparison.mismatch:
                raise RejectedError(f"on {label}: {comparison.mismatch}")
            used = max(used, comparison.used)
        return used

    def run(self, case: dict[str, Any], name: str, label: str) -> float:
        try:
            results = self.candidate.call("run", case["inputs"], case["state"], case["updated"])
        except ChildError as error:
            raise RejectedError(f"on {label}: {error}") from None
        return self.check(results, case, name, label)


def ask_reference(child: Child, method: str, *args: Any, at_least_s: float = 0) -> Any:
    """A failure on this side is the problem's, never the kernel's."""
    try:
        return child.call(method, *args, at_least_s=at_least_s)
    except ChildError as error:
        raise InputError(f"the reference failed: {error}") from None


class Gate(Protocol):
    name: str

    def applies(self, job: VerifyJob) -> bool: ...

    def run(self, bench: Bench) -> str:
        """Returns what was established, or raises `RejectedError`."""
