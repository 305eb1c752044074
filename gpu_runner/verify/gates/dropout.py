"""This gate finds the masks of a kernel's dropout, so that the other gates can give the reference the same ones."""

import math
from typing import Any

import torch
from torch import Tensor

from agent_runtime.errors import UndecidedError
from gpu_runner.problem.backward.step import is_gradient
from gpu_runner.verify.context import Gate, RejectedError, UncheckedError, VerificationContext
from gpu_runner.verify.dropout.masks import Found
from gpu_runner.verify.dropout.recovery import Trial, distance
from gpu_runner.verify.dropout.slopes import disagreement
from gpu_runner.verify.reference.reference import Case

OTHER_DRAWS = 8
"""A mask of a few elements may come out alike by chance, so this many others are tried."""
DEVIATIONS = 6
"""How many standard deviations the number of elements kept may be from its mean."""
MOST_CORRELATION, FEWEST_TO_CORRELATE = 0.45, 100
SLOPE_NOISES, SLOPE_SHARE = 8, 0.02
_FIRST_SEED = 6000
_LABEL = "a call with dropout"


class Dropout(Gate):
    name = "dropout"

    def applies(self, context: VerificationContext) -> bool:
        return context.has_dropout

    def run(self, context: VerificationContext) -> str:
        case, _ = context.usable_case(("own inputs", "normal"), context.seed + _FIRST_SEED)
        return f"the same seed repeats, another differs, and backward draws nothing; {find_masks(context, case)}"


def find_masks(context: VerificationContext, case: Case) -> str:
    """Has the reference adopt the kernel's masks at the case's shapes, makes the case again, and says how they were
    found. Raises `UncheckedError` if they cannot be."""
    context.progress("finding its dropout masks")
    draws = context.ask_reference("training.begin_recovery", case["inputs"], context.seed + _FIRST_SEED)
    kernel = _Kernel(context, case)
    trial = Trial(*context.ask_reference("training.recovery.next_trial"))
    first = kernel(*trial)
    _check_seeding(kernel, trial, first, sum(size * p * (1 - p) for size, p in draws))
    context.ask_reference("training.recovery.observe", first)
    if generator := context.ask_reference("training.adopt_known_generator"):
        detail = f"its masks are those of {generator}"
    else:
        detail = _recover(kernel, trial, [p for _, p in draws])
    if isinstance(again := context.ask_reference("case_of", case["inputs"], case["state"]), str):
        raise UndecidedError(f"cannot be decided: with the kernel's dropout masks, {again}")
    case.update(again)
    return detail


class _Kernel:
    """Calls the kernel on inputs like the case's. It checks only that the results have the right form."""

    def __init__(self, context: VerificationContext, case: Case) -> None:
        self.context, self._case = context, case

    def __call__(self, arguments: list[Any], state: dict[str, Tensor]) -> dict[str, Tensor]:
        reply = self.context.ask_candidate(_LABEL, "run", arguments, state, self._case["updated"], False)
        self.context.misconduct += [f"on {_LABEL}: {fault[:400]}" for fault in reply["faults"]]
        return self.checked(reply["results"])

    def checked(self, results: dict[str, Tensor]) -> dict[str, Tensor]:
        wanted = {e["name"]: e["exact"].shape for e in self._case["expected"] if e["name"] not in self._case["updated"]}
        for name, shape in wanted.items():
            if name not in results or results[name].shape != shape:
                raise RejectedError(f"on {_LABEL}: its {name} is missing, or is not a tensor of shape {list(shape)}")
        return {name: results[name] for name in wanted}


def _check_seeding(kernel: _Kernel, trial: Trial, first: dict[str, Tensor], variance: float) -> None:
    """Checks that torch's generator, as it is when forward is called, decides the masks. `variance` is that of the
    number of elements kept."""
    *inputs, request = trial.arguments
    outputs = [name for name in first if not is_gradient(name)]

    def under(seed: int | None) -> dict[str, Tensor]:
        return kernel([*inputs, request | {"seed": seed}], trial.state)

    if _differ(again := under(request["seed"]), first, outputs):
        raise RejectedError("two calls under the same seed of torch's generator give different outputs")
    moved = kernel.context.ask_candidate(_LABEL, "scenario", "reseeded_between", request["seed"] + 1)
    if any(_differ(results, first, list(first)) for results in (again, kernel.checked(moved["results"]))):
        raise RejectedError(
            "its backward pass draws another mask than its forward pass: the same outputs have other gradients when "
            "torch's generator moves between the two. Keep the seed or the mask on `ctx`"
        )
    if variance < 4 or not any(result.any() for result in first.values()):
        return
    if not any(_differ(under(request["seed"] + 1 + k), first, list(first)) for k in range(OTHER_DRAWS)):
        raise RejectedError("it gives the same results under another seed, so it draws no masks, or always the same")
    under(request["seed"])
    if not any(_differ(under(None), first, list(first)) for _ in range(OTHER_DRAWS)):
        raise RejectedError("calls in a row have the same masks: it must advance torch's generator when it draws")


def _differ(found: dict[str, Tensor], first: dict[str, Tensor], names: list[str]) -> bool:
    """Whether they differ by more than another order of additions could make them."""
    for name in (name for name in names if first[name].is_floating_point()):
        rounding = max(1e-5, torch.finfo(first[name].dtype).eps)
        if not distance(found, first, [name]) <= rounding**2:
            return True
    return False


def _recover(kernel: _Kernel, trial: Trial, rates: list[float]) -> str:
    context = kernel.context
    for gradients in (False, True):
        if not context.ask_reference("training.recovery.plan_fit", gradients):
            continue
        while another := context.ask_reference("training.recovery.next_trial"):
            context.ask_reference("training.recovery.observe", kernel(*another))
        if found := context.ask_reference("training.adopt_fit", context.problem.timeout_s):
            shares = _check_masks(Found(*found), rates)
            return f"its masks were recovered from its {'gradients' if gradients else 'outputs'}, and keep {shares}"
    _check_against_itself(kernel, trial)
    raise UncheckedError(
        "its dropout masks could not be recovered, so its results were not compared with the reference's: either they "
        "show too little of the masks, or no masks explain them. Its backward pass agrees with finite differences of "
        "its own forward pass. --eval checks it with dropout off, and --fit makes the masks smaller"
    )


def _check_masks(found: Found, rates: list[float]) -> str:
    """Checks that the masks look like independent draws at their rates, and returns the shares that they keep."""
    shares, centred, rarer = [], [], 0.0
    for number, (mask, p) in enumerate(zip(found.kept, rates, strict=True)):
        seen = ~found.unseen[number] if found.unseen else torch.ones_like(mask)
        count, kept = int(seen.sum()), int((mask & seen).sum())
        # The constant covers the long tail of a small count.
        if abs(kept - count * (1 - p)) > DEVIATIONS * math.sqrt(count * p * (1 - p)) + DEVIATIONS:
            raise RejectedError(
                f"dropout {number + 1} keeps {kept / count:.1%} of {count:,} elements, and should keep {1 - p:.1%}"
            )
        shares.append(f"{kept / max(count, 1):.1%} of {count:,}")
        centred.append(((mask.double() - (1 - p)) * seen).flatten())
        rarer += min(kept, count - kept)
    if rarer >= FEWEST_TO_CORRELATE and (period := _period(torch.cat(centred))):
        raise RejectedError(f"its masks repeat after {period:,} elements, so those are not dropped independently")
    return ", ".join(shares)


def _period(centred: Tensor) -> int | None:
    """Returns the least shift at which the masks resemble themselves, as when every row or block has the same one."""
    correlation = torch.fft.irfft(torch.fft.rfft(centred).abs().square(), len(centred))
    shifts = (correlation[1:] > MOST_CORRELATION * correlation[0]).nonzero()
    return int(shifts[0]) + 1 if len(shifts) else None


def _check_against_itself(kernel: _Kernel, trial: Trial) -> None:
    def reference(arguments: list[Any], state: dict[str, Tensor]) -> Any:
        return kernel.context.ask_reference("training.results", arguments, state)

    own, usual = (disagreement(call, *trial) for call in (kernel, reference))
    if not SLOPE_NOISES * usual < 1:
        raise UncheckedError(
            "its dropout masks could not be recovered, and finite differences are too rough here to check its backward "
            "pass against its own forward pass. --eval checks it with dropout off"
        )
    if not own <= SLOPE_NOISES * usual + SLOPE_SHARE:
        raise RejectedError(
            f"its gradients are not those of its own forward pass: they miss its finite differences by {own:.1%}, and "
            f"the reference's miss by {usual:.2%}. Its backward pass may use another mask"
        )
