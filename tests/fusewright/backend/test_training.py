"""The back end on graphs that need gradients, in the loops that people train with."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import fusewright
from fusewright.backend.records import records_of
from tests.support import triton_on_cpu
from tests.support.backend import built, randn
from tests.support.sweeps import swept
from tests.support.training import gradients_agree, halves, step, trained


class Block(nn.Module):
    def __init__(self, p=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.up, self.down, self.p = nn.LayerNorm(16), nn.Linear(16, 24), nn.Linear(24, 16), p

    def forward(self, x):
        return x + self.down(F.dropout(F.gelu(self.up(self.norm(x))), self.p))


def test_gradients_accumulate_and_a_retained_graph_runs_again():
    model, theirs = Block(), Block()
    ours = trained(model)
    for forward in (ours, theirs):
        first, second = (forward(randn(5, 16) + k).square().sum() for k in range(2))
        first.backward(retain_graph=True)
        (first + second).backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in theirs.parameters()])
    assert [(record.checks, record.fallbacks) for record in records_of(ours)] == [(2, 0)]
    forward, backward = fusewright.explain(ours).graphs
    assert forward.kernels and backward.kernels and backward.place.startswith("the backward pass of forward")


def test_a_second_derivative_is_refused():
    x = randn(7).requires_grad_()
    with pytest.raises(RuntimeError, match="create_graph=True is refused"):
        torch.autograd.grad(trained(lambda x: x.exp()[1:])(x).sum(), x, create_graph=True)


@pytest.mark.sweep
def test_an_update_of_a_saved_output_is_noticed():
    layer = nn.Linear(8, 8)
    hidden, loss = trained(lambda x: (h := layer(x), (h * 2).sin().sum()))(randn(2, 3, 8))
    assert hidden.data_ptr() in [saved.data_ptr() for saved in loss.grad_fn.saved_tensors]
    hidden.mul_(-2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.sweep
def test_an_input_that_needs_a_gradient_is_saved_as_it_was_before_its_update():
    def scaled(h, x):
        return h.mul_(x).sin()

    ours, args = trained(scaled), [randn(2, 4), randn(2, 4) + 1]
    torch.testing.assert_close(*(step(lambda h, x, f=f: f(h * 1, x), None, args) for f in (ours, scaled)))


@pytest.mark.sweep
def test_a_queue_that_was_cloned_may_be_updated_before_backward():
    def scores(x, queue):
        return (x @ queue.clone().detach().T).tanh().sum()

    x, queue = randn(4, 8).requires_grad_(), randn(32, 8)
    losses = trained(scores)(x, queue), scores(x, queue)
    queue.zero_()
    torch.testing.assert_close(*(torch.autograd.grad(loss, x) for loss in losses))


@pytest.mark.sweep
def test_a_detached_output_needs_no_gradient_beside_a_view_that_does():
    gradients_agree(lambda x: ((h := x.exp()).sum(), h.detach(), h[:, 1:3]), randn(2, 4))


def test_a_wrong_backward_graph_is_caught_before_it_is_used(monkeypatch):
    from fusewright.backend.executable import Executable

    usual = Executable.__call__
    monkeypatch.delenv("FUSEWRIGHT_STRICT")
    monkeypatch.setattr(
        Executable,
        "__call__",
        lambda own, args: [t * (1.01 if own.role == "backward" else 1) for t in usual(own, args)],
    )
    x = randn(9).requires_grad_()
    with pytest.warns(RuntimeWarning, match="the gradient of input 0 is off"):
        trained(lambda x: x.sin() * 3)(x).sum().backward()
    torch.testing.assert_close(x.grad, x.cos() * 3)


@pytest.mark.parametrize("triton", [False, True])
def test_dropout_saves_no_mask_and_follows_torchs_seed(triton):
    x, drawn = (randn(60, 331).abs() + 1).requires_grad_(), []
    with triton_on_cpu.emulating() if triton else torch.enable_grad():
        ours = trained(lambda x: F.dropout(x * 2, 0.25), triton=triton)
        for seed in (1, 1, 2):
            torch.manual_seed(seed)
            drawn.append((y := ours(x)) != 0)
            assert all(saved.numel() <= 2 for saved in y.grad_fn.saved_tensors)
            torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], drawn[-1] * 2 / 0.75)
    assert torch.equal(drawn[0], drawn[1]) and abs(float((drawn[0] & drawn[2]).float().mean()) - 0.75**2) < 0.02


def test_dropouts_bits_are_independent_along_rows_columns_and_keys():
    keys = torch.tensor([[0, 0], [1, 0], [0, 1]], dtype=torch.int32)
    masks = [torch.ops.fusewright.keep_mask(keys, k, [512, 1024], 0.5).float() * 2 - 1 for k in range(3)]
    others = [*masks[1:], torch.ones(1), *(masks[0].roll(n, axis) for n in (1, 2, 16, 256) for axis in (0, 1))]
    others += [masks[k].roll(n, axis) for k in (1, 2) for n in (-1, 1) for axis in (0, 1)]
    assert max(abs(float((masks[0] * other).mean())) for other in others) < 4 / 724
    assert all(0.85 < float(masks[0].sum(axis).var()) / masks[0].shape[axis] < 1.15 for axis in (0, 1))


@pytest.mark.parametrize("place", ["around", *swept("inside", "reentrant")])
def test_a_checkpoint_gets_the_same_masks_twice(place):
    model, x, found = Block(p=0.3), randn(5, 16), []
    plain = trained(model)
    again = torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), backend="fusewright")
    if place != "inside":
        again = lambda x: checkpoint(plain, x, use_reentrant=place == "reentrant")  # noqa: E731
    for forward in (again, plain):
        torch.manual_seed(3)
        model.zero_grad()
        (y := forward(x.clone().requires_grad_())).square().sum().backward()
        found.append([y, *(p.grad for p in model.parameters())])
    torch.testing.assert_close(*found)
    if place == "inside":
        assert len(halves(again)[0].graph.outputs) < len(halves(plain)[0].graph.outputs) + 3
        assert all(24 not in t.shape or t.requires_grad for t in again(x.requires_grad_()).grad_fn.saved_tensors)


@pytest.mark.sweep
def test_attentions_dropout_draws_the_same_masks_without_gradients():
    layer, x, found = nn.MultiheadAttention(16, 2, dropout=0.4), randn(6, 3, 16), []
    ours = trained(lambda x: layer(x, x, x, need_weights=False)[0])
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        torch.manual_seed(0)
        with mode():
            found.append(ours(x))
    torch.testing.assert_close(found[1:], found[:1] * 2)


def test_autocast_is_followed_in_both_passes():
    model = Block()

    def under_autocast(forward):
        return step(torch.autocast("cpu", torch.bfloat16)(forward), model, [randn(5, 16)])

    torch.testing.assert_close(under_autocast(ours := trained(model)), under_autocast(model), rtol=0.05, atol=0.05)
    assert "bfloat16" in halves(ours)[1].source


@pytest.mark.sweep
def test_running_statistics_move_once_a_call_at_any_batch_size():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2))
    ours = gradients_agree(model, *(randn(n, 3, 10, 10) for n in (2, 3, 5, 4)), tolerance=2e-4)
    assert len(built(ours)) == 2 and model[1].num_batches_tracked == 4


@pytest.mark.sweep
def test_freeze_covers_only_the_weights_that_are_not_trained():
    model = Block()
    model.up.requires_grad_(False)
    ours, optimizer = trained(model, freeze=True), torch.optim.SGD(model.down.parameters(), 0.1, fused=True)
    for _ in range(3):
        gradients_agree(model, randn(40, 16), ours=ours)
        ours(randn(40, 16).requires_grad_()).square().mean().backward()
        optimizer.step()


@pytest.mark.sweep
def test_both_halves_come_from_the_cache():
    model = nn.Sequential(nn.Linear(6, 20), nn.Tanh())
    gradients_agree(copy.deepcopy(model), randn(3, 6))
    before = counters["aot_autograd"]["autograd_cache_hit"]
    x = randn(3, 6).requires_grad_()
    loss = gradients_agree(model, x)(x).sum()
    assert torch.equal(*(torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2)))
    assert counters["aot_autograd"]["autograd_cache_hit"] == before + 1


@pytest.mark.sweep
def test_saved_tensors_are_freed_as_the_backward_pass_goes():
    ours = gradients_agree(
        lambda x: x.cumsum(1).sin().cumsum(1).sin().cumsum(1).sin(), randn(1 << 19, 8), tolerance=1e-3
    )
    body = halves(ours)[1].source.partition("def call")[2]
    assert "args.clear()" in body and body.count("_lib.run") > 1 and "del " in body


@pytest.mark.stack
def test_two_processes_under_distributed_data_parallel_agree_with_one(tmp_path):
    command = [sys.executable, "-m", "tests.support.data_parallel", str(tmp_path / "store")]
    ranks = [subprocess.Popen([*command, str(rank)], stdout=subprocess.PIPE, text=True) for rank in range(2)]
    try:
        assert [rank.communicate(timeout=300)[0].split()[-1:] for rank in ranks] == [["agreed"]] * 2
    finally:
        for rank in ranks:
            rank.kill()
