"""Summarises what a campaign found, in sentences that claim only what was tried and measured."""

from collections import Counter
from collections.abc import Sequence

from agent_runtime.contracts.verdict import Timing
from agent_runtime.contracts.whole_model import Decision, Group, ModelOutcome, ModelTiming, Swap
from agent_runtime.units import counted, show_time

LIMIT_REACHED = "the limit on kernels was reached, which --max-kernels (max_kernels) raises"
_FATES: dict[Decision, str] = {
    "kept": "kept",
    "no faster": "not shown to be faster",
    "wrong": "wrong in the model",
    "no kernel": "left as the compiler made it",
    "not tried": f"not tried, because {LIMIT_REACHED}",
}


def headline(outcome: ModelOutcome, model: str, timing: ModelTiming, fault: str) -> str:
    if not timing.optimized:
        return f"{model} is left as it was, because {fault.removesuffix('.')}."
    ratio = timing.optimized.speedup
    if outcome == "faster":
        return f"Compiled, {model} is {ratio} the speed of the original, end to end."
    span = f"it may have anything from {ratio.low:.2f} to {ratio.high:.2f} times the original's speed"
    return (
        f"Compiled, {model} gives the same outputs, but the timing decided nothing, "
        f"so no speed-up is claimed: {timing.contention or span}."
    )


def account(trials: Sequence[Swap]) -> str:
    counts = Counter(swap.decision for swap in trials)
    parts = [f"{n} {'was' if n == 1 else 'were'} {fate}" for kind, fate in _FATES.items() if (n := counts[kind])]
    return f"Of {counted(len(trials), 'hot kernel')} for the agents, {'; '.join(parts)}." if trials else ""


def why_no_gain(group: Group, timing: Timing | None, run_ms: float) -> str:
    """Sets an agent's kernel, as the gates timed it, against the compiler's that it would replace."""
    call_ms = group.time_ms / max(group.calls, 1)
    told = (
        f"The compiler's kernel takes {show_time(call_ms)} a call, which is "
        f"{min(group.time_ms / run_ms, 1):.0%} of the run in {counted(group.calls, 'call')}"
    )
    if not timing or timing.contention:
        return told
    told += f"; this one took {show_time(timing.kernel_ms.median)} by itself"
    if (saving_ms := group.calls * (call_ms - timing.kernel_ms.median)) <= 0:
        return f"{told}, so it saves nothing"
    return (
        f"{told}, so it could save {min(saving_ms / run_ms, 1):.1%} at most, "
        "before the cost of calling it from the graph"
    )
