"""Triton's emulator inside this process: what it computes, and the faults that it finds."""

import contextvars
import itertools
import re
import runpy

import pytest
import torch

from gpu_runner.toolchains import DSLS
from tests.support.triton_on_cpu import compiling, emulating

pytestmark = [pytest.mark.toolchains, pytest.mark.needs("triton"), pytest.mark.no_gpu]
HEAD = """import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor
"""
ROW = "@triton.jit\ndef k(x, y, N: tl.constexpr):\n    p = tl.program_id(0)\n    at = p * N + tl.arange(0, N)\n    "
NAMES = itertools.count()


@pytest.fixture
def define(tmp_path):
    def defined(source):
        (path := tmp_path / f"k{next(NAMES)}.py").write_text(HEAD + source)
        return runpy.run_path(str(path))

    return defined


@pytest.fixture
def hardware():
    torch.manual_seed(0)
    with emulating() as emulated:
        yield emulated


@pytest.fixture
def rows(define, hardware):
    """Runs a body with one program for each row of `x`, and returns `y`."""

    def run(body, x, y=None, helpers=""):
        y = torch.zeros_like(x) if y is None else y
        define(helpers + ROW + body.replace("\n", "\n    "))["k"][(len(x),)](x, y, x.shape[1])
        return y

    return run


def same(own, expected):
    torch.testing.assert_close(own.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_rounds_to_nearest_even_and_saturates(rows, dtype):
    copy, most = "tl.store(y + at, tl.load(x + at))", torch.finfo(dtype).max
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    x = torch.cat([halves, halves.nextafter(halves * 2), halves.nextafter(halves * 0), halves * 9]).view(-1, 4096)
    own, expected = rows(copy, x, torch.empty_like(x, dtype=dtype)).float(), x.clamp(-most, most).to(dtype).float()
    same(own, expected)
    assert torch.equal(own.signbit()[own == 0], expected.signbit()[own == 0])
    codes = torch.arange(256).byte().view(dtype)[None]
    same(rows(copy, codes, torch.empty(1, 256)), codes.float())


def test_rounding_toward_zero(rows):
    x = torch.randn(2, 64)
    y = rows("tl.store(y + at, tl.load(x + at).to(tl.bfloat16, 'rtz'))", x)
    same(y, (x.view(torch.int32) & -65536).view(torch.float32))


ROWS = {
    "sort": ("tl.store(y + at, tl.sort(v, descending=True))", lambda x: x.sort(descending=True)[0]),
    "topk": (
        "tl.store(y + p * N + tl.arange(0, 4), tl.topk(v, 4))",
        lambda x: torch.nn.functional.pad(x.topk(4)[0], (0, 28)),
    ),
    "gather": ("tl.store(y + at, tl.gather(v, N - 1 - tl.arange(0, N), 0))", lambda x: x.flip(1)),
    "argmax": ("tl.store(y + at, tl.argmax(tl.floor(v.to(tl.float32)), 0))", lambda x: x.floor().argmax(1, True)),
    "argmin of a tile": (
        "tl.store(y + at, tl.sum(tl.argmin(v.reshape(4, 8).T, 1, keep_dims=True)))",
        lambda x: x.view(-1, 4, 8).argmin(1).sum(1, True),
    ),
    "a branch in a reduction": (
        "tl.store(y + at, tl.reduce((v, at), 0, later)[1] - p * N)",
        lambda x: 31 - x.flip(1).argmax(1, True),
    ),
    "a scan of pairs, backwards": (
        "tl.store(y + at, tl.associative_scan((v, at), 0, later, reverse=True)[0])",
        lambda x: x.flip(1).cummax(1)[0].flip(1),
    ),
    "and, not and min on blocks": (
        "tl.store(y + at, tl.where(v > -1 and not v > 1, min(v, v * 0), 5))",
        lambda x: torch.where((x > -1) & (x <= 1), x.clamp(max=0), 5),
    ),
    "loops that differ": (
        "n = 0\nfor j in tl.range(p, 0, -2, num_stages=2, flatten=True): n += (-j) // 2\ntl.store(y + at, n)",
        lambda x: torch.tensor([[-sum(j // 2 for j in range(p, 0, -2))] for p in range(len(x))]),
    ),
    "a branch after an update": (
        "tl.store(y + at, tl.load(y + at) + v)\nif tl.load(x + p * N) > 0: tl.store(y + at, -tl.load(y + at))",
        lambda x: torch.where(x[:, :1] > 0, -x, x),
    ),
    "a masked scalar's other": ("tl.store(y + at, tl.load(x - 1, p < 0, 0.0) + v)", lambda x: x),
    "a product with itself, then another": ("tl.store(y + at, v * v * 0 + v * (v * 0 + 2))", lambda x: 2 * x),
    "a constexpr on the left": ("tl.store(y + (v.shape[0] * p).to(tl.int64) + tl.arange(0, N), v)", lambda x: x),
    "true hints": ("tl.store(y + tl.max_contiguous(tl.multiple_of(at, N), N), v)", lambda x: x),
}
LATER = """@triton.jit
def later(a, i, b, j):
    if a > b or (a == b and i > j):
        return a, i
    return b, j
"""


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ROWS)
def test_what_rows_compute(rows, name, dtype):
    (body, expected), x = ROWS[name], torch.randn(11, 32).to(dtype)
    same(rows(f"v = tl.load(x + at)\n{body}", x, helpers=LATER), expected(x).expand_as(x))


@pytest.mark.parametrize("name", ["tan", "atan", "sinh", "cosh", "erfc", "erfinv", "lgamma", "atanh"])
def test_libdevice(rows, name):
    x = torch.cat([torch.randn(24), torch.tensor([0, 1, -1, -3, 1e-20, torch.inf, -torch.inf, torch.nan])])[None]
    own = rows(f"tl.store(y + at, libdevice.{name}(tl.load(x + at)))", x)
    torch.testing.assert_close(own, getattr(torch, name)(x.double()).float(), atol=0, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize(("dtype", "total"), [(torch.float32, 2560), (torch.float16, 2048), (torch.bfloat16, 256)])
def test_each_atomic_add_rounds(rows, hardware, dtype, total):
    y = rows("tl.atomic_add(y + at % 2, tl.load(x + at), at % 2 == 0)", torch.ones(80, 64, dtype=dtype))
    assert y[0, :2].tolist() == [total, 0] and not hardware.blind_spots


def test_a_lock_and_a_counter_are_trusted(rows, hardware):
    locked = "while tl.atomic_cas(x, 0, 1) == 1: pass\ntl.store(y, tl.load(y) + p)\ntl.atomic_xchg(x, 0)"
    assert rows(locked, torch.zeros(9, 1, dtype=torch.int32))[0] == 36 and hardware.blind_spots
    last = "tl.store(y + p, p)\ntl.debug_barrier()\n"
    last += "if tl.atomic_add(x, 1) == 7: tl.store(x + 1, tl.sum(tl.load(y + tl.arange(0, 8))))"
    rows(last, x := torch.zeros(8, 1, dtype=torch.int32))
    assert x[1] == 28


@pytest.mark.parametrize("poll", ["tl.atomic_cas(x + p + 1, 1, 1)", "tl.load(x + p + 1, volatile=True)"])
def test_a_program_may_wait_for_another_whichever_runs_first(rows, poll):
    body = f"tl.atomic_add(y + p, 1)\nif p < 5:\n    while {poll} != 1: pass\n"
    body += "    tl.atomic_add(y + p, tl.load(y + p + 1))\ntl.atomic_xchg(x + p, 1)"
    for _ in range(2):
        assert rows(body, torch.zeros(6, 1, dtype=torch.int32)).view(-1).tolist() == [6, 5, 4, 3, 2, 1]


def test_programs_that_must_all_run_at_once_are_not_blamed(rows, hardware):
    with pytest.raises(NotImplementedError):
        rows("tl.atomic_add(y, 1)\nwhile tl.atomic_add(y, 0) < 9000: pass", torch.zeros(3, 1, dtype=torch.int32))
    assert "wait for each other" in hardware.report()["beyond"]


def test_any_object_with_a_pointer_is_an_argument(define, hardware):
    x, y = torch.randn(8), torch.zeros(8)
    view = type("View", (), {"dtype": x.dtype, "data_ptr": lambda own: own.whole.data_ptr() + 16})()
    view.whole = x
    define(ROW + "tl.store(y + at, tl.load(x + at))")["k"][[1]](view, y, 4)
    assert torch.equal(y[:4], x[4:])


FAULTS = {
    "tl.store(y + at + 1, 0.0)": "1 unmasked lane.* of a store",
    "tl.load(x + at - 2, at != 1)": "1 unmasked lane.* of a load",
    "tl.atomic_add(y + at + 1, 1.0)": "of an atomic",
    "tl.store(y, p)": "element 0 .* they race",
    "tl.store(x + at, tl.load(x + (at + N) % (9 * N)))": "they race",
    "v = tl.load(y + 5)\nif p == 8: tl.store(y + 5, v + 1)": "element 5 .* they race",
    "tl.store(y + at, 1.0)\ntl.load(y + (at ^ 1))": "no tl.debug_barrier",
    "tl.load((x + 1).to(tl.pointer_type(tl.int64)))": "misaligned",
    "tl.gather(at, at, 0)": "outside its source",
    "tl.multiple_of(at + 4, 16)": "multiples of 16, but a value is (4|132)\\b",
    "tl.multiple_of(x + p, 16)": "an address is .* bytes past",
    "tl.max_contiguous(at * 2, 4)": "runs of 4 values",
    "tl.max_constancy(at // 2, 4)": "runs of 4 equal",
    "tl.make_tensor_descriptor(x + 1, [4, 8], [8, 1], [4, 4])": "base address must be a multiple of 16",
    "tl.make_tensor_descriptor(x, [4, 6], [p * 0 + 6, 1], [4, 4])": "each stride",
    "tl.make_tensor_descriptor(x, [4, 8], [8, 1], [4, 4]).load([0, p])": "offset along the last axis",
    "tl.make_tensor_descriptor(x, [99, 16], [16, 1], [4, 4]).load([8, 0])": "outside every tensor",
    "tl.make_tensor_descriptor(y, [8, 8], [8, 1], [4, 4]).store([0, 0], tl.full([4, 4], p, tl.float32))": "they race",
}


@pytest.mark.parametrize("body", FAULTS)
def test_a_fault_is_named(rows, hardware, body):
    with pytest.raises((IndexError, RuntimeError), match=FAULTS[body]):
        rows(body, torch.randn(9, 16))
    assert not hardware.report()["beyond"]


def test_lanes_that_wrap_round_under_a_hint_must_not_matter(rows, hardware):
    x = torch.randn(3, 16)
    y = rows("tl.store(y + at, tl.load(x + tl.max_contiguous(at % 40, 16)))", x).view(-1)
    assert torch.equal(y[:40], x.view(-1)[:40]) and not torch.equal(y[40:], x.view(-1)[:8])
    assert "tl.max_contiguous is false" in next(iter(hardware.causes))


TMA = """
def shape_blocks(given):
    given["a"].block_shape = [given["M"], 32]
@triton.autotune([triton.Config({"M": m}, pre_hook=shape_blocks) for m in (32, 64)], key=[])
@triton.jit
def k(a, b, c, m, n, depth, one, M: tl.constexpr):
    right = tl.make_tensor_descriptor(b, [n, depth], [depth, one], [32, 32])
    out = tl.make_tensor_descriptor(c, [m, n], [n, 1], [M, 32])
    total = tl.zeros([M, 32], tl.float32)
    for at in range(0, depth, 32):
        total = tl.dot(a.load([tl.program_id(0) * M, at]), right.load([tl.program_id(1) * 32, at]).T, total)
    out.store([tl.program_id(0) * M, tl.program_id(1) * 32], total)
def call(a, b, c):
    (m, depth), n = a.shape, len(b)
    grid = lambda tile: (triton.cdiv(m, tile["M"]), triton.cdiv(n, 32))
    k[grid](TensorDescriptor.from_tensor(a, [1, 16]), b, c, m, n, depth, 1)
    return c
"""


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_matmul_through_descriptors(define, hardware, dtype):
    call, a, b = define(TMA)["call"], torch.randn(70, 80).to(dtype), torch.randn(40, 80).to(dtype)
    for _ in range(2):
        torch.testing.assert_close(call(a, b, torch.empty(70, 40)), a.float() @ b.float().T, atol=1e-4, rtol=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["sm_90", "sm_100"])
def test_descriptors_compile_to_tma(define, target):
    def call():
        module["triton"].set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8))
        module["call"](*torch.ones(2, 64, 64, dtype=torch.float8_e4m3fn), torch.empty(64, 64))

    with compiling(target) as (_, kernels):
        module = define(TMA)
        contextvars.copy_context().run(call)
    assert ["cp.async.bulk.tensor" in kernel.asm["ptx"] for kernel in kernels] == [True, True]


def test_a_descriptor_that_is_made_on_the_device_needs_an_allocator(define):
    source = ROW + "tl.store(y + at, tl.make_tensor_descriptor(x, [N], [1], [N]).load([0]))"
    with compiling(), pytest.raises(RuntimeError, match="set_allocator"):
        define(source)["k"][(1,)](torch.ones(16), torch.ones(16), 16)


def tuned(body, options="", decorators=""):
    configs = "[triton.Config({'N': n}) for n in (4, 8, 16)]"
    return f"@triton.autotune({configs}, key=['n'], {options})\n{decorators}" + ROW.replace("y, N", "y, n, N") + body


def calls(kernel, count, n=16, y=0.0):
    """The second argument after each call."""
    results = [torch.full([16], y) for _ in range(count)]
    for result in results:
        kernel[lambda given: (given["n"] // given["N"],)](torch.ones(16), result, n)
    return [result[0].item() for result in results]


def test_each_key_takes_turns_with_the_configs_that_it_may_use(define, hardware):
    prune = "lambda configs, given, **_: [c for c in configs if c.kwargs['N'] <= given['n']]"
    kernel = define(tuned("tl.store(y + at, N)", f"prune_configs_by={{'early_config_prune': {prune}}}"))["k"]
    assert [calls(kernel, 2), calls(kernel, 3, n=8), calls(kernel, 2)] == [[4, 8], [4, 8, 4], [16, 4]]
    source = tuned(
        "tl.static_assert(N != 8 or ALL)\n    tl.store(y + at, N)",
        "",
        "@triton.heuristics({'ALL': lambda a: a['n'] == 16})\n",
    )
    kernel = define(source.replace("constexpr)", "constexpr, ALL: tl.constexpr)"))["k"]
    assert calls(kernel, 3) == [4, 8, 16] and 8 not in calls(kernel, 4, n=8)


def test_a_config_that_does_not_fit_is_skipped_on_both_sides(define):
    source = tuned("tl.store(y + at, N)").replace("n}) for", "n}, num_warps=64 if n == 8 else 1) for")
    with compiling() as (compiled, _):
        calls(define(source)["k"], 1)
        assert re.search("skips .*N=8.* 2,048 threads", *compiled.remarks) and len(compiled.report()["launches"]) == 2
        with pytest.raises(RuntimeError, match=r"no config .* fits"):
            calls(define(source.replace("if n == 8", "if n"))["k"], 1)
    with emulating() as emulated:
        emulated.skipped = compiled.skipped
        assert calls(define(source)["k"], 3) == [4, 16, 4]


ADD, DOUBLE = "tl.atomic_add(y + at, tl.load(x + at))", "tl.store(y + at, tl.load(y + at) * 2)"


@pytest.mark.parametrize(
    ("body", "start", "right", "cure"),
    [(ADD, 0.0, 1, "reset_to_zero"), (ADD, 3.0, 4, "restore_value"), (DOUBLE, 3.0, 6, "restore_value")],
)
def test_trials_that_are_not_undone_are_named_with_the_cure(define, hardware, body, start, right, cure):
    assert calls(define(tuned(body, f"{cure}=['y']"))["k"], 4, y=start) == [right] * 4 and not hardware.causes
    assert right not in calls(define(tuned(body))["k"], 4, y=start)
    (cause,) = hardware.causes
    assert cause.endswith(f"{cure}=['y']")


def test_on_a_gpu_the_source_shows_atomics_that_are_not_undone():
    read = DSLS["triton"].likely_causes
    assert re.search("^k adds with atomics.* first call .* reset_to_zero", *read(tuned(ADD)))
    harmless = [tuned(ADD, option) for option in ("reset_to_zero=['y']", "restore_value=['y']", "pre_hook=print")]
    assert not any(map(read, [*harmless, tuned("tl.store(y, 0)"), ROW + ADD]))


def test_an_update_that_can_be_repeated_is_not_blamed(define, hardware):
    assert calls(define(tuned("tl.store(y + at, tl.abs(tl.load(y + at)))"))["k"], 2, y=-2.0) == [2, 2]
    assert not hardware.causes
