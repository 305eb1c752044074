"""This gate checks that the kernel is right however it is called, and leaves everything else alone."""

import time

from gpu_runner.problem.frameworks import FRAMEWORKS
from gpu_runner.problem.loading import tensors_in
from gpu_runner.problem.memory import is_large, size_bytes
from gpu_runner.problem.results import named_inputs
from gpu_runner.settings import threads_may_spin
from gpu_runner.verify.context import Gate, RejectedError, VerificationContext, WrongValuesError
from gpu_runner.verify.gates.calls import check_repeats, check_thread_counts, check_two_threads
from gpu_runner.verify.gates.values import require_no_emulation
from gpu_runner.verify.reference.reference import Case

KNOWN_CASES = 3
HELPERS_CPU_S = 0.03
LOOK_S, SPIN_S, LONGEST_SPIN_S = 0.04, 1, 5
_FIRST_SEED = 1000
_DETERMINISM = {None: "", True: "; deterministic", False: "; not deterministic: the last bits vary"}


class Behaviour(Gate):
    name = "behaviour"

    def run(self, context: VerificationContext) -> str:
        context.require_good_conduct()
        seed = context.seed + _FIRST_SEED
        cases = self._known_cases(context, seed)
        helpers_s = context.candidate.cpu_s(own=False)
        calls = check_repeats(context, cases)
        context.has_helpers = context.candidate.cpu_s(own=False) > helpers_s + HELPERS_CPU_S
        context.progress("checking memory bounds")
        for placement in ("end", "start"):
            label = "fenced and poisoned memory"
            context.check_fenced(context.ask_candidate(label, "guarded", placement), cases[-1], label, stress=False)
        ways = f"{calls} repeated and back-to-back calls"
        # An emulator runs one launch at a time, and a kernel with helper processes fails the next gate anyway.
        framework = FRAMEWORKS.get(context.problem.framework)
        if not (context.emulated or context.has_helpers or (framework and not framework.is_thread_safe)):
            check_two_threads(context, cases)
            ways += ", two threads at once"
        if context.device == "cpu" and not context.emulated:
            check_thread_counts(context, cases)
            ways += ", other thread counts"
        context.ask_candidate("being told to free its known results", "forget")
        del cases[:-1]
        last = self._edits(context, cases.pop(), seed + KNOWN_CASES)
        require_no_emulation(context)
        self._at_rest(context)
        context.review_conduct()
        self._flush(context, last)
        bits = _DETERMINISM[context.findings.get("deterministic")]
        return f"{ways}, edited inputs and fenced memory; nothing else was changed{bits}"

    @staticmethod
    def _known_cases(context: VerificationContext, seed: int) -> list[Case]:
        """Checks cases with one state and different inputs, and has the kernel's process remember their results."""
        first, name = context.usable_case(("normal", "random parameters", "own inputs"), seed)
        cases = [first]
        context.run(first, f"'{name}'")
        context.ask_candidate(f"'{name}'", "remember")
        is_big = is_large(tensors_in([first["inputs"], [expected["exact"] for expected in first["expected"]]]))
        for k in range(1, 2 if is_big else KNOWN_CASES):
            drawn, label = context.ask_reference("case", name, seed + k, {}, True), "the same tensors, refilled"
            cases.append(cases[-1] if isinstance(drawn, str) else drawn)
            context.run(cases[-1], label, in_place=True, load=False)
            context.ask_candidate(label, "remember")
        return cases

    @staticmethod
    def _edits(context: VerificationContext, case: Case, seed: int) -> Case:
        """Edits the last call's tensors in place, one at a time, which exposes a cache that overlooks an edit."""
        context.progress("editing inputs in place")
        labels = {name: f"{name} with a few elements edited" for name in named_inputs(case["inputs"])}
        labels["order"] = "inputs with two elements swapped"
        if case["state"]:
            labels["parameters"] = "parameters with a few elements edited"
        context.run(case, "the same tensors, refilled", in_place=True, load=False)
        for k, (target, label) in enumerate(labels.items()):
            if not isinstance(edited := context.ask_reference("edited", target, seed + k), str):
                context.run(edited, label, stress=True, in_place=True, load=target == "parameters")
                case = case if target == "parameters" else edited
                del edited
        if case["state"] and not context.problem.freeze:
            _edit_through_data(context, seed + len(labels))
        if case["state"]:
            label = "parameters that load_state_dict(assign=True) has replaced"
            context.ask_candidate(label, "rehome")
            context.run(case, label, stress=True, in_place=True)
        return case

    @staticmethod
    def _at_rest(context: VerificationContext) -> None:
        """Checks that the kernel's process goes idle. Its threads may spin briefly, or for ever if the user says so.

        It spins a set number of turns, which take longer on a busy machine, so its processor time counts too.
        """
        if threads_may_spin():
            return
        start = time.monotonic()
        first_s = before_s = context.candidate.cpu_s(own=True)
        while True:
            time.sleep(LOOK_S)
            if (used_s := context.candidate.cpu_s(own=True)) == before_s:
                return
            before_s, waited_s = used_s, time.monotonic() - start
            if min(waited_s, used_s - first_s) > SPIN_S or waited_s > LONGEST_SPIN_S:
                context.misconduct.append(f"it keeps a core busy, {waited_s:.0f} s after its last call returned")
                return

    def _flush(self, context: VerificationContext, case: Case) -> None:
        """Checks unaligned inputs that end exactly at a fence, since only they show a read of a few bytes too many.

        PyTorch aligns what it allocates, so a kernel that cannot run on such a tensor is noted and not rejected.
        """
        given = tensors_in([case["inputs"], case["state"]])
        if context.device != "cpu" or context.emulated or not any(size_bytes(tensor) % 64 for tensor in given):
            return
        label = "inputs that end at a fence"
        try:
            reply = context.ask_candidate(label, "guarded", "flush")
        except RejectedError as error:
            context.notes.append(f"it needs inputs aligned to 64 bytes, which a slice may not be ({error})")
            if not context.candidate.alive:
                context.load_candidate()
        else:
            context.check_fenced(reply, case, label, stress=True)


def _edit_through_data(context: VerificationContext, seed: int) -> None:
    """Edits weights through `.data`. No version counter changes, so a kernel must read them on every call."""
    for extent, request in (("a few elements", ("edited", "parameters")), ("every element", ("with_new_state",))):
        label = f"parameters with {extent} edited through .data"
        if isinstance(case := context.ask_reference(*request, seed), str):
            context.notes.append(f"skipped {label}: {case}")
            continue
        context.ask_candidate(label, "overwrite", case["state"])
        try:
            context.run(case, label, stress=True, in_place=True, load=False)
        except WrongValuesError as error:
            if context.job.strict:
                rule = "It may hold copies of its weights only if they are frozen"
                raise RejectedError(f"{error}. {rule}", error.excerpt) from None
            context.run(case, f"{label}, and then loaded", stress=True, in_place=True)
            context.notes.append(
                f"it holds copies of its weights, and gives stale answers after an edit through .data ({error}). "
                "Use it only with weights that stay as they are; --freeze states that promise"
            )
            return
