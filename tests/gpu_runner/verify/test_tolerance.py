"""The tolerance rule parts right computations from wrong ones in every precision, and lets ties go either way."""

import pytest
import torch

from agent_runtime.contracts.problem import Problem
from benchmarks.tolerance import PRECISIONS, shares
from gpu_runner.verify.reference.reference import Reference
from gpu_runner.verify.tolerance import compare
from tests.support.generating import problem


@pytest.mark.parametrize("precision", PRECISIONS)
def test_right_computations_pass_and_wrong_ones_fail(precision):
    assert [(name, used) for name, is_right, used in shares(precision, seed=0) if is_right != (used <= 1)] == []


@pytest.fixture
def expected(tmp_path):
    @torch.no_grad()
    def of(body, inputs):
        reference = Reference("cpu", str(tmp_path))
        reference.load(Problem(source=problem(f"x: return {body}", inputs)).model_dump_json())
        return reference.case("own inputs", 0, {})["expected"][-1]

    return of


NEAR = "torch.tensor([[0.1, 0.7, 0.7000001, 0.69]])"
EQUAL = "torch.tensor([[0.1, 0.7, 0.7, 0.69]])"
CHOICES = [
    ("x.exp().argmax(1)", NEAR, [[1], [2]], [[3], [0], [4], [-2]]),
    ("x.exp().t().max(0)[1].int()", NEAR, [[1], [2]], [[3]]),
    ("x.exp().argmax()", NEAR, [1, 2], [3]),
    ("x.argmax(1)", NEAR, [[2]], [[1]]),
    ("x.argmax(1)", EQUAL, [[1]], [[2]]),
    ("x.topk(2)[1]", EQUAL, [[[1, 2]], [[2, 1]]], [[[1, 1]], [[1, 3]]]),
    ("x.argsort()", EQUAL, [[[0, 3, 1, 2]], [[0, 3, 2, 1]]], [[[3, 0, 1, 2]]]),
    ("x.sort(stable=True)[1]", EQUAL, [[[0, 3, 1, 2]]], [[[0, 3, 2, 1]]]),
    ("F.max_pool1d(x.exp(), 4, return_indices=True)[1]", NEAR, [[[1]], [[2]]], [[[3]]]),
]


@pytest.mark.parametrize(("body", "inputs", "right", "wrong"), CHOICES)
def test_an_index_is_right_if_rounding_or_the_documentation_leaves_it_open(expected, body, inputs, right, wrong):
    wanted = expected(body, inputs)
    passes = [not compare(torch.tensor(i, dtype=wanted["dtype"]), wanted, False).mismatch for i in (*right, *wrong)]
    assert passes == [True] * len(right) + [False] * len(wrong)


def test_a_float64_problem_is_held_to_float64(expected):
    wanted = expected("x.exp()", "torch.rand(40, dtype=torch.float64)")
    assert compare(wanted["exact"].float().double(), wanted, False).mismatch
    assert not compare(wanted["exact"] * (1 + 1e-15), wanted, False).mismatch


def test_a_sum_that_cancels_is_allowed_the_rounding_of_its_terms(expected):
    wanted = expected("x.sum()", "torch.tensor([1000.0, -1000.0] * 64)")
    assert not compare(torch.tensor(0.004), wanted, False).mismatch
    assert compare(torch.tensor(0.5), wanted, False).mismatch
