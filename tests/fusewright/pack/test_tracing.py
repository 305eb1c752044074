"""Under torch.compile, a module becomes its operator only if the operator does what the module does."""

import enum
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from fusewright.pack.shipped.operator import Operator
from fusewright.pack.shipped.tracing import Tracer
from gpu_runner.service.packing.describing import describe


class Sign(enum.Enum):
    PLUS, MINUS = 1, -1


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.sign, self.acts = nn.Sequential(nn.Tanh()), Sign.PLUS, [torch.sin]
        self.config = SimpleNamespace(rope=SimpleNamespace(theta=2.0))

    def last(self, x):
        return x

    def forward(self, x):
        return self.last(self.acts[0](self.layers(x)) * self.sign.value * self.config.rope.theta)


class Shifted(Stack):
    def last(self, x):
        return x + 1


CHANGES = {
    "": lambda m: None,
    "another class": lambda m: setattr(m, "__class__", Shifted),
    "other layers": lambda m: m.layers.append(nn.Sigmoid()),
    "setting sign": lambda m: setattr(m, "sign", Sign.MINUS),
    "setting acts": lambda m: setattr(m, "acts", [torch.cos]),
    "setting config.rope.theta": lambda m: setattr(m.config.rope, "theta", 3.0),
}


def own_forward(module):
    return module.forward


@pytest.fixture(scope="module")
def tracer():
    about = describe(Stack(), [([torch.ones(3)], {})])
    about |= {"kind": "module", "is_live": True, "reads_mode": False}
    about |= dict.fromkeys(("trains", "freezes", "on_gpu"), False)
    return Tracer("stack", Operator("second_module", "stack", about, Stack, own_forward, own_forward), {})


@pytest.mark.parametrize("cause", CHANGES)
def test_a_second_module_gets_its_own_answer(tracer, cause):
    module, x, codes = Stack(), torch.arange(3.0), []
    CHANGES[cause](module)
    torch._dynamo.reset()
    compiled = torch.compile(
        lambda x: tracer.call(module, own_forward, (x,), {}),
        fullgraph=True,
        backend=lambda graph, _: codes.append(graph.code) or graph,
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert compiled(x).equal(module(x))
    assert ("second_module" in codes[0]) == (not cause)
    assert not cause or any(cause in str(each.message) for each in caught)
