"""A seeded part of `make test-operators`, and proof that the sweep can see a fault."""

import json
import subprocess
import sys

import torch
from torch.utils._pytree import tree_flatten

from benchmarks.operators.samples import Sample
from benchmarks.operators.sweep import sweep
from gpu_runner.compiler.ir.expr import apply, where
from gpu_runner.compiler.lowering.ops import LOWERINGS
from gpu_runner.compiler.lowering.ops.elementwise import mapped
from tests.support.paths import ROOT

SEEDED = """
import json, random
from benchmarks.operators.samples import operators
from benchmarks.operators.selection import chosen_samples
from benchmarks.operators.sweep import sweep

rng = random.Random(0)
samples = list(chosen_samples(rng.sample(operators(), 60), 2, 0))
report = sweep(rng.sample(samples, 40), 0)
print(json.dumps([report.failures, len(report.lowered), report.comparisons]))
"""


def test_a_seeded_sample_of_op_db_agrees_with_eager():
    """Importing `op_db` freezes PyTorch's backend flags, which other tests set, so it gets a process of its own."""
    root = ROOT
    done = subprocess.run([sys.executable, "-c", SEEDED], cwd=root, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    failures, operators, comparisons = json.loads(done.stdout.splitlines()[-1])
    assert failures == [] and operators >= 15 and comparisons >= 200


def test_the_sweep_sees_a_lost_sign_and_a_hidden_nan(monkeypatch):
    monkeypatch.setitem(LOWERINGS, "ceil", lambda call: mapped(call, lambda x: apply("ceil", x) + 0, "self"))
    monkeypatch.setitem(LOWERINGS, "relu", lambda call: mapped(call, lambda x: where(x > 0, x, 0), "self"))
    arguments = tree_flatten(((torch.linspace(1, 9, 20),), {}))
    samples = [Sample(f.__name__, "", f, *arguments, True) for f in (torch.ceil, torch.relu, torch.floor)]
    found = {(text.split()[0], text.split(" with ")[1].split(":")[0]) for text in sweep(samples, 0).failures}
    assert {("ceil", "zeros"), ("relu", "nan")} <= found and "floor" not in dict(found)
