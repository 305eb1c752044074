"""The part of the largest-shapes gate that deals with a grid whose cap no emulated shape reaches."""

from agent_runtime.contracts.verdict import Resources
from gpu_runner.toolchains.emulation.base import CUT_CONFIG
from gpu_runner.verify.context import RejectedError, VerificationContext, launches_of

_SEED = 4003


def loops_over_its_grid(context: VerificationContext, capped: Resources) -> bool:
    """Returns whether the kernel is still right on fewer blocks than it asked for, as a grid-stride loop is.

    A failure shows nothing, since a right kernel may count on each block to write a partial result.
    """
    if capped.grid[:1] != (capped.blocks,):
        return False
    label = f"{capped.kernel} on fewer blocks"
    case, _ = context.usable_case(("normal", "own inputs"), context.seed + _SEED)
    context.ask_candidate(label, "cut_grid", capped.kernel)
    try:
        context.run(case, label)
    except RejectedError:
        return False
    context.ask_candidate(label, "cut_grid", None)
    if not any((each.kernel, each.config) == (capped.kernel, CUT_CONFIG) for each in launches_of(context.candidate)):
        return False
    context.notes.append(
        f"{capped.kernel}'s grid stops growing at {capped.blocks:,} blocks, and no shape that large was run; its loop "
        "was checked by giving it fewer blocks than it asked for"
    )
    return True
