"""kernel.py on its own: it needs no Fusewright, and never answers a call it was not made for."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

from tests.support.generating import generate, problem

SOURCE = problem(
    "x: return F.softmax(x * self.scale, -1)", "torch.randn(6, 20)", "self.scale = nn.Parameter(torch.rand(20))"
)


@pytest.fixture(scope="module")
def generated():
    return generate(SOURCE)


def reference(model, *inputs):
    return type(model).__mro__[1].forward(model, *inputs)


@pytest.mark.parametrize("batch", [1, 2, 6, 1000])
@torch.no_grad()
def test_one_kernel_serves_any_batch_size(generated, batch):
    model, x = generated.model(), torch.randn(batch, 20)
    torch.testing.assert_close(model(x), reference(model, x))


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(6, 1),
        lambda: torch.randn(2, 6, 20),
        lambda: torch.randn(20),
        lambda: torch.randn(6, 20, dtype=torch.float64),
        lambda: torch.randn(20, 6).t(),
        lambda: torch.randn(6, 40)[:, ::2],
        lambda: torch.randn(1, 20).expand(6, 20),
    ],
)
@torch.no_grad()
def test_any_other_input_gets_the_reference_and_one_warning(generated, lenient, make):
    model, x = generated.model(), make()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [model(x), model(x)]
    assert len(caught) == 1
    assert all(torch.equal(result, reference(model, x)) for result in results)


@torch.no_grad()
def test_another_device_gets_the_reference(generated, lenient):
    with pytest.warns(RuntimeWarning, match="reference"):
        assert generated.model().to("meta")(torch.empty(6, 20, device="meta")).is_meta


@pytest.mark.parametrize("learner", ["input", "parameter"])
def test_gradients_flow_through_the_reference(generated, lenient, learner):
    model = generated.model().requires_grad_(learner == "parameter")
    x = torch.randn(6, 20, requires_grad=learner == "input")
    with pytest.warns(RuntimeWarning):
        model(x)[0, 0].backward()
    assert (x if learner == "input" else model.scale).grad.abs().sum() > 0


def test_strict_mode_raises_instead_of_falling_back(generated):
    with pytest.raises(RuntimeError, match="FUSEWRIGHT_STRICT"):
        generated.model()(torch.randn(6, 20))


@torch.no_grad()
def test_other_constructor_arguments_get_the_reference(lenient):
    source = problem("x: return x * self.k", "torch.randn(4, 9)", "self.k = k").replace("(self):", "(self, k):")
    module = generate(source + "\ndef get_init_inputs():\n    return [2.0]\n").module()
    with pytest.warns(RuntimeWarning):
        assert module.ModelNew(3.0)(torch.ones(4, 9)).unique().tolist() == [3]


@torch.no_grad()
def test_an_index_out_of_range_raises_as_in_pytorch():
    model = generate(
        problem("x, i: return x.gather(1, i) * 2", "torch.randn(3, 9), torch.randint(0, 9, (3, 2))")
    ).model()
    with pytest.raises(RuntimeError, match="out of bounds"):
        model(torch.randn(3, 9), torch.full((3, 2), 9))


def test_it_stands_alone_and_processes_share_one_build_for_each_instruction_set(generated, tmp_path):
    (tmp_path / "kernel.py").write_text(generated.source)
    script = """
import sys, torch
sys.modules.update(dict.fromkeys(["fusewright", "gpu_runner", "agent_runtime", "orchestrator", "numpy"]))
import kernel
model, x = kernel.ModelNew(), torch.randn(3, 20)
with torch.no_grad():
    assert torch.allclose(model(x), kernel.Model.forward(model, x))
print(torch.backends.cpu.get_cpu_capability())
"""
    environment = os.environ | {"FUSEWRIGHT_CACHE": str(tmp_path / "cache")}
    processes = [
        subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, env=environment | extra, stdout=subprocess.PIPE)
        for extra in ({}, {}, {"ATEN_CPU_CAPABILITY": "default"})
    ]
    capabilities = {process.communicate()[0] for process in processes}
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert [path.name for path in (tmp_path / "cache").glob("*/*")] == ["kernel.so"] * len(capabilities)
