"""Every element of every result is right, on many inputs and with parameters loaded after the first call."""

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.errors import UndecidedError
from gpu_runner.child.cases import INPUT_SETS
from gpu_runner.gates.base import Bench

FEWEST_SETS = 2


class Values:
    name = "values"

    def applies(self, job: VerifyJob) -> bool:
        return True

    def run(self, bench: Bench) -> str:
        trials: list[tuple[str, str, dict[int, int]]] = [(name, f"'{name}'", {}) for name in INPUT_SETS]
        for leading in bench.job.other_batches:
            trials.append(("normal", f"batch size {', '.join(map(str, dict.fromkeys(leading.values())))}", leading))
        used = []
        for k, (name, label, leading) in enumerate(trials):
            bench.progress(f"checking values on {label}")
            case = bench.ask_reference("case", name, bench.seed + k, leading, at_least_s=4 * bench.reference.timeout_s)
            if isinstance(case, str):
                bench.notes.append(f"skipped {label}: {case}")
            else:
                used.append(bench.run(case, name, label))
        if len(used) < FEWEST_SETS:
            raise UndecidedError(
                f"cannot be decided: only {len(used)} input set(s) give a usable reference; {bench.notes[0]}"
            )
        return f"{len(used)} input sets agree with float64, using at most {max(used):.0%} of the tolerance"
