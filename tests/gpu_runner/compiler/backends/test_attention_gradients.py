"""Attention that is trained, in C++: it saves no scores, and its gradients are eager's."""

import math

import pytest
import torch
import torch.nn.functional as F

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler import compile_graph
from tests.support.attention_gradients import (
    CASES,
    agrees_with_eager,
    causal,
    from_the_left,
    library,
    operands,
    padding,
    templates_of,
)
from tests.support.sweeps import swept
from tests.support.training import halves, step, trained
from tests.support.training_kernels import compiled_for_training, steps_agree, training_kernel

USUAL = ("SDPA, with a large negative mask", "SDPA, with dropout and padding")


@pytest.fixture(autouse=True)
def _on_two_threads():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


def largest_saved(ours, args):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        ours(*(t.detach().requires_grad_(t.is_floating_point()) for t in args))
    return max(sizes)


@pytest.mark.parametrize("name", [*USUAL, *swept(*(name for name in CASES if name not in USUAL))])
def test_each_way_to_write_attention_trains_without_storing_scores(name):
    attend, args = CASES[name][0], CASES[name][1]()
    ours = agrees_with_eager(attend, args)
    forward, backward = templates_of(ours)
    assert forward == ["FlashAttention"]
    assert backward == ["FlashAttention"] * (name == "checkpointed") + ["AttentionGradients"]
    assert largest_saved(ours, args) <= max(t.numel() for t in args)


def masked(q, k, v, mask):
    return (q @ k.mT * 0.25 + torch.where(mask, 0, -math.inf)).softmax(-1) @ v


@pytest.fixture(scope="module")
def kernel():
    """One kernel for any length and head size. Three matrices do not divide between two threads."""
    ours = trained(masked, dynamic=True)

    def check(q, k, v, mask, **options):
        agrees_with_eager(masked, [*(t[0].contiguous() for t in (q, k, v)), mask], ours, **options)
        assert templates_of(ours) == [["FlashAttention"], ["AttentionGradients"]]

    return check


@pytest.mark.parametrize("sizes", [(37, 301, 20), (5, 7, 33), (200, 131, 64)])
def test_masked_keys_are_skipped_without_changing_the_gradients(kernel, sizes):
    rows, keys, _ = sizes
    window = (torch.arange(rows)[:, None] * keys // rows - torch.arange(keys)).abs() < 30
    for mask in (window, padding(keys)[1, 0].repeat(rows, 1), from_the_left(rows, keys)):
        kernel(*operands(*sizes, 3, 3), mask)


@pytest.mark.parametrize("spoilt", range(3))
def test_a_nan_under_a_mask_reaches_the_gradients_that_it_does_in_eager(kernel, spoilt):
    given = operands(37, 301, 20, 3, 3)
    given[spoilt][0, 0, -2, 3] = math.nan
    kernel(*given, padding(301)[1, 0].repeat(37, 1))


def test_a_saturated_softmax_passes_on_no_rounding_noise():
    q = 100 * F.normalize(torch.randn(1, 2, 40, 16), dim=-1)
    _, d_query, d_key, _ = step(trained(causal), causal, [q, q.clone(), torch.randn_like(q)])
    assert not d_query.any() and not d_key.any()


@pytest.mark.sweep
def test_gradients_are_the_same_bits_every_time():
    ours, args = trained(causal), [t[:1] for t in operands(300, 300, heads=3, shared=1)]
    first = step(ours, causal, args)
    assert all(all(map(torch.equal, first, step(ours, causal, args))) for _ in range(5))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "attend",
    [
        lambda q, k, v, bias: (q @ k.mT + bias).softmax(-1) @ v,
        lambda q, k, v, bias: ((weights := (q @ k.mT).softmax(-1)) @ v + bias[0, 0], weights)[::-1],
    ],
    ids=["a bias with a gradient", "returned weights"],
)
def test_attention_whose_scores_are_needed_saves_its_softmax(attend):
    ours = agrees_with_eager(attend, [*operands(), torch.randn(70, 90)])
    assert not any("_softmax.default" in node.op for node in halves(ours)[1].compiled.program.graph.nodes)


@pytest.mark.sweep
def test_an_inference_graph_drops_the_weights_that_a_training_graph_does():
    attend, args = library(dropout_p=0.3), [*operands(), padding()]
    torch.manual_seed(1)
    in_training = step(trained(attend), attend, args)[0]
    ours = trained(attend)
    torch.manual_seed(1)
    torch.testing.assert_close(ours(*args), in_training)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (torch.nn.Linear(24, n) for n in (64, 32, 32))

    def forward(self, x):
        q, k, v = (layer(x).unflatten(2, (-1, 16)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)


@pytest.mark.sweep
def test_a_kernel_file_trains_at_any_batch_and_under_any_schedule():
    model, x = Block(), torch.randn(3, 50, 24)
    compiled = compiled_for_training(model, x)
    assert "flash::differentiate" in compiled.source
    steps_agree(training_kernel(model, x), model, torch.randn(5, 50, 24))
    plain = compile_graph(compiled.program.graph, "cpp", Schedule(flash=False)).source
    assert "flash::" not in plain and "torch.ops.fusewright" not in plain
