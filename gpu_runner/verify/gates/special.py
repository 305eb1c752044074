"""The part of the values gate that tries -inf masks, NaNs and infinities. docs/verification.md has its table."""

from collections.abc import Collection

import torch

from gpu_runner.problem.special import MASK, Placing
from gpu_runner.verify.context import VerificationContext, WrongValuesError
from gpu_runner.verify.reference.reference import Case

_FIRST_SEED = 500


def check_special_values(context: VerificationContext, names: Collection[str]) -> list[str]:
    """Returns the sets on which the kernel agrees with the reference throughout."""
    seed = context.seed + _FIRST_SEED
    agrees: dict[str, bool] = {}
    for placing in (Placing(*given) for given in context.ask_reference("special_placings", seed)):
        if placing.name not in names:
            continue
        label = f"'{placing.name}' in input {', '.join(map(str, placing.targets))}"
        context.progress(f"checking values on {label}")
        if isinstance(case := context.ask_reference("special_case", placing, seed), str):
            context.notes.append(f"skipped {label}: {case}")
            continue
        reply = context.call(case, label)
        try:
            context.check(reply, case, label, stress=True)
        except WrongValuesError as error:
            if context.job.strict:
                raise
            _excuse(context, case, placing)
            context.check(reply, case, label, stress=True)
            if agrees.get(placing.name, True):
                context.notes.append(
                    f"it differs from the reference {error}. Only results that those values reach differ, which "
                    "would reject a kernel of Fusewright's own"
                )
            agrees[placing.name] = False
        agrees.setdefault(placing.name, True)
        context.record(reply, case, label)
        del case, reply  # The next are as large.
    return [name for name, agreed in agrees.items() if agreed]


def _excuse(context: VerificationContext, case: Case, placing: Placing) -> None:
    """Marks elements not to judge: under a mask, only the reference's NaNs; otherwise, all that the values change."""
    unspoiled = {} if placing.name == MASK else context.ask_reference("without_special_values", case["updated"])
    for expected in case["expected"]:
        exact, before = expected["exact"], unspoiled.get(expected["name"])
        if before is None:
            expected["excused"] = exact.isnan()
        elif before.shape != exact.shape:
            expected["excused"] = torch.ones_like(exact, dtype=torch.bool)
        else:
            expected["excused"] = exact != before
            if ranking := expected["ranking"]:  # A NaN may stand just where the winner stood, and change no index.
                has_nan = ranking["scores"]["exact"].isnan().any(-1, keepdim=True).movedim(-1, ranking["dim"])
                expected["excused"] |= has_nan.expand(ranking["shape"]).reshape(exact.shape)
