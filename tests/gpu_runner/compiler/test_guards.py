"""Whatever export took as constant can change afterwards. The kernel must then step aside."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import prune

from agent_runtime.errors import NoKernelError
from tests.support.generating import generate, problem

SOURCE = """
import dataclasses, functools, torch
import torch.nn.functional as F
from torch import nn

TEMPERATURE = 2.0
TABLE = {"shift": [1.0]}

@dataclasses.dataclass
class Config:
    width: int = 20
    scale: float = 2.0
    note: str = ""

def cooled(x):
    return x / TEMPERATURE + TABLE["shift"][0]

class Model(nn.Module):
    gain = 1.5

    def __init__(self, config, start, act):
        super().__init__()
        self.config, self.act, self.function = config, act, torch.tanh
        self.leaky = functools.partial(F.leaky_relu, negative_slope=0.1)
        self.offset = nn.Parameter(start)
        self.layers = nn.Sequential(nn.LayerNorm(config.width), nn.Dropout(0))
        self.register_parameter("bias", None)

    def forward(self, x):
        y = cooled(self.act(self.function(self.layers(x))) * self.config.scale * self.gain) + self.offset
        return self.leaky(y if self.bias is None else y + self.bias) * getattr(self, "extra", 1)

def get_inputs():
    return [torch.randn(4, 20)]

def get_init_inputs():
    return [Config(), torch.randn(20), nn.Mish()]
"""
CHANGES = {
    "a config field": lambda m, _: setattr(m.config, "scale", 3.0),
    "a function": lambda m, _: setattr(m, "function", torch.relu),
    "a partial's keyword": lambda m, _: m.leaky.keywords.update(negative_slope=0.5),
    "a class attribute": lambda m, _: setattr(m, "gain", 3.0),
    "a new attribute": lambda m, _: setattr(m, "extra", 2),
    "a parameter that was None": lambda m, _: setattr(m, "bias", nn.Parameter(torch.ones(20))),
    "a layer's setting": lambda m, _: setattr(m.layers[0], "eps", 1.0),
    "a swapped layer": lambda m, _: setattr(m, "act", nn.ReLU()),
    "an added layer": lambda m, _: m.layers.append(nn.ReLU()),
    "a hook": lambda m, _: m.act.register_forward_hook(lambda *given: given[2] * 2),
    "pruning": lambda m, _: prune.l1_unstructured(m.layers[0], "weight", 0.5),
    "a patched forward": lambda m, _: setattr(m.act, "forward", torch.sigmoid),
    "a global": lambda _, file: setattr(file, "TEMPERATURE", 5.0),
    "a global's item": lambda _, file: file.TABLE["shift"].insert(0, 7.0),
}


@pytest.fixture(scope="module")
def generated():
    return generate(SOURCE)


@pytest.fixture
def built(generated, monkeypatch):
    """Its first call is strict, so the kernel itself serves it, though the tensor argument is a new draw."""
    file, x = generated.module(), torch.randn(4, 20)
    model = file.ModelNew(*file.get_init_inputs()).requires_grad_(False)
    model.config.note = "forward never reads this"
    torch.testing.assert_close(model(x), file.Model.forward(model, x))
    monkeypatch.delenv("FUSEWRIGHT_STRICT")
    return file, model, x


def test_objects_and_layers_can_be_constructor_arguments(generated):
    generated.check(["normal"])


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_to_what_forward_reads_gets_the_reference(built, change):
    file, model, x = built
    before = model(x)
    CHANGES[change](model, file)
    with pytest.warns(RuntimeWarning, match="expected|the code of|lacks|now has"):
        after = model(x)
    assert after.equal(file.Model.forward(model, x)) and not after.allclose(before)


def tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.sin()))).tangent


@pytest.mark.parametrize(
    "transform",
    [tangent, lambda f, x: torch.vmap(f)(x.expand(2, 4, 20)), lambda f, x: make_fx(lambda y: f(y))(x)(x * x)],
    ids=["forward AD", "vmap", "make_fx"],
)
def test_transforms_see_the_reference(built, transform):
    file, model, x = built
    with pytest.warns(RuntimeWarning):
        result = transform(model, x)
    torch.testing.assert_close(result, transform(lambda y: file.Model.forward(model, y), x))


def test_an_updated_input_that_aliases_another_gets_the_reference(monkeypatch):
    model = generate(problem("a, b: a.add_(b); return a * b", "torch.randn(3, 9), torch.randn(3, 9)")).model()
    assert model(torch.ones(3, 9), torch.ones(3, 9)).unique().tolist() == [2]
    monkeypatch.delenv("FUSEWRIGHT_STRICT")
    with pytest.warns(RuntimeWarning):
        assert model(both := torch.ones(3, 9), both).unique().tolist() == [4]


@pytest.mark.parametrize(
    ("body", "init", "cause"),
    [
        ("x: self.last = x.mean(); return x * 2", "pass", "forward changes self"),
        ("x: return self.a(x)", "self.a = nn.ReLU(); self.a.register_forward_hook(lambda *_: None)", r"self\.a has a"),
    ],
)
def test_side_effects_that_a_kernel_would_drop_are_refused(body, init, cause):
    with pytest.raises(NoKernelError, match=cause):
        generate(problem(body, "torch.randn(3, 9)", init))


def test_the_models_own_hook_runs_once():
    generate(
        problem("x: return x.relu()", "torch.randn(3, 9)", "self.register_forward_hook(lambda *a: a[2] * 2)")
    ).check()


def test_a_recurrent_layer_keeps_its_kernel_when_its_weights_are_replaced():
    made = generate(problem("x: return self.rnn(x)[0]", "torch.randn(2, 3, 4)", "self.rnn = nn.GRU(4, 5)"))
    kernel, x = made.model(), torch.randn(2, 3, 4)
    kernel.load_state_dict({name: weight * 2 for name, weight in kernel.state_dict().items()}, assign=True)
    with torch.no_grad():
        torch.testing.assert_close(kernel(x), kernel.rnn(x)[0])
