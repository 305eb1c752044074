"""Says where a compiled model's time goes, and which of its kernels are far from their roofline bounds."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from agent_runtime.contracts.graph import Value
from agent_runtime.contracts.whole_model import Group, Left
from agent_runtime.core.findings import AT_THE_BOUND
from agent_runtime.units import counted, show_time
from fusewright.backend.executable import Executable
from fusewright.backend.explain import reports_on
from fusewright.backend.explanation import KernelReport
from fusewright.backend.stepping import KEPT
from fusewright.model.pieces import Cutter
from fusewright.model.recording import Recorded
from gpu_runner.compiler.backends.guards import served_sizes
from gpu_runner.problem.loading import describe


class HotKernel(NamedTuple):
    group: Group
    kernel: str
    """The kernel's name in its graph."""
    recorded: Recorded
    half: Executable
    """The forward or the backward graph, whichever has the kernel."""
    cutter: Cutter


class Profile:
    """Times the kernels of the graphs that one run calls."""

    def __init__(self, recorded: Sequence[Recorded], sites: Sequence[str]) -> None:
        self._sites = tuple(sites)
        self._kernels: dict[Recorded, Sequence[tuple[Executable | None, KernelReport]]] = {}
        self.notes: list[str] = []
        for each in recorded:
            try:
                halves = each.record.executable, each.record.backward
                reports = zip(halves, reports_on(each.record) if each.graph.program else (), strict=False)
                self._kernels[each] = [(half, kernel) for half, report in reports for kernel in report.kernels]
            except Exception as error:  # noqa: BLE001  Inputs that are gone were redrawn, and a graph may refuse them.
                self.notes.append(f"{each.graph.name} could not be profiled: {describe(error, alone=False)}")

    def group_of(self, each: Recorded) -> Group:
        """Describes a whole graph. One that is for other sizes has no time."""
        kernels = [kernel for _, kernel in self._kernels.get(each, ())]
        calls, executable = each.calls, each.record.executable
        inputs = [given.value for given in executable.graph.inputs if given.is_argument] if executable else []
        return Group(
            name=each.graph.name,
            layer=each.record.place,
            sites=self._sites,
            inputs=_shown(inputs),
            serves=served_sizes(executable.graph) if executable else "",
            calls=calls,
            time_ms=calls * sum(kernel.time_ms for kernel in kernels),
            floor_ms=calls * sum(map(_floor_ms, kernels)),
        )

    def ranked(self, total_ms: float, min_gain: float) -> tuple[list[HotKernel], list[Left]]:
        """Returns the kernels that could save `min_gain` of the run, the best first, and the rest of its time."""
        found = [((each, half), kernel, each.calls) for each, own in self._kernels.items() for half, kernel in own]
        # Each step takes a little longer by itself than it does inside its graph.
        kernels_ms = sum(calls * kernel.time_ms for _, kernel, calls in found)
        scale = min(total_ms / kernels_ms, 1) if kernels_ms else 1
        found.sort(key=lambda entry: entry[2] * (entry[1].bound_ms - scale * entry[1].time_ms))
        kept = [entry for entry in found if entry[1].name.startswith(KEPT)]
        found = [entry for entry in found if not entry[1].name.startswith(KEPT)]
        hot, cutters, stems = list[HotKernel](), dict[Executable, Cutter](), Counter[str]()
        for (each, half), kernel, calls in found:
            time_ms, floor_ms = calls * kernel.time_ms * scale, calls * kernel.bound_ms
            if time_ms - floor_ms <= min_gain * total_ms:
                break
            assert half
            cutter = cutters.get(half) or cutters.setdefault(half, Cutter(half))
            stems[stem := _stem(kernel) + ("_backward" if half.role == "backward" else "")] += 1
            figures = {"calls": calls * kernel.calls, "time_ms": time_ms, "floor_ms": floor_ms}
            words = {"name": f"{stem}_{stems[stem]}", "layer": ", ".join(kernel.operators), "source": kernel.source}
            inputs = _shown(cutter.inputs_of(kernel.name))
            group = self.group_of(each).model_copy(update=figures | words | {"inputs": inputs})
            hot.append(HotKernel(group, kernel.name, each, half, cutter))
        left = [
            Left(layer=kernel.name, time_ms=scale * calls * kernel.time_ms, reason="a model has won this kernel before")
            for _, kernel, calls in kept
        ]
        if cool := found[len(hot) :]:
            time_ms, why = scale * sum(calls * k.time_ms for _, k, calls in cool), f"none could save {min_gain:.1%}"
            left.append(Left(layer=counted(len(cool), "other kernel"), time_ms=time_ms, reason=why))
        if scale == 1:
            why = "it is Python, Dynamo's guards, and what is left to PyTorch"
            left.append(Left(layer="the rest of the run", time_ms=total_ms - kernels_ms, reason=why))
        return hot, left

    def why_slow(self, original_ms: float, compiled_ms: float) -> str:
        """Says from the profile why the compiled model is no faster than the original."""
        found = [(kernel, each.calls) for each, own in self._kernels.items() for _, kernel in own]
        kernels_ms = sum(calls * kernel.time_ms for kernel, calls in found)
        left = {kernel: calls * kernel.time_ms for kernel, calls in found if kernel.left_to_pytorch}
        own = {kernel: calls * kernel.time_ms for kernel, calls in found if not kernel.left_to_pytorch}
        told = f"It took {show_time(compiled_ms)}, and the original {show_time(original_ms)}"
        if not found:
            return told
        if (bound_ms := sum(calls * kernel.bound_ms for kernel, calls in found)) >= AT_THE_BOUND * original_ms:
            share = min(bound_ms / original_ms, 1)
            return f"{told}: the original is already at {share:.0%} of the roofline bound of {show_time(bound_ms)}"
        parts = [(compiled_ms - kernels_ms, "outside its kernels, in Python, Dynamo's guards and uncompiled code")]
        for times, what in ((left, "in what PyTorch still runs"), (own, "in the compiler's kernels")):
            if times:
                slowest = max(times, key=times.__getitem__)
                led = f"led by {_stem(slowest)} at {min(slowest.roofline_share, 1):.0%} of its roofline bound"
                parts.append((sum(times.values()), f"{what}, {led}"))
        part_ms, where = max(parts)
        share = part_ms / max(compiled_ms, kernels_ms)
        return f"{told}: {share:.0%} of its time ({show_time(share * compiled_ms)}) is {where}"


def _floor_ms(kernel: KernelReport) -> float:
    return min(kernel.bound_ms, kernel.time_ms)


def _stem(kernel: KernelReport) -> str:
    """Names a kernel after the operator that is likely to take its time."""
    heavy = (name for name in kernel.operators if re.search("mm$|conv|attention|softmax|norm", name))
    stem = re.sub(r"\W", "_", next(heavy, kernel.operators[-1]))
    return "attention" if "attention" in stem else stem


def _shown(values: Sequence[Value]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(f"{value.dtype}[{', '.join(map(str, value.shape))}]" for value in values))
