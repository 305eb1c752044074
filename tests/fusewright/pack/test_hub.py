"""The layout for Hugging Face's `kernels`, which loads it here from a local folder."""

import importlib
import json
import os
import subprocess

import pytest
import torch

import fusewright
from agent_runtime.contracts.packing import PackedKernel, PackReceipt
from agent_runtime.errors import InputError
from fusewright.pack.contents import Contents
from fusewright.pack.hub import write_layout
from fusewright.pack.libraries import runnable
from tests.support.packing import kernel_folder
from tests.support.searching import tune_one_schedule
from tests.support.timings import script_timing, timing

NORM = """import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(32)), eps

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight

def get_inputs():
    return [torch.randn(6, 32)]

def get_init_inputs():
    return [1e-5]
"""
USER = """
import copy, pathlib, sys, warnings
import kernels, torch
from torch import nn

repository, own_calls = pathlib.Path(sys.argv[1]), []

@kernels.use_kernel_forward_from_hub("Norm")
class Norm(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(32)), eps

    def forward(self, hidden):
        own_calls.append(self.eps)
        return nn.functional.rms_norm(hidden, [32], self.weight, self.eps)

torch.set_grad_enabled(False)
package, x = kernels.get_local_kernel(repository), torch.randn(9, 32)
torch.testing.assert_close(package.norm.ModelNew(1e-5)(x), package.norm.Model(1e-5)(x))
model = nn.Sequential(Norm(1e-5), Norm(0.5))
wanted, layer = model(x), kernels.LocalLayerRepository(repository, layer_name="norm")
with kernels.use_kernel_mapping({"Norm": {"cpu": layer}}):
    kernels.kernelize(model, mode=kernels.Mode.INFERENCE, use_fallback=False)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        own_calls.clear()
        for each in (model, model, copy.deepcopy(model)):
            torch.testing.assert_close(each(x), wanted)
    # The second layer has another setting than the kernel's, so it runs its own code, and each copy warns once.
    assert own_calls == [0.5] * 3 and len(warned) == 2, (own_calls, [str(each.message) for each in warned])
    kernels.kernelize(model, mode=kernels.Mode.TRAINING)
    assert "forward" not in vars(model[0])
"""


@pytest.mark.toolchains
@pytest.mark.needs("FUSEWRIGHT_PYTHON_TRANSFORMERS")
def test_kernels_loads_the_folder_and_kernelizes_the_users_own_layer(runner, tmp_path):
    folder = kernel_folder(runner, tmp_path / "norm", NORM)
    repository, _ = fusewright.pack(folder, tmp_path / "dist", isas=runnable()[:1], layout="kernels")
    with_kernels(USER, repository)


def with_kernels(script, *arguments):
    python = os.path.join(os.environ["FUSEWRIGHT_PYTHON_TRANSFORMERS"], "bin", "python")
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "FUSEWRIGHT_STRICT": "0", "CXX": "false"}
    done = subprocess.run([python, "-c", script, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "integrity" not in done.stderr, done.stderr[-3000:]


GATED = """import torch

class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(32)

    def forward(self, x, *, scale=2.0):
        return self.norm(x).sigmoid() * x * scale
"""


@pytest.mark.sweep
@pytest.mark.toolchains
@pytest.mark.needs("FUSEWRIGHT_PYTHON_TRANSFORMERS")
def test_the_kernel_of_a_live_module_is_a_layer(cli, runner, tmp_path, monkeypatch):
    (tmp_path / "gated_layer.py").write_text(GATED)
    monkeypatch.syspath_prepend(tmp_path)
    tune_one_schedule(runner, monkeypatch)
    script_timing(runner, monkeypatch, lambda _: timing(2))
    fusewright.optimize(importlib.import_module("gated_layer").Gated().eval(), torch.randn(6, 32), out="made")
    repository = cli("pack", "gated=made", "--isa", runnable()[0], "--layout", "kernels", "--json").json["path"]
    script = """
import pathlib, sys, warnings, kernels, torch
from gated_layer import Gated
kernels.replace_kernel_forward_from_hub(Gated, "Gated")
model, x = Gated().eval().requires_grad_(False), torch.randn(9, 32)
wanted, layer = model(x), kernels.LocalLayerRepository(pathlib.Path(sys.argv[1]), layer_name="gated")
with kernels.use_kernel_mapping({"Gated": {"cpu": layer}}):
    kernels.kernelize(model, mode=kernels.Mode.INFERENCE, use_fallback=False)
with warnings.catch_warnings(action="error"):
    torch.testing.assert_close((model(x), model(x, scale=2.0)), (wanted, wanted))
with warnings.catch_warnings(record=True) as warned:
    torch.testing.assert_close(model(x, scale=4.0), 2 * wanted)
assert len(warned) == 1
"""
    with_kernels(script, repository)


def written(out, text="", dsl="cpp", force=False):
    kernels = [PackedKernel(name="norm", kind="function", kernel_sha256="", dsl=dsl)]
    receipt = PackReceipt(fusewright="0", created="", name="my_norm", package_version="2.1", kernels=kernels)
    return write_layout(Contents({"__init__.py": text, "pack.json": "{}"}, kernels), receipt, out, force) / "build"


def test_a_build_is_replaced_only_by_force_and_gets_another_id(tmp_path):
    first = json.loads(((build := written(tmp_path)) / "torch-universal/metadata.json").read_text())
    (build.parent / "README.md").write_text("Mine.")
    with pytest.raises(InputError, match="--force"):
        written(tmp_path)
    written(tmp_path, "new = 1", dsl="triton", force=True)
    second = json.loads((build / "torch-cuda/metadata.json").read_text())
    assert (first["name"], first["version"], second["backend"]) == ("my-norm", 2, {"type": "cuda"})
    assert first["id"] != second["id"] and os.listdir(build) == ["torch-cuda"] and (build.parent / "README.md").exists()


def test_force_does_not_replace_a_build_that_was_edited(tmp_path):
    (edited := written(tmp_path) / "torch-universal/__init__.py").write_text("mine = 1")
    with pytest.raises(InputError, match=r"__init__\.py is not as"):
        written(tmp_path, force=True)
    assert edited.read_text() == "mine = 1"
