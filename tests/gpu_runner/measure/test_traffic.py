"""Counts of bytes and launches, against kernels whose traffic is known and against the emulator's accesses."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gpu_runner.measure.traffic import ptx, values
from gpu_runner.measure.traffic.footprint import Bytes, Footprint, address_of
from gpu_runner.measure.traffic.recording import Recorder, needs_of


def found_by(way, folder):
    """The emulator patches Triton for good, so each way has a process."""
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.gpu_runner.measure.traffic_cases", way]
    environment = os.environ | {"TRITON_CACHE_DIR": str(folder)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=Path(__file__).parents[3])
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    return found_by("count", tmp_path_factory.mktemp("triton"))


ELEMENTS = {
    "two_sweeps": ({"x": 2 * 6 * 300, "weight": 300}, {"out": 6 * 300}),
    "persistent_with_three_sweeps": ({"x": 3 * 5 * 256}, {"out": 5}),
    "window": ({"x": 9 * 50}, {"out": 9 * 25}),
    "matmul": ({"a": 96 * 80, "b": 80 * 64}, {"out": 96 * 64}),
    "causal": ({"x": 64 * 65 // 2}, {"out": 64}),
    "skips_blocks_and_returns_early": ({"x": 16 + 32 + 48 + 64}, {"out": 4}),
    "descriptors": ({"x": 40 * 48}, {"out": 40 * 48}),
    "gathers_and_accumulates": ({"ids": 2 * 4, "table": 4 * 32, "out": 32}, {"out": 32}),
    "odd_rows": ({"x": 8192 * 50257 // 2}, {"out": 8192}),
}
"""What each kernel reads and writes, in units of four bytes."""


@pytest.mark.parametrize("name", ELEMENTS)
def test_a_second_sweep_counts_again_and_what_programs_share_counts_once(counted, name):
    expected = [{tensor: 4 * count for tensor, count in side.items()} for side in ELEMENTS[name]]
    assert [counted[name]["reads"], counted[name]["writes"]] == expected
    assert counted[name]["is_complete"]


def test_the_counts_are_the_emulators_accesses(counted, tmp_path):
    emulated = found_by("emulate", tmp_path)
    assert len(emulated) == 9
    assert {name: {key: counted[name][key] for key in seen} for name, seen in emulated.items()} == emulated


def test_what_cannot_be_seen_is_said(counted):
    assert not counted["causal"]["assumptions"]
    assert "addresses depend on data" in counted["gathers_and_accumulates"]["assumptions"][0]
    assert not counted["ragged"]["is_complete"]
    assert "loads_in_assembly cannot be counted" in counted["loads_in_assembly"]


def test_load_width_and_tensor_cores_are_read_from_the_ptx(counted):
    widths = {name: counted[name]["load_width"] for name in ("odd_rows", "mostly_wide", "matmul", "descriptors")}
    assert widths == {"odd_rows": 2, "mostly_wide": 16, "matmul": 16, "descriptors": ptx.TMA}
    assert (counted["matmul"]["tensor_cores"], counted["causal"]["tensor_cores"]) == ("mma", None)


def test_the_first_config_is_counted_and_any_may_spill(counted):
    assert counted["tuned"]["launches"] == ["_normalise BLOCK=256, num_warps=4", "clone"]
    assert counted["tuned"]["moved"] == 4 * 4 * 16384
    assert counted["tuned"]["spilled_bytes"] > 0 == counted["two_sweeps"]["spilled_bytes"]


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
    model = torch.nn.Module()
    model.forward = forward
    needs = needs_of(model, [X, ROWS])
    assert (needs.least_bytes, needs.scores) == (4 * elements, scores)
