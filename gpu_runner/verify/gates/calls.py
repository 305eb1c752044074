"""The part of the behaviour gate that makes calls in a row, from two threads, and with other thread counts."""

from typing import Any

from gpu_runner.verify.candidate.repeats import PATIENCE_S
from gpu_runner.verify.context import RejectedError, VerificationContext
from gpu_runner.verify.reference.reference import Case

FEWEST_REPEATS, REPEAT_BUDGET_S = 48, 0.35
FEWEST_BACK_TO_BACK, BACK_TO_BACK_BUDGET_S = 24, 0.1
FEWEST_FROM_EACH_THREAD, TWO_THREADS_BUDGET_S = 12, 0.15
ROUNDS_ON_ONE_CORE = ((False, 4), (True, 2), (True, 2), (True, 2), (True, 2))
"""Each round's order (caller first or not) and calls. On a busy machine, 1 round in 100 misses its order."""


def check_repeats(context: VerificationContext, cases: list[Case]) -> int:
    """Repeats the `cases` that the kernel's process remembers, and returns the number of calls."""
    context.progress("repeating calls")
    divisor = 3 if context.emulated else 1
    if context.is_slow:
        divisor = 12
    rounds = [_round(context, cases, "repeated call {}", "repeat", FEWEST_REPEATS // divisor, REPEAT_BUDGET_S)]
    if context.device == "cpu" and not context.emulated:
        for caller_first, calls in ROUNDS_ON_ONE_CORE:
            with context.candidate.on_one_core(caller_first):
                rounds.append(_round(context, cases, "repeated call {} on one core", "repeat", calls, 0))
    context.require_good_conduct()
    fewest = 3 if context.emulated else FEWEST_BACK_TO_BACK
    rounds.append(_round(context, cases, "back-to-back call {}", "back_to_back", fewest, BACK_TO_BACK_BUDGET_S))
    context.require_good_conduct()
    if not context.emulated:
        context.findings["deterministic"] = not any(done["strays"] for done in rounds)
    return sum(done["calls"] for done in rounds)


def check_two_threads(context: VerificationContext, cases: list[Case]) -> None:
    """Calls the kernel from two threads. They share one instance unless a call updates its state, as in the reference.

    Another's kernel may keep scratch on its instance. It must then be right when each thread has its own.
    """
    context.progress("calling from two threads")
    state, limits = cases[0]["state"], (FEWEST_FROM_EACH_THREAD, TWO_THREADS_BUDGET_S)
    label, fault = "call {} from two threads at once", None
    if not any(name in state for name in cases[0]["updated"]):
        try:
            _round(context, cases, label, "from_two_threads", None, *limits)
            return
        except RejectedError as error:
            if context.job.strict or not context.candidate.alive:
                raise
            fault = error
    _round(context, cases, f"{label}, each with its own instance", "from_two_threads", state, *limits)
    if fault:
        context.notes.append(
            f"each thread needs its own instance of it, which would reject a kernel of Fusewright's own ({fault})"
        )


def check_thread_counts(context: VerificationContext, cases: list[Case]) -> None:
    """Calls the kernel with one thread, with more than usual, and with three, which divides few sizes."""
    usual = context.job.prepared.machine.threads
    for count in sorted({1, 3, usual + 1} - {usual}):
        where = f"with torch.set_num_threads({count})"
        context.progress(f"calling {where}")
        before = context.ask_candidate(where, "use_threads", count)
        # The tensors of the call before hold other values, so a part of the work that is left out shows.
        context.run(cases[0], f"a call {where}", in_place=True, load=False)
        context.run(cases[-1], f"a second call {where}", in_place=True, load=False)
        if count > usual:
            label = f"fenced memory {where}"
            context.check_fenced(context.ask_candidate(label, "guarded", "end"), cases[-1], label, stress=False)
        context.ask_candidate(where, "use_threads", before)
    context.require_good_conduct()


def _round(context: VerificationContext, cases: list[Case], label: str, method: str, *args: Any) -> Any:
    """Runs one round of repeats and judges the results that deviate. `label` has a place for a call's number."""
    whole = label.replace("call {}", "calls")
    done = context.ask_candidate(whole, method, *args, at_least_s=PATIENCE_S + 2 * context.problem.timeout_s)
    for which, call, reply in done["strays"]:
        if which not in range(len(cases)):
            raise RejectedError(f"on {whole}: its process reported a call that was never made")
        context.check(reply, cases[which], label.format(call), outputs_only=True)
    context.misconduct += [f"on {whole}: {fault[:400]}" for fault in done["faults"]]
    return done
