"""Kernels that `torch.utils.cpp_extension` builds, host code included, without a GPU."""

import re

import pytest

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import Problem
from tests.support.generating import problem
from tests.support.sweeps import swept
from tests.support.written import cause, text

pytestmark = [pytest.mark.toolchains, pytest.mark.needs("nvcc"), pytest.mark.no_gpu]
BARE = '''import torch
from torch.utils.cpp_extension import load_inline

module = load_inline("bare", "", no_implicit_headers=True, cuda_sources="""
#include <Python.h>
#include <exception>
__global__ void reverse(const float* x, float* out) {
    __shared__ float staged[64];
    staged[threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    out[threadIdx.x] = staged[63 - threadIdx.x];
}
static PyObject* call(PyObject*, PyObject* given) {
    long x, out;
    PyArg_ParseTuple(given, "ll", &x, &out);
    try {
        reverse<<<1, 64>>>((float*)x, (float*)out);
    } catch (const std::exception& error) {
        return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
    }
    Py_RETURN_NONE;
}
static PyMethodDef methods[] = {{"call", call, METH_VARARGS}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "bare", "", -1, methods};
PyMODINIT_FUNC PyInit_bare() { return PyModule_Create(&definition); }
""")

class ModelNew(torch.nn.Module):
    def forward(self, x):
        module.call(x.data_ptr(), (out := torch.empty_like(x)).data_ptr())
        return out
'''
REVERSED = problem("x: return x.flip(0)", "torch.randn(64)")
FILES = r'''import pathlib, tempfile, torch
from torch.utils.cpp_extension import load

folder = pathlib.Path(tempfile.mkdtemp())
(folder / "checks.h").write_text('#define CHECK(x) TORCH_CHECK(x.is_cuda(), "on the CPU")')
(folder / "sums.cu").write_text(r"""
#include <torch/extension.h>
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include "checks.h"
namespace cg = cooperative_groups;
__device__ float scale;
using Rows = torch::PackedTensorAccessor32<float, 2, torch::RestrictPtrTraits>;

__global__ void set(float value) { scale = value; }

__global__ void add(Rows x, float* const* totals) {
    extern __shared__ float large[];
    for (int row = blockIdx.x; row < x.size(0); row += gridDim.x) {
        large[20000 + threadIdx.x] = 0;
        for (int j = threadIdx.x; j < x.size(1); j += 32) large[20000 + threadIdx.x] += x[row][j] * x[row][j];
        auto warp = cg::tiled_partition<32>(cg::this_thread_block());
        const float total = cg::reduce(warp, large[20000 + threadIdx.x], cg::plus<float>());
        if (threadIdx.x == 0) atomicAdd(*totals + row, total * scale / FACTOR);
    }
}

torch::Tensor sums(torch::Tensor x) {
    CHECK(x);
    auto out = torch::empty({x.size(0)}, torch::device(torch::kCUDA));
    float *totals, **table;
    cudaMalloc(&totals, out.nbytes()), cudaMalloc(&table, sizeof totals);
    cudaMemsetAsync(totals, 0, out.nbytes());
    cudaMemcpy(table, &totals, sizeof totals, cudaMemcpyHostToDevice);
    cudaDeviceProp device;
    cudaGetDeviceProperties(&device, x.get_device());
    TORCH_CHECK(device.major == 9 && cudaFuncSetAttribute(add, cudaFuncAttributeMaxDynamicSharedMemorySize, 1 << 20));
    TORCH_CHECK(cudaGetLastError() == cudaErrorInvalidValue);
    cudaFuncSetAttribute(add, cudaFuncAttributeMaxDynamicSharedMemorySize, 81000);
    set<<<1, 1>>>(FACTOR);
    const Rows rows = x.packed_accessor32<float, 2, torch::RestrictPtrTraits>();
    add<<<min(device.multiProcessorCount, 9), 32, 81000>>>(rows, table);
    cudaMemcpy(out.data_ptr<float>(), totals, out.nbytes(), cudaMemcpyDeviceToDevice);
    cudaFree(totals), cudaFree(table);
    TORCH_CHECK(cudaDeviceSynchronize() == cudaSuccess && cudaGetLastError() == cudaSuccess);
    return out;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("sums", &sums); }
""")
module = load("sums", [str(folder / "sums.cu")], extra_cuda_cflags=["-DFACTOR=4"])


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return module.sums(x)
'''
WRONG = {
    "a race": (("__syncthreads();  //", "//"), r"values: .*in rows<float, 64>.*`scratch`.*they race, in `"),
    "a small output": (("empty(x.sizes()", "empty({1, x.size(1)}"), r"values: .*writes out of bounds.*\[1, 781\]"),
    "an output on the CPU": (("x.sizes(), x.options()", "x.sizes()", "x.cuda()", "x"), "compile: .*tensor on the CPU"),
    "a long copy": (("sizeof first", "12"), "compile: .*to byte 12 of `limits`, which has 8"),
    "PyTorch's work": (("return out;", "return x.softmax(1);"), "own work: .*aten::softmax"),
    "a missing include": (("#include <c10/cuda/CUDAGuard.h>", "", "#include <ATen/cuda/CUDAContext.h>", ""),
                          "compile: .*cuda.cu does not compile.*in `const c10::cuda::CUDAGuard"),
    "a declaration that differs": (("softmax(torch::Tensor x);", "softmax(const torch::Tensor& x);"),
                                   r"compile: .*uses softmax\(at::Tensor const&\), and nothing defines"),
}  # fmt: skip
BEYOND = {
    "cuBLAS": (
        ("return out;", "cublasSscal(at::cuda::getCurrentCUDABlasHandle(), 1, first, first, 1); return out;"),
        "compiled",
        "calls cuBLAS's cublasSscal",
    ),
    "a second stream": (("return out;", "c10::cuda::getStreamFromPool(); return out;"), "unchecked", "second stream"),
    "tensor cores": (
        ("#define DEVICE", "#include <mma.h>\nusing namespace nvcuda;\n#define DEVICE", "    float top =",
         "wmma::fragment<wmma::accumulator, 16, 16, 16, float> c; wmma::load_matrix_sync(c, row, 16, "
         "wmma::mem_row_major); wmma::store_matrix_sync(row, c, 16, wmma::mem_col_major); float top ="),
        "compiled",
        "uses the instruction wmma.load",
    ),
    "a missing library": (("#define DEVICE", "#include <cutlass/absent.h>\n#define DEVICE"), "unchecked", "absent.h"),
}  # fmt: skip


def judged(runner, reference, kernel):
    prepared = runner.prepare(Problem(source=reference, dsl="cuda"))
    return runner.verify(VerifyJob(prepared=prepared, source=kernel, timing=False, seed=1))


def softmax(runner, edit=None):
    return judged(runner, text("softmax.problem"), text("softmax.load_inline", edit))


def test_a_right_kernel_is_emulated_with_its_host_code(cli, tmp_path):
    (tmp_path / "p.py").write_text(text("softmax.problem", ("19, 781", "5, 201")))
    (tmp_path / "k.py").write_text(text("softmax.load_inline"))
    done = cli("verify", "p.py", "k.py", "--json")
    assert (done.code, done.json["evidence"]) == (0, "emulated"), done.json["diagnosis"]
    (launch,) = done.json["resources"]
    assert (launch["kernel"], launch["grid"], launch["shared_bytes"]) == ("rows<float, 64>", [5, 1, 1], 512 + 4 * 201)


def test_a_race_is_found_and_its_line_is_quoted(runner):
    said = cause(judged(runner, REVERSED, BARE.replace("__syncthreads();", "")))
    assert re.search(r"values: .*in reverse, at line [68] .*`staged`.*they race, in `.*staged\[", said), said


@pytest.mark.parametrize("fault", swept(*WRONG))
def test_a_wrong_kernel_is_rejected(runner, fault):
    edit, says = WRONG[fault]
    assert re.search(says, said := cause(softmax(runner, edit)), re.DOTALL), said


@pytest.mark.parametrize("case", swept(*BEYOND))
def test_what_cannot_be_emulated_is_neither_accepted_nor_rejected(runner, case):
    edit, evidence, says = BEYOND[case]
    verdict = softmax(runner, edit)
    assert (verdict.accepted, verdict.failure, verdict.evidence) == (False, None, evidence)
    assert says in verdict.undecided


@pytest.mark.sweep
def test_files_accessors_and_the_runtimes_memory_are_emulated(runner):
    verdict = judged(runner, text("row_sum.problem"), FILES)
    assert (verdict.failure, verdict.undecided, verdict.evidence) == (None, None, "emulated")
    assert "processors" in [result.gate for result in verdict.gates]


@pytest.mark.sweep
def test_a_file_that_cannot_be_split_is_built_whole(runner):
    edit = ("__constant__", "#define KERNEL(name) __global__ void name() {}\nKERNEL(unused)\n__constant__")
    verdict = softmax(runner, (*edit, "#include <torch/extension.h>", ""))
    assert (verdict.failure, verdict.undecided, verdict.evidence) == (None, None, "emulated")
