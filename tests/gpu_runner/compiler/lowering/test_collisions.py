"""Gradients that add many terms into one element are right, accurate, and the same in every run."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gpu_runner.live import drop_in
from tests.support.sweeps import swept
from tests.support.training import gradients_agree, halves, left_in_training, step, trained
from tests.support.training_kernels import compiled_for_training, steps_agree
from tests.support.triton_on_cpu import emulating


class Lookups(nn.Module):
    """A large table, a small one and a tiny one, each of which is added up in its own way."""

    def __init__(self, width=20):
        super().__init__()
        self.large = nn.Embedding(3000, width, padding_idx=1)
        self.small = nn.Embedding(40, width, scale_grad_by_freq=True)
        self.tiny = nn.Embedding(2, width)

    def forward(self, tokens):
        return self.large(tokens) + self.small(tokens % 40) + self.tiny(tokens % 2)


class Moves(nn.Module):
    def forward(self, x, tokens):
        image, places = x.view(-1, 1, 5, 8), tokens % 40
        return (
            x.gather(1, places) * 2,
            x.gather(1, places[:, :1]) * 2,
            x[:, 3::4] * 2,
            x.topk(10).values,
            F.interpolate(image, scale_factor=1.7, mode="bilinear"),
            F.pad(image, (2, 1, 0, 3), mode="reflect"),
        )


def tokens_of(*shape):
    """Half are among the first three, as in real text."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(3000, shape, generator=generator)
    return tokens.where(torch.rand(shape, generator=generator) < 0.5, tokens % 3)


def emulated(model, *args):
    compiled = compiled_for_training(model, *args, dsl="triton")
    stores = [store for half in compiled.backwards for nest in half.nests for store in nest.stores]
    assert not compiled.partition.delegated
    assert not any(store.adds and store.value.kind == "f32" for store in stores)
    return drop_in(compiled.source.replace('"cuda"', '"cpu"').replace("'cuda'", "'cpu'"), model)


def test_embedding_gradients_at_any_batch_size():
    torch.manual_seed(0)
    ours = gradients_agree(Lookups(), tokens_of(9, 130), tokens_of(2, 7), dynamic=True)
    assert not left_in_training(ours)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_many_terms_lose_no_accuracy(dtype):
    """Added one by one, these would be off by 1e-4 in float32, and would stop at 32 in bfloat16."""
    model, tokens = nn.Embedding(60_000, 16, dtype=dtype), torch.full((50_000,), 7)
    upstream = torch.full((50_000, 16), 0.1, dtype=dtype)
    trained(model)(tokens).backward(upstream)
    exact = torch.zeros(60_000, 16).index_fill(0, tokens[:1], float(upstream[0, 0]) * 50_000)
    torch.testing.assert_close(model.weight.grad.float(), exact, atol=0, rtol=max(torch.finfo(dtype).eps, 5e-5))


@pytest.mark.sweep
def test_moves_at_any_batch_size():
    torch.manual_seed(0)
    ours = gradients_agree(Moves(), *((torch.randn(rows, 40), tokens_of(rows, 700)) for rows in (3, 6)), dynamic=True)
    assert not left_in_training(ours)


def test_one_label_a_row_needs_no_scatter():
    torch.manual_seed(0)
    ours = gradients_agree(lambda x, i: x.tanh().gather(1, i), (torch.randn(6, 50), tokens_of(6, 1) % 50))
    assert not any(nest.scatters for nest in halves(ours)[1].compiled.program.nests)


@pytest.mark.toolchains
@pytest.mark.needs("triton")
@pytest.mark.parametrize("model", [Lookups, *swept(Moves)])
def test_a_gpu_adds_no_floats_atomically(model):
    torch.manual_seed(0)
    args = (torch.randn(3, 40), tokens_of(3, 50))[model is Lookups :]
    with emulating():
        steps_agree(emulated(model(), *args), model(), *args)


@pytest.mark.sweep
@pytest.mark.needs("triton")
@pytest.mark.parametrize("rows", [20, 3000])
def test_a_gpus_sums_are_exact_in_any_order_and_at_any_scale(rows):
    torch.manual_seed(0)
    tokens, scales = tokens_of(300) % rows, torch.tensor([1e-42, 1e-30, 1, 1e20, 1e36, 0, 1, 1, 1, 1])
    upstream = torch.randn(300, 10) * scales
    first, second = (tokens == 2).nonzero()[:2, 0]
    upstream[first, 6:] = torch.tensor([torch.inf, -torch.inf, torch.inf, torch.nan])
    upstream[second, 8] = -torch.inf
    with emulating():
        ours = emulated(nn.Embedding(rows, 10), tokens)
        orders = torch.arange(300), torch.randperm(300)
        found, shuffled = (torch.autograd.grad(ours(tokens[k]), ours.weight, upstream[k])[0] for k in orders)
    exact = torch.zeros(rows, 10).double().index_add(0, tokens, upstream.double()).float()
    torch.testing.assert_close(found, shuffled, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(found, exact, rtol=2e-7, atol=2e-45, equal_nan=True)


@pytest.mark.sweep
def test_a_negative_index_is_still_refused_in_training():
    def added(x, index, source):
        return x.index_add(0, index, source), x.scatter_add(0, index, source)

    x, index, source = torch.ones(9), torch.tensor([1, 1, 2, 5, 8]), torch.ones(5)
    ours = gradients_agree(added, *[(x, index, source)] * 3)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        step(ours, added, (x, index - 2, source))
