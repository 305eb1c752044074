"""Schedules for whole graphs: one for the choices that shape the graph, and one for each of its kernels."""

from collections.abc import Iterator

from agent_runtime.contracts.schedule import Schedule, Splitting
from gpu_runner.compiler.ir.expr import BYTES
from gpu_runner.compiler.ir.index import ZERO
from gpu_runner.compiler.ir.nest import Nest, size

SMALL_ELEMENTS = 4096
"""A nest over fewer elements gains nothing from unrolling, and takes longer to compile with it."""
UNCACHED_BYTES = 40 << 20
"""A nest that moves more than this leaves its results in no cache, so its stores need not go through one."""


def graph_schedule(dsl: str, threads: int, freeze: bool, autotune: bool) -> Schedule:
    """Returns the schedule that torch.compile's graphs start from. On a GPU, Triton's autotuner does any timing."""
    if dsl == "triton":
        splitting = Splitting(chunk=8192, min_rows=32, strided_chunk=256)
        usual = Schedule(splitting=splitting, tile=2048, algebra=True)
        return usual.model_copy(update={"autotune": True, "products": True, "sdpa": "faster"}) if autotune else usual
    splitting = Splitting(min_rows=2 * threads)
    return Schedule(
        splitting=splitting, width=4, prefetch=True, products=True, winograd=True, algebra=True, holds=freeze
    )


def likeliest_schedule(nest: Nest, graph: Schedule) -> Schedule:
    """Chooses a CPU kernel's schedule by rule."""
    elements = size(nest.outer).example * max(loop.length.example for loop in nest.inner_loops)
    if elements < SMALL_ELEMENTS and not nest.symbols:
        return graph.model_copy(update={"width": 1, "prefetch": False})
    if nest.template:
        return graph.model_copy(update={"width": 2})
    return graph.model_copy(update={"streaming": True}) if _is_worth_streaming(nest) else graph


def _is_worth_streaming(nest: Nest) -> bool:
    """Every row must start on a cache line, since a line that takes both kinds of store is many times slower."""
    if not (nest.is_pointwise and nest.column) or nest.symbols:
        return False
    starts = (store.offset.substitute({nest.column: ZERO}) * BYTES[store.buffer.dtype] for store in nest.stores)
    offsets = {e.attr: e.indices[0] for e in nest.nodes if e.op == "load"} | {s.buffer: s.offset for s in nest.stores}
    moved = sum(min(size(at.vars).example * BYTES[b.dtype], b.example_bytes) for b, at in offsets.items())
    return moved > UNCACHED_BYTES and all(start % 64 == ZERO for start in starts)


def kernel_schedules(nest: Nest, graph: Schedule) -> Iterator[Schedule]:
    """Yields the schedules that are worth timing for one CPU kernel, the likeliest first."""
    first = likeliest_schedule(nest, graph)
    changes: list[dict[str, object]] = [{}, {"width": 1}, {"width": 2}, {"width": 4}]
    if nest.template:
        changes += [{"winograd": False}]
    else:
        changes += [{"prefetch": not first.prefetch}, {"resident": 0}, {"tile": 256}, {"tile": 4096}]
        changes += [{"streaming": not first.streaming}]
    return (first.model_copy(update=change) for change in changes)
