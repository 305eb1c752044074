"""Counts of bytes and launches, against kernels whose traffic is known and against the emulator's accesses."""

import contextlib
import random
import runpy
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from agent_runtime.errors import UndecidedError
from gpu_runner.measure.traffic import ptx, values
from gpu_runner.measure.traffic.footprint import Bytes, Footprint, address_of
from gpu_runner.measure.traffic.recording import Recorder, needs_of, traffic_of
from gpu_runner.problem.hollow import Hollow
from tests.support.generating import SCHEDULES, generate, problem
from tests.support.sweeps import sampled
from tests.support.triton_on_cpu import compiling, emulating

pytest.importorskip("triton")

KERNELS = str(Path(__file__).with_name("traffic_cases.py"))


def module_of(forward):
    model = torch.nn.Module()
    model.forward = forward
    return model


@pytest.fixture(scope="module")
def counted():
    found = {}
    with compiling():
        for name, (call, arguments) in runpy.run_path(KERNELS)["CASES"].items():
            try:
                found[name] = traffic_of(module_of(call), arguments())
            except UndecidedError as error:
                found[name] = error
    return found


@contextlib.contextmanager
def watched_emulator():
    """Gives a list that gets the addresses of the bytes of each access by each program, with its launch and kind."""
    accesses = []
    with emulating() as hardware, contextlib.ExitStack() as patches:
        from gpu_runner.toolchains.triton.interpreter.memory import Memory

        def after(method, note):
            run = getattr(Memory, method)

            def noted(memory, *args):
                result = run(memory, *args)
                note(memory, *args)
                return result

            patches.enter_context(mock.patch.object(Memory, method, noted))

        def access(kinds, memory, addresses, mask, size):
            addresses, mask = np.broadcast_arrays(addresses, True if mask is None else mask)
            for program in range(len(memory._programs)):
                live = addresses[program % len(mask)][mask[program % len(mask)]].astype(np.int64)
                touched = np.unique(live.reshape(-1, 1) + np.arange(size))
                accesses.extend(((hardware.launches, kind), touched) for kind in kinds)

        def undo(start):
            del accesses[start:]

        after("__init__", lambda memory, *_: vars(memory).update(launch_start=len(accesses)))
        after("begin", lambda memory, _: vars(memory).update(batch_start=len(accesses)))
        after("undo_launch", lambda memory: undo(memory.launch_start))
        after("undo_batch", lambda memory: undo(memory.batch_start))
        after("load", lambda memory, at, mask, other: access("r", memory, at, mask, other.itemsize))
        after("store", lambda memory, at, mask, stored: access("w", memory, at, mask, stored.itemsize))
        after("check_atomic", lambda memory, at, mask, size, _: access("rw", memory, at, mask, size))
        yield accesses


def distinct_and_requested(accesses):
    groups = [np.concatenate([at for key, at in accesses if key == wanted]) for wanted in dict(accesses)]
    return sum(len(np.unique(group)) for group in groups), sum(map(len, groups))


ELEMENTS = {
    "two_sweeps": ({"x": 2 * 6 * 300, "weight": 300}, {"out": 6 * 300}),
    "persistent_with_three_sweeps": ({"x": 3 * 5 * 256}, {"out": 5}),
    "window": ({"x": 9 * 50}, {"out": 9 * 25}),
    "matmul": ({"a": 96 * 80, "b": 80 * 64}, {"out": 96 * 64}),
    "causal": ({"x": 64 * 65 // 2}, {"out": 64}),
    "skips_blocks_and_returns_early": ({"x": 16 + 32 + 48 + 64}, {"out": 4}),
    "descriptors": ({"x": 40 * 48}, {"out": 40 * 48}),
    "gathers_and_accumulates": ({"ids": 2 * 4, "table": 4 * 32, "out": 32}, {"out": 32}),
    "pairs": ({"halves[0]": 2 * 32, "halves[1]": 2 * 32}, {"out": 4 * 64}),
    "branches_on_data": ({"flags": 4, "x": 4}, {"out": 4 * 16}),
    "odd_rows": ({"x": 8192 * 50257 // 2}, {"out": 8192}),
}
"""What each kernel reads and writes, in units of four bytes."""


@pytest.mark.parametrize("name", ELEMENTS)
def test_a_second_sweep_counts_again_and_what_programs_share_counts_once(counted, name):
    expected = [{tensor: 4 * count for tensor, count in side.items()} for side in ELEMENTS[name]]
    (launch,) = counted[name].launches
    assert [{tensor: n.moved for tensor, n in side.items()} for side in (launch.reads, launch.writes)] == expected
    assert launch.is_complete


def test_the_counts_are_the_emulators_accesses(counted):
    found = {}
    with watched_emulator() as accesses:
        kernels = runpy.run_path(KERNELS)
        for name, (call, arguments) in kernels["CASES"].items():
            if name not in kernels["ONLY_COUNTED"]:
                accesses.clear()
                call(*arguments())
                found[name] = distinct_and_requested(accesses)
    assert len(found) == 10
    assert {name: (counted[name].bytes.distinct, counted[name].bytes.requested) for name in found} == found


GENERATED = {
    "softmax": ("x: return x.softmax(-1)", "torch.randn(5, 203)"),
    "moments": ("x: return x.mean(0), x.var(0)", "torch.randn(70, 45)"),
    "pool": ("x: return F.max_pool2d(x, 3, 2, 1)", "torch.randn(2, 3, 13, 11)"),
    "rotate": ("x: return torch.cat((-x[..., 10:], x[..., :10]), -1).transpose(0, 1) * 2", "torch.randn(6, 7, 20)"),
}


@pytest.mark.parametrize("name", sampled(list(GENERATED), 1))
def test_so_are_those_of_generated_kernels(name):
    generated = generate(problem(*GENERATED[name]), "triton", SCHEDULES[1])
    inputs = generated.reference.inputs
    with compiling():
        count = traffic_of(generated.model(), inputs).bytes
    with watched_emulator() as accesses, torch.no_grad():
        generated.model()(*inputs)
    assert (count.distinct, count.requested) == distinct_and_requested(accesses)


def test_what_cannot_be_seen_is_said(counted):
    assert not counted["causal"].launches[0].assumptions
    assert "addresses depend on data" in counted["gathers_and_accumulates"].launches[0].assumptions[0]
    assert not counted["ragged"].launches[0].is_complete
    assert "loads_in_assembly cannot be counted" in str(counted["loads_in_assembly"])


def test_load_width_and_tensor_cores_are_read_from_the_ptx(counted):
    widths = {name: counted[name].load_width for name in ("odd_rows", "mostly_wide", "matmul", "descriptors")}
    assert widths == {"odd_rows": 2, "mostly_wide": 16, "matmul": 16, "descriptors": ptx.TMA}
    assert [counted[name].launches[0].tensor_cores for name in ("matmul", "causal")] == ["mma", None]


def test_the_first_config_is_counted_and_any_may_spill(counted):
    tuned = counted["tuned"]
    assert [(k.name, k.config) for k in tuned.launches] == [("_normalise", "BLOCK=256, num_warps=4"), ("clone", "")]
    assert tuned.bytes.moved == 4 * 4 * 16384
    assert tuned.spilled_bytes > 0 == counted["two_sweeps"].spilled_bytes


def test_scratch_is_what_is_written_and_neither_given_nor_returned():
    def forward(x):
        return x.mul_(2).repeat(3, 1).sum(1).repeat(50)

    assert traffic_of(module_of(forward), [X]).largest_scratch == 3000


def spelled_out(value, programs=7):
    whole = value.offset[:, None, None] + value.patterns[value.choice]
    return np.broadcast_to(whole, (programs, 4, 8))


def towards_zero(a, b):
    return np.sign(a) * np.sign(b) * (abs(a) // np.maximum(abs(b), 1))


def test_tiles_kept_as_patterns_agree_with_numpy():
    operations = [
        (values.add, np.add),
        (values.subtract, np.subtract),
        (values.multiply, np.multiply),
        (values.bitwise_and, np.bitwise_and),
        (values.divide, towards_zero),
        (values.remainder, lambda a, b: a - towards_zero(a, b) * b),
        (lambda a, b: values.compare(np.less, a, b), np.less),
        (lambda a, b: values.compare(np.equal, a, b), np.equal),
        (lambda a, b: values.select(values.compare(np.greater, a, b), a, b), np.maximum),
    ]
    draw = random.Random(0)
    for _ in range(60):
        pool = [values.tile(np.arange(4)[:, None]), values.tile(np.arange(8)[None, :])]
        pool += [values.scalar(np.arange(7) * draw.choice([1, 8, -5]), 2), values.scalar(draw.choice([7, -8, 3]), 2)]
        for _ in range(25):
            (ours, theirs), (a, b) = draw.choice(operations), draw.choices(pool, k=2)
            if ours in (values.divide, values.remainder) and not spelled_out(b).all():
                continue
            result = ours(a, b)
            assert (spelled_out(result) == theirs(spelled_out(a), spelled_out(b))).all()
            if abs(spelled_out(result)).max() < 10**6:
                pool.append(result)


def test_a_footprint_agrees_with_counting_each_byte():
    draw = np.random.default_rng(0)
    for _ in range(40):
        footprint, visits, requested = Footprint(), {}, 0
        for sweep in draw.integers(0, 3, 6).tolist():
            lanes, starts, active = draw.integers(0, 12, 4), draw.integers(0, 9, 5) * 7, draw.random(5) < 0.7
            active[0] = True
            pointer = values.add(values.scalar(address_of(1) + 2 * starts), values.tile(2 * lanes))
            mask = values.compare(np.less, pointer, values.scalar(address_of(1) + 100))
            footprint.touch(pointer, mask, 2, active, sweep)
            for program in np.flatnonzero(active):
                for element in {int(at) for at in starts[program] + lanes if at < 50}:
                    visits.setdefault(element, set()).add((program, sweep))
                    requested += 2
        moved = sum(len(seen) if len({program for program, _ in seen}) == 1 else 1 for seen in visits.values())
        assert footprint.by_buffer({}) == {1: Bytes(2 * moved, 2 * len(visits), requested)}


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


X, ROWS = meta(100, 10), meta(3, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "launches", "elements"),
    [
        (lambda: torch.empty_like(X).t()[2:].contiguous().view(-1), 1, 2 * 800),
        (lambda: torch.mm(X, X.t(), out=meta(100, 100)), 1, 2 * 1000 + 10_000),
        (lambda: torch.zeros_like(X).copy_(X[0]), 2, 1000 + 10 + 1000),
        (lambda: X.index_copy_(0, ROWS, meta(3, 10)), 1, 6 + 30 + 30),
        (lambda: X.index_put_((ROWS,), meta(10), accumulate=True), 1, 6 + 10 + 2 * 30),
        (lambda: F.embedding(ROWS, X), 1, 6 + 30 + 30),
        (lambda: X.topk(2), 1, 1000 + 200 + 2 * 200),
        (lambda: F.scaled_dot_product_attention(*[X[None, None]] * 3, is_causal=True), 1, 4 * 1000),
        (lambda: torch.ops.aten.scaled_dot_product_attention.default(X, X, X, meta(100, 100)), 1, 14_000),
    ],
)
def test_a_library_call_is_counted_by_its_operands(call, launches, elements):
    recorder = Recorder()
    with recorder.watching():
        traffic = recorder.traffic([], call())
    assert (len(traffic.launches), traffic.bytes.moved) == (launches, 4 * elements)


@pytest.mark.parametrize(
    ("forward", "elements", "scores"),
    [
        (lambda x, rows: (x - x.mean()).softmax(-1), 2 * 1000, None),
        (lambda x, rows: x.index_fill_(0, rows, 0), 6 + 30, None),
        (lambda x, rows: (x @ x.t()).relu() @ x, 2 * 1000, None),
        (lambda x, rows: (x @ x.t()).softmax(-1), 1000 + 10_000, None),
        (lambda x, rows: (x @ x.t()).tanh().softmax(-1).mul(2) @ x, 2 * 1000, 10_000),
        (lambda x, rows: F.scaled_dot_product_attention(x[:7], x, x), 1000 + 70, 700),
    ],
)
def test_a_problem_needs_its_inputs_and_results_once(forward, elements, scores):
    needs = needs_of(module_of(forward), [X, ROWS])
    assert (needs.least_bytes, needs.scores) == (4 * elements, scores)


def test_written_out_attention_is_seen_to_store_its_scores_at_real_sizes():
    attention = module_of(lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v)
    with Hollow():
        inputs = [torch.empty(2, 16, 4096, 128, dtype=torch.bfloat16) for _ in range(3)]
        needs, traffic = needs_of(attention, inputs), traffic_of(attention, inputs)
    assert needs.scores == traffic.largest_scratch == 2 * 16 * 4096**2
    assert [launch.name for launch in traffic.launches] == ["bmm", "div", "_softmax", "bmm"]
