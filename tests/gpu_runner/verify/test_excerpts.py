"""What a rejection shows of the wrong values."""

import pytest
import torch

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import Problem
from gpu_runner.problem.results import as_real
from gpu_runner.verify.excerpt import excerpt_of
from gpu_runner.verify.tolerance import compare, expect
from tests.support.generating import problem


def counting(*shape, dtype=torch.float32):
    return torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype)


def shown(right, place, inputs, state=None, value=-7, excused=False):
    exact = right.to(torch.complex128 if right.is_complex() else torch.float64)
    expected, got = expect("output", right, exact, exact), right.clone()
    got[place] = value
    if excused:
        expected["excused"] = as_real(got) != value
    case = {"expected": [expected], "inputs": inputs, "state": state or {}}
    return excerpt_of(compare(got, expected, False).mismatch, {"output": got}, case, False, False)


def test_a_bad_tail_is_shown_beside_the_input_and_the_weight_with_its_extent():
    x, weight = counting(4, 100), counting(100) + 1000
    lines = shown(x + weight, (slice(None), slice(96, None)), [x], {"norm.weight": weight}).splitlines()
    assert lines[0].split() == ["output", "kernel", "reference", "input", "0", "norm.weight"]
    assert lines[4].split() == ["[0,", "95]", "1190", "1190", "95", "1095"]
    assert lines[5].split() == ["[0,", "96]", "-7", "1192", "96", "1096", "first", "wrong"]
    assert lines[9:] == [
        "All the wrong elements are in [:, 96:100], of the shape [4, 100].",
        "input 0[0, :] has 100 values: least 0 at 0, greatest 99 at 99.",
    ]


ROWS = {
    "a reduction of rows": ((3,), (1,), [counting(3, 4)], ["input 0[1, :] is:\n  4 5 6 7"]),
    "of columns": ((4,), (1,), [counting(3, 4)], ["input 0[:, 1] is:\n  1 5 9"]),
    "of a square": ((3,), (1,), [counting(3, 3)], ["input 0[1, :] is:\n  3 4 5", "input 0[:, 1] is:\n  1 4 7"]),
    "that keeps its axis": ((2, 1, 3), (1, 0, 2), [counting(2, 2, 3)], ["input 0[1, :, 2] is:\n  8 11"]),
    "to a scalar": ((), (), [counting(3)], ["input 0[:] is:\n  0 1 2"]),
    "a matmul": ((2, 3), (1, 2), [counting(2, 4), counting(4, 3)], ["0[1, :] is:\n  4 5", "1[:, 2] is:\n  2 5 8 11"]),
    "labels": ((3, 5), (2, 1), [counting(3, dtype=torch.int64) + 40], ["input 0[2] is 42."]),
    "special values": (
        (1,),
        (0,),
        [torch.cat([torch.full((1, 70), -torch.inf), torch.ones(1, 9), torch.full((1, 1), torch.nan)], 1)],
        ["each finite one is 1, 1 NaN from 79 on, 70 -inf from 0 on"],
    ),
}


@pytest.mark.parametrize(("shape", "place", "inputs", "wanted"), ROWS.values(), ids=ROWS)
def test_the_inputs_rows_are_those_in_line_with_the_element(shape, place, inputs, wanted):
    text = shown(torch.ones(shape), place, inputs)
    assert all(part in text for part in wanted), text


def test_an_input_whose_shape_tells_nothing_is_left_out():
    assert "input" not in shown(torch.ones(2, 6, 3, 3), (0, 0, 0, 0), [counting(2, 4, 5, 5), 3, torch.ones(0)])


def test_what_was_not_sampled_is_not_given_as_the_kernels():
    assert shown(torch.ones(20), (3,), [], excused=True).count("not judged") == 7


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.bool, torch.uint8, torch.int64], ids=str
)
def test_it_stays_short_for_any_dtype_and_size(dtype):
    x = (torch.rand(3, 5000, generator=torch.Generator().manual_seed(0)) * 9).to(dtype)
    text = shown(torch.ones(3, 5000).to(dtype), (2, 4999), [x] * 9, {"w" * 500 + "\n": x[0]}, value=0)
    assert "first wrong" in text and len(text) < 1500 and max(map(len, text.splitlines())) <= 120


def test_a_verdict_shows_wrong_indices_with_their_scores(runner):
    source = problem("x: return x.topk(2).indices", "torch.randn(4, 12)")
    kernel = f"{source}\n\nclass ModelNew(Model):\n    def forward(self, x):\n        return x.topk(3).indices[:, 1:]\n"
    job = VerifyJob(prepared=runner.prepare(Problem(source=source)), source=kernel, timing=False, seed=1)
    failure = runner.verify(job).failure
    heading, first, _, *rest = failure.excerpt.splitlines()
    own, theirs, own_score, their_score = map(float, first.split()[2:6])
    row = [float(value) for value in failure.excerpt.partition("input 0[0, :] is:")[2].split()]
    assert "kernel's score" in heading and "\n" not in failure.detail and failure.report.endswith(rest[-1])
    assert (row[int(own)], row[int(theirs)], len(row)) == (own_score, their_score, 12) and their_score == max(row)


def test_an_index_that_was_ranked_along_another_axis_comes_with_that_row_of_scores():
    x = counting(3, 4)
    scores = expect("scores", *[-x.T.contiguous()] * 3)
    ranking = {"scores": scores, "exact_rows": torch.ones(4, 1, dtype=torch.bool), "shape": [1, 4], "dim": 0}
    ranking |= {"first_wins": True, "distinct": False, "any_order": False}
    expected, got = expect("output", *[torch.zeros(4, dtype=torch.int64)] * 3), torch.tensor([0, 0, 99, 0])
    case = {"expected": [expected | {"ranking": ranking}], "inputs": [x], "state": {}}
    text = excerpt_of(compare(got, case["expected"][0], False).mismatch, {"output": got}, case, False, False)
    assert "chose from is:\n  -2 -6 -10" in text and text.splitlines()[3].split()[:5] == ["[2]", "99", "0", "nan", "-2"]
