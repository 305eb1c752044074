"""Which inputs get masks, NaNs and infinities, and what is expected of a kernel there."""

import pytest
import torch
import torch.nn.functional as F

from agent_runtime.contracts.problem import Problem
from gpu_runner.problem.special import INFINITIES, MASK, NANS, Placing
from gpu_runner.verify.reference.reference import Reference
from gpu_runner.verify.tolerance import compare
from tests.support.generating import problem

HEADS = "*torch.randn(3, 2, 2, 40, 16)"


@pytest.fixture
def reference(tmp_path):
    def of(body, inputs):
        loaded = Reference("cpu", str(tmp_path))
        loaded.load(Problem(source=problem(body, inputs)).model_dump_json())
        return loaded

    with torch.no_grad():
        yield of


@pytest.mark.parametrize(
    ("body", "inputs", "masked"),
    [
        ("x, y: return (x + y).log_softmax(-1)", "*torch.randn(2, 9, 50)", [([0, 1], False)]),
        ("x, y: return x.softmax(-1) @ y.mT", "*torch.randn(2, 9, 50)", [([0], False)]),
        ("x, t: return F.cross_entropy(x, t)", "torch.randn(64, 500), torch.randint(500, (64,))", [([0], True)]),
        ("q, k, v: return (q @ k.mT).softmax(-1) @ v", HEADS, []),
    ],
)
def test_an_input_is_masked_only_where_the_reference_absorbs_it(reference, body, inputs, masked):
    placings = reference(body, inputs).special_placings(0)
    assert [(placing.targets, placing.sparse) for placing in placings if placing.name == MASK] == masked


@pytest.mark.parametrize("name", [NANS, INFINITIES])
def test_attention_may_skip_a_masked_value_but_not_hide_one_that_it_attends_to(reference, name):
    causal = reference("q, k, v: return F.scaled_dot_product_attention(q, k, v, is_causal=True)", HEADS)
    causal.special_placings(0)
    case = causal.special_case(Placing(name, [2], False), 0)
    (q, k, v), (expected,) = case["inputs"], case["expected"]
    rows = [(q[:, :, i : i + 1] @ k[:, :, : i + 1].mT / 4).softmax(-1) @ v[:, :, : i + 1] for i in range(40)]
    skipping = torch.cat(rows, 2)
    assert skipping.isnan().sum() < expected["exact"].isnan().sum()
    assert not compare(skipping, expected, True).mismatch
    assert compare(F.scaled_dot_product_attention(q, k, v.nan_to_num(0, 0, 0), is_causal=True), expected, True).mismatch
