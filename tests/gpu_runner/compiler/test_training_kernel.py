"""A kernel.py that trains behaves as the reference does under autograd."""

import contextlib
import copy
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from agent_runtime.errors import NoKernelError
from gpu_runner.compiler import compile_graph
from gpu_runner.compiler.frontend.training.dropout import as_kernels_draw
from gpu_runner.live import drop_in
from gpu_runner.problem.source import on_cpu
from tests.support import triton_on_cpu
from tests.support.training import step
from tests.support.training_kernels import compiled_for_training, steps_agree, training_kernel

pytestmark = pytest.mark.usefixtures("strictly")
sweep = pytest.mark.sweep


@pytest.fixture
def strictly(monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_STRICT", "1")
    torch.manual_seed(0)
    with torch.enable_grad():
        yield


class Gated(nn.Module):
    """Has a frozen weight, an unused one, running statistics, and outputs of every kind."""

    def __init__(self):
        super().__init__()
        self.scale, self.other, self.unused = (nn.Parameter(torch.linspace(1, 2, 24)) for _ in range(3))
        self.shift = nn.Parameter(torch.linspace(-1, 1, 24), requires_grad=False)
        self.norm = nn.BatchNorm1d(24, affine=False)

    def forward(self, x, y):
        gated = torch.tanh(self.norm(x) * self.scale + self.shift) + x.detach()
        return {"gated": gated, "half": gated[:, 12:], "sum": (y * self.other).sum(1), "positive": (y > 0).sum()}


@pytest.fixture(scope="module")
def gated_source():
    return compiled_for_training(Gated(), torch.ones(6, 24), torch.ones(6, 24)).source


@pytest.fixture
def ours(gated_source):
    return drop_in(gated_source, Gated())


def arguments(rows=5, requires_grad=True):
    generator = torch.Generator().manual_seed(rows)
    return [torch.randn(rows, 24, generator=generator).requires_grad_(requires_grad) for _ in range(2)]


def gradients_match(ours, loss, prepare=lambda model: None, requires_grad=True):
    """Runs `loss(model, x, y).backward()` both ways. A gradient that eager leaves as None must be None."""
    found = []
    for model in (ours, Gated()):
        prepare(model)
        given = arguments(requires_grad=requires_grad)
        loss(model, *given).backward()
        found.append([tensor.grad for tensor in (*given, *model.parameters())])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def total(model, x, y):
    out = model(x, y)
    return out["gated"].square().sum() + out["half"].sum() + out["sum"].sin().sum()


@pytest.mark.parametrize("rows", [6, 2, 37])
def test_outputs_gradients_and_statistics_are_right_at_any_batch(ours, rows):
    steps_agree(ours, Gated(), *arguments(rows))


def test_a_call_that_needs_fewer_gradients_is_served(ours):
    gradients_match(ours, total, requires_grad=False)
    ours.zero_grad()
    gradients_match(ours, total, lambda model: model.scale.requires_grad_(False))
    ours.zero_grad()
    gradients_match(ours, total, lambda model: model.requires_grad_(False))


def test_a_call_that_needs_more_gradients_falls_back_and_says_which(ours, monkeypatch):
    monkeypatch.delenv("FUSEWRIGHT_STRICT")
    with pytest.warns(RuntimeWarning, match="gradient of self.shift, which was frozen"):
        gradients_match(ours, total, lambda model: model.shift.requires_grad_())


def test_what_reaches_only_unused_outputs_gets_no_gradient(ours):
    gradients_match(ours, lambda model, x, y: model(x, y)["sum"].sum())
    assert ours.scale.grad is None


@pytest.mark.parametrize("loss", [torch.sum, lambda t: t.t().contiguous().cumsum(0).sum(), lambda t: t.sgn().sum()])
def test_an_upstream_gradient_may_be_expanded_transposed_or_a_lazy_zero(ours, loss):
    gradients_match(ours, lambda model, x, y: loss(model(x, y)["gated"]))


def test_a_view_shares_its_memory_and_an_output_can_be_updated_in_place(ours):
    def loss(model, x, y):
        out = model(x, y)
        out["gated"].mul_(3)
        return out["half"].square().sum()

    gradients_match(ours, loss)


def test_a_retained_graph_accumulates_and_a_freed_one_raises(ours):
    loss = total(ours, *arguments())
    loss.backward(retain_graph=True)
    once = ours.scale.grad.clone()
    total(ours, *arguments(9))
    loss.backward()
    assert torch.equal(ours.scale.grad, 2 * once)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_second_derivative_is_refused(ours):
    x, y = arguments()
    with pytest.raises(RuntimeError, match="create_graph=True is refused"):
        torch.autograd.grad(total(ours, x, y), x, create_graph=True)


@pytest.mark.parametrize("reentrant", [True, False])
def test_it_can_be_checkpointed(ours, reentrant):
    gradients_match(ours, lambda model, x, y: checkpoint(total, model, x, y, use_reentrant=reentrant))


def test_a_hook_may_hand_back_saved_tensors_in_another_layout(ours):
    def loss(model, x, y):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: torch.stack([t, t], -1).detach(), lambda t: t[..., 0]):
            return total(model, x, y)

    gradients_match(ours, loss)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_call_without_gradients_gives_the_same_bits(ours, mode):
    wanted = ours(*arguments())
    with mode():
        torch.testing.assert_close(ours(*arguments()), wanted, rtol=0, atol=0)
    assert ours.norm.num_batches_tracked == 2


def test_a_pickle_trains(ours):
    gradients_match(pickle.loads(pickle.dumps(ours)), total)


def test_a_backward_hook_on_a_layer_is_never_skipped(ours):
    ours.norm.register_full_backward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="falling back is off"):
        ours(*arguments())
    (hooked := Gated()).norm.register_full_backward_hook(lambda *_: None)
    with pytest.raises(NoKernelError, match=r"hook"):
        compiled_for_training(hooked, *arguments(requires_grad=False))


def test_the_header_says_what_is_differentiated(gated_source):
    assert re.search(r"^Gradients +x, y, scale, other$", gated_source, re.MULTILINE)


def test_dropout_follows_the_seed_with_or_without_gradients():
    model, x = nn.Sequential(nn.SiLU(), nn.Dropout(0.3)), torch.randn(9, 40)
    compiled = compiled_for_training(model, x)
    ours = drop_in(compiled.source, model)
    assert not compiled.partition.delegated
    assert compiled.program.graph.symbols[0].least == 1
    with torch.random.fork_rng(), as_kernels_draw(compiled.program.graph):
        wanted = step(model, model, [x])
    with torch.random.fork_rng():
        torch.testing.assert_close(found := step(ours, ours, [x]), wanted)
    with torch.no_grad():
        assert torch.equal(ours(x), found[0])
        assert not torch.equal(ours(x), found[0])


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -2 * grad


class Case(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.linear, self.tied = how, nn.Linear(8, 8), nn.Linear(8, 8, bias=False)
        self.tied.weight, self.table = self.linear.weight, torch.linspace(1, 2, 8)
        self.register_buffer("state", torch.ones(8))

    def forward(self, x):
        return self.how(self, x)


def own_backward(self, x):
    with torch.no_grad():
        scale = x.abs().amax()
    return Reversed.apply(x), Reversed.apply(self.tied(x).tanh()) * self.linear(x) / scale


def old_state(self, x):
    out = x.sin() * self.state.clone()
    self.state.add_(x.detach().mean(0))
    return out


def assigned_state(self, x):
    self.state = 0.9 * self.state + 0.1 * x.detach().mean(0)
    return x * self.state


def clamped_weight(self, x):
    with torch.no_grad():
        self.linear.bias.clamp_(-0.1, 0.1)
    return (x * self.linear.bias).sigmoid()


def clipped_gradient(self, x):
    (hidden := x * self.table).register_hook(lambda grad: grad.clamp(-0.5, 0.5))
    return hidden.exp()


def turned_and_saved(self, x):
    return (x.t() * 2).exp()


CASES = {
    "own_backward": own_backward,
    "old_state": old_state,
    "assigned_state": assigned_state,
    "clamped_weight": clamped_weight,
    "turned_and_saved": turned_and_saved,
    "constants": lambda self, x: (x * self.table * torch.tensor([1.0, 2] * 4)).sin(),
    "twice_the_same": lambda self, x: (x.sin(), x.sin(), x.detach().sin()),
    "views_of_the_input": lambda self, x: (x, x.t(), x.detach()[1:], x.exp()),
    "chunks": lambda self, x: self.linear(x).tanh().chunk(2, 1),
    "expanded": lambda self, x: x.exp().sum(1, keepdim=True).expand(-1, 3),
    "checkpointed": lambda self, x: checkpoint(lambda t: self.linear(t).sin(), x, use_reentrant=False).cos(),
    "deviation": lambda self, x: x.var(0) + x.std() + x.mean(0),
    "squeezed": lambda self, x: x.square().sum(1, keepdim=True).squeeze(),
    "mode": lambda self, x: x.sin() if x.requires_grad else x.cos(),
}


@pytest.mark.parametrize(
    "name", [name if name == "own_backward" else pytest.param(name, marks=sweep) for name in CASES]
)
def test_gradients_are_those_of_the_module_itself(name):
    model = Case(CASES[name])
    ours = training_kernel(model, torch.randn(5, 8))
    for rows in (5, 3):
        steps_agree(ours, model, torch.randn(rows, 8))


@sweep
def test_a_hook_on_an_intermediate_is_refused():
    with pytest.raises(NoKernelError, match="hook"):
        compiled_for_training(Case(clipped_gradient), torch.randn(5, 8))


@sweep
def test_an_argument_that_is_updated_in_place_passes_its_gradient_on():
    model = Case(lambda self, x: (x.mul_(self.linear.bias).sin(), x))
    ours, x = training_kernel(model, torch.randn(5, 8)), torch.randn(5, 8)

    def around(inner):
        return lambda x: (*inner(own := x * 2), own.cos())

    torch.testing.assert_close(step(around(ours), ours, [x]), step(around(model), model, [x]))


@sweep
def test_weights_that_are_untied_later_fall_back():
    ours = training_kernel(Case(lambda self, x: self.tied(x).tanh()), torch.randn(5, 8))
    ours.tied.weight = copy.deepcopy(ours.tied.weight)
    with pytest.raises(RuntimeError, match="falling back is off"):
        ours(torch.randn(5, 8))


@sweep
@pytest.mark.parametrize("dsl", ["cpp", "triton"])
def test_an_unused_output_leaves_no_nan_in_the_gradients(dsl):
    def forward(self, x):
        left, right = (hidden := self.linear(x)).chunk(2, 1)
        return hidden.sqrt(), left.log(), right.tanh()

    model, x = Case(forward), torch.randn(5, 8, requires_grad=True)
    source = on_cpu(compiled_for_training(model, x.detach(), dsl=dsl).source, "kernel.py")
    with triton_on_cpu.emulating() if dsl == "triton" else contextlib.nullcontext():
        for used in ([2], [1, 2], [0, 1, 2]):
            ours = drop_in(source, model)
            found = [torch.autograd.grad(sum(m(x)[k].sum() for k in used), x) for m in (ours, model)]
            torch.testing.assert_close(*found, equal_nan=True, rtol=1e-4, atol=1e-4)


@sweep
def test_a_convolution_trains_at_any_batch():
    model = nn.Sequential(nn.Conv2d(4, 8, 3, padding=1), nn.SiLU())
    steps_agree(training_kernel(model, torch.randn(4, 4, 6, 6)), model, torch.randn(19, 4, 6, 6), tolerance=1e-4)


@sweep
def test_equal_gradients_accumulate_apart():
    model, x = nn.RNNCell(8, 8), torch.randn(5, 8)
    ours = training_kernel(model, x, x.flip(0))
    for each in (model, ours, model, ours):
        each(x, x.flip(0)).sum().backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (ours, model)))


@sweep
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_tracing_leaves_no_fake_tensor_in_the_module():
    model, x = nn.Sequential(nn.utils.weight_norm(nn.Linear(8, 8)), nn.Tanh()), torch.randn(5, 8)
    ours = drop_in(compiled_for_training(model, x).source, model)
    assert type(model[0].weight) is torch.Tensor
    torch.testing.assert_close(step(ours, ours, [x]), step(model, model, [x]))


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(11, 16), nn.Linear(16, 11)

    def forward(self, tokens, labels):
        return F.cross_entropy(self.head(self.table(tokens).tanh()), labels)


@sweep
def test_an_index_out_of_range_raises_eagers_error():
    model, tokens = Lookup(), torch.randint(11, (7,))
    ours = training_kernel(model, tokens, tokens.flip(0))
    steps_agree(ours, model, tokens, tokens.flip(0))
    with pytest.raises(IndexError):
        ours(tokens + 11, tokens)


@sweep
def test_library_calls_ignore_an_autocast_around_the_backward_pass():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.randn(5, 8)
    graph = compiled_for_training(model, x).program.graph
    ours = drop_in(compile_graph(graph, "cpp").source, copy.deepcopy(model))
    model(x).sum().backward()
    loss = ours(x).sum()
    with torch.autocast("cpu"):
        loss.backward()
    torch.testing.assert_close(ours[0].weight.grad, model[0].weight.grad)


@sweep
def test_triton_trains_too():
    source = on_cpu(compiled_for_training(Gated(), *arguments(requires_grad=False), dsl="triton").source, "kernel.py")
    with triton_on_cpu.emulating():
        steps_agree(drop_in(source, Gated()), Gated(), *arguments(7))
