"""Real kernels, right and wrong, for the toolchains and frameworks that have a Python of their own."""

import re

import pytest

from benchmarks.verifier import judged
from tests.support.generating import problem
from tests.support.written import cause, text, verdict_on

pytestmark = pytest.mark.toolchains
tilelang = pytest.mark.needs("FUSEWRIGHT_PYTHON_TILELANG", "nvcc")
ascend = pytest.mark.needs("FUSEWRIGHT_PYTHON_TRITON_ASCEND")
mindspore = pytest.mark.needs("FUSEWRIGHT_PYTHON_MINDSPORE")
HALF = {"dtype": "float16", "k": 80, "n": 72}


@tilelang
@pytest.mark.no_gpu
@pytest.mark.parametrize(("name", "target", "sizes"), [("softmax", "sm_80", {}), ("matmul", "sm_90", HALF)])
def test_tilelang_is_compiled_for_the_target_and_emulated(runner, name, target, sizes):
    verdict = verdict_on(runner, f"{name}.tilelang", target=target, **sizes)
    assert (verdict.failure, verdict.undecided, verdict.evidence) == (None, None, "emulated")
    (launch,) = verdict.resources
    assert launch.registers and launch.grid == {"softmax": (5, 1, 1), "matmul": (2, 2, 1)}[name]


@tilelang
@pytest.mark.no_gpu
def test_wrong_tilelang_is_rejected(runner):
    padded_with_zeros = ('-T.infinity("float32")', "0.0")
    assert cause(verdict_on(runner, "softmax.tilelang", padded_with_zeros)).startswith("values")
    too_deep = ("depth=32, stages=2", "depth=256, stages=4")
    assert "of shared memory" in cause(verdict_on(runner, "matmul.tilelang", too_deep, "sm_80", **HALF | {"k": 2048}))


@ascend
def test_triton_ascend_is_emulated(runner):
    verdict = verdict_on(runner, "softmax.triton-ascend")
    assert (verdict.failure, verdict.evidence, verdict.machine.emulates.target) == (None, "emulated", "ascend910b")
    assert verdict.machine.toolchain["triton-ascend"]


@ascend
@pytest.mark.parametrize(
    ("edit", "says"),
    [
        ((", mask=columns < width", ""), "values: .*outside every tensor"),
        (("triton.next_power_of_2(width)", "65536"), "compile: .*ub overflow"),
        (('cores["num_vectorcore"]', "70000"), "compile: .*70,000 programs"),
    ],
)
def test_wrong_triton_ascend_is_rejected(runner, edit, says):
    assert re.search(says, cause(verdict_on(runner, "softmax.triton-ascend", edit)))


@ascend
def test_a_kernel_for_an_npu_is_recognised(cli, tmp_path):
    (tmp_path / "p.py").write_text(text("softmax.problem"))
    (tmp_path / "k.py").write_text(text("softmax.triton-ascend"))
    assert "compiled for ascend910b" in cli("verify", "p.py", "k.py").out


@mindspore
def test_a_mindspore_kernel_is_timed_against_mindspore(runner):
    verdict = verdict_on(runner, "mindspore_norm.cpp", timing=True)
    assert (verdict.failure, verdict.evidence, verdict.framework) == (None, "measured", "mindspore")
    assert list(verdict.timing.baselines) == ["eager", "mindspore.jit"], verdict.gates[-1].notes


@mindspore
@pytest.mark.parametrize(
    ("edit", "says"),
    [
        ((" * weight[j]", ""), "values: on 'random parameters'"),
        (("self.norm(x, self.weight)", "self.norm(x, self.weight) * 1"), "own work: it left mindspore::Mul"),
        (("self.norm(x, self.weight)", "self.norm(x, self.weight).asnumpy()"), "values: .*not one of MindSpore's"),
    ],
)
def test_a_wrong_mindspore_kernel_is_rejected(runner, edit, says):
    assert re.search(says, cause(verdict_on(runner, "mindspore_norm.cpp", edit)))


@mindspore
def test_a_parameter_tuple_is_varied(runner):
    edit = ("ms.Parameter(ops.ones(width, ms.float32))", "ms.ParameterTuple([ms.Parameter(ops.ones(width), 'w')])")
    source = text("mindspore_norm.problem", (*edit, "* self.weight", "* self.weight[0]"))
    right = text("mindspore_norm.cpp", (*edit, "x, self.weight)", "x, self.weight[0])"))
    verdict = judged(runner, source, right, "cpp", 60, timing=False)[0]
    assert (verdict.failure, verdict.accepted) == (None, True)
    assert "two threads" not in next(gate.detail for gate in verdict.gates if gate.gate == "behaviour")
    assert "random parameters" in cause(judged(runner, source, right.replace(" * weight[j]", ""), "cpp", 60)[0])


def test_load_inline_works_under_confinement(runner):
    """C++ takes the same path through ninja and the loader as CUDA does. torch's headers would take far longer."""
    kernel = """import torch
from torch.utils.cpp_extension import load_inline
module = load_inline("negated", no_implicit_headers=True, cpp_sources='''
#include <pybind11/pybind11.h>
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
    m.def("negate", [](long x, long out, long n) { while (n--) ((float*)out)[n] = -((float*)x)[n]; });
}''')
class ModelNew(torch.nn.Module):
    def forward(self, x):
        module.negate((x := x.contiguous()).data_ptr(), (out := torch.empty_like(x)).data_ptr(), x.numel())
        return out
"""
    verdict, _ = judged(runner, problem("x: return -x", "torch.randn(50)"), kernel, "cpp", timeout_s=120, timing=False)
    assert (verdict.failure, verdict.outcome) == (None, "kernel")
