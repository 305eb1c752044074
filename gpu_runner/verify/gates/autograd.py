"""This gate checks that a kernel for training keeps autograd's protocol, however a training loop calls it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from agent_runtime.errors import InputError
from gpu_runner.problem.backward.step import GRADIENT, is_gradient
from gpu_runner.verify.context import Gate, RejectedError, VerificationContext, WrongValuesError
from gpu_runner.verify.reference.reference import Case

MOST_SUBSETS, MOST_SLOW_SUBSETS, MOST_OUTPUTS = 8, 3, 4
SECOND_SHARE = 0.05
"""The error that a second derivative may have, as a share of its norm. The gate looks for terms that are missing."""
_FIRST_SEED = 5000
_HOW_TO_REFUSE = "To refuse it, raise in `backward` if `torch.is_grad_enabled()`"


class Autograd(Gate):
    name = "autograd"

    def applies(self, context: VerificationContext) -> bool:
        return context.problem.backward

    def run(self, context: VerificationContext) -> str:
        seed = context.seed + _FIRST_SEED
        case, name = context.usable_case(("normal", "random parameters", "own inputs"), seed)
        context.run(case, f"'{name}'")
        other = context.ask_reference("case", name, seed + 1, {}, True)
        other_inputs = (case if isinstance(other, str) else other)["inputs"]
        _check(context, case, "a step that runs backward twice, with retain_graph", "backward_twice")
        _check(context, case, "two steps that accumulate in .grad", "accumulate")
        _check(context, case, "the first of two forwards before one backward", "two_forwards", other_inputs, True)
        if not any(name in case["state"] for name in case["updated"]):
            _check(
                context, case, "the last of two forwards before their backwards", "two_forwards", other_inputs, False
            )
        del other, other_inputs
        for names in _subsets(case["inputs"][-1]["wanted"])[: MOST_SLOW_SUBSETS if context.is_slow else MOST_SUBSETS]:
            who = f"only {', '.join(names)}" if names else "nothing"
            _check(context, case, f"a call in which {who} needs a gradient", "only", names)
        second = _second_derivative(context, case)
        _check_outputs_alone(context, case)
        return (
            "accumulation, retain_graph, two forwards at once and some gradients alone agree; saved tensors and "
            f"upstream gradients were left alone; {second}"
        )


def _subsets(wanted: list[str]) -> list[list[str]]:
    """Chooses which tensors require a gradient: none; as in a first layer; as in a frozen one; and each alone."""
    inputs = [name for name in wanted if name.startswith("input ")]
    chosen = [[], [name for name in wanted if name not in inputs], inputs, *([name] for name in wanted)]
    return [list(names) for names in dict.fromkeys(map(tuple, chosen)) if len(names) < len(wanted)]


def _check(context: VerificationContext, case: Case, label: str, scenario: str, *args: Any) -> None:
    """Runs a scenario. A kernel that fails it is excused if the reference does too, as one with state may."""
    context.progress(f"checking {label}")
    try:
        _judge(context, case, label, scenario, _ask_kernel(context, label, scenario, *args))
    except RejectedError as fault:
        if not context.candidate.alive:
            raise
        try:
            _judge(context, case, label, scenario, _ask_reference(context, case, scenario, *args))
        except (RejectedError, InputError):
            if not context.reference.alive:
                raise
            context.notes.append(f"skipped {label}, which the reference fails too")
        else:
            raise fault from None


def _judge(context: VerificationContext, case: Case, label: str, scenario: str, reply: Any) -> None:
    if reply["faults"]:
        raise RejectedError(f"on {label}: {reply['faults'][0][:400]}")
    if scenario == "only" and case["masks"]:
        try:
            context.check_results({k: t for k, t in reply["results"].items() if not is_gradient(k)}, case, label)
        except WrongValuesError:
            context.notes.append(f"skipped {label}, since its output differs there, as it would with other masks")
            return
    # A sum of two steps has the rounding errors of both.
    context.check_results(reply["results"], case, label, stress=scenario == "accumulate")


def _ask_kernel(context: VerificationContext, label: str, scenario: str, *args: Any) -> Any:
    return context.ask_candidate(label, "scenario", scenario, *args, at_least_s=3 * context.problem.timeout_s)


def _ask_reference(context: VerificationContext, case: Case, scenario: str, *args: Any) -> Any:
    return context.ask_reference("training.scenario", case["inputs"], case["state"], case["updated"], scenario, *args)


def _check_outputs_alone(context: VerificationContext, case: Case) -> None:
    """Checks a loss that uses only one of several outputs. The values gate has tried the last."""
    names = list(case["inputs"][-1]["upstream_gradients"])
    for name in names[:-1][:MOST_OUTPUTS]:
        inputs = context.ask_reference("training.using_only", case["inputs"], case["state"], name)
        if inputs and not isinstance(alone := context.ask_reference("case_of", inputs, case["state"]), str):
            context.run(alone, f"a loss that uses only {name}")


def _second_derivative(context: VerificationContext, case: Case) -> str:
    """Tries an upstream gradient with a graph, as in a network, and then a constant one, as at its last layer.

    `once_differentiable` refuses only the first. A gradient with no graph cannot be differentiated by itself, but it
    adds nothing to a loss that has other terms. Both are PyTorch's usual ways, so in anyone's kernel they are noted.
    """
    context.progress("checking second derivatives")
    outcome, lapse = _differentiated(context, case, is_upstream_constant=False)
    if not lapse:
        try:
            lapse = _differentiated(context, case, is_upstream_constant=True)[1]
        except WrongValuesError as error:
            lapse = str(error)
        if lapse:
            outcome += ", but not with a constant upstream gradient"
            lapse = f"with a constant upstream gradient, which `once_differentiable` does not guard, {lapse}"
    if lapse and context.job.strict:
        raise RejectedError(lapse)
    context.notes += [lapse] if lapse else []
    return outcome


def _differentiated(context: VerificationContext, case: Case, is_upstream_constant: bool) -> tuple[str, str]:
    """Returns what became of a second derivative, and any lapse. Raises `WrongValuesError` if it is silently wrong."""
    reply = _ask_kernel(context, "a second derivative", "second_derivative", is_upstream_constant, [])
    if reply.get("refusal"):
        return "a second derivative is refused", ""
    graphless = list(reply.get("graphless", ()))
    right = _ask_reference(context, case, "second_derivative", is_upstream_constant, graphless)
    if right.get("refusal"):
        return f"a second derivative was not checked, since the reference has none ({right['refusal'][:120]})", ""
    if fault := next(_second_faults(reply["results"], right["results"]), None):
        raise WrongValuesError(f"{fault}, and nothing is raised. {_HOW_TO_REFUSE}")
    if not (
        lost := [name for name in case["inputs"][-1]["wanted"] if name in graphless and name not in right["graphless"]]
    ):
        return "a second derivative is right", ""
    return "a second derivative is refused by PyTorch alone", (
        f"under create_graph, {GRADIENT}{' and of '.join(lost)} has no graph. Differentiating it by itself raises, but "
        f"as one term of a loss, or behind another layer, its second derivative is silently zero. {_HOW_TO_REFUSE}"
    )


def _second_faults(found: dict[str, Tensor], right: dict[str, Tensor]) -> Iterator[str]:
    norms = {name: float(tensor.double().nan_to_num(0, 0, 0).norm()) for name, tensor in right.items()}
    for name, expected in right.items():
        where = f"its second derivative with respect to {name}"
        if (own := found.get(name)) is None or own.shape != expected.shape:
            yield f"{where} is missing"
            continue
        # One that is zero in exact arithmetic is left with the rounding of the others.
        noise = max(1e-4, 4 * torch.finfo(expected.dtype).eps) * max(norms.values())
        error = float((own.double() - expected.double()).masked_fill(~expected.isfinite(), 0).norm())
        if not error <= SECOND_SHARE * norms[name] + noise:
            how = f"silently wrong, with an error of norm {error:.3g}" if own.any() else "silently zero"
            yield f"{where} is {how}, where the reference's has norm {norms[name]:.3g}"
