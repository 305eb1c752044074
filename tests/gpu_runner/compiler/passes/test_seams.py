"""A `cat` is copied part by part, or chosen by a branch that all lanes take; and repeated operators are removed."""

import pytest
import torch

from gpu_runner.compiler.lowering.nodes import op_of
from gpu_runner.compiler.passes.cleaning import cleaned
from gpu_runner.compiler.passes.fusion.seams import pieces_of
from tests.gpu_runner.compiler.passes.tracing import compiled, traced
from tests.support.generating import SCHEDULES, generate, problem
from tests.support.sweeps import swept

INPUTS = "torch.randn(5, 3, 7, 80), torch.randn(5, 3, 1, 80)"
ROTATED = "torch.cat([-y[..., 40:], y[..., :40]], -1)"
CACHES = f"torch.cat([x, y * 2 + {ROTATED}], 2), torch.cat([x, x * 3], 0)"
AWKWARD = "torch.cat([x, x[..., 3:].relu(), x[..., :37]], -1).tanh(), torch.cat([x[..., :32] * 2, x[..., 32:]], -1) + y"
NORMS = f"(y + {ROTATED}).softmax(-1), torch.cat([y, x, y], 2).softmax(-1)"
ASSIGNED = "x.slice_scatter(y, 2, 4, 5), torch.cat([x, y], 2).sum(-1)"


@pytest.mark.parametrize("results", [f"{CACHES}, {AWKWARD}, {NORMS}", *swept(ASSIGNED)])
@pytest.mark.parametrize("schedule", [SCHEDULES[0], *swept(*SCHEDULES[1:])])
def test_no_load_is_masked_lane_by_lane(results, schedule):
    generated = generate(problem(f"x, y: return {results}", INPUTS), schedule=schedule)
    assert "load_if" not in generated.source or schedule is SCHEDULES[1]
    generated.check(["normal"])


def test_a_caches_old_rows_are_a_plain_copy():
    graph = traced(lambda old, new: [torch.cat([old, new.sin()], 1)], torch.empty(3, 9, 64), torch.empty(3, 1, 64))
    (nest,) = compiled(graph).program.nests
    old, new = pieces_of(nest)
    assert [node.op for node in old.nodes] == ["load"] and [var.extent.example for var in old.outer] == [3, 9 * 64]
    assert [node.op for node in new.nodes] == ["load", "sin"]


def test_long_parts_that_read_the_same_elements_share_a_loop():
    graph = traced(lambda x, y: [torch.cat([x.exp() * y, x.exp() + y], 1)], torch.empty(3, 512), torch.empty(3, 512))
    (piece,) = pieces_of(compiled(graph).program.nests[0])
    assert len(piece.stores) == 2 and [node.op for node in piece.nodes].count("exp") == 1


def test_a_cat_with_an_empty_tensor_is_a_copy():
    program = compiled(
        traced(lambda old, new: [torch.cat([old, new], -2)], torch.empty(0), torch.empty(2, 5, 8))
    ).program
    assert not program.partition().delegated and len(program.nests) == 1
    assert program.outputs[0].buffer not in program.inputs


def test_repeated_and_unread_operators_go_but_random_ones_and_outputs_stay():
    def function(x, w):
        _ = x.cos() @ w
        return [x @ w + torch.rand_like(x), x @ w - torch.rand_like(x), x * 0.0, x * 0.0, (x * -0.0).exp()]

    names = [op_of(node) for node in cleaned(traced(function, torch.empty(4, 4), torch.empty(4, 4))).nodes]
    assert names.count("mm") == 1 and "cos" not in names
    assert names.count("mul") == 3 and sum(name.startswith("rand") for name in names) == 2
