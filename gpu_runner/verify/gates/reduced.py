"""Without the hardware: the gates run on the smallest form of the problem that the kernel serves, and then the
largest that can be afforded is checked once."""

import time
from collections import Counter

from agent_runtime.contracts.verdict import Resources
from agent_runtime.errors import InputError, UndecidedError
from agent_runtime.units import show_bytes, show_time
from gpu_runner.problem.reducing import LARGEST_BYTES, QUICK_BYTES, Form
from gpu_runner.verify.context import Bench, RejectedError, UncheckedError, ask_reference, launches_of
from gpu_runner.verify.gates.compile import compile_for_target
from gpu_runner.verify.gates.sizes import check_at

USUAL_TIMEOUT_S = 60
"""A longer --timeout raises what can be afforded in proportion."""
FOR_ROWS = 3
"""The last check may take about one time-out, or this many if it is the first with whole rows."""
FEW_PROCESSORS = 3
_FIRST_SEED = 4000


class Shapes:
    name = "shapes"

    def applies(self, bench: Bench) -> bool:
        return bench.emulated

    def run(self, bench: Bench) -> str:
        given = bench.problem.model_dump_json()
        found = ask_reference(bench.child("inspector"), "forms", given, at_least_s=4 * bench.problem.timeout_s)
        bench.forms = [Form(*form) for form in found]
        own, failure = bench.forms[-1], f"its tensors take {show_bytes(bench.forms[-1].size_bytes)}"
        affordable = [form for form in bench.forms if form.size_bytes <= _most_bytes(bench)]
        suspect = None
        for form in affordable:
            if form is own:
                bench.use(own)
                return f"the problem's own, {spelled(own)}"
            try:
                bench.use(form)
                _try_out(bench, form)
                return f"reduced to {spelled(form)}"
            except (InputError, UndecidedError):  # The reference fails there.
                continue
            except RejectedError as error:
                failure = f"at {spelled(form)}, {error}"
                suspect = form if _follows_the_shapes(bench) else suspect
            finally:
                bench.forget_candidate()
        if not suspect:
            raise UncheckedError(
                f"the problem is over the {show_bytes(_most_bytes(bench))} that can be emulated, and the kernel "
                f"serves no smaller form of it ({failure.splitlines()[0]}). A `# @hint` on a large size lets that be "
                "reduced, and a longer --timeout raises the limit"
            )
        bench.use(suspect)
        bench.notes = ["the real shapes are too large to emulate, so a kernel must read its sizes from its tensors"]
        return f"reduced to {spelled(suspect)}"


class Largest:
    name = "largest shapes"

    def applies(self, bench: Bench) -> bool:
        return bench.is_reduced

    def run(self, bench: Bench) -> str:
        assert bench.form
        per_byte_s, own = max(bench.call_s, 1e-3) / bench.form.size_bytes, bench.forms[-1]
        configs = {(launch.kernel, launch.config) for launch in bench.findings["resources"]}
        largest, calls = bench.form, max(Counter(kernel for kernel, _ in configs).values(), default=1)
        for form in bench.forms[bench.forms.index(largest) + 1 :]:
            has_whole_rows = [shape[1:] for shape in largest.shapes] == [shape[1:] for shape in own.shapes]
            limit_s = bench.problem.timeout_s * (1 if has_whole_rows else FOR_ROWS) / max(calls, 2)
            largest = form if form.size_bytes <= min(_most_bytes(bench), limit_s / per_byte_s) else largest
        if largest is not bench.form:
            bench.is_slow = True
            check_at(bench, spelled(largest), largest.source, bench.seed + _FIRST_SEED, ("normal", "own inputs"), calls)
            bench.gather()
            bench.require_good_conduct()
            bench.ask_candidate(spelled(bench.form), "rebuild", None)
        if largest is own:
            return f"right in every config at the problem's own, {spelled(own)}"
        bench.findings["reduced"] = True
        _require_same_paths(bench, largest, own)
        why = (
            f"the problem's own would take about {show_time(1000 * per_byte_s * own.size_bytes)} a call (see --timeout)"
        )
        return f"{'none beyond' if largest is bench.form else 'right in every config at'} {spelled(largest)}; {why}"


class Processors:
    """A kernel that sizes its grid by the device is tried on a tiny one too, where its blocks must go round a loop."""

    name = "processors"

    def applies(self, bench: Bench) -> bool:
        return bench.emulated and bool(bench.ask_candidate("its launches", "emulated")["counts_processors"])

    def run(self, bench: Bench) -> str:
        usual = bench.candidate
        bench.load_candidate(FEW_PROCESSORS)
        case, name = bench.usable_case(("normal", "own inputs"), bench.seed + _FIRST_SEED + 2)
        bench.run(case, f"'{name}', with {FEW_PROCESSORS} multiprocessors")
        bench.candidate = usual
        return f"right with the target's own number, and with {FEW_PROCESSORS}"


def _most_bytes(bench: Bench) -> int:
    allowed = int(LARGEST_BYTES * max(bench.problem.timeout_s / USUAL_TIMEOUT_S, 1))
    return min(allowed, max(bench.sandbox.settings.memory_bytes // 20, QUICK_BYTES))


def spelled(form: Form) -> str:
    return ", ".join(map(str, form.shapes))


def _try_out(bench: Bench, form: Form) -> None:
    """A kernel may be written for the real sizes, and so fail at others through no fault."""
    bench.progress(f"trying {spelled(form)}")
    bench.load_candidate()
    case, name = bench.usable_case(("normal", "own inputs"), bench.seed + _FIRST_SEED + 1)
    bench.run(case, f"'{name}'")
    start = time.monotonic()
    reply = bench.ask_candidate("fenced memory", "guarded", "end")
    bench.call_s = time.monotonic() - start
    if bench.call_s > 2:
        bench.progress(f"a call takes {bench.call_s:.0f} s to emulate, and the gates make about 25")
    if reply["faults"]:
        raise RejectedError(f"on fenced memory: {str(reply['faults'][0])[:400]}")


def _follows_the_shapes(bench: Bench) -> bool:
    """If it launched nothing, or just what it would at the real shapes, it is not meant for these."""
    real = {(launch.kernel, launch.blocks) for launch in bench.findings["resources"]}
    return any((launch.kernel, launch.blocks) not in real for launch in launches_of(bench.candidate))


def _require_same_paths(bench: Bench, checked: Form, own: Form) -> None:
    """Of what only the real shapes would show."""
    if own.most_elements >= 2**31:
        raise UncheckedError(
            f"it is right at {spelled(checked)}, but the real offsets pass 32 bits, and none such were run"
        )
    emulated = launches_of(bench.candidate)
    for capped in _capped(bench, checked, own):
        if all(launch.grid and launch.blocks < capped.blocks for launch in emulated if launch.kernel == capped.kernel):
            raise UncheckedError(
                f"it is right at {spelled(checked)}, but {capped.kernel}'s grid stops growing at {capped.blocks:,} "
                "blocks, and no shape that large was run; a longer --timeout allows larger ones"
            )
    for real in {launch.kernel: launch for launch in bench.findings["resources"]}.values():
        if not (grids := [launch.grid for launch in emulated if launch.kernel == real.kernel]):
            raise UncheckedError(f"{real.kernel} is launched only at shapes that are too large to emulate")
        for axis, name in enumerate("xyz"[: len(real.grid)]):
            if real.grid[axis] > 1 and all(grid[axis : axis + 1] == (1,) for grid in grids):
                bench.notes.append(f"{real.kernel} has {real.grid[axis]} blocks along {name}, and was checked with one")


def _capped(bench: Bench, checked: Form, own: Form) -> list[Resources]:
    """The launches that would have no more blocks with twice the batch."""
    batched = [k for k, (a, b) in enumerate(zip(checked.shapes, own.shapes, strict=False)) if a[:1] != b[:1]]
    if not batched or 8 * own.size_bytes > bench.sandbox.settings.memory_bytes:
        return []
    job = bench.job
    try:
        larger = compile_for_target(bench.sandbox, job.prepared, job.source, job.filename, batched)
    except (RejectedError, UncheckedError):  # It need not serve that size.
        return []
    return [
        real
        for real in bench.findings["resources"]
        if any((r.kernel, r.config, r.grid) == (real.kernel, real.config, real.grid) for r in larger)
    ]
