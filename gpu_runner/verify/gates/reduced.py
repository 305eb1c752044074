"""These gates choose the shapes to emulate. The other gates run on the smallest form of the problem that the kernel
serves. Then each config is checked once at the real shapes, or else with each reduced size in turn made long."""

from collections import Counter

from agent_runtime.contracts.verdict import Resources
from agent_runtime.errors import InputError, UndecidedError
from agent_runtime.units import show_bytes, show_time
from gpu_runner.problem.hollow import LARGEST_EMULATED_BYTES
from gpu_runner.problem.reducing import QUICK_BYTES, Form, Step
from gpu_runner.verify.candidate.renaming import STATE_DIFFERS
from gpu_runner.verify.context import (
    Gate,
    RejectedError,
    UncheckedError,
    VerificationContext,
    launches_of,
)
from gpu_runner.verify.gates import offsets
from gpu_runner.verify.gates.capped import loops_over_its_grid
from gpu_runner.verify.gates.compile import grids_for_target
from gpu_runner.verify.gates.sizes import check_at

USUAL_TIMEOUT_S = 60
"""A longer --timeout raises what can be afforded in proportion."""
FOR_ROWS, FOR_EACH_SIZE = 0.3, 0.1
"""The real shapes may take about one time-out. Failing that, whole rows and each long size get these shares."""
FEW_PROCESSORS = 3
_FIRST_SEED = 4000


class Shapes(Gate):
    name = "shapes"

    def applies(self, context: VerificationContext) -> bool:
        return context.emulated

    def run(self, context: VerificationContext) -> str:
        found = context.ask_reference("forms", context.problem.model_dump_json(), child=context.inspector)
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
                if context.kernel_text(form.constants) != context.kernel_text({}):
                    names = ", ".join(form.constants)
                    context.notes.append(
                        f"the weights' sizes are globals, so the kernel's copies were reduced too: {names}"
                    )
                return f"reduced to {shapes_text(form)}"
            except (InputError, UndecidedError):  # The reference fails there.
                continue
            except RejectedError as error:
                failure = f"at {shapes_text(form)}, {error}"
                suspect = form if STATE_DIFFERS in failure or _follows_the_shapes(context) else suspect
            finally:
                context.forget_candidate()
        if not suspect:
            raise UncheckedError(
                f"the problem is over the {show_bytes(_most_bytes(context))} that can be emulated, and the kernel "
                f"serves no smaller form of it ({failure.splitlines()[0]}). A size can be reduced if it is a whole "
                "number that get_inputs() or get_init_inputs() uses, or has a `# @hint`. A longer --timeout raises "
                "the limit"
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
        small, own = context.form, context.forms[-1]
        configs = {(launch.kernel, launch.config) for launch in context.findings["resources"]}
        calls = max(Counter(kernel for kernel, _ in configs).values(), default=1)
        chosen = _affordable_forms(context, small, max(calls, 2))
        context.is_slow |= bool(chosen)
        sets, seed = ("normal", "own inputs"), context.seed + _FIRST_SEED
        checked = []
        for form in chosen:
            try:
                checked += (
                    [form]
                    if check_at(context, shapes_text(form), form.source, seed, sets, calls, form.constants)
                    else []
                )
            except InputError:
                if form is own:
                    raise
                context.notes.append(f"skipped {shapes_text(form)}, where the reference fails")
        if chosen:
            context.review_conduct()
            context.ask_candidate(shapes_text(small), "rebuild", None)
        if own in checked:
            return f"right in every config at the problem's own, {shapes_text(own)}"
        context.findings["reduced"] = True
        _require_same_paths(context, small, own)
        own_time = show_time(1000 * _call_s(context, own.growth(small)))
        why = f"the problem's own would take about {own_time} a call (see --timeout)"
        if not checked:
            return f"none beyond {shapes_text(small)}; {why}"
        return f"right in every config at {'; at '.join(map(shapes_text, checked))}; {why}"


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


def _call_s(context: VerificationContext, growth: float) -> float:
    return max(context.call_s, 0.01) * growth


def _affordable_forms(context: VerificationContext, small: Form, calls: int) -> list[Form]:
    """Returns the problem itself if there is time for it. Otherwise returns a form with whole rows, and for each
    reduced size one in which that is long. A size that has to pass a constant in the code does so at any cost."""
    own, timeout_s, most_bytes = context.forms[-1], context.problem.timeout_s, _most_bytes(context)

    def has_whole_rows(form: Form) -> bool:
        return not form.weights and [shape[1:] for shape in form.shapes] == [shape[1:] for shape in own.shapes]

    def fits(form: Form, limit_s: float) -> bool:
        return form.size_bytes <= most_bytes and calls * _call_s(context, form.growth(small)) <= limit_s

    later = context.forms[context.forms.index(small) + 1 :]
    rows = [] if has_whole_rows(small) else [next(filter(has_whole_rows, later))]
    if fits(own, timeout_s):
        return [own]
    chosen = [form for form in rows if fits(form, FOR_ROWS * timeout_s)]
    for given in context.ask_reference("longer", small.sizes, most_bytes, child=context.inspector):
        steps = [Step(Form(*form), growth, passes) for form, growth, passes in given]
        quick = [s for s in steps if calls * _call_s(context, s.growth) <= FOR_EACH_SIZE * timeout_s]
        quick = [s for s in quick if s.form.size_bytes <= 2 * FOR_EACH_SIZE * most_bytes]
        chosen += [step.form for step in steps if step in quick or step.passes][-1:]
    return list({form.source: form for form in chosen}.values())


def _most_bytes(context: VerificationContext) -> int:
    allowed = int(LARGEST_EMULATED_BYTES * max(context.problem.timeout_s / USUAL_TIMEOUT_S, 1))
    return min(allowed, max(context.sandbox.settings.memory_bytes // 20, QUICK_BYTES))


def shapes_text(form: Form) -> str:
    weights = ", ".join(dict.fromkeys(map(str, form.weights)))
    return ", ".join(map(str, form.shapes)) + (f" with weights {weights}" if weights else "")


def _try_out(context: VerificationContext, form: Form) -> None:
    """Tries the kernel on a reduced form. One written for the real sizes may fail there without being wrong."""
    context.progress(f"trying {shapes_text(form)}")
    context.load_candidate()
    case, name = context.usable_case(("normal", "own inputs"), context.seed + _FIRST_SEED + 1)
    context.run(case, f"'{name}'")
    before_s = context.candidate.cpu_s(own=True)
    reply = context.ask_candidate("fenced memory", "guarded", "end")
    context.call_s = context.candidate.cpu_s(own=True) - before_s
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
    if own.most_elements >= offsets.LIMIT:
        offsets.require_wide_offsets(context, shapes_text(checked))
    emulated = launches_of(context.candidate)
    for capped in _capped(context, checked):
        is_unreached = all(r.grid and r.blocks < capped.blocks for r in emulated if r.kernel == capped.kernel)
        if is_unreached and not loops_over_its_grid(context, capped):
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


def _capped(context: VerificationContext, checked: Form) -> list[Resources]:
    """Returns the launches that would have no more blocks if every size that was reduced were doubled instead. A grid
    that is capped at the number of multiprocessors has a gate of its own."""
    source = context.ask_reference("doubled", checked.sizes, child=context.inspector)
    job = context.job
    if source == job.prepared.problem.source or context.ask_candidate("its launches", "emulated")["counts_processors"]:
        return []
    doubled = job.prepared.model_copy(update={"problem": job.prepared.problem.model_copy(update={"source": source})})
    try:
        larger = grids_for_target(context, doubled)
    except (RejectedError, UncheckedError, InputError):  # It need not serve that size.
        return []
    return [
        real
        for real in context.findings["resources"]
        if any((r.kernel, r.config, r.grid) == (real.kernel, real.config, real.grid) for r in larger)
    ]
