"""A kernel returns what eager returns: the same views, strides, types and errors, whatever names the problem uses."""

import pytest
import torch

from agent_runtime.contracts.jobs import AssembleJob
from agent_runtime.contracts.problem import Problem
from gpu_runner.problem.loading import tensors_in
from tests.support.generating import generate, problem

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def both(model, *inputs):
    """What the kernel and the reference return, each with its own copy of the inputs."""
    ours, theirs = ([t.clone() for t in inputs] for _ in range(2))
    got, wanted = model(*ours), type(model).__base__.forward(model, *theirs)
    torch.testing.assert_close(got, wanted)
    assert type(got) is type(wanted)
    return (tensors_in(got), ours), (tensors_in(wanted), theirs)


def layout(outputs, inputs, model):
    """For each output, its strides and the first tensor whose memory it is in."""
    known = [*inputs, *model.parameters(), *outputs]
    bases = [next(k for k, t in enumerate(known) if t.untyped_storage() is out.untyped_storage()) for out in outputs]
    return [
        (
            base,
            out is known[base],
            out.data_ptr() - known[base].data_ptr(),
            [s for s, n in zip(out.stride(), out.shape, strict=True) if n > 1],
        )
        for base, out in zip(bases, outputs, strict=True)
    ]


def test_views_of_inputs_weights_and_other_outputs_stay_views():
    body = (
        "x, state: y = x.exp(); state.add_(1); return x, x[:, 1:, ::2], x[-1], x.permute(2, 0, 1), "
        "x.view(torch.int32), F.dropout(x, 0.5, False), self.w.t(), self.w.expand(2, 3, 4), state, state[:, 0], "
        "y, y, y[:, 1], y.clone(), x.clone(), x.transpose(1, 2).reshape(-1, 24)"
    )
    source = problem(body, "torch.randn(5, 4, 6), torch.randn(5, 2)", "self.w = nn.Parameter(torch.randn(3, 4))")
    model = generate(source).model()
    for batch in (5, 3, 1):
        ours, theirs = both(model, torch.randn(batch, 4, 6), torch.randn(batch, 2))
        assert layout(*ours, model) == layout(*theirs, model)


def test_outputs_keep_eagers_order_in_memory():
    body = "x: y = self.c(x).relu(); return y, y.mean(1), self.n(x) + x, F.max_pool2d(x, 2), "
    body += "x.permute(3, 0, 2, 1).sin(), x.double().exp()"
    layers = "self.c, self.n = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(3).eval()"
    model = generate(problem(body, "torch.randn(2, 3, 6, 8).to(memory_format=torch.channels_last)", layers)).model()
    for batch in (2, 3, 1):
        ours, theirs = both(model, torch.randn(batch, 6, 8, 3).permute(0, 3, 1, 2))
        assert layout(*ours, model) == layout(*theirs, model) and not ours[0][0].is_contiguous()


def test_squeeze_drops_a_batch_of_one():
    generated = generate(
        problem("x: y = x.mean(2, True); return y.squeeze(), y.squeeze(0).sum(0)", "torch.randn(4, 3, 5)")
    )
    model = generated.model()
    assert [both(model, torch.randn(batch, 3, 5))[0][0][0].dim() for batch in (4, 2, 1)] == [2, 2, 1]
    assert {0: 1} in generated.program.graph.other_batches()


def test_named_tuples_are_returned_as_such():
    source = problem("x: return Pair(x * 2, x.exp().max(1))", "torch.randn(3, 9)")
    model = generate(source + "\nimport collections\nPair = collections.namedtuple('Pair', 'twice best')\n").model()
    both(model, x := torch.randn(3, 9))
    assert model(x).best.indices.equal(x.argmax(1))


def test_the_references_checks_are_made_before_anything_is_updated():
    body = (
        "x, m: torch._assert_async((x > 0).all(), 'not positive'); x.mul_(2); return x.log(), torch.linalg.inv(m) + 1"
    )
    model = generate(problem(body, "torch.rand(3, 9) + 1, torch.eye(2)")).model()
    both(model, torch.rand(3, 9) + 1, torch.eye(2))
    with pytest.raises(RuntimeError, match="not positive"):
        model(x := -torch.ones(3, 9), torch.eye(2))
    assert x.unique().tolist() == [-1]
    with pytest.raises(RuntimeError, match="singular"):
        model(torch.ones(3, 9), torch.zeros(2, 2))


NAMES = """
from math import *
os, _lib, _fits, _SIMD, weakref, inspect, ctypes, warnings, sys = "linux", 2, 3, 4, 5, 6, 7, 8, 9
len = type = all = list = isinstance = locals = repr = vars = super_ = os_ = 1.5

def later():
    global _warned
    _warned = None
"""


def test_the_problem_may_use_any_name_that_the_kernel_does(monkeypatch):
    source = problem("x: return self.n(x) * _lib * len", "torch.randn(3, 9)", "self.n = nn.LayerNorm(9)")
    file = generate(source + NAMES).module()
    file.later()
    model = file.ModelNew()
    both(model, torch.randn(3, 9))
    assert (file.os, file._lib) == ("linux", 2)
    monkeypatch.delenv("FUSEWRIGHT_STRICT")
    with pytest.warns(RuntimeWarning, match=r"x has shape \[2, 3, 9\], expected \[batch, 9\]"):
        both(model, torch.randn(2, 3, 9))


def test_an_llms_code_and_the_problem_may_use_the_same_names(runner, monkeypatch):
    source = problem("x: return x * GAIN * len", "torch.randn(3, 9)") + "GAIN, os, len = 2, 'linux', 3\n"
    code = """
GAIN = 6

def scaled(x, os=None):
    return torch.stack([row * GAIN for row in x][: len(x)])

class ModelNew(Model):
    def forward(self, x):
        return scaled(x, os=1)
"""
    found = runner.inspect(Problem(source=source, dsl="cpp"))
    file = {}
    exec(runner.assemble(AssembleJob(prepared=found.prepared, graph=found.graph, code=code)).source, file)
    model = file["ModelNew"]()
    assert model(torch.ones(3, 9)).unique().tolist() == [6]
    monkeypatch.delenv("FUSEWRIGHT_STRICT")
    with pytest.warns(RuntimeWarning):
        assert model(torch.ones(9)).unique().tolist() == [6]
