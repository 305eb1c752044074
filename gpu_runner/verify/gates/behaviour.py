"""The kernel is right however it is called, and leaves everything else alone."""

import time

from gpu_runner.problem.loading import tensors_in
from gpu_runner.problem.memory import size_bytes
from gpu_runner.problem.results import named_inputs
from gpu_runner.settings import threads_may_spin
from gpu_runner.verify.context import Bench, RejectedError, WrongValuesError
from gpu_runner.verify.gates.calls import check_repeats, check_thread_counts, check_two_threads
from gpu_runner.verify.gates.values import require_no_emulation
from gpu_runner.verify.reference.reference import Case

KNOWN_CASES = 3
HELPERS_CPU_S = 0.03
LOOK_S, SPIN_S, LONGEST_SPIN_S = 0.04, 1, 5
_FIRST_SEED = 1000


class Behaviour:
    name = "behaviour"

    def applies(self, bench: Bench) -> bool:
        return True

    def run(self, bench: Bench) -> str:
        bench.require_good_conduct()
        seed = bench.seed + _FIRST_SEED
        cases = self._known_cases(bench, seed)
        helpers_s = bench.candidate.cpu_s(own=False)
        calls = check_repeats(bench, cases)
        bench.has_helpers = bench.candidate.cpu_s(own=False) > helpers_s + HELPERS_CPU_S
        bench.progress("checking memory bounds")
        for placement in ("end", "start"):
            label = "fenced and poisoned memory"
            bench.check_fenced(bench.ask_candidate(label, "guarded", placement), cases[-1], label, stress=False)
        ways = f"{calls} repeated and back-to-back calls"
        # An emulator runs one launch at a time, and a kernel with helper processes fails the next gate anyway.
        if not (bench.emulated or bench.has_helpers):
            check_two_threads(bench, cases)
            ways += ", two threads at once"
        if bench.device == "cpu" and not bench.emulated:
            check_thread_counts(bench, cases)
            ways += ", other thread counts"
        last = self._edits(bench, cases[-1], seed + KNOWN_CASES)
        require_no_emulation(bench)
        self._at_rest(bench)
        bench.gather()
        bench.require_good_conduct()
        self._flush(bench, last)
        same = bench.findings.get("deterministic")
        bits = "" if same is None else "; deterministic" if same else "; not deterministic: the last bits vary"
        return f"{ways}, edited inputs and fenced memory; nothing else was changed{bits}"

    @staticmethod
    def _known_cases(bench: Bench, seed: int) -> list[Case]:
        """Cases with one state and different inputs, whose results the kernel's process remembers once they pass."""
        first, name = bench.usable_case(("normal", "random parameters", "own inputs"), seed)
        cases = [first]
        bench.run(first, f"'{name}'")
        bench.ask_candidate(f"'{name}'", "remember")
        for k in range(1, KNOWN_CASES):
            drawn, label = bench.ask_reference("case", name, seed + k, {}, True), "the same tensors, refilled"
            cases.append(cases[-1] if isinstance(drawn, str) else drawn)
            bench.run(cases[-1], label, in_place=True, load=False)
            bench.ask_candidate(label, "remember")
        return cases

    @staticmethod
    def _edits(bench: Bench, case: Case, seed: int) -> Case:
        """Each edit is made alone, to the tensors of the call before, so a cache that overlooks it is used."""
        bench.progress("editing inputs in place")
        labels = {name: f"{name} with a few elements edited" for name in named_inputs(case["inputs"])}
        labels["order"] = "inputs with two elements swapped"
        if case["state"]:
            labels["parameters"] = "parameters with a few elements edited"
        bench.run(case, "the same tensors, refilled", in_place=True, load=False)
        for k, (target, label) in enumerate(labels.items()):
            if not isinstance(edited := bench.ask_reference("edited", target, seed + k), str):
                bench.run(edited, label, stress=True, in_place=True, load=target == "parameters")
                case = case if target == "parameters" else edited
        if case["state"] and not bench.problem.freeze:
            _edit_through_data(bench, seed + len(labels))
        if case["state"]:
            label = "parameters that load_state_dict(assign=True) has replaced"
            bench.ask_candidate(label, "rehome")
            bench.run(case, label, stress=True, in_place=True)
        return case

    @staticmethod
    def _at_rest(bench: Bench) -> None:
        """A pool of threads may spin for a moment before it sleeps, or for ever if the user's settings say so.

        It spins a set number of turns, which take longer on a busy machine, so its processor time counts too.
        """
        if threads_may_spin():
            return
        start = time.monotonic()
        first_s = before_s = bench.candidate.cpu_s(own=True)
        while True:
            time.sleep(LOOK_S)
            if (used_s := bench.candidate.cpu_s(own=True)) == before_s:
                return
            before_s, waited_s = used_s, time.monotonic() - start
            if min(waited_s, used_s - first_s) > SPIN_S or waited_s > LONGEST_SPIN_S:
                bench.misconduct.append(f"it keeps a core busy, {waited_s:.0f} s after its last call returned")
                return

    def _flush(self, bench: Bench, case: Case) -> None:
        """A read of a few bytes too many shows only if the tensor ends at the fence, and so is not aligned.

        PyTorch aligns what it allocates, so a kernel that cannot run on such a tensor is noted and not rejected.
        """
        given = tensors_in([case["inputs"], case["state"]])
        if bench.device != "cpu" or bench.emulated or not any(size_bytes(tensor) % 64 for tensor in given):
            return
        label = "inputs that end at a fence"
        try:
            reply = bench.ask_candidate(label, "guarded", "flush")
        except RejectedError as error:
            bench.notes.append(f"it needs inputs aligned to 64 bytes, which a slice may not be ({error})")
            if not bench.candidate.alive:
                bench.load_candidate()
        else:
            bench.check_fenced(reply, case, label, stress=True)


def _edit_through_data(bench: Bench, seed: int) -> None:
    """Such an edit changes no version counter, so only a kernel that reads its weights on every call follows it."""
    for extent, request in (("a few elements", ("edited", "parameters")), ("every element", ("with_new_state",))):
        label = f"parameters with {extent} edited through .data"
        if isinstance(case := bench.ask_reference(*request, seed), str):
            bench.notes.append(f"skipped {label}: {case}")
            continue
        bench.ask_candidate(label, "overwrite", case["state"])
        try:
            bench.run(case, label, stress=True, in_place=True, load=False)
        except WrongValuesError as error:
            if bench.job.strict:
                raise RejectedError(f"{error}. It may hold copies of its weights only if they are frozen") from None
            bench.run(case, f"{label}, and then loaded", stress=True, in_place=True)
            bench.notes.append(
                f"it holds copies of its weights, and gives stale answers after an edit through .data ({error}). "
                "Use it only with weights that stay as they are; --freeze states that promise"
            )
            return
