"""Problems in NumPy, DSLs that only models write, and toolchains under a Python of their own."""

import contextlib
import json
import re
import subprocess
import sys

import pytest

from agent_runtime.core.cards import prompts_folder
from benchmarks.verifier import judged
from gpu_runner.problem.frameworks import framework_of
from tests.support.searching import block, team
from tests.support.timings import fewest_repeats, time_briefly
from tests.support.written import cause, text, verdict_on

with_models = pytest.mark.needs("anthropic", "openai", "autogen_agentchat", "jinja2")
WRONG = {
    "a parameter ignored": ((" * weight[j]", ""), "values: on 'random parameters'"),
    "float64 returned": (("return out", "return out.astype(float)"), "values: .*float64"),
    "NumPy's work on its own array": (
        ("return out", "out *= 1; return out"),
        "own work: it left numpy::multiply to NumPy",
    ),
    "NumPy's work in a method": (("return out", "x.argmax(); return out"), "own work: it left numpy::argmax"),
    "an overrun": (
        ("*x.shape)", "*x.shape); ctypes.memset(out.ctypes.data + out.nbytes, 0, 1)"),
        "past the end|killed",
    ),
    "an input changed": (("return out", "x[0, 0] = 7; return out"), "behaviour: .*changed input 0"),
    "a torch tensor returned": (("return out", "return __import__('torch').from_numpy(out)"), "not one of NumPy's"),
}


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    fewest_repeats(monkeypatch)


def skill(name):
    folder = prompts_folder() / "skills" / name
    return folder / "problem.py", re.search(r"(?s)```python\n(.*?)```", (folder / "SKILL.md").read_text())[1]


def test_a_numpy_kernel_is_timed_against_numpy_alone(runner):
    scratch = ("        self.weight =", "        self.scratch = np.zeros(9)\n        self.weight =")
    verdict = verdict_on(runner, "numpy_norm.cpp", scratch, timing=True)
    assert (verdict.failure, verdict.evidence, verdict.framework) == (None, "measured", "numpy")
    assert list(verdict.timing.baselines) == ["eager"]


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_numpy_kernel_is_rejected(runner, fault):
    edit, says = WRONG[fault]
    assert re.search(says, cause(verdict_on(runner, "numpy_norm.cpp", edit)))


def test_arrays_in_tuples_are_parameters_too(runner):
    source = """import numpy as np
class Model:
    def __init__(self): self.layers = ({"scale": (np.ones(9, "f"),)},)
    def __call__(self, x): return x * self.layers[0]["scale"][0]
def get_inputs(): return [np.random.randn(9).astype("f")]
"""
    kernel = source + "class ModelNew(Model):\n    def __call__(self, x): return x.copy()"
    assert "random parameters" in cause(judged(runner, source, kernel, "cpp")[0])


@pytest.mark.parametrize(
    ("source", "framework"),
    [
        ("import numpy as np\nclass Base:\n def __call__(self): pass\nclass Model(Base): pass", "numpy"),
        ("import numpy, torch\nclass Model(torch.nn.Module):\n def __call__(self): pass", "torch"),
        ("from mindspore import nn\nimport numpy\nclass Model(nn.Cell):\n def construct(self): pass", "mindspore"),
        ("import numpy", "torch"),
    ],
)
def test_the_framework_is_read_from_the_model(source, framework):
    assert framework_of(source, "p.py") == framework


@pytest.mark.parametrize(
    ("edit", "flags", "code", "says"),
    [
        (("* self.weight", "* np.random.rand()"), [], 3, "two calls of the model differ"),
        (None, ["--dsl", "triton"], 2, "NumPy gets kernels for the CPU"),
        (None, [], 1, "NumPy are written by models"),
    ],
)
def test_what_cannot_be_done_for_numpy_is_said(cli, tmp_path, edit, flags, code, says):
    (tmp_path / "p.py").write_text(text("numpy_norm.problem", edit))
    done = cli("optimize", "p.py", "--airgap", *flags)
    assert done.code == code and says in done.err


@with_models
def test_a_models_numpy_kernel_stands_alone_without_torch(cli, models, tmp_path, monkeypatch):
    time_briefly(monkeypatch)
    file, code = skill("numpy-kernels")
    slow = file.read_text().replace("return np.tanh", "__import__('time').sleep(0.003); return np.tanh")
    (tmp_path / "p.py").write_text(slow)
    prompts = team(models, write=[block(code)])
    receipt = cli("optimize", "p.py", "--out", "o", "--attempts", 1, "--json").json
    assert (receipt["outcome"], receipt["framework"], receipt["evidence"]) == ("kernel", "numpy", "measured")
    assert "override `__call__`" in prompts["write"][0] and "MindSpore" not in prompts["write"][0]
    script = """import os, sys, numpy as np, pytest
sys.modules["torch"] = None
from kernel import Model, ModelNew
x = np.random.randn(6, 45).astype("f")
assert np.allclose(ModelNew()(x), Model()(x), atol=1e-6)
del os.environ["FUSEWRIGHT_STRICT"]
with pytest.warns(RuntimeWarning, match="reference is running"):
    assert ModelNew()(x.astype("d")).dtype == "d"
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path / "o", check=True)


@with_models
def test_ascendc_without_cann_is_written_once_and_is_unchecked(cli, models, tmp_path):
    file, code = skill("ascendc-kernels")
    prompts = team(models, write=[block(code)])
    done = cli("optimize", file, "--dsl", "ascendc", "--out", "o", "--json")
    receipt = json.loads((tmp_path / "o/receipt.json").read_text())
    assert (done.code, receipt["outcome"], receipt["evidence"], receipt["gates"]) == (3, "unverified", "unchecked", [])
    assert len(prompts["write"]) == 1 and "unified buffer has 192 kB" in prompts["write"][0]
    assert "def build_ascendc" in (tmp_path / "o/kernel.py").read_text()
    assert cli("verify", file, "o/kernel.py").code == 3


@with_models
@pytest.mark.toolchains
@pytest.mark.no_gpu
@pytest.mark.needs("nvcc")
def test_a_models_cuda_is_repaired_from_a_race_and_the_search_then_stops(cli, models, tmp_path):
    file, code = skill("cuda-kernels")
    prompts = team(models, write=[block(code.replace("    __syncthreads();\n", ""))], repair=[block(code)])
    receipt = cli("optimize", file, "--dsl", "cuda", "--target", "a100", "--out", "o", "--json").json
    assert (receipt["outcome"], receipt["evidence"], receipt["search"]["ending"]) == (
        "kernel",
        "emulated",
        "little to gain",
    )
    assert "no barrier in between" in prompts["repair"][0] and "A100: 108" in prompts["repair"][0]
    assert (
        len(receipt["search"]["attempts"]) == 2 and "fusewright.kernels" not in (tmp_path / "o/kernel.py").read_text()
    )


def test_a_python_that_is_missing_or_lacks_the_runner_is_named(tmp_path):
    from agent_runtime.errors import InputError, UndecidedError
    from gpu_runner.sandbox.processes import Sandbox
    from gpu_runner.service.placement import Toolchains
    from gpu_runner.settings import Settings

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    named = {"FUSEWRIGHT_PYTHON_TILELANG": str(tmp_path / "bare"), "FUSEWRIGHT_PYTHON_TRITON_ASCEND": "/nowhere"}
    with contextlib.closing(Sandbox(Settings("c++", 1 << 32, str(tmp_path), interpreters=named))) as sandbox:
        with pytest.raises(UndecidedError, match=r"bare/bin/python ended .*torch.*\[runner\] extra"):
            Toolchains(sandbox).machine("tilelang")
        with pytest.raises(InputError, match="FUSEWRIGHT_PYTHON_TRITON_ASCEND is '/nowhere'"):
            Toolchains(sandbox).machine("triton-ascend")
