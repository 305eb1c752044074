"""Summarises what a campaign found, in sentences that claim only what was tried and measured."""

from collections import Counter
from collections.abc import Sequence

from agent_runtime.contracts.problem import FROZEN
from agent_runtime.contracts.whole_model import Decision, ModelOutcome, ModelPlan, ModelTiming, Swap
from agent_runtime.units import counted

LIMIT_REACHED = "the limit on kernels was reached, which --max-kernels (max_kernels) raises"
_FATES: dict[Decision, str] = {
    "kept": "kept",
    "no faster": "timed with no gain",
    "wrong": "wrong in the model",
    "no kernel": "left without a kernel",
}


def summary(outcome: ModelOutcome, plan: ModelPlan, swaps: Sequence[Swap], timing: ModelTiming, freeze: bool) -> str:
    kept = [swap for swap in swaps if swap.decision == "kept"]
    told = [_headline(outcome, plan, kept, timing) if swaps else f"No layer of {plan.model} is worth a kernel."]
    if len(kept) < len(swaps):
        told.append(_account(swaps))
    if plan.contention and not kept:
        told.append(f"The profile is only rough, since {plan.contention}, so it may have missed a layer.")
    if freeze and kept:
        told.append(FROZEN)
    return " ".join(told)


def _headline(outcome: ModelOutcome, plan: ModelPlan, kept: Sequence[Swap], timing: ModelTiming) -> str:
    if not timing.optimized:
        return f"{plan.model} is left as it was."
    layers = len({site for swap in kept for site in swap.group.sites})
    swapped, ratio = f"With {counted(len(kept), 'kernel')} in {counted(layers, 'layer')}", timing.optimized.speedup
    if outcome == "faster":
        return f"{swapped}, {plan.model} is {ratio} the speed of the original, end to end."
    span = f"it may have anything from {ratio.low:.2f} to {ratio.high:.2f} times the original's speed"
    return (
        f"{swapped}, {plan.model} gives the same outputs, but the timing decided nothing, "
        f"so no speed-up is claimed: {timing.contention or span}."
    )


def _account(swaps: Sequence[Swap]) -> str:
    counts = Counter(swap.decision for swap in swaps)
    parts = [f"{counts[kind]} {_was(counts[kind])} {fate}" for kind, fate in _FATES.items() if counts[kind]]
    for is_limit, count in Counter(s.reason == LIMIT_REACHED for s in swaps if s.decision == "not tried").items():
        why = LIMIT_REACHED if is_limit else "there was nothing to fuse"
        parts.append(f"{count} {_was(count)} not tried, because {why}")
    return f"Of {counted(len(swaps), 'swap')} considered, {'; '.join(parts)}."


def _was(count: int) -> str:
    return "was" if count == 1 else "were"
