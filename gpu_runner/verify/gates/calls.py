"""The part of the behaviour gate that makes calls in a row, from two threads, and with other thread counts."""

from typing import Any

from gpu_runner.verify.candidate.repeats import PATIENCE_S
from gpu_runner.verify.context import Bench, RejectedError
from gpu_runner.verify.reference.reference import Case

FEWEST_REPEATS, REPEAT_BUDGET_S = 48, 0.35
FEWEST_BACK_TO_BACK, BACK_TO_BACK_BUDGET_S = 24, 0.1
FEWEST_FROM_EACH_THREAD, TWO_THREADS_BUDGET_S = 12, 0.15
ROUNDS_ON_ONE_CORE = ((False, 4), (True, 2), (True, 2), (True, 2), (True, 2))
"""Whether the caller goes first, and the calls. On a busy machine, about one round in 100 misses that order."""


def check_repeats(bench: Bench, cases: list[Case]) -> int:
    """`cases` are those that the kernel's process remembers. Returns the number of calls."""
    bench.progress("repeating calls")
    divisor = 12 if bench.is_slow else 3 if bench.emulated else 1
    rounds = [_round(bench, cases, "repeated call {}", "repeat", FEWEST_REPEATS // divisor, REPEAT_BUDGET_S)]
    if bench.device == "cpu" and not bench.emulated:
        for caller_first, calls in ROUNDS_ON_ONE_CORE:
            with bench.candidate.on_one_core(caller_first):
                rounds.append(_round(bench, cases, "repeated call {} on one core", "repeat", calls, 0))
    bench.require_good_conduct()
    fewest = 3 if bench.emulated else FEWEST_BACK_TO_BACK
    rounds.append(_round(bench, cases, "back-to-back call {}", "back_to_back", fewest, BACK_TO_BACK_BUDGET_S))
    bench.require_good_conduct()
    if not bench.emulated:
        bench.findings["deterministic"] = not any(done["strays"] for done in rounds)
    return sum(done["calls"] for done in rounds)


def check_two_threads(bench: Bench, cases: list[Case]) -> None:
    """Threads share one instance, unless its calls update its state, which two could not do in the reference either.

    Another's kernel may keep scratch on its instance. It must then be right when each thread has its own.
    """
    bench.progress("calling from two threads")
    state, limits = cases[0]["state"], (FEWEST_FROM_EACH_THREAD, TWO_THREADS_BUDGET_S)
    label, fault = "call {} from two threads at once", None
    if not any(name in state for name in cases[0]["updated"]):
        try:
            _round(bench, cases, label, "from_two_threads", None, *limits)
            return
        except RejectedError as error:
            if bench.job.strict or not bench.candidate.alive:
                raise
            fault = error
    _round(bench, cases, f"{label}, each with its own instance", "from_two_threads", state, *limits)
    if fault:
        bench.notes.append(
            f"each thread needs its own instance of it, which would reject a kernel of Fusewright's own ({fault})"
        )


def check_thread_counts(bench: Bench, cases: list[Case]) -> None:
    """One thread, more than usual, and a number that divides few sizes."""
    usual = bench.job.prepared.machine.threads
    for count in sorted({1, 3, usual + 1} - {usual}):
        where = f"with torch.set_num_threads({count})"
        bench.progress(f"calling {where}")
        before = bench.ask_candidate(where, "use_threads", count)
        # The tensors of the call before hold other values, so a part of the work that is left out shows.
        bench.run(cases[0], f"a call {where}", in_place=True, load=False)
        bench.run(cases[-1], f"a second call {where}", in_place=True, load=False)
        if count > usual:
            label = f"fenced memory {where}"
            bench.check_fenced(bench.ask_candidate(label, "guarded", "end"), cases[-1], label, stress=False)
        bench.ask_candidate(where, "use_threads", before)
    bench.require_good_conduct()


def _round(bench: Bench, cases: list[Case], label: str, method: str, *args: Any) -> Any:
    """`label` has a place for the number of a call."""
    whole = label.replace("call {}", "calls")
    done = bench.ask_candidate(whole, method, *args, at_least_s=PATIENCE_S + 2 * bench.problem.timeout_s)
    for which, call, reply in done["strays"]:
        if which not in range(len(cases)):
            raise RejectedError(f"on {whole}: its process reported a call that was never made")
        bench.check(reply, cases[which], label.format(call), outputs_only=True)
    bench.misconduct += [f"on {whole}: {fault[:400]}" for fault in done["faults"]]
    return done
