"""CUDA C without a GPU: compiled by NVIDIA's compilers, and run from their PTX."""

import re
import shutil
import subprocess

import pytest

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import Problem
from gpu_runner.toolchains.cuda import compilers
from gpu_runner.toolchains.emulation import cubin
from tests.support.generating import problem
from tests.support.written import cause, text, verdict_on

pytestmark = [pytest.mark.toolchains, pytest.mark.needs("nvcc"), pytest.mark.no_gpu]
WRONG = {
    "a bad mask": ("matmul", ("start + x < k ?", "start + x <= k ?"), r"values: .*reads out of bounds.*argument 0"),
    "a mask that drops a column": ("row_sum", ("j < width;", "j < width - 1;"), "values: .*output"),
    "no barrier before reading": ("row_sum", ("    __syncthreads();\n", ""), "values: .*`partial`.*no barrier"),
    "no barrier before overwriting": ("matmul", ("__syncthreads();  //", "//"), "values: .*no barrier in between"),
    "no barrier before the next use": ("softmax", ("__syncthreads();  //", "//"), "values: .*`scratch`.*they race"),
    "an overrun": ("matmul", ("if (row < m && column < n) c", "if (column < n) c"), "values: .*writes out of bounds"),
    "a shared overrun": (
        "softmax",
        ("4 * width]", "4 * width - 4]"),
        "values: .*dynamic shared memory, which has 3120",
    ),
    "shared memory never written": ("row_sum", ("blockDim.x / 32 ?", "32 ?"), "values: .*nan"),
    "blocks that race": ("row_sum", ("out[blockIdx.x] =", "out[blockIdx.x / 2] ="), "values: .*another block writes"),
    "a lane outside its mask": ("row_sum", ("0xffffffff", "0xffff"), "values: .*not in the mask"),
    "a misaligned vector": (
        "row_sum",
        ("float total = 0;", "float4 v = *(const float4*)row; float total = 0 * (v.x + v.y + v.z + v.w);"),
        "values: .*16 bytes at an address",
    ),
    "too much shared memory": ("softmax", ("4 * width]", "240_000]"), "compile: .*240,512 bytes of shared.*232,448"),
    "too much static shared memory": ("softmax", ("scratch[128]", "scratch[12800]"), "compile: .*too much shared"),
    "too many threads": ("row_sum", (", 256]", ", 2048]"), "compile: .*2,048 threads"),
    "past its launch bounds": ("row_sum", ("void sum", "void __launch_bounds__(128) sum"), "compile: .*128 threads"),
    "a float for an int": ("row_sum", ("x.shape[1])", "x.shape[1] / 1)"), "compile: .*argument 2 is an integer"),
    "bytes of the wrong size": ("row_sum", ("x.shape[1])", "b'ab')"), "compile: .*must be 4 bytes"),
    "a typing error": ("row_sum", ("total += row", "totl += row"), "compile: .*totl.* in `for"),
}
FEATURES = r'''import torch
from fusewright.kernels import build_cuda

lib = build_cuda(r"""
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cub/block/block_reduce.cuh>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
namespace cg = cooperative_groups;
__constant__ float steps[3] = {1, 2, 3};
__device__ __noinline__ float2 both(float a, int b) { return {a * b, a + b}; }

extern "C" __global__ void all(const float4* x, const __half2* h, const __nv_bfloat16* b, const long* at, float* maths,
                               __half2* halves, __nv_bfloat16* brains, float* sums, long* whole, int* count, double e) {
    __shared__ float4 staged[64];
    __shared__ cub::BlockReduce<float, 64>::TempStorage room;
    const long i = blockIdx.x * 64l + threadIdx.x;
    __pipeline_memcpy_async(staged + threadIdx.x, x + i, 16);
    __pipeline_commit();
    __pipeline_wait_prior(0);
    const float4 v = staged[threadIdx.x];
    const float2 pair = both(v.w, 3);
    float* own = maths + 8 * i;
    own[0] = tanhf(v.x), own[1] = erff(v.y), own[2] = log1pf(fabsf(v.z)), own[3] = sinf(v.w);
    own[4] = powf(fabsf(v.x), e), own[5] = exp(-fabs((double)v.y)), own[6] = rintf(v.z) * steps[i % 3];
    own[7] = pair.x + pair.y;
    halves[i] = __hmax2(__hfma2(h[i], __float2half2_rn(0.5f), h[i]), __hneg2(h[i]));
    brains[i] = __float2bfloat16(__bfloat162float(b[i]) / 3);
    whole[i] = at[i] / 7 + at[i] % (i + 1) + (at[i] >> 3);
    const float warp = cg::reduce(cg::tiled_partition<32>(cg::this_thread_block()), v.x, cg::greater<float>());
    const float block = cub::BlockReduce<float, 64>(room).Sum(v.y);
    const int positive = __syncthreads_count(v.z > 0), negative = __popc(__ballot_sync(~0u, v.z < 0));
    if (threadIdx.x == 0) sums[2 * blockIdx.x] = warp, sums[2 * blockIdx.x + 1] = block, atomicAdd(count, positive);
    if (threadIdx.x % 32 == 0) atomicSub(count, negative);
}
""")


class ModelNew(torch.nn.Module):
    def forward(self, x, h, b, at):
        outputs = x.new_empty(192, 8), torch.empty_like(h), torch.empty_like(b), x.new_empty(3, 2), torch.empty_like(at)
        count = torch.zeros((), dtype=torch.int32, device=x.device)
        lib.all[3, 64](x, h, b, at, *outputs, count, 1.5)
        return (*outputs[0].t().contiguous().clone().unbind(), *outputs[1:], count)
'''
FEATURES_PROBLEM = problem(
    """x, h, b, at: p, q, r, s = x.unbind(1); i = torch.arange(192)
        maths = p.tanh(), q.erf(), r.abs().log1p(), s.sin(), p.abs() ** 1.5, (-q.abs()).exp(), r.round() * (i % 3 + 1)
        sums = torch.stack([p.view(3, 64)[:, :32].amax(1), q.view(3, 64).sum(1)], 1)
        whole = at.div(7, rounding_mode="trunc") + at.fmod(i + 1) + (at >> 3)
        return *maths, 4 * s + 3, torch.maximum(1.5 * h, -h), b / 3, sums, whole, r.sign().sum().int()""",
    "torch.randn(192, 4), torch.randn(384).half(), torch.randn(192).bfloat16(), torch.randint(-2**50, 2**50, (192,))",
)


@pytest.mark.parametrize(("name", "target"), [("row_sum", "sm_90"), ("softmax", "sm_80"), ("matmul", "sm_89")])
def test_a_right_kernel_is_emulated_and_never_timed(runner, name, target):
    verdict = verdict_on(runner, f"{name}.cuda", target=target, timing=True)
    assert (verdict.failure, verdict.accepted, verdict.evidence, verdict.timing) == (None, True, "emulated", None)
    (launch,) = verdict.resources
    shared = {"row_sum": 128, "softmax": 512 + 4 * 781, "matmul": 2048}[name]
    assert (launch.shared_bytes, launch.spilled_bytes, verdict.machine.emulates.target) == (shared, 0, target)


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_kernel_is_rejected(runner, fault):
    name, edit, says = WRONG[fault]
    assert re.search(says, cause(verdict_on(runner, f"{name}.cuda", edit)), re.DOTALL)


def test_a_kernel_in_a_namespace_takes_lists_and_numpys_numbers(runner):
    edit = ('extern "C" __global__', "namespace ns { __global__", '}\n""")', '}}\n""")')
    edit += ("[x.shape[0], 256](x, out, x.shape[1])", "[[len(x)], 256](x, out, __import__('numpy').int64(1003))")
    assert verdict_on(runner, "row_sum.cuda", edit).accepted


def test_the_limit_is_the_targets_own(runner):
    edit = ("4 * width]", "200_000]")
    assert "sm_80 allows 166,912" in cause(verdict_on(runner, "softmax.cuda", edit, "sm_80"))
    assert verdict_on(runner, "softmax.cuda", edit, "H100").accepted


def test_the_librarys_maths_halves_and_collectives_are_emulated(runner):
    prepared = runner.prepare(Problem(source=FEATURES_PROBLEM))
    verdict = runner.verify(VerifyJob(prepared=prepared, source=FEATURES, seed=1))
    assert (verdict.failure, verdict.undecided, verdict.evidence) == (None, None, "emulated")
    hasty = FEATURES.replace("__pipeline_wait_prior(0);", "")
    assert "nan" in cause(runner.verify(VerifyJob(prepared=prepared, source=hasty, seed=1)))


def test_what_cannot_be_emulated_is_neither_accepted_nor_rejected(cli, tmp_path):
    (tmp_path / "p.py").write_text(text("row_sum.problem"))
    (tmp_path / "k.py").write_text(text("row_sum.cuda", ("float total = 0;", "float total = 0 * clock();")))
    done = cli("verify", "p.py", "k.py", "--json")
    assert (done.code, done.json["evidence"], done.json["accepted"]) == (3, "compiled", False)
    assert "%clock64, which is not emulated" in done.json["diagnosis"]


def test_nvrtc_builds_what_nvcc_does(runner):
    assert compilers._find_nvrtc(), "pip install nvidia-cuda-nvrtc"
    hidden = "import os, torch\nos.environ.update(PATH='/usr/bin', CUDA_HOME='/')\n"
    ptx, image = compilers._with_nvrtc(text("softmax.cuda").split('"""')[1], ["-arch=sm_80", "-std=c++17"])
    assert b".target sm_80" in ptx and cubin.usage(image, "_Z7softmaxPKfPfi").static_shared_bytes == 512
    only_nvrtc = verdict_on(runner, "softmax.cuda", ("import torch\n", hidden))
    assert (only_nvrtc.failure, only_nvrtc.evidence) == (None, "emulated")
    with pytest.raises(RuntimeError, match=r"nothing.* in `__global__"):
        compilers._with_nvrtc("__global__ void k() { nothing(); }", [])


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_a_cubin_is_read_as_ptxas_reports_it(tmp_path, target):
    source = text("matmul.cuda").split('"""')[1].replace("float total = 0;", "volatile float s[9]; float total = s[m];")
    (tmp_path / "k.cu").write_text(source)
    command = [shutil.which("nvcc"), f"-arch={target}", "--cubin", "-Xptxas", "-v", "k.cu"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    told = [int(re.search(rf"(\d+) {what}", said)[1]) for what in ("registers", "bytes stack frame", "bytes smem")]
    assert list(cubin.usage((tmp_path / "k.cubin").read_bytes(), "matmul")) == told and all(told)


CAPPED = '''import torch
from fusewright.kernels import build_cuda
lib = build_cuda("""extern "C" __global__ void twice(const float* x, float* out, long n) {
    for (long i = blockIdx.x * 1024l + threadIdx.x; i < n; i += gridDim.x * 1024l) out[i] = 2 * x[i];
}""")
class ModelNew(torch.nn.Module):
    def forward(self, x):
        lib.twice[min(-(-x.numel() // 1024), 200_000), 1024](x, out := torch.empty_like(x), x.numel())
        return out
'''


@pytest.mark.sweep
def test_a_grid_whose_cap_is_out_of_reach_passes_only_if_the_kernel_loops(runner):
    prepared = runner.prepare(Problem(source=problem("x: return 2 * x", "torch.randn(400_000_000)"), dsl="cuda"))
    looping, once = (
        runner.verify(VerifyJob(prepared=prepared, source=CAPPED.replace("i += gridDim.x * 1024l", step), seed=1))
        for step in ("i += gridDim.x * 1024l", "i = n")
    )
    assert looping.accepted and any("fewer blocks" in note for gate in looping.gates for note in gate.notes), looping
    assert (once.accepted, once.evidence) == (False, "compiled") and "stops growing" in once.undecided
