"""The part of the values gate that tries -inf masks, NaNs and infinities. docs/verification.md has its table."""

from collections.abc import Collection

import torch

from gpu_runner.problem.backward.step import is_gradient
from gpu_runner.problem.special import INFINITIES, MASK, NANS, Placing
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
        ruined = ruined_gradients(case, placing)
        try:
            context.check(reply, case, label, stress=True)
            if placing.name == NANS and ruined:
                _require_a_trace(reply["results"], ruined, label)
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


def ruined_gradients(case: Case, placing: Placing) -> list[str]:
    """Returns the gradients that are not finite in the reference, if an output is not either. Nobody uses such a step,
    and right formulas spread a NaN differently, so the kernel's gradients are marked as free to hold more of them."""
    gradients = [expected for expected in case["expected"] if is_gradient(expected["name"])]
    spoilt = [e["name"] for e in case["expected"] if gradients and not e["exact"].isfinite().all()]
    for expected in gradients:
        expected["is_spoilt"] = bool(spoilt) if placing.name in (NANS, INFINITIES) else expected["name"] in spoilt
    return [] if all(map(is_gradient, spoilt)) else [name for name in spoilt if is_gradient(name)]


def _require_a_trace(results: dict[str, torch.Tensor], ruined: list[str], label: str) -> None:
    """A loss scaler looks at the gradients alone, to learn that a step must be skipped."""
    if all(result.isfinite().all() for name, result in results.items() if is_gradient(name)):
        raise WrongValuesError(f"on {label}: all its gradients are finite, and in the reference {ruined[0]} is not")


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
