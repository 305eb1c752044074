"""Without the hardware: the gates run on the smallest form of the problem that the kernel serves, and then the
largest that can be afforded is checked once."""

import time

from agent_runtime.errors import InputError, UndecidedError
from agent_runtime.units import show_bytes, show_time
from gpu_runner.child.reducing import LARGEST_BYTES, Form
from gpu_runner.gates.base import Bench, RejectedError, UncheckedError, ask_reference, launches_of
from gpu_runner.gates.sizes import check_at

LONGEST_CALL_S, LONGEST_FOR_ROWS_S = 15, 60
"""Of the last check, as foreseen from the time that the smaller form took. Whole rows are worth more."""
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
        affordable = [form for form in bench.forms if form.size_bytes <= LARGEST_BYTES]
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
                f"the problem is over the {show_bytes(LARGEST_BYTES)} that can be emulated, and the kernel "
                f"serves no smaller form of it ({failure.splitlines()[0]}). A `# @hint` on a large size lets that be "
                "reduced, and --fit shrinks the problem itself"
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
        largest = bench.form
        for form in bench.forms[bench.forms.index(largest) + 1 :]:
            has_whole_rows = [shape[1:] for shape in largest.shapes] == [shape[1:] for shape in own.shapes]
            limit_s = LONGEST_CALL_S if has_whole_rows else LONGEST_FOR_ROWS_S
            largest = form if form.size_bytes <= min(LARGEST_BYTES, limit_s / per_byte_s) else largest
        if largest is not bench.form:
            bench.is_slow = True
            check_at(
                bench, spelled(largest), largest.source, bench.seed + _FIRST_SEED, ("normal", "own inputs"), once=True
            )
            bench.gather()
            bench.require_good_conduct()
        if largest is own:
            return f"right once at the problem's own, {spelled(own)}"
        _require_same_paths(bench)
        why = f"the problem's own would take about {show_time(1000 * per_byte_s * own.size_bytes)} a call"
        return f"{'none beyond' if largest is bench.form else 'right once at'} {spelled(largest)}; {why}"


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
    if reply["faults"]:
        raise RejectedError(f"on fenced memory: {str(reply['faults'][0])[:400]}")


def _follows_the_shapes(bench: Bench) -> bool:
    """If it launched nothing, or just what it would at the real shapes, it is not meant for these."""
    real = {(launch.kernel, launch.blocks) for launch in bench.findings["resources"]}
    return any((launch.kernel, launch.blocks) not in real for launch in launches_of(bench.candidate))


def _require_same_paths(bench: Bench) -> None:
    emulated = launches_of(bench.candidate)
    for real in {launch.kernel: launch for launch in bench.findings["resources"]}.values():
        if not (grids := [launch.grid for launch in emulated if launch.kernel == real.kernel]):
            raise UncheckedError(f"{real.kernel} is launched only at shapes that are too large to emulate")
        for axis, name in enumerate("xyz"[: len(real.grid)]):
            if real.grid[axis] > 1 and all(grid[axis : axis + 1] == (1,) for grid in grids):
                bench.notes.append(f"{real.kernel} has {real.grid[axis]} blocks along {name}, and was checked with one")
