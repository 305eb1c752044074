"""The search space: which schedules are worth measuring for a partition, the likeliest first."""

from collections.abc import Iterator
from itertools import product

from agent_runtime.contracts.jobs import DesignRequest
from agent_runtime.contracts.schedule import Partition, Region, Schedule, Splitting
from agent_runtime.errors import NoKernelError
from gpu_runner.compiler.tuning.costs import estimate
from gpu_runner.compiler.tuning.kernels import graph_schedule

CAUTIOUS = Splitting(chunk=1024, max_length=4096, strided_chunk=64)
"""A kernel that failed on values is retried with these shorter partial sums, which round less."""
_NO_NEST = Region(kind="pointwise", rows=0, length=1, bytes_read=0, bytes_written=0)


def schedules_for(request: DesignRequest) -> tuple[Schedule, ...]:
    partition, threads = request.partition, request.machine.threads
    if request.machine.aim.device == "cpu" and partition.trains and not request.rejected:
        return tuple(_for_training(partition, threads))
    if request.machine.aim.device == "cpu" and partition.has_large_products:
        return tuple(dict.fromkeys(_with_templates(partition, threads, len(request.rejected))))
    if not (partition.regions or partition.has_sdpa):
        raise NoKernelError("the partition has no loop nest to schedule")
    heaviest = max(partition.regions, key=lambda region: region.bytes_read + region.bytes_written, default=_NO_NEST)
    if request.rejected:
        schedules = [Schedule(splitting=CAUTIOUS, width=1, flash=False)]
    elif request.machine.emulates:
        schedules = list(_for_absent_gpu(partition, heaviest))
    elif request.machine.device == "cpu":
        schedules = list(_for_cpu(partition, heaviest, threads))
    else:
        schedules = list(_for_gpu(heaviest))
        schedules[1:1] = [schedules[0].model_copy(update=change) for change in _template_choices(partition)]
    if partition.has_large_products and not request.rejected:
        # Summing first leaves less to multiply. Timing both shows whether that pays for the further launches.
        plain = [] if request.machine.emulates else schedules[:2]
        schedules = [schedule.model_copy(update={"algebra": True}) for schedule in schedules]
        schedules[2:2] = plain
    return tuple(dict.fromkeys(schedules))


def _for_cpu(partition: Partition, heaviest: Region, threads: int) -> Iterator[Schedule]:
    """Varies only the settings that bear on the estimated bottleneck."""
    # Even a small matmul gains from a template kernel, since the nests around it are then one native call.
    own = _has_matmuls(partition)
    first = Schedule(splitting=Splitting(min_rows=2 * threads), width=4, prefetch=True, products=own)
    bound = estimate(partition, threads).bound
    changes: list[dict[str, object]] = [{}, {"products": False}, {"width": 2}]
    if bound != "calls":
        changes += [{"streaming": True}, {"prefetch": False}, {"prefetch": False, "streaming": True}]
        if heaviest.kind == "columns":
            changes += [{"tile": 256}, {"tile": 4096}]
    if bound == "arithmetic":
        changes += [{"width": 1}]
    if bound == "memory":
        changes += [{"width": 2, "streaming": True}, {"resident": 0}]
    return (first.model_copy(update=change) for change in changes)


def _for_training(partition: Partition, threads: int) -> Iterator[Schedule]:
    """Starts from the back end's schedule. Rules adapt it to each kernel, so few others are worth building."""
    first = graph_schedule("cpp", threads, freeze=False, autotune=False)
    changes: list[dict[str, object]] = [{}, {"width": 2}]
    if any(op.library for op in partition.delegated):
        changes += [{"products": False, "winograd": False}, {"winograd": False}]
    if estimate(partition, threads).bound == "memory":
        changes += [{"prefetch": False}, {"streaming": True}]
    return (first.model_copy(update=change) for change in changes)


def _with_templates(partition: Partition, threads: int, rejections: int) -> Iterator[Schedule]:
    """Tries template kernels against the library. Each rejection moves the rounding closer to PyTorch's."""
    splitting, bold, own = CAUTIOUS if rejections else Splitting(min_rows=2 * threads), not rejections, rejections < 2
    first = Schedule(splitting=splitting, products=own, winograd=bold, algebra=bold, prefetch=True)
    changes: list[dict[str, object]] = [{}, {"products": False, "winograd": False}, {"winograd": False}]
    costs = estimate(partition, threads)
    if costs.matmuls < 4 * max(costs.memory, costs.arithmetic):
        changes += [{"width": 4}]
    return (first.model_copy(update=change) for change in changes)


def _has_matmuls(partition: Partition) -> bool:
    return any(op.library and "mm" in op.op for op in partition.delegated)


def _has_flash(partition: Partition) -> bool:
    """Flash attention is the one template that a partition has before any schedule is chosen."""
    return any(region.multiply_adds for region in partition.regions)


def _template_choices(partition: Partition) -> Iterator[dict[str, object]]:
    """Lists the ways to trade the library's calls for template kernels, or back, for a GPU to time."""
    options: dict[str, tuple[object, ...]] = {
        "products": (False, True) if _has_matmuls(partition) else (False,),
        "sdpa": ("library", "own") if partition.has_sdpa else ("library",),
        "flash": (True, False) if _has_flash(partition) else (True,),
    }
    return (dict(zip(options, chosen, strict=True)) for chosen in product(*options.values()))


def _for_absent_gpu(partition: Partition, heaviest: Region) -> Iterator[Schedule]:
    """The first that spills nothing is taken, so those that move the fewest bytes come first."""
    likeliest, has_matmuls = list(_for_gpu(heaviest)), _has_matmuls(partition)
    own = {"products": has_matmuls, "sdpa": "faster" if partition.has_sdpa else "library"}
    fused = [schedule.model_copy(update=own) for schedule in likeliest[:2]]
    if has_matmuls or partition.has_sdpa or _has_flash(partition):
        fused += [fused[0].model_copy(update={"only_tile": tile}) for tile in range(4)]
    for tuned, schedule in product((True, False), (*fused, *likeliest[:2])):
        yield schedule.model_copy(update={"autotune": tuned})
    yield from likeliest


def _for_gpu(region: Region) -> Iterator[Schedule]:
    """A GPU needs a few programs for each multiprocessor, and enough loads in flight to hide memory's latency."""
    # With online reductions and wide blocks, a few dozen rows are better left whole than launched twice.
    whole = Splitting(chunk=8192, min_rows=32, strided_chunk=256)
    # A row too long for registers is better cut into chunks that fit, so that it is read once.
    chunked = Splitting(chunk=4096, min_rows=4096, strided_chunk=64)
    for (tile, width), splitting in product(((2048, 2), (1024, 1), (4096, 4), (1024, 2)), (whole, chunked)):
        yield Schedule(splitting=splitting, tile=tile, width=width)
    yield Schedule(splitting=Splitting(chunk=8192, min_rows=256, strided_chunk=128), tile=2048, width=2)
    if region.length >= 8192:
        yield Schedule(splitting=whole, tile=8192, width=4)
    for tile, width in ((1024, 4), (512, 1), (256, 1) if region.kind == "pointwise" else (1024, 8)):
        yield Schedule(splitting=whole, tile=tile, width=width)
    yield Schedule(splitting=whole, tile=2048, width=2, streaming=True)
    if region.kind != "pointwise":
        for tile, width in ((2048, 4), (1024, 2), (4096, 2)):
            yield Schedule(splitting=whole, tile=tile, width=width, resident=tile)
