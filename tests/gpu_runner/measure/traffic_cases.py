"""Triton kernels whose traffic is known. Run with `count` or `emulate`, this prints what that way finds of each."""

import json
import sys

import numpy as np
import torch

from agent_runtime.errors import UndecidedError
from gpu_runner.toolchains.emulation import emulator

emulator("triton", "sm_90", compiling=sys.argv[1] == "count")

import triton  # noqa: E402  The emulator has to come first.
import triton.language as tl  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

CASES = {}
ONLY_COUNTED = set()


def case(grid, *arguments, emulated=True, **options):
    """A tuple among the arguments is the shape of a float32 tensor."""

    def register(function):
        kernel = triton.jit(function)

        def call(*given):
            kernel[grid](*given, **options)

        CASES[function.__name__] = call, lambda: [torch.ones(a) if isinstance(a, tuple) else a for a in arguments]
        if not emulated:
            ONLY_COUNTED.add(function.__name__)
        return kernel

    return register


@case((6,), (6, 300), (300,), (6, 300), 300)
def two_sweeps(x, weight, out, width):
    row, total = tl.program_id(0) * width, tl.zeros([128], tl.float32)
    for start in range(0, width, 128):
        j = start + tl.arange(0, 128)
        total += tl.load(x + row + j, j < width, 0.0)
    scale = tl.sum(total)
    for start in range(0, width, 128):
        j = start + tl.arange(0, 128)
        tl.store(out + row + j, tl.load(x + row + j, j < width) * tl.load(weight + j, j < width) / scale, j < width)


@case((2,), (5, 256), (5,))
def persistent_with_three_sweeps(x, out):
    for row in range(tl.program_id(0), 5, tl.num_programs(0)):
        total = 0.0
        for _ in range(3):
            for start in range(0, 256, 64):
                total += tl.sum(tl.load(x + row * 256 + start + tl.arange(0, 64)))
        tl.store(out + row, total)


@case((8,), (9, 50), (9, 25))
def window(x, out):
    i = tl.program_id(0) * 32 + tl.arange(0, 32)
    row, column, total = i // 25, i % 25, tl.zeros([32], tl.float32)
    for tap in tl.static_range(-1, 2):
        at = 2 * column + tap
        total += tl.load(x + row * 50 + at, (i < 225) & (at >= 0), 0.0)
    tl.store(out + i, total, i < 225)


@case((3, 2), (96, 80), (80, 64), (96, 64), 80)
def matmul(a, b, out, depth):
    m, n, k = tl.program_id(0) * 32 + tl.arange(0, 32), tl.program_id(1) * 32 + tl.arange(0, 32), tl.arange(0, 32)
    left, right = a + m[:, None] * depth + k[None, :], b + k[:, None] * 64 + n[None, :]
    total = tl.zeros([32, 32], tl.float32)
    for start in range(0, depth, 32):
        live = k < depth - start
        total += tl.dot(tl.load(left, live[None, :], 0.0), tl.load(right, live[:, None], 0.0))
        left, right = left + 32, right + 32 * 64
    tl.store(out + m[:, None] * 64 + n[None, :], total)


@case((4,), (64, 64), (64,))
def causal(x, out):
    rows, total = tl.program_id(0) * 16 + tl.arange(0, 16), tl.zeros([16], tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * 16, 16):
        columns = start + tl.arange(0, 16)[None, :]
        total += tl.sum(tl.load(x + rows[:, None] * 64 + columns, columns <= rows[:, None], 0.0), 1)
    tl.store(out + rows, total)


@case((6,), (4, 64), (4,))
def skips_blocks_and_returns_early(x, out):
    row, total = tl.program_id(0), 0.0
    if row >= 4:
        return
    start = row * 0
    while start < 64:
        j = start + tl.arange(0, 16)
        if tl.max((j < 16 * row + 1).to(tl.int32)) > 0:
            total += tl.sum(tl.load(x + row * 64 + j))
        start += 16
    tl.store(out + row, total)


@case((7,), (7, 101), (7, 101))
def rounds_and_clamps(x, out):
    first = tl.program_id(0) * 101
    j = (first & -8) + tl.arange(0, 128)
    mirrored = tl.minimum(tl.maximum((j - 300) // 3 + (j - 300) % 7 + 50, 0), 706)
    tl.store(out + j, tl.load(x + mirrored), (j >= first) & (j < first + 101))


@case((2, 2), TensorDescriptor.from_tensor(torch.ones(40, 48), [32, 32]), (40, 48))
def descriptors(x, out):
    tile = x.load([tl.program_id(0) * 32, tl.program_id(1) * 32])
    target = tl.make_tensor_descriptor(out, [40, 48], [48, 1], [32, 32])
    target.store([tl.program_id(0) * 32, tl.program_id(1) * 32], tile)


@case((4,), torch.tensor([9, 2, 30, 5]), (100, 32), (32,))
def gathers_and_accumulates(ids, table, out):
    j = tl.arange(0, 32)
    tl.atomic_add(out + j, tl.load(table + tl.load(ids + tl.program_id(0)) * 32 + j))


@case((4,), torch.tensor([64] * 4), (4, 64), (4,), emulated=False)
def ragged(lengths, x, out):
    row, total = tl.program_id(0), 0.0
    for start in range(0, tl.load(lengths + row), 16):
        total += tl.sum(tl.load(x + row * 64 + start + tl.arange(0, 16)))
    tl.store(out + row, total)


@case((8192,), torch.empty(8192, 50257, dtype=torch.bfloat16, device="meta"), (8192,), 50257, emulated=False)
def odd_rows(x, out, width):
    total = tl.zeros([2048], tl.float32)
    for start in range(0, width, 2048):
        j = start + tl.arange(0, 2048)
        total += tl.load(x + tl.program_id(0) * width + j, j < width, 0.0)
    tl.store(out + tl.program_id(0), tl.sum(total))


@case((4,), (4096,), (4096,), (4,), emulated=False)
def mostly_wide(x, out, scales):
    j = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    scale = tl.load(scales + tl.program_id(0))
    tl.store(out + j, scale * tl.load(x + j, j < 4096, 0.0, eviction_policy="evict_first"))


@case((1,), (32,), emulated=False)
def loads_in_assembly(x):
    j = tl.arange(0, 32)
    tl.store(x + j, tl.inline_asm_elementwise("ld.global.f32 $0, [$1];", "=r,l", [x + j], tl.float32, False, 1))


@triton.autotune([triton.Config({"BLOCK": 256}), triton.Config({"BLOCK": 16384}, num_warps=1)], [])
@triton.jit
def _normalise(x, BLOCK: tl.constexpr):
    j = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + j)
    tl.store(x + j, values / tl.sum(values))


def tuned(x):
    _normalise[lambda tile: (16384 // tile["BLOCK"],)](x)
    return x.view(128, 128).t().contiguous()


CASES["tuned"] = tuned, lambda: [torch.ones(16384)]
ONLY_COUNTED.add("tuned")


def count(call, arguments):
    from gpu_runner.measure.traffic.recording import traffic_of

    model = torch.nn.Module()
    model.forward = call
    try:
        traffic = traffic_of(model, arguments)
    except UndecidedError as error:
        return str(error)
    first = traffic.launches[0]
    return {
        "reads": {name: count.moved for name, count in first.reads.items()},
        "writes": {name: count.moved for name, count in first.writes.items()},
        "launches": [f"{launch.name} {launch.config}".strip() for launch in traffic.launches],
        "load_width": traffic.load_width,
        "spilled_bytes": traffic.spilled_bytes,
        **{name: getattr(first, name) for name in ("tensor_cores", "assumptions", "is_complete")},
        **vars(traffic.bytes),
    }


def watch_the_interpreter(accesses):
    """Lists the bytes of each read and each write, one by one."""
    from triton.runtime.interpreter import InterpreterBuilder

    def watch(method, kinds, pointer_at, mask_at):
        run = getattr(InterpreterBuilder, method)

        def watched(builder, *args, **kwargs):
            pointers = args[pointer_at]
            live = pointers.data[np.broadcast_to(args[mask_at].data, pointers.data.shape).astype(bool)]
            width = pointers.get_element_ty().primitive_bitwidth // 8
            touched = {address + k for address in live.tolist() for k in range(width)}
            accesses.extend((kind, touched) for kind in kinds)
            return run(builder, *args, **kwargs)

        setattr(InterpreterBuilder, method, watched)

    watch("create_masked_load", "r", 0, 1)
    watch("create_masked_store", "w", 0, 2)
    watch("create_atomic_rmw", "rw", 1, 3)


def main(way):
    found, accesses = {}, []
    if way == "emulate":
        watch_the_interpreter(accesses)
    for name, (call, arguments) in CASES.items():
        if way == "count":
            found[name] = count(call, arguments())
        elif name not in ONLY_COUNTED:
            accesses.clear()
            call(*arguments())
            distinct = {(kind, address) for kind, touched in accesses for address in touched}
            found[name] = {"distinct": len(distinct), "requested": sum(len(touched) for _, touched in accesses)}
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
