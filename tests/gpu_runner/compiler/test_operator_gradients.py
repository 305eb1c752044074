"""A seeded part of `make test-operators BACKWARD=1`, and proof that the sweep can see a fault."""

import json
import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_flatten

from benchmarks.operators.backward import sweep_backward
from benchmarks.operators.differentiating import differentiated
from benchmarks.operators.samples import Sample
from gpu_runner.compiler.lowering.ops import LOWERINGS, activations
from gpu_runner.compiler.lowering.ops.elementwise import mapped
from tests.support.paths import ROOT

SEEDED = """
import contextlib, json, random, sys
from benchmarks.operators.backward import sweep_backward
from benchmarks.operators.samples import operators
from benchmarks.operators.selection import samples_with_gradients
from tests.support.triton_on_cpu import emulating

dsl, count, rng = sys.argv[1], int(sys.argv[2]), random.Random(0)
moves = ("gather", "index_select", "topk", "take", "unfold", "nn.functional.embedding", "nn.functional.pad")
chosen = rng.sample(operators(), 2 * count) + [op for op in operators() if op.name in moves]
samples = [sample for sample in samples_with_gradients(chosen, 1, 0) if not sample.has_matmul]
with emulating() if dsl == "triton" else contextlib.nullcontext():
    outcomes = list(sweep_backward(rng.sample(samples, count), 0, dsl=dsl))
print(json.dumps([[text for o in outcomes for text in o.failures], sum(not o.left for o in outcomes)]))
"""


@pytest.mark.parametrize(
    ("dsl", "count"), [("cpp", 10), pytest.param("triton", 64, marks=[pytest.mark.sweep, pytest.mark.needs("triton")])]
)
def test_the_gradients_of_a_seeded_sample_agree_with_eager(dsl, count):
    """Importing `op_db` freezes PyTorch's backend flags, which other tests set, so it gets a process of its own."""
    command = [sys.executable, "-c", SEEDED, dsl, str(count)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    failures, whole = json.loads(done.stdout.splitlines()[-1])
    assert failures == [] and whole >= 0.8 * count


@pytest.mark.sweep
def test_the_sweep_sees_a_missing_term_and_resumes_with_what_failed(monkeypatch, tmp_path):
    arguments, record = tree_flatten(((torch.linspace(-4, 4, 20),), {})), tmp_path / "outcomes.jsonl"
    functions = F.silu, F.mish, torch.special.i0e
    samples = [differentiated(Sample(f.__name__, "", f, *arguments, True), [True]) for f in functions]

    def without_the_slope(call):
        return mapped(call, lambda gradient, x: gradient * activations.sigmoid(x), "grad_output", "self")

    with monkeypatch.context() as patched:
        patched.setitem(LOWERINGS, "silu_backward", without_the_slope)
        first = [(bool(outcome.failures), bool(outcome.left)) for outcome in sweep_backward(samples, 0, record)]
    assert first == [(True, False), (False, False), (False, True)]
    assert not any(outcome.failures for outcome in sweep_backward(samples, 0, record))
    assert len(record.read_text().splitlines()) == len(samples) + 1
