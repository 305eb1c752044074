"""This gate checks the kernel at a sample of the other sizes that the problem's hints and listed cases claim,
or on a live module's other calls."""

from collections.abc import Sequence

from agent_runtime.errors import InputError
from gpu_runner.problem.cases import INPUT_SETS
from gpu_runner.problem.hints import Family, sizes_text, with_listed_case
from gpu_runner.problem.sampling import LARGEST_SAMPLE_BYTES, Sampled
from gpu_runner.targets import judging_device
from gpu_runner.verify.context import Gate, VerificationContext

SETS = ("own inputs", "negative", "normal")
LARGEST_EMULATED_BYTES = 2_000_000
_FIRST_SEED = 3000


class Sizes(Gate):
    name = "sizes"

    def applies(self, context: VerificationContext) -> bool:
        return bool(context.job.prepared.serves)

    def run(self, context: VerificationContext) -> str:
        seed, live = context.seed + _FIRST_SEED, context.problem.live
        if live:
            calls = enumerate(live.calls, 1)
            checked = [label for k, label in calls if check_at(context, label, context.problem.source, seed, call=k)]
        else:
            sources = _sampled_sources(context, seed)
            checked = [label for label, source in sources.items() if check_at(context, label, source, seed)]
        context.ask_candidate("the problem's own sizes", "rebuild", None)
        context.review_conduct()
        return f"right and in bounds at {'; '.join(checked)}" if checked else "no other size could be checked"


def _sampled_sources(context: VerificationContext, seed: int) -> dict[str, str]:
    """Returns the problem's text at each of the sizes and listed cases to check, by their labels."""
    problem = context.problem
    family = Family.of(problem.source, problem.filename)  # In emulation, its other sizes are reduced.
    most_bytes = LARGEST_EMULATED_BYTES if context.emulated else LARGEST_SAMPLE_BYTES
    device, memory_bytes = judging_device(context.device), context.sandbox.settings.memory_bytes
    given = (problem.model_dump_json(), device, seed, most_bytes, memory_bytes)
    sampled = Sampled(*context.ask_reference("sample", *given, child=context.inspector))
    context.notes += sampled.notes
    sources = {sizes_text(sizes): family.at(sizes) for sizes in sampled.sizes}
    return sources | {f"listed case {case + 1}": with_listed_case(problem.source, case) for case in sampled.cases}


def check_at(
    context: VerificationContext,
    label: str,
    source: str,
    seed: int,
    sets: Sequence[str] = SETS,
    calls: int = 0,
    constants: dict[str, str] | None = None,
    call: int = 0,
) -> bool:
    """Checks one size, and returns whether any set was usable. With `calls`, one set runs that often, unfenced.
    `constants` are as in `Form`, and `call` is as in `LiveModule`."""
    context.progress(f"checking {label}")
    reference = context.child("reference")
    live = context.problem.live and context.problem.live.model_copy(update={"call": call})
    problem, checked = context.problem.model_copy(update={"source": source, "live": live}).model_dump_json(), False
    try:
        init_args = context.ask_reference("load", problem, child=reference)
        for k, name in enumerate(sets):
            case = context.ask_reference("case", name, seed + k, {}, child=reference)
            if isinstance(case, str):
                context.notes.append(f"skipped '{name}' at {label}: {case}")
                continue
            if not checked:
                # With the same arguments, the one instance must serve every size.
                is_alike = init_args.equal(context.init_args) and not constants
                text = context.kernel_text(constants) if constants else None
                context.ask_candidate(label, "rebuild", None if is_alike else init_args, text)
            with context.against(reference):
                for _ in range(calls or 1):
                    context.run(case, f"'{name}' at {label}", stress := INPUT_SETS[name].stress)
                if calls:
                    return True
                if not checked:
                    fenced = f"fenced memory at {label}"
                    context.check_fenced(context.ask_candidate(fenced, "guarded", "end"), case, fenced, stress)
            checked = True
    except InputError as error:
        raise InputError(f"the problem claims {label}, where {error}") from error.__cause__
    finally:
        reference.end()
    return checked
