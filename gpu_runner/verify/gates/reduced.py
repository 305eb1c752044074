"""These gates choose the shapes to emulate. The other gates run on the smallest form of the problem that the kernel
serves, and then the largest that can be afforded is checked once."""

import time
from collections import Counter

from agent_runtime.contracts.verdict import Resources
from agent_runtime.errors import InputError, UndecidedError
from agent_runtime.units import show_bytes, show_time
from gpu_runner.problem.reducing import LARGEST_BYTES, QUICK_BYTES, Form
from gpu_runner.verify.context import (
    Gate,
    RejectedError,
    UncheckedError,
    VerificationContext,
    launches_of,
)
from gpu_runner.verify.gates.compile import compile_for_target
from gpu_runner.verify.gates.sizes import check_at

USUAL_TIMEOUT_S = 60
"""A longer --timeout raises what can be afforded in proportion."""
FOR_ROWS = 3
"""The last check may take about one time-out, or this many if it is the first with whole rows."""
FEW_PROCESSORS = 3
_FIRST_SEED = 4000


class Shapes(Gate):
    name = "shapes"

    def applies(self, context: VerificationContext) -> bool:
        return context.emulated

    def run(self, context: VerificationContext) -> str:
        found = context.ask_reference("forms", context.problem.model_dump_json(), child=context.child("inspector"))
        context.forms = [Form(*form) for form in found]
        own, failure = context.forms[-1], f"its tensors take {show_bytes(context.forms[-1].size_bytes)}"
        affordable = [form for form in context.forms if form.size_bytes <= _most_bytes(context)]
        suspect = None
        for form in affordable:
            if form is own:
                context.use(own)
                return f"the problem's own, {shapes_text(own)}"
            try:
                context.use(form)
                _try_out(context, form)
                return f"reduced to {shapes_text(form)}"
            except (InputError, UndecidedError):  # The reference fails there.
                continue
            except RejectedError as error:
                failure = f"at {shapes_text(form)}, {error}"
                suspect = form if _follows_the_shapes(context) else suspect
            finally:
                context.forget_candidate()
        if not suspect:
            raise UncheckedError(
                f"the problem is over the {show_bytes(_most_bytes(context))} that can be emulated, and the kernel "
                f"serves no smaller form of it ({failure.splitlines()[0]}). A `# @hint` on a large size lets that be "
                "reduced, and a longer --timeout raises the limit"
            )
        context.use(suspect)
        context.notes = ["the real shapes are too large to emulate, so a kernel must read its sizes from its tensors"]
        return f"reduced to {shapes_text(suspect)}"


class Largest(Gate):
    name = "largest shapes"

    def applies(self, context: VerificationContext) -> bool:
        return context.is_reduced

    def run(self, context: VerificationContext) -> str:
        assert context.form
        per_byte_s, own = max(context.call_s, 1e-3) / context.form.size_bytes, context.forms[-1]
        configs = {(launch.kernel, launch.config) for launch in context.findings["resources"]}
        largest, calls = context.form, max(Counter(kernel for kernel, _ in configs).values(), default=1)
        for form in context.forms[context.forms.index(largest) + 1 :]:
            has_whole_rows = [shape[1:] for shape in largest.shapes] == [shape[1:] for shape in own.shapes]
            limit_s = context.problem.timeout_s * (1 if has_whole_rows else FOR_ROWS) / max(calls, 2)
            largest = form if form.size_bytes <= min(_most_bytes(context), limit_s / per_byte_s) else largest
        if largest is not context.form:
            context.is_slow = True
            check_at(
                context,
                shapes_text(largest),
                largest.source,
                context.seed + _FIRST_SEED,
                ("normal", "own inputs"),
                calls,
            )
            context.review_conduct()
            context.ask_candidate(shapes_text(context.form), "rebuild", None)
        if largest is own:
            return f"right in every config at the problem's own, {shapes_text(own)}"
        context.findings["reduced"] = True
        _require_same_paths(context, largest, own)
        own_time = show_time(1000 * per_byte_s * own.size_bytes)
        why = f"the problem's own would take about {own_time} a call (see --timeout)"
        extent = "none beyond" if largest is context.form else "right in every config at"
        return f"{extent} {shapes_text(largest)}; {why}"


class Processors(Gate):
    """This gate tries a kernel that sizes its grid by the device on a tiny one too, where its blocks must loop."""

    name = "processors"

    def applies(self, context: VerificationContext) -> bool:
        return context.emulated and bool(context.ask_candidate("its launches", "emulated")["counts_processors"])

    def run(self, context: VerificationContext) -> str:
        usual = context.candidate
        context.load_candidate(FEW_PROCESSORS)
        case, name = context.usable_case(("normal", "own inputs"), context.seed + _FIRST_SEED + 2)
        context.run(case, f"'{name}', with {FEW_PROCESSORS} multiprocessors")
        context.candidate = usual
        return f"right with the target's own number, and with {FEW_PROCESSORS}"


def _most_bytes(context: VerificationContext) -> int:
    allowed = int(LARGEST_BYTES * max(context.problem.timeout_s / USUAL_TIMEOUT_S, 1))
    return min(allowed, max(context.sandbox.settings.memory_bytes // 20, QUICK_BYTES))


def shapes_text(form: Form) -> str:
    return ", ".join(map(str, form.shapes))


def _try_out(context: VerificationContext, form: Form) -> None:
    """Tries the kernel on a reduced form. One written for the real sizes may fail there without being wrong."""
    context.progress(f"trying {shapes_text(form)}")
    context.load_candidate()
    case, name = context.usable_case(("normal", "own inputs"), context.seed + _FIRST_SEED + 1)
    context.run(case, f"'{name}'")
    start = time.monotonic()
    reply = context.ask_candidate("fenced memory", "guarded", "end")
    context.call_s = time.monotonic() - start
    if context.call_s > 2:
        context.progress(f"a call takes {context.call_s:.0f} s to emulate, and the gates make about 25")
    if reply["faults"]:
        raise RejectedError(f"on fenced memory: {str(reply['faults'][0])[:400]}")


def _follows_the_shapes(context: VerificationContext) -> bool:
    """Whether the kernel adapted its launches to these shapes. If not, it is not meant for them."""
    real = {(launch.kernel, launch.blocks) for launch in context.findings["resources"]}
    return any((launch.kernel, launch.blocks) not in real for launch in launches_of(context.candidate))


def _require_same_paths(context: VerificationContext, checked: Form, own: Form) -> None:
    """Raises `UncheckedError` if the real shapes would take code paths that the checked ones did not."""
    if own.most_elements >= 2**31:
        raise UncheckedError(
            f"it is right at {shapes_text(checked)}, but the real offsets pass 32 bits, and none such were run"
        )
    emulated = launches_of(context.candidate)
    for capped in _capped(context, checked, own):
        if all(launch.grid and launch.blocks < capped.blocks for launch in emulated if launch.kernel == capped.kernel):
            raise UncheckedError(
                f"it is right at {shapes_text(checked)}, but {capped.kernel}'s grid stops growing at {capped.blocks:,} "
                "blocks, and no shape that large was run; a longer --timeout allows larger ones"
            )
    for real in {launch.kernel: launch for launch in context.findings["resources"]}.values():
        if not (grids := [launch.grid for launch in emulated if launch.kernel == real.kernel]):
            raise UncheckedError(f"{real.kernel} is launched only at shapes that are too large to emulate")
        for axis, name in enumerate("xyz"[: len(real.grid)]):
            if real.grid[axis] > 1 and all(grid[axis : axis + 1] == (1,) for grid in grids):
                context.notes.append(
                    f"{real.kernel} has {real.grid[axis]} blocks along {name}, and was checked with one"
                )


def _capped(context: VerificationContext, checked: Form, own: Form) -> list[Resources]:
    """Returns the launches that would have no more blocks with twice the batch."""
    batched = [k for k, (a, b) in enumerate(zip(checked.shapes, own.shapes, strict=False)) if a[:1] != b[:1]]
    if not batched or 8 * own.size_bytes > context.sandbox.settings.memory_bytes:
        return []
    job = context.job
    try:
        larger = compile_for_target(context.sandbox, job.prepared, job.source, job.filename, batched)
    except (RejectedError, UncheckedError):  # It need not serve that size.
        return []
    return [
        real
        for real in context.findings["resources"]
        if any((r.kernel, r.config, r.grid) == (real.kernel, real.config, real.grid) for r in larger)
    ]
