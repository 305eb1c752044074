"""A kernel reuses what it derives from weights only if they are frozen, and even then notices most changes."""

import copy

import pytest
import torch

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler import load_source
from tests.support.generating import generate, problem

SOURCE = problem(
    "x, image: return self.a(self.l(x)).relu(), self.l(-x).sum(1), self.b(self.c(image)) * self.gain.exp().sum()",
    "torch.randn(21, 300), torch.randn(21, 3, 8, 9)",
    "self.l, self.c = nn.Linear(300, 50), nn.ConvTranspose2d(3, 4, 3, bias=False); "
    "self.a, self.b, self.gain = nn.BatchNorm1d(50).eval(), nn.BatchNorm2d(4).eval(), nn.Parameter(torch.ones(9))",
)


@pytest.fixture(scope="module")
def generated():
    return generate(SOURCE, schedule=Schedule(products=True, algebra=True, holds=True))


@pytest.fixture
def model(generated):
    return generated.model()


@torch.no_grad()
def agrees(model):
    inputs = torch.randn(21, 300), torch.randn(21, 3, 8, 9)
    pairs = zip(model(*inputs), type(model).__base__.forward(model, *inputs), strict=True)
    return all(torch.allclose(own, theirs, rtol=1e-3, atol=1e-3) for own, theirs in pairs)


def fused_step(model):
    model.l.weight.grad = torch.zeros_like(model.l.weight)
    model.l.weight.grad[-1, -1] = 1
    torch.optim.Adam([model.l.weight], lr=1, fused=True).step()


def test_weights_are_packed_and_folded_once(generated):
    program = generated.program
    assert sum("BatchNorm" in rewrite for rewrite in program.rewrites) == 2
    late = {buffer.name for step in program.steps[program.frozen :] for buffer in step.reads}
    assert any(name.endswith("_packed") for name in late) and not late & {"l_weight", "c_weight", "gain"}
    generated.check(("own inputs", "random parameters", "normal"))


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}),
        lambda m: m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}, assign=True),
        lambda m: m.l.weight[-1].add_(1),
        lambda m: setattr(m.l.weight, "data", torch.cat([m.l.weight[:-1], m.l.weight[-1:] + 1])),
        lambda m: m.a.train()(torch.randn(9, 50) + 5) is m.a.eval(),
        fused_step,
        lambda m: m.l.weight.data[40:].mul_(2),
    ],
)
def test_a_change_of_weights_is_noticed(model, change):
    assert agrees(model)
    with torch.no_grad():
        change(model)
    assert agrees(model) and agrees(copy.deepcopy(model))


def test_by_default_nothing_is_frozen_and_any_edit_is_followed():
    generated = generate(SOURCE, schedule=Schedule(products=True, algebra=True))
    model = generated.model()
    assert generated.program.frozen == 0 and agrees(model)
    model.l.weight.data[-1, -1] += 1
    model.c.weight.detach().numpy()[0] = 2
    assert agrees(model)
    model.refresh()


def test_with_frozen_weights_an_edit_through_data_needs_refresh(model):
    assert agrees(model)
    model.l.weight.data[-1, -1] += 1
    assert not agrees(model)
    model.refresh()
    assert agrees(model)


@torch.inference_mode()
def test_weights_made_in_inference_mode_are_read_every_time(generated):
    model = generated.model()
    assert agrees(model)
    model.l.weight[-1] += 1
    assert agrees(model)


def test_a_models_own_refresh_is_still_called():
    source = problem("x: return x * 2", "torch.rand(3)").replace(
        "    def forward", "    refresh = lambda _, n: n + 1\n\n    def forward"
    )
    assert generate(source, schedule=Schedule(holds=True)).model().refresh(4) == 5


@torch.no_grad()
def test_nothing_that_is_frozen_reaches_the_caller_through_a_view():
    source = problem(
        "x: return x * 2, torch.view_as_complex((self.w * 3).view(-1, 2))",
        "torch.randn(4, 6)",
        "self.w = nn.Parameter(torch.ones(6)); self.register_buffer('unused', torch.ones(2, dtype=torch.float64))",
    )
    model, x = generate(source, schedule=Schedule(holds=True)).model(), torch.randn(4, 6)
    model(x)[1].zero_()
    assert model(x)[1].tolist() == [3 + 3j] * 3


def test_a_compiled_optimizer_step_is_noticed_by_a_kernel_that_cannot_be_imported_by_name(generated):
    model = load_source(generated.source).ModelNew()
    assert agrees(model)
    model.l.weight.grad = torch.ones_like(model.l.weight)
    torch.compile(torch.optim.SGD([model.l.weight], lr=1).step, backend="eager")()
    assert agrees(model)
