"""Times each kernel of what torch.compile made, and says where it came from."""

import contextlib
import linecache
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from agent_runtime.errors import InputError
from fusewright.backend.agreement import Generators
from fusewright.backend.executable import Executable
from fusewright.backend.explanation import Explanation, GraphReport, KernelReport, SourceLine
from fusewright.backend.records import GraphRecord, records_of, watching
from fusewright.backend.stepping import KEPT, Step, Stepper
from fusewright.backend.wiring import backward_arguments
from gpu_runner.compiler.ir.expr import BYTES, Buffer
from gpu_runner.compiler.ir.index import product
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.ir.regions import region_of
from gpu_runner.compiler.lowering.nodes import op_of
from gpu_runner.compiler.lowering.ops import indexing
from gpu_runner.measure.cpu_peaks import CpuPeaks
from gpu_runner.measure.roofline import DevicePeaks

FEWEST_ROUNDS, MOST_ROUNDS, BUDGET_S = 3, 25, 1.0
_LIBRARY = "a call to the vendor's library"
SMALLEST_BLOCK, LARGEST_BLOCK = 1 << 22, 1 << 28
"""Bandwidth is measured on blocks between these sizes. On a smaller one, PyTorch's own overhead would set the time."""


def explanation_of(compiled: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Explanation:
    if args or kwargs:
        with watching() as called, torch.no_grad():
            compiled(*args, **kwargs)
        records = list(dict.fromkeys(called))
    else:
        records = records_of(compiled)
    if not records:
        advice = 'pass what torch.compile(model, backend="fusewright") returned, after calling it once'
        raise InputError(f"the back end has compiled no graph for this {type(compiled).__name__}; {advice}")
    return Explanation(tuple(report for record in records for report in reports_on(record)))


def reports_on(record: GraphRecord) -> list[GraphReport]:
    """Reports on the graph, and then on its backward graph if it has one."""
    counts = record.calls, record.checks, record.tolerance_used
    if not (record.executable and record.example) or record.reason:
        return [GraphReport(record.place, *counts, (), record.reason)]
    reports, notes = list[GraphReport](), tuple(record.kept.lines())
    with torch.inference_mode(not record.kept.calls), torch.no_grad(), contextlib.ExitStack() as stack:
        for call in record.kept.calls.values():  # These calls are not the user's.
            stack.callback(vars(call).update, hits=call.hits, fallbacks=call.fallbacks)
        stack.callback(Generators(()).restore)
        stack.enter_context(torch.autocast(record.executable.graph.device, enabled=False))
        for half, args in examples_of(record):
            place = f"the backward pass of {record.place}" if half is record.backward else record.place
            running = half.plain if half.plain and not record.kept.at_work else half
            kernels = tuple(_kernels(Stepper(running), args, half.updated))
            reports.append(GraphReport(place, *counts, kernels, kept=() if reports else notes))
    return reports


def examples_of(record: GraphRecord) -> Iterator[tuple[Executable, list[Any]]]:
    """Yields each half of a graph, with arguments that it may update."""
    forward, backward, example = record.executable, record.backward, record.example
    assert forward and example

    def arguments() -> list[Any]:
        given = example.arguments(
            [forward.positions[k] for k in forward.updated] if forward.positions else forward.updated
        )
        return [given[k] for k in forward.positions] if forward.positions else given

    yield forward, arguments()
    if backward and backward.wiring:
        yield backward, backward_arguments(backward.wiring, forward.module.call(arguments()))


def _kernels(stepper: Stepper, args: list[Any], updated: Sequence[int]) -> list[KernelReport]:
    timed = _step_times_ms(stepper, args, updated)
    bounds, grouped = _Bounds(stepper, args), defaultdict[str, list[tuple[Step, float]]](list)
    for step, time_ms in zip(stepper.steps, timed, strict=True):
        grouped[step.kernel].append((step, time_ms))
    reports = []
    for name, calls in grouped.items():
        steps, work = [step for step, _ in calls], calls[0][0].work
        places = sorted({place for step in steps for place in step.lines})
        operators = dict.fromkeys(op_of(node).strip("_") for node in steps[0].nodes if op_of(node) not in indexing.OPS)
        summary, left = (work.summary(), "") if isinstance(work, Nest) else ("", work.why.reason or _LIBRARY)
        if name.startswith(KEPT):
            operators, summary, left = {"a model's kernel": None}, "A kept kernel, which a model wrote.", ""
        reports.append(
            KernelReport(
                name=name,
                calls=len(calls),
                time_ms=sum(time_ms for _, time_ms in calls),
                bound_ms=sum(map(bounds.of, steps)),
                operators=tuple(operators) or ("copy",),
                lines=tuple(SourceLine(file, line, linecache.getline(file, line).strip()) for file, line in places),
                summary=summary,
                left_to_pytorch=left,
                code=stepper.code_of(work) if isinstance(work, Nest) else "",
            )
        )
    return sorted(reports, key=lambda report: -report.time_ms)


def _step_times_ms(stepper: Stepper, args: list[Any], updated: Sequence[int]) -> list[float]:
    """Runs the whole graph again and again, so that each step finds the caches as it does in a real call."""
    device, rounds, start = stepper.program.graph.device, list[list[float]](), None
    while len(rounds) <= FEWEST_ROUNDS or (
        len(rounds) <= MOST_ROUNDS and time.perf_counter() < (start or 0) + BUDGET_S
    ):
        # A static cache advances its own position, and would run out of room.
        running = stepper.run(
            [arg.clone() if k in updated and not arg.is_floating_point() else arg for k, arg in enumerate(args)]
        )
        rounds.append([_time_ms(device, running.__next__) for _ in stepper.steps])
        start = start or time.perf_counter()  # The first round builds and warms up.
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def _time_ms(device: str, call: Callable[[], object]) -> float:
    if device == "cpu":
        start = time.perf_counter()
        call()
        return 1000 * (time.perf_counter() - start)
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(200_000)  # The launch then hides behind this, and only the kernel is timed.
    before.record()
    call()
    after.record()
    after.synchronize()
    return float(before.elapsed_time(after))


def _peaks(device: str) -> DevicePeaks:
    def best_ms(call: Callable[[], object]) -> float:
        return min(_time_ms(device, call) for _ in range(5))

    return CpuPeaks(best_ms) if device == "cpu" else DevicePeaks(device, best_ms)


class _Bounds:
    """Works out steps' roofline bounds. Weights come from as far away as all of a graph's weights together lie."""

    def __init__(self, stepper: Stepper, args: list[Any]) -> None:
        program, self._resident = stepper.program, stepper.compiled.schedule.resident
        self._device, self._peaks = program.graph.device, _peaks(program.graph.device)
        self._rates: dict[int, float] = {}
        weights = {b for given, b in zip(program.graph.inputs, program.inputs, strict=True) if not given.is_argument}
        weights |= {buffer for step in program.steps[: program.frozen] for buffer in step.writes}
        self._weights, self._held = weights, stepper.frozen_bytes(args)
        self._all_weights = sum(map(self._bytes, {b for step in stepper.steps for b in self._operands(step)} & weights))
        floats = (arg.dtype for arg in args if isinstance(arg, Tensor) and arg.is_floating_point())
        self._dtype = next(floats, torch.float32)

    def of(self, step: Step) -> float:
        work, weights = step.work, [buffer for buffer in self._operands(step) if buffer in self._weights]
        if isinstance(work, Nest):
            region = region_of(work, self._resident, self._device == "cpu")
            moved, multiply_adds = region.bytes_read + region.bytes_written, region.multiply_adds
        else:
            moved = sum(product(b.shape).example * BYTES.get(b.dtype, 8) for b in (*work.reads, *work.writes))
            multiply_adds = work.why.operations
        rest = max(moved - sum(buffer.example_bytes for buffer in weights), 0)
        moving_ms = sum(map(self._bytes, weights)) / self._rate(self._all_weights) + rest / self._rate(rest)
        return max(moving_ms, 2 * multiply_adds / self._peaks.operations_per_ms(self._dtype) if multiply_adds else 0)

    @staticmethod
    def _operands(step: Step) -> set[Buffer]:
        """Returns what a matmul or the like reads whole. A gather reads only some rows of its table."""
        if isinstance(step.work, Nest):
            return {view.buffer for view in step.work.operands}
        return {buffer for buffer in step.work.reads if step.work.why.library and buffer.dtype in BYTES}

    def _bytes(self, buffer: Buffer) -> int:
        return self._held.get(buffer.name, buffer.example_bytes)

    def _rate(self, size: int) -> float:
        block = SMALLEST_BLOCK
        while block < min(size, LARGEST_BLOCK):
            block *= 4
        if block not in self._rates:
            self._rates[block] = block / self._peaks.moving_ms(torch.ones(block // 4, device=self._device))
        return self._rates[block]
