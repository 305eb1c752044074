"""The folder that a whole model's kernels are exported as."""

import copy
import inspect
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusewright
from fusewright.model.folder import load
from tests.support.whole_models import Gate, hurry, optimized, tiny, tokens

SITES = [f"blocks.{k}.gate" for k in range(3)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patches:
        hurry(patches)
        _, receipt = optimized(tiny(), tokens(), out := tmp_path_factory.mktemp("export") / "tiny_kernels")
    assert receipt.outcome == "faster"
    return out


@pytest.fixture
def kit(folder, monkeypatch):
    monkeypatch.delenv("FUSEWRIGHT_STRICT")
    torch.compiler.reset()
    with torch.no_grad():
        yield load(folder)


def same(model, other, given=None):
    given = tokens() if given is None else given
    torch.manual_seed(1)
    ours = model(given)
    torch.manual_seed(1)
    torch.testing.assert_close(ours, other(given), rtol=1e-4, atol=1e-4)


def totals(model):
    return tuple(map(sum, zip(*fusewright.kernel_counts(model).values(), strict=True)))


def test_it_works_from_anywhere_in_a_process_that_cannot_import_fusewright(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "moved")
    classes = Path(inspect.getfile(Gate)).read_text().partition("def dawdle")[2].partition("def tiny")[0]
    script = f"""
import sys, time, torch
from torch import nn
from torch.nn import functional as F
sys.modules.update(dict.fromkeys(["fusewright", "gpu_runner", "agent_runtime", "orchestrator", "pydantic"]))
def dawdle{classes}
import moved
model, given = Tiny().eval().requires_grad_(False), torch.randint(50, (2, 6))
before = model(given)
torch.testing.assert_close(moved.apply(model)(given), before, rtol=1e-4, atol=1e-4)
print(*moved.counts(model).values())
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["Counts(hits=1,", "fallbacks=0)"] * 3, done.stderr


def test_applying_changes_no_state_and_reverting_leaves_no_trace(kit):
    model = tiny()
    state, attributes, text = model.state_dict(), [set(vars(layer)) for layer in model.modules()], repr(model)
    assert kit.apply(kit.apply(model)) is model
    same(model, tiny())
    assert kit.counts(model) == dict.fromkeys(SITES, (1, 0))
    assert [(k, v.data_ptr()) for k, v in model.state_dict().items()] == [(k, v.data_ptr()) for k, v in state.items()]
    assert (repr(model), type(model.blocks[0].gate)) == (text, Gate)
    assert list(inspect.signature(model.blocks[0].gate.forward).parameters) == ["x", "shift"]
    kit.revert(model)
    assert ([set(vars(layer)) for layer in model.modules()], kit.counts(model)) == (attributes, {})


def test_new_weights_and_other_batches_are_served(kit):
    model, other = kit.apply(tiny()), tiny()
    model(tokens())
    for weight in other.parameters():
        weight.add_(torch.randn_like(weight))
    model.load_state_dict(other.state_dict())
    for batch in (1, 5):
        same(model, other, tokens(batch))
    with torch.inference_mode():
        same(model, other)
    assert totals(model) == (12, 0)


CHANGES = {
    "an attribute": lambda model: setattr(model.blocks[1].gate, "scale", 2.0),
    "a child's attribute": lambda model: setattr(model.blocks[1].gate.norm, "eps", 0.5),
    "training": lambda model: model.blocks[1].train(),
    "a child": lambda model: setattr(model.blocks[1].gate, "norm", nn.Identity()),
    "a hook on a child": lambda model: model.blocks[1].gate.norm.register_forward_hook(lambda *a: a[2] * 3),
    "a child's forward": lambda model: setattr(model.blocks[1].gate.norm, "forward", torch.tanh),
    "a weight removed": lambda model: setattr(model.blocks[1].gate.norm, "bias", None),
}


@pytest.mark.filterwarnings("ignore:Gate's code or settings have changed")
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_layer_that_has_changed_runs_its_own_code_and_is_counted(kit, change):
    model, other = kit.apply(tiny()), tiny()
    model(tokens())
    change(model), change(other)
    same(model, other)
    assert list(kit.counts(model).values()) == [(2, 0), (1, 1), (2, 0)]


def test_other_calls_fall_back_and_strict_mode_refuses_them(kit, monkeypatch):
    model = kit.apply(tiny())
    same(model, tiny(), tokens(length=600))
    same(copy.deepcopy(model).double(), tiny().double())
    with torch.autocast("cpu"):
        same(model, tiny())
    x = torch.randn(2, 6, 32)
    torch.testing.assert_close(model.blocks[0].gate(x)[0], tiny().blocks[0].gate(x)[0])
    assert totals(model) == (0, 7)
    monkeypatch.setenv("FUSEWRIGHT_STRICT", "1")
    with pytest.raises(RuntimeError, match="this call of Gate is not one that a kernel was made for"):
        model.blocks[0].gate(x)


def test_a_hook_on_the_layer_itself_still_runs(kit):
    model, other = kit.apply(tiny()), tiny()
    for each in (model, other):
        each.blocks[0].gate.register_forward_hook(lambda *a: (a[2][0] * 3, None))
    same(model, other)
    assert totals(model) == (3, 0)


def test_a_layer_whose_code_has_changed_switches_its_kernel_off(kit, monkeypatch):
    monkeypatch.setattr(Gate, "forward", lambda self, x, shift: (x - shift, None))
    model = kit.apply(tiny())
    with pytest.warns(RuntimeWarning, match="Gate's code or settings have changed"):
        same(model, tiny())
    assert totals(model) == (0, 3)


def test_a_kernel_that_disagrees_on_its_first_call_is_switched_off(kit, monkeypatch):
    """The guards do not look inside PyTorch's own functions."""
    monkeypatch.setattr(torch._C._nn, "silu", torch.tanh)
    model = kit.apply(tiny())
    with pytest.warns(RuntimeWarning, match="disagrees with Gate.forward"):
        same(model, tiny())
    same(model, tiny())
    assert totals(model) == (0, 6)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: tiny(depth=2), "Tiny has no layer 'blocks.2.gate'"),
        (lambda: (m := tiny(), setattr(m.blocks[2], "gate", nn.ReLU()))[0], "a Gate at 'blocks.2.gate', not a ReLU"),
        (lambda: (m := tiny(), setattr(m.blocks[2].gate, "forward", print))[0], "has been replaced"),
    ],
)
def test_another_model_is_refused_whole(kit, make, cause):
    with pytest.raises(ValueError, match=cause):
        kit.apply(model := make())
    assert kit.counts(model) == {}


def test_a_copy_has_kernels_on_its_own_weights_and_a_pickle_says_that_it_has_none(kit):
    model = kit.apply(tiny())
    shallow, other = copy.deepcopy(model), tiny()
    for each in (shallow, other):
        each.blocks[0].gate.norm.weight.mul_(2)
    same(shallow, other)
    assert (totals(shallow), totals(model)) == ((3, 0), (0, 0))
    with pytest.warns(RuntimeWarning, match="has no kernels"):
        data = pickle.dumps(model)
    assert b"fusewright" not in data
    same(loaded := pickle.loads(data), tiny())
    same(kit.apply(loaded), tiny())
    assert totals(loaded) == (3, 0)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_gradients_are_the_models_own(kit, backend):
    model, other = kit.apply(tiny()), tiny()

    def loss(each):
        x = checkpoint(each.blocks[0], each.embed(tokens()), None, use_reentrant=False)
        return x.square().sum() + each(tokens())["logits"].square().mean()

    with torch.enable_grad():
        if backend:
            torch.compile(loss, backend=backend, fullgraph=True)(model).backward()
        else:
            with pytest.warns(RuntimeWarning, match="needs gradients"):
                loss(model).backward()
        loss(other).backward()
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (model, other)))
    assert totals(model)[0] == 0 and totals(model)[1] >= 4


def test_compiling_breaks_no_graph_calls_the_operators_and_follows_changes(kit):
    graphs, model, other = [], kit.apply(tiny()), tiny()

    def backend(graph, inputs):
        graphs.append([node.target for node in graph.graph.nodes])
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for batch in (2, 3, 4):
        same(compiled, other, tokens(batch))
    assert [targets.count(kit.operators["gate_1"]) for targets in graphs] == [3, 3]
    assert totals(compiled) == (9, 0)
    model.blocks[1].gate.scale = other.blocks[1].gate.scale = 2.0
    same(compiled, other)
    assert totals(compiled) == (11, 1)
    same(kit.revert(compiled), other)
    assert kit.operators["gate_1"] not in graphs[-1]


def test_the_operators_pass_opcheck_and_give_the_right_gradients(kit):
    gate, operator = tiny().blocks[0].gate, kit.operators["gate_1"]
    with torch.enable_grad():
        x, shift = torch.randn(2, 6, 32, requires_grad=True), torch.randn(2, 1, 32)
        tensors = [x, shift, gate.norm.weight, gate.norm.bias]
        assert set(torch.library.opcheck(operator, (tensors,)).values()) == {"SUCCESS"}
        wanted = [x, gate.norm.weight, gate.norm.bias]
        ours, theirs = operator(tensors)[0], gate(x, shift=shift)[0]
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), wanted) for y in (ours, theirs)))


def test_an_exported_program_needs_no_kernel(kit):
    program = torch.export.export(kit.apply(tiny()), (tokens(),))
    assert "fusewright" not in str(program.graph)
    same(program.module(), tiny())
