"""Functions, keyword arguments, several examples and marked sizes, from the export to the kernel that serves them."""

import functools
import importlib
import inspect
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from agent_runtime.contracts.jobs import AssembleJob, VerifyJob
from agent_runtime.contracts.problem import Problem
from agent_runtime.errors import InputError, NoKernelError
from fusewright import Call
from fusewright.local import start_runner
from gpu_runner.compiler import compile_graph
from gpu_runner.compiler.frontend.capture import capture
from gpu_runner.live import drop_in, problem_from
from gpu_runner.problem.loading import load_problem
from tests.support import generating

GEOMETRY = """
EPS = 1e-6

def area(boxes):
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]) + EPS
"""
BOXES = '''
import torch
import calls_geometry as geometry

def box_iou(a, b, mask=None, *, fill=0.0):
    """Intersection over union."""
    sides = (torch.minimum(a[:, None, 2:], b[:, 2:]) - torch.maximum(a[:, None, :2], b[:, :2])).clamp(min=0)
    both = sides[..., 0] * sides[..., 1]
    iou = both / (geometry.area(a).view(len(a), 1) + geometry.area(b) - both)
    return iou if mask is None else iou.masked_fill(~mask, fill)
'''


@pytest.fixture(autouse=True)
def strict(monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_STRICT", "1")
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def boxes(tmp_path, monkeypatch):
    (tmp_path / "calls_geometry.py").write_text(GEOMETRY)
    (tmp_path / "calls_boxes.py").write_text(BOXES)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("calls_boxes")
    del sys.modules["calls_boxes"], sys.modules["calls_geometry"]


def made(folder, target, examples, kwargs=None, **options):
    live = problem_from(target, examples, folder, kwargs=kwargs, **options).live
    return drop_in(compile_graph(live.graph, "cpp").source, target), live


def serves(fast, reference, *args, **kwargs):
    torch.testing.assert_close(fast(*args, **kwargs), reference(*args, **kwargs))


def refuses(fast, *args, **kwargs):
    with pytest.raises(RuntimeError, match="FUSEWRIGHT_STRICT"):
        fast(*args, **kwargs)


def corners(count):
    return torch.cat([low := torch.rand(count, 2), low + torch.rand(count, 2) + 0.1], 1)


def shapes_of(graph):
    return [given.value.shape for given in graph.inputs if given.is_argument]


def test_a_function_over_two_files_serves_its_examples_however_they_are_passed(boxes, tmp_path):
    a, b, n, m = corners(12), corners(12), Dim("n", min=2), Dim("m", min=2)
    examples = [Call(a, b), Call(a, b, torch.rand(12, 12) < 0.5)]
    fast, live = made(tmp_path, boxes.box_iou, examples, dynamic_shapes={"a": {0: n}, "b": {0: m}, "mask": (n, m)})
    assert (fast.__name__, fast.__doc__) == ("box_iou", "Intersection over union.")
    assert inspect.signature(fast) == inspect.signature(boxes.box_iou)
    a, b, mask = corners(5), corners(33), torch.rand(5, 33) < 0.5
    serves(fast, boxes.box_iou, a, b)
    serves(fast, boxes.box_iou, a, b, None, fill=0.0)
    serves(fast, boxes.box_iou, a, b, mask)
    serves(fast, boxes.box_iou, mask=mask, b=b, a=a)
    assert {"example 2", "example 1 at n = 2, m = 2", "example 2 at n = 3, m = 5"} <= set(live.calls)
    refuses(fast, a, b, mask, fill=-1.0)
    boxes.geometry.EPS = 0.5
    refuses(fast, a, b)


class Gated(nn.Module):
    def forward(self, x, act=F.silu, max=None, *rest, gain=2.0, **others):
        return act(x * gain).clamp(max=max if max is not None else 9.0) + sum(rest) + sum(others.values())


def test_every_kind_of_parameter_is_bound_and_a_fallback_gets_the_same_call(tmp_path, monkeypatch):
    model, x = Gated(), torch.randn(4, 8)
    fast, _ = made(tmp_path, model, (x,), {"max": x + 1, "bias": x * 2}, dynamic_shapes={})
    serves(fast, model, x, max=x - 1, bias=x)
    serves(fast, model, x, F.silu, x - 1, gain=2.0, bias=x)
    others = [Call(x), Call(x, F.relu, x, bias=x), Call(x, F.silu, x, x, bias=x), Call(x, max=x, gain=3.0, bias=x)]
    for call in others:
        refuses(fast, *call.args, **call.kwargs)
    monkeypatch.delenv("FUSEWRIGHT_STRICT")
    with pytest.warns(RuntimeWarning):
        for call in others:
            serves(fast, model, *call.args, **call.kwargs)


def rope(x, cos, cache, pos):
    out = x * cos[pos : pos + x.shape[1]]
    cache[:, pos : pos + x.shape[1]] = out
    return out


def test_an_integer_that_differs_between_examples_varies_from_zero(tmp_path):
    x, cos, cache = torch.randn(2, 3, 8), torch.randn(32, 8), torch.zeros(2, 32, 8)
    fast, live = made(tmp_path, rope, [Call(x, cos, cache, 4), Call(x, cos, cache, pos=9)])
    assert not cache.any()
    assert shapes_of(live.graph)[1] == (32, 8)
    assert {"example 1 at pos = 0", "example 1 at pos = 29"} <= set(live.calls)
    last = Problem(source="", live=live.model_copy(update={"call": live.calls.index("example 1 at pos = 29") + 1}))
    assert load_problem(last, "cpu", str(tmp_path)).inputs(0)[3] == 29
    wanted = cache.clone()
    for pos in (0, 1, 2, 17, 29):
        torch.testing.assert_close(fast(x, cos, cache, pos), rope(x, cos, wanted, pos))
    torch.testing.assert_close(cache, wanted)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, table, x, at):
        return self.function(table, x, at)


@pytest.mark.parametrize(
    ("function", "is_table"),
    [
        (lambda table, x, at: x * table.cos()[at], True),
        pytest.param(lambda table, x, at: x * table[: x.shape[0]], True, marks=pytest.mark.sweep),
        pytest.param(lambda table, x, at: table.index_copy_(0, at, x * 2), True, marks=pytest.mark.sweep),
        (lambda table, x, at: x * table.cumsum(0)[0], False),
    ],
)
def test_the_rows_of_a_table_are_not_a_batch(function, is_table):
    graph = capture(Calling(function), [torch.randn(128, 8), torch.randn(4, 8), torch.arange(4)], "cpu")
    table, x, _ = shapes_of(graph)
    assert (table == (128, 8)) == is_table
    assert isinstance(x[0], str)


def scaled(x, y, scale=1.0):
    return (x + y).tanh() * scale


@pytest.mark.parametrize(
    ("examples", "options", "message"),
    [
        (Call(torch.ones(2)), {}, "missing a required argument: 'y'"),
        ({"x": 1}, {}, "Keyword arguments go in `kwargs`"),
        (Call(torch.ones(2), torch.ones(2)), {"dynamic_shapes": {"z": {0: Dim("n")}}}, "names `z`"),
        (Call(torch.ones(2), torch.ones(2)), {"dynamic_shapes": {"x": {1: Dim("n")}}}, "axis 1 of `x`"),
        (Call(torch.ones(2), torch.ones(2), 2.0), {"dynamic_shapes": {"scale": Dim.DYNAMIC}}, "must be a tensor"),
        (Call(torch.ones(4), torch.ones(4)), {"dynamic_shapes": {"x": {0: Dim.DYNAMIC}}}, r"x.shape\[0\] is marked"),
        (Call(torch.ones(4), torch.ones(1)), {"dynamic_shapes": [[Dim("n")], [Dim("n")]]}, "no one value of `n`"),
        ([Call(torch.ones(2), 1), Call(torch.ones(2), torch.ones(3))], {"dynamic_shapes": {}}, "fails on example 2"),
    ],
)
def test_a_bad_example_or_mark_is_named(tmp_path, examples, options, message):
    with pytest.raises(InputError, match=message):
        problem_from(scaled, examples, tmp_path, **options)


@pytest.mark.sweep
def test_dynamo_marks_find_the_sizes_that_go_together(tmp_path):
    x, y = torch.randn(3, 6), torch.randn(3, 6)
    torch._dynamo.mark_dynamic(x, 1, min=2, max=40)
    torch._dynamo.mark_static(x, 0)
    fast, _ = made(tmp_path, scaled, (x, y))
    serves(fast, scaled, torch.randn(3, 40), torch.randn(3, 40))
    refuses(fast, torch.randn(3, 41), torch.randn(3, 41))
    refuses(fast, torch.randn(4, 6), torch.randn(4, 6))


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(8))

    def score(self, x, shift=1.0):
        return (x * self.gain + shift).tanh()


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["method", "lambda", "partial"])
def test_other_callables_follow_what_they_hold(tmp_path, kind):
    head, x = Head(), torch.randn(4, 8)
    targets = {"method": head.score, "lambda": lambda x: head.score(x) * 2}
    target = targets.get(kind, functools.partial(scaled, y=head.gain.data, scale=3.0))
    fast, _ = made(tmp_path, target, x)
    head.gain.mul_(2)
    serves(fast, target, x=torch.randn(7, 8))


def summed(x, dim):
    return x.exp().sum(dim)


@pytest.mark.sweep
def test_an_integer_that_cannot_vary_gets_a_graph_for_each_value(tmp_path):
    x = torch.randn(4, 5, 6)
    fast, _ = made(tmp_path, summed, [Call(x, 1), Call(x, 2)])
    serves(fast, summed, x, 1)
    serves(fast, summed, x, dim=2)
    with pytest.raises(NoKernelError, match="marked as varying"):
        problem_from(lambda x: torch.stack([row * 2 for row in x]), x, tmp_path, dynamic_shapes=[{0: Dim("n")}])


def shifted(x, *, shift=None):
    return x * 2 if shift is None else x * 2 + shift


WRITTEN = """
class ModelNew(Model):
    def forward(self, x, *, shift=None):
        return x * 2 if shift is None or {careless} else x * 2 + shift
"""


@pytest.mark.sweep
def test_the_gates_check_an_llms_kernel_on_each_example_and_at_other_sizes(tmp_path):
    x, width = torch.randn(4, 8), Dim("width", min=2)
    shapes = {"x": {1: width}, "shift": {0: width}}
    problem = problem_from(shifted, [Call(x), Call(x, shift=x[0] + 1)], tmp_path, dynamic_shapes=shapes)
    with start_runner() as runner:
        found = runner.inspect(problem)

        def last_gate(careless):
            job = AssembleJob(prepared=found.prepared, graph=found.graph, code=WRITTEN.format(careless=careless))
            given = VerifyJob(prepared=found.prepared, source=runner.assemble(job).source, timing=False)
            return next(gate for gate in runner.verify(given).gates if gate.gate == "sizes")

        assert last_gate("False").passed
        assert "at example 2:" in last_gate("True").detail
        assert not (wide := last_gate("x.shape[1] > 100")).passed
        assert "at example 2 at width = 1024" in wide.detail


@pytest.mark.sweep
def test_a_cache_that_is_no_argument_or_buffer_is_refused_and_left_as_it_was(tmp_path):
    cache = torch.zeros(4, 8)
    with pytest.raises(NoKernelError, match="register it as buffer"):
        problem_from(lambda x: cache.add_(x) * 2, torch.ones(4, 8), tmp_path)
    assert not cache.any()


@pytest.mark.parametrize("is_module", [False, True])
def test_a_default_that_is_assigned_later_is_never_replaced_by_the_old_one(tmp_path, monkeypatch, is_module):
    def scaled(x, by=2.0, *, max=1.0):
        return (x * by).clamp(max=max)

    class Scaled(nn.Module):
        def forward(self, x, by=2.0, *, max=1.0):
            return (x * by).clamp(max=max)

    target, code, x = *((Scaled(), Scaled.forward) if is_module else (scaled, scaled)), torch.randn(4, 8)
    fast, _ = made(tmp_path, target, (x,))
    serves(fast, target, x)
    monkeypatch.delenv("FUSEWRIGHT_STRICT")
    code.__kwdefaults__ = {"max": 0.5}
    with pytest.raises(RuntimeError, match=r"the default of max is now 0\.5, expected 1\.0"):
        fast(x)
    code.__defaults__ = (3.0,)
    with pytest.raises(RuntimeError, match=r"the default of by is now 3\.0, expected 2\.0"):
        fast(x, max=0.5)
    with pytest.warns(RuntimeWarning):
        serves(fast, target, x, 3.0, max=0.5)


def test_a_problems_default_that_was_edited_since_reaches_the_reference(monkeypatch):
    source, x = generating.problem("x, by=2.0: return x * by", "torch.randn(4, 8)"), torch.randn(4, 8)
    generated = generating.generate(source)
    assert generated.model()(x).equal(x * 2)
    generated.source = generated.source.replace("def forward(self, x, by=2.0)", "def forward(self, x, by=3.0)", 1)
    monkeypatch.delenv("FUSEWRIGHT_STRICT")
    with pytest.warns(RuntimeWarning, match=r"the default of by is now 3\.0"):
        assert (edited := generated.model())(x).equal(x * 3) and edited(x, 2.0).equal(x * 2)
