"""This gate checks every element of every result, on many inputs and with parameters loaded after the first call."""

import contextlib

from agent_runtime.errors import UndecidedError
from gpu_runner.problem.backward import upstream
from gpu_runner.problem.backward.step import is_gradient, split_request
from gpu_runner.problem.cases import BACKWARD_SETS, EVERY_SET, INPUT_SETS
from gpu_runner.problem.loading import tensors_in
from gpu_runner.problem.reducing import SLOW_BYTES
from gpu_runner.problem.special import MASK, NANS, SPECIAL_SETS
from gpu_runner.verify.context import Gate, UncheckedError, VerificationContext, launches_of
from gpu_runner.verify.gates.special import check_special_values
from gpu_runner.verify.reference.reference import Case
from gpu_runner.verify.tolerance import zeros_pass

FEWEST_SETS = 2
TELLING = ("own inputs", "normal", "negative", "x1e-3", "-200", "edges", MASK, NANS)
"""A form that is slow to emulate gets fewer input sets, but always these."""
SAMPLES, MOST_DRAWS, MOST_EMULATED_DRAWS, DRAWN_BYTES = 1024, 128, 8, 128_000_000
"""A sampler gets further calls until it has given this many samples, within limits on the calls and on their inputs."""


class Values(Gate):
    name = "values"

    def run(self, context: VerificationContext) -> str:
        names = _affordable(context)
        trials: list[tuple[str, str, dict[int, int]]] = [(n, f"'{n}'", {}) for n in names if n in INPUT_SETS]
        if context.problem.backward:
            trials += [(name, name, {}) for name in BACKWARD_SETS]
        for leading in context.job.other_batches:
            if context.form and context.is_reduced:
                small, own = context.form.shapes, context.forms[-1].shapes
                leading = {k: min(size, small[k][0] + (size > own[k][0])) for k, size in leading.items()}
            trials.append(("normal", f"batch size {', '.join(map(str, dict.fromkeys(leading.values())))}", leading))
        used: list[float] = []
        blank: list[str] = []
        unjudged, chooses = context.unjudged, False
        upstream_ranks: list[int] = []
        gradients: list[str] = []
        for k, (name, label, leading) in enumerate(trials):
            if (EVERY_SET[name].only_for_choices and not chooses) or _adds_nothing(name, upstream_ranks):
                continue
            context.progress(f"checking values on {label}")
            case = context.ask_reference("case", name, context.seed + k, leading)
            if isinstance(case, str):
                context.notes.append(f"skipped {label}: {case}")
                continue
            chooses |= case["chooses"]
            if not used and (request := split_request(case["inputs"])[1]):
                upstream_ranks = [gradient.dim() for gradient in request["upstream_gradients"].values()]
                gradients = list(filter(is_gradient, case["sharing"]))
            with contextlib.nullcontext() if used else _alone_if_it_tunes(context):
                used.append(context.run(case, label, EVERY_SET[name].stress))
            blank = _blank_outputs(case, EVERY_SET[name].stress, blank if len(used) > 1 else list(case["sharing"]))
            del case  # The next is as large.
            if len(used) == 1:
                require_no_emulation(context)
                context.notes += [f"on {label}, zeros would pass for {output}" for output in blank]
        if len(used) < FEWEST_SETS:
            raise UndecidedError(
                f"cannot be decided: only {len(used)} input set(s) give a usable reference; {context.notes[0]}"
            )
        if len(used) - (context.unjudged - unjudged) < FEWEST_SETS:
            raise UncheckedError(
                "on nearly every input set, its results follow ties with too many outcomes to try. Return the indices "
                "too, or break ties by position"
            )
        # One gradient may be zero by nature, as that of a bias before a norm is.
        if any(not is_gradient(name) for name in blank) or (blank and set(gradients) <= set(blank)):
            context.findings["degenerate"] = True
            context.notes.append(f"degenerate problem: zeros would pass for {' and '.join(blank)} on every input set")
        if context.samples:
            drawn = _check_further_samples(context, context.seed + len(trials))
            context.notes.append(
                f"it samples, so each call was compared with eager's under the same seed, with {drawn} further "
                "samples. A fault that moves little probability seldom changes a sample; return the probabilities "
                "too, and they are checked in full"
            )
        detail = f"{len(used)} input sets agree with float64, using at most {max(used):.0%} of the tolerance"
        special = check_special_values(context, names)
        return f"{detail}; so do those with special values ({', '.join(special)})" if special else detail


def _check_further_samples(context: VerificationContext, seed: int) -> int:
    """Returns their number. Ignoring `top_p=0.95` changes one sample in twenty, and a call may give only one."""
    context.progress("checking further samples")
    samples = size_bytes = 0
    for k in range(MOST_EMULATED_DRAWS if context.emulated else MOST_DRAWS):
        name = ("own inputs", "normal")[k % 2]
        if isinstance(case := context.ask_reference("case", name, seed + k, {}), str):
            continue
        context.run(case, f"'{name}', drawn again")
        samples += min((expected["exact"].numel() for expected in case["expected"]), default=SAMPLES)
        size_bytes += sum(tensor.nbytes for tensor in tensors_in([case["inputs"], case["state"]]))
        if samples >= SAMPLES or size_bytes >= DRAWN_BYTES:
            break
    return samples


def _adds_nothing(name: str, upstream_ranks: list[int]) -> bool:
    """Whether a set is like the others for these outputs. A scalar has no layout, though its gradient may be 1 or 0."""
    if name not in BACKWARD_SETS:
        return False
    if BACKWARD_SETS[name].last_output_only:
        return len(upstream_ranks) < 2
    draw = BACKWARD_SETS[name].upstream_gradient
    return draw in (upstream.transposed, upstream.strided, upstream.sparse) and not any(upstream_ranks)


def _alone_if_it_tunes(context: VerificationContext) -> contextlib.AbstractContextManager[object]:
    """A kernel that autotunes does so in its first call, and gets the device to itself, as torch.compile does."""
    tunes = context.job.timing and context.device != "cpu" and "autotune" in context.job.source
    return context.sandbox.lease(context.device) if tunes else contextlib.nullcontext()


def _affordable(context: VerificationContext) -> list[str]:
    every = [*INPUT_SETS, *SPECIAL_SETS]
    count = max(len(every) * SLOW_BYTES // context.form.size_bytes, len(TELLING)) if context.form else None
    chosen = list(dict.fromkeys([*TELLING, *every]))[:count]
    if left_out := [name for name in every if name not in chosen]:
        context.notes.append(f"too large to emulate on every input set, so these were left out: {', '.join(left_out)}")
    return [name for name in every if name in chosen]


def require_no_emulation(context: VerificationContext) -> None:
    if not context.emulated and launches_of(context.candidate):
        raise UncheckedError("it launches Triton, which needs a GPU; with `--dsl triton` it is emulated")


def _blank_outputs(case: Case, stress: bool, suspects: list[str]) -> list[str]:
    return [e["name"] for e in case["expected"] if e["name"] in suspects and zeros_pass(e, stress)]
