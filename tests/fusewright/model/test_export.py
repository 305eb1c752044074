"""The exported folder: what it serves, what it declines, and what it leaves alone."""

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

import fusewright
from tests.support.whole_models import Gate, load, optimized, script_times, tiny, tokens


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patches:
        script_times(patches)
        model, receipt = optimized(tiny(), tokens(), out := tmp_path_factory.mktemp("export"), other_sizes=True)
    assert (receipt.outcome, [swap.decision for swap in receipt.swaps]) == ("faster", ["kept"] * 3)
    return model, out


@pytest.fixture(scope="module")
def folder(made):
    return made[1]


@pytest.fixture
def kit(folder):
    with torch.no_grad():
        yield load(folder)


def same(model, other, given=None):
    """It calls twice, since a graph's first call returns PyTorch's own result."""
    given = tokens() if given is None else given
    for _ in range(2):
        torch.testing.assert_close(model(given), other(given), rtol=1e-4, atol=1e-4)


def test_it_works_from_anywhere_in_a_process_that_cannot_import_fusewright(made, folder, tmp_path):
    torch.save(made[0], tmp_path / "optimized.pt")
    shutil.copytree(folder, tmp_path / "moved")
    classes = Path(inspect.getfile(Gate)).read_text().partition("class Gate")[2].partition("def tiny")[0]
    script = f"""
import pickle, sys, torch
from torch import nn
from torch.nn import functional as F
sys.modules.update(dict.fromkeys(["fusewright", "gpu_runner", "agent_runtime", "orchestrator", "pydantic"]))
class Gate{classes}
import moved
model, given = Tiny().eval().requires_grad_(False), torch.arange(15).view(3, 5)
before = model(given)
moved.apply(model)(given)
torch.testing.assert_close(model(given), before, rtol=1e-4, atol=1e-4)
print(moved.counts(model))
sys.modules[{Gate.__module__!r}] = sys.modules["__main__"]
sys.modules.update(dict.fromkeys(["tests", "tests.support"], sys))
loaded = pickle.loads(pickle.dumps(torch.load("optimized.pt", weights_only=False)))
with torch.no_grad():
    loaded(given)
print(moved.counts(loaded))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == [f"{{'': Counts(hits={n}, fallbacks=0)}}" for n in (2, 1)], done.stderr


def test_applying_changes_no_state_and_reverting_leaves_no_trace(kit, folder):
    model = tiny()
    state, attributes, text = model.state_dict(), [set(vars(layer)) for layer in model.modules()], repr(model)
    assert kit.apply(kit.apply(model)) is model
    same(model, tiny())
    assert kit.counts(model) == fusewright.kernel_counts(model) == {"": (2, 0)}
    assert [(k, v.data_ptr()) for k, v in model.state_dict().items()] == [(k, v.data_ptr()) for k, v in state.items()]
    assert (repr(model), list(inspect.signature(model.forward).parameters)) == (text, ["tokens", "cache"])
    load(folder).revert(model)
    assert ([set(vars(layer)) for layer in model.modules()], kit.counts(model)) == (attributes, {})


def test_new_weights_and_other_sizes_and_layouts_are_served(kit):
    model, other = kit.apply(tiny()), tiny()
    model(tokens())
    for weight in other.parameters():
        weight.mul_(1.5)
    model.load_state_dict(other.state_dict())
    # The last has the model's width as both its sizes, which must not be taken for a rule.
    for given in (tokens(), tokens(1, 9), tokens(5, 3), tokens(4, 8)[1:2, :5], tokens(3, 4).t(), tokens(16, 16)):
        same(model, other, given)
    with torch.inference_mode():
        torch.testing.assert_close(model(tokens=tokens(7, 2)), other(tokens(7, 2)))
    assert kit.counts(model) == {"": (14, 0)}


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (
            lambda model: setattr(model.gate, "scale", 0.25),
            r"py:\d+ it computes mul.tensor, 0.25., and mul.tensor, 0.5.",
        ),
        (
            lambda model: model.gate.register_forward_hook(lambda _, args, result: result + 1),
            r"test_export.py:\d+ it computes add.tensor, 1., and nothing more was expected",
        ),
        (lambda model: model.double(), r"embed.weight is float64.16, 16., and float32.16, 16. was expected"),
    ],
)
def test_a_model_that_has_changed_runs_its_own_code_and_is_counted(kit, change, told, lenient):
    model, other = kit.apply(tiny()), tiny()
    model(tokens())
    change(model), change(other)
    with pytest.warns(RuntimeWarning, match=told) as caught:
        same(model, other)
    assert (len(caught), kit.counts(model)) == (1, {"": (1, 2)})


def test_strict_mode_refuses_a_fallback_and_a_bad_index_is_pytorchs_error(kit):
    with pytest.raises(
        RuntimeError, match=r"embed.weight is float32.16, 8., and float32.16, 16. .*falling back is off"
    ):
        kit.apply(tiny(width=8))(tokens())
    same(model := kit.apply(tiny()), tiny())
    with pytest.raises(IndexError, match="index out of range in self"):
        model(tokens() + 16)


def test_a_graph_that_disagrees_on_its_first_call_is_switched_off(folder, tmp_path, lenient):
    shutil.copytree(folder, moved := tmp_path / "moved")
    with (moved / "graph_1.py").open("a") as file:
        file.write("_call = call\ndef call(args):\n    return [2 * _call(args)[0]]\n")
    model = load(moved).apply(tiny())
    with torch.no_grad(), pytest.warns(RuntimeWarning, match="graph_1 disagreed with PyTorch"):
        same(model, tiny())
    assert fusewright.kernel_counts(model) == {"": (0, 2)}


def test_another_model_is_refused_whole(kit):
    (lacking := tiny()).gate = nn.Identity()
    for model, cause in ((nn.ReLU(), "a Tiny at the top, not a ReLU"), (lacking, "a Gate at 'gate', not a Identity")):
        with pytest.raises(ValueError, match=cause):
            kit.apply(model)
        assert kit.counts(model) == {}


def test_a_copy_is_compiled_on_its_own_weights_and_so_is_a_pickle(kit):
    model, other = kit.apply(tiny()), tiny()
    twin = copy.deepcopy(model)
    for each in (twin, other):
        each.gate.norm.weight.mul_(2)
    same(twin, other)
    loaded = pickle.loads(pickle.dumps(model))
    same(loaded, tiny())
    assert [kit.counts(each) for each in (model, twin, loaded)] == [{"": (0, 0)}, {"": (2, 0)}, {"": (2, 0)}]


def test_gradients_are_the_models_own(kit, lenient):
    model, other = kit.apply(tiny()), tiny()
    with torch.enable_grad(), pytest.warns(RuntimeWarning, match="needs gradients"):
        for each in (model, other):
            each(tokens())["logits"].sum().backward()
    assert torch.equal(model.embed.weight.grad, other.embed.weight.grad) and kit.counts(model) == {"": (0, 1)}


def test_a_call_under_vmap_runs_the_models_own_code(kit, lenient):
    given = torch.stack([tokens(), tokens().flip(1)])
    with pytest.warns(RuntimeWarning, match="under vmap"):
        same(torch.vmap(kit.apply(tiny())), torch.vmap(tiny()), given)


def test_whoever_traces_the_model_sees_its_own_code(kit):
    model = kit.apply(tiny())
    same(torch.compile(model, backend="eager", fullgraph=True), tiny())
    same(torch.export.export(model, (tokens(),)).module(), tiny())
    assert kit.counts(model) == {"": (0, 0)}
