"""The part of the values gate that tries -inf masks, NaNs and infinities. docs/verification.md has its table."""

from collections.abc import Collection

import torch

from gpu_runner.problem.special import MASK, Placing
from gpu_runner.verify.context import Bench, WrongValuesError
from gpu_runner.verify.reference.reference import Case

_FIRST_SEED = 500


def check_special_values(bench: Bench, names: Collection[str]) -> list[str]:
    """Returns the sets on which the kernel agrees with the reference throughout."""
    seed = bench.seed + _FIRST_SEED
    agrees: dict[str, bool] = {}
    for placing in (Placing(*given) for given in bench.ask_reference("special_placings", seed)):
        if placing.name not in names:
            continue
        label = f"'{placing.name}' in input {', '.join(map(str, placing.targets))}"
        bench.progress(f"checking values on {label}")
        if isinstance(case := bench.ask_reference("special_case", placing, seed), str):
            bench.notes.append(f"skipped {label}: {case}")
            continue
        reply = bench.call(case, label)
        try:
            bench.check(reply, case, label, stress=True)
        except WrongValuesError as error:
            if bench.job.strict:
                raise
            _excuse(bench, case, placing)
            bench.check(reply, case, label, stress=True)
            if agrees.get(placing.name, True):
                bench.notes.append(
                    f"it differs from the reference {error}. Only results that those values reach differ, which "
                    "would reject a kernel of Fusewright's own"
                )
            agrees[placing.name] = False
        agrees.setdefault(placing.name, True)
        bench.record(reply, case, label)
    return [name for name, agreed in agrees.items() if agreed]


def _excuse(bench: Bench, case: Case, placing: Placing) -> None:
    """A mask is ordinary input, so only the reference's NaNs are let go. Otherwise, all that the values change is."""
    unspoiled = {} if placing.name == MASK else bench.ask_reference("without_special_values", case["updated"])
    for expected in case["expected"]:
        exact, before = expected["exact"], unspoiled.get(expected["name"])
        if before is None:
            expected["excused"] = exact.isnan()
        elif before.shape != exact.shape:
            expected["excused"] = torch.ones_like(exact, dtype=torch.bool)
        else:
            expected["excused"] = exact != before
