"""Freezing, the modes, the cache on disk, and what `explain` reports."""

import gc
import html
import re

import pytest
import torch
from torch import nn

import fusewright
from fusewright.backend import executable, tuning
from fusewright.backend.options import Options
from fusewright.backend.records import records_of


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(48, 48), nn.LayerNorm(48)

    def forward(self, x):
        return self.norm(x + self.linear(x).relu())


@pytest.fixture(autouse=True)
def afresh(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def settled(model, x, **settings):
    """Returns the compiled model after its checked calls, which would hide a stale result by falling back."""
    compiled = torch.compile(model, backend="fusewright", **settings)
    for _ in range(2):
        compiled(x)
    return compiled


def assert_agrees(compiled, model, x):
    torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)


def test_by_default_any_edit_of_a_weight_is_followed():
    model, x = Block(), torch.randn(20, 48)
    compiled = settled(model, x)
    model.linear.weight.data.mul_(-2)
    assert_agrees(compiled, model, x)


def test_frozen_weights_are_prepared_once_for_all_graphs_and_freed_with_their_model():
    gc.collect()
    model, x, before = Block(), torch.randn(20, 48), len(executable._derived)
    compiled = settled(model, x, options={"freeze": True}, dynamic=False)
    held = len(executable._derived)
    assert_agrees(compiled, model, x[:1])
    assert len(records_of(compiled)) == 2 and len(executable._derived) == held > before

    other = Block()  # Dynamo serves it with the same graph.
    assert_agrees(torch.compile(other, backend="fusewright", options={"freeze": True}, dynamic=False), other, x)
    assert len(executable._derived) > held
    del other
    gc.collect()
    assert len(executable._derived) == held

    model.load_state_dict(Block().state_dict())
    assert_agrees(compiled, model, x)


def test_freezing_follows_state_that_was_made_under_inference_mode():
    class Remembering(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("memory", torch.zeros(4, 16))

        def forward(self, x):
            return x + self.memory.softmax(1).amax(0)

    model, x = Remembering(), torch.ones(30, 16)
    compiled = torch.compile(model, backend="fusewright", options={"freeze": True})
    with torch.inference_mode():
        model.memory = torch.arange(64.0).view(4, 16)
        for _ in range(3):
            compiled(x)
        model.memory.zero_()
        torch.testing.assert_close(compiled(x), model(x))


def test_a_warm_compile_traces_nothing_and_tells_the_options_apart(monkeypatch):
    model, x = Block(), torch.randn(20, 48)
    settled(model, x)
    torch.compiler.reset()
    monkeypatch.setattr("fusewright.backend.compiling.encode_aten", lambda *_: pytest.fail("it was traced again"))
    assert_agrees(compiled := settled(model, x), model, x)
    assert "test_options.py" in str(fusewright.explain(compiled))
    with pytest.raises(pytest.fail.Exception):
        settled(model, x, options={"freeze": True})


def test_max_autotune_gives_each_distinct_kernel_its_fastest_schedule(monkeypatch):
    timed, usual = [], tuning._median_times

    def last_is_fastest(calls):
        timed.append(usual(calls))
        return [2.0] * (len(calls) - 1) + [1.0]

    def twice(x, y):
        return (x.softmax(1).T.contiguous() + y).softmax(1)

    monkeypatch.setattr(tuning, "_median_times", last_is_fastest)
    monkeypatch.setattr(tuning, "kernel_schedules", lambda _, s: [s.model_copy(update={"width": w}) for w in (4, 1)])
    x, y = torch.randn(2, 80, 80)
    compiled = torch.compile(twice, backend="fusewright", mode="max-autotune")
    torch.testing.assert_close(compiled(x, y), twice(x, y))
    made = records_of(compiled)[0].executable
    assert len(timed) == len(made.tuned) == len(fusewright.explain(compiled).graphs[0].kernels) > 1
    assert set(re.findall(r"for_(?:lanes|vectors)<(\d)", made.source.partition('"drivers"')[0])) == {"1"}


@pytest.mark.parametrize(
    ("mode", "options", "says"),
    [("fastest", None, "one of default"), (None, {"freezing": True}, "'freezing'"), (None, {"freeze": 1}, "True or")],
)
def test_a_bad_setting_is_named(mode, options, says):
    with pytest.raises(fusewright.InputError, match=says):
        Options.of(mode, options)


def test_options_can_name_the_mode():
    assert Options.of(None, {"freeze": True, "mode": "reduce-overhead"}) == Options(freeze=True, cudagraphs=True)


def test_explain_has_each_kernels_lines_and_what_pytorch_runs():
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.Sequential(Block(), Block(), Block())

        def forward(self, x, seen):
            seen.add_(1)
            return torch.special.i0e(self.blocks(x)) * ("<b>" < "c")

    compiled, seen = torch.compile(Layers(), backend="fusewright"), torch.zeros(4)
    compiled(torch.randn(20, 48), seen)
    state = torch.get_rng_state()
    report = fusewright.explain(compiled)
    assert seen.tolist() == [1] * 4 and torch.equal(state, torch.get_rng_state())
    (graph,) = report.graphs
    assert all(kernel.time_ms > 0 and kernel.bound_ms > 0 for kernel in graph.kernels)
    matmuls = [kernel for kernel in graph.kernels if "addmm" in kernel.operators]
    assert len(matmuls) < sum(kernel.calls for kernel in matmuls) == 3
    assert "return self.norm(x + self.linear(x).relu())" in [line.text for line in matmuls[0].lines]
    assert str(report).endswith("Left to PyTorch: aten.special_i0e.default (no lowering)")
    assert html.escape('("<b>" < "c")') in report.html() and "<b>" not in report.html()


def test_explain_says_why_a_graph_runs_in_pytorch_and_refuses_what_was_not_compiled(monkeypatch):
    monkeypatch.delenv("FUSEWRIGHT_STRICT")

    def scaled(x):
        return x * 2

    with pytest.raises(fusewright.InputError, match="no graph for this function"):
        fusewright.explain(compiled := torch.compile(scaled, backend="fusewright"))
    with pytest.warns(RuntimeWarning, match="runs in PyTorch"):
        compiled(x := torch.ones(3, device="meta"))
    assert "because it runs on meta" in str(fusewright.explain(compiled, x))
