"""Triton kernels whose traffic is known. They are loaded once for the compiler, and once for the emulator."""

import contextvars

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

CASES = {}
ONLY_COUNTED = set()


def made(argument):
    """A tuple of numbers is the shape of a float32 tensor."""
    if not isinstance(argument, tuple):
        return argument
    return torch.ones(argument) if isinstance(argument[0], int) else tuple(map(made, argument))


def case(grid, *arguments, emulated=True):
    def register(function):
        kernel = triton.jit(function)

        def launch(*given):
            triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8))
            kernel[grid](*given)

        def call(*given):
            contextvars.copy_context().run(launch, *given)  # The allocator must not outlive the launch.

        CASES[function.__name__] = call, lambda: list(map(made, arguments))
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


@case((4,), (4,), (4, 16), (4, 16), emulated=False)
def branches_on_data(flags, x, out):
    row, wanted = tl.program_id(0), False
    if tl.load(flags + row) > 0:
        wanted = tl.load(x + row * 16) > 0
    if wanted:
        tl.store(out + row * 16 + tl.arange(0, 16), 1.0)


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


@case((4,), ((4, 32), (4, 32)), (4, 64), 1, 0.5)
def pairs(halves, out, step, scale):
    row, j = tl.program_id(0), tl.arange(0, 32) * step
    source = halves[0] if row % 2 == 0 else halves[1]
    both = tl.reshape(tl.join(j * 2, j * 2 + 1), [64])
    tl.store(out + row * 64 + both, scale * tl.sum(tl.load(source + row * 32 + j)))


def tuned(x):
    _normalise[lambda tile: (16384 // tile["BLOCK"],)](x)
    return x.view(128, 128).t().contiguous()


CASES["tuned"] = tuned, lambda: [torch.ones(16384)]
ONLY_COUNTED.add("tuned")
