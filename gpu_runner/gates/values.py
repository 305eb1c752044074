"""Every element of every result is right, on many inputs and with parameters loaded after the first call."""

from agent_runtime.errors import UndecidedError
from gpu_runner.child.cases import INPUT_SETS
from gpu_runner.child.reference import Case
from gpu_runner.gates.base import Bench
from gpu_runner.tolerance import zeros_pass

FEWEST_SETS = 2


class Values:
    name = "values"

    def applies(self, bench: Bench) -> bool:
        return True

    def run(self, bench: Bench) -> str:
        trials: list[tuple[str, str, dict[int, int]]] = [(name, f"'{name}'", {}) for name in INPUT_SETS]
        for leading in bench.job.other_batches:
            trials.append(("normal", f"batch size {', '.join(map(str, dict.fromkeys(leading.values())))}", leading))
        used: list[float] = []
        blank: list[str] = []
        for k, (name, label, leading) in enumerate(trials):
            bench.progress(f"checking values on {label}")
            case = bench.ask_reference("case", name, bench.seed + k, leading)
            if isinstance(case, str):
                bench.notes.append(f"skipped {label}: {case}")
                continue
            used.append(bench.run(case, label, INPUT_SETS[name].stress))
            blank = _blank_outputs(case, INPUT_SETS[name].stress, blank if len(used) > 1 else list(case["sharing"]))
            if len(used) == 1:
                note_emulation(bench)
                bench.notes += [f"on {label}, zeros would pass for {output}" for output in blank]
        if len(used) < FEWEST_SETS:
            raise UndecidedError(
                f"cannot be decided: only {len(used)} input set(s) give a usable reference; {bench.notes[0]}"
            )
        if blank:
            bench.findings["degenerate"] = True
            bench.notes.append(f"degenerate problem: zeros would pass for {' and '.join(blank)} on every input set")
        return f"{len(used)} input sets agree with float64, using at most {max(used):.0%} of the tolerance"


def note_emulation(bench: Bench) -> None:
    bench.emulated |= bool(bench.candidate.call("emulated")["launches"])


def _blank_outputs(case: Case, stress: bool, suspects: list[str]) -> list[str]:
    return [e["name"] for e in case["expected"] if e["name"] in suspects and zeros_pass(e, stress)]
