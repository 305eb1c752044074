"""The kernel is right however it is called, and leaves everything else alone."""

import time

from gpu_runner.child.caller import Reply
from gpu_runner.child.loading import tensors_in
from gpu_runner.child.memory import size_bytes
from gpu_runner.child.reference import Case
from gpu_runner.child.repeats import PATIENCE_S
from gpu_runner.child.results import named_inputs
from gpu_runner.gates.base import Bench, RejectedError
from gpu_runner.gates.values import require_no_emulation
from gpu_runner.settings import threads_may_spin

FEWEST_REPEATS, REPEAT_BUDGET_S = 48, 0.35
ROUNDS_ON_ONE_CORE = ((False, 4), (True, 2), (True, 2), (True, 2), (True, 2))
"""Whether the caller goes first, and the calls. On a busy machine, about one round in 100 misses that order."""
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
        first, name = bench.usable_case(("normal", "random parameters", "own inputs"), seed)
        second = bench.ask_reference("case", name, seed + 1, {}, True)
        cases = [first, first if isinstance(second, str) else second]
        bench.run(cases[0], f"'{name}'")
        bench.candidate.call("remember")
        bench.run(cases[1], "the same tensors, refilled", in_place=True, load=False)
        bench.candidate.call("remember")
        helpers_s = bench.candidate.cpu_s(own=False)
        calls = self._repeats(bench, cases)
        bench.has_helpers = bench.candidate.cpu_s(own=False) > helpers_s + HELPERS_CPU_S
        bench.progress("checking memory bounds")
        for placement in ("end", "start"):
            label = "fenced and poisoned memory"
            judge_fenced(bench, bench.ask_candidate(label, "guarded", placement), cases[1], label, stress=False)
        last = self._edits(bench, cases[1], seed + 2)
        require_no_emulation(bench)
        self._at_rest(bench)
        bench.gather()
        bench.require_good_conduct()
        self._flush(bench, last)
        same = bench.findings.get("deterministic")
        bits = "" if same is None else "; deterministic" if same else "; not deterministic: the last bits vary"
        return f"{calls} repeated calls, edited inputs and fenced memory; nothing else was changed{bits}"

    @staticmethod
    def _repeats(bench: Bench, cases: list[Case]) -> int:
        bench.progress("repeating calls")
        limit_s = PATIENCE_S + 2 * bench.problem.timeout_s
        fewest = FEWEST_REPEATS // (12 if bench.is_slow else 3 if bench.emulated else 1)
        rounds = [bench.ask_candidate("repeated calls", "repeat", fewest, REPEAT_BUDGET_S, at_least_s=limit_s)]
        if bench.device == "cpu" and not bench.emulated:
            for caller_first, calls in ROUNDS_ON_ONE_CORE:
                with bench.candidate.on_one_core(caller_first):
                    rounds.append(bench.ask_candidate("one core", "repeat", calls, 0, at_least_s=limit_s))
        for done in rounds:
            where = "" if done is rounds[0] else " on one core"
            for which, call, reply in done["strays"]:
                bench.check(reply, cases[which], f"repeated call {int(call)}{where}", outputs_only=True)
            bench.misconduct += [f"on repeated calls: {str(fault)[:400]}" for fault in done["faults"]]
        bench.require_good_conduct()
        if not bench.emulated:
            bench.findings["deterministic"] = not any(done["strays"] for done in rounds)
        return sum(int(done["calls"]) for done in rounds)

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
            judge_fenced(bench, reply, case, label, stress=True)


def judge_fenced(bench: Bench, reply: Reply, case: Case, label: str, stress: bool) -> None:
    bench.misconduct += [f"on {label}: {str(fault)[:400]}" for fault in reply["faults"]]
    bench.require_good_conduct()
    bench.check(reply, case, label, stress)
