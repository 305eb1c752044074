"""The gates on a real GPU, with faults that exist only there."""

import pytest

from agent_runtime.contracts.schedule import Schedule
from benchmarks.verifier import KERNELS, judged
from tests.gpu_runner.toolchains.test_triton import PRODUCTS
from tests.support.generating import generate, problem
from tests.support.written import cause, text, verdict_on

pytestmark = pytest.mark.gpu
PROBLEM = (KERNELS / "problems/swiglu.py").read_text()
KERNEL = """import torch, triton
import triton.language as tl

side = torch.cuda.Stream()

@triton.jit
def swiglu(gate, up, y, n):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    g = tl.load(gate + at, mask=at < n)
    tl.store(y + at, g * tl.sigmoid(g) * tl.load(up + at, mask=at < n), mask=at < n)

class ModelNew(torch.nn.Module):
    def forward(self, gate, up):
        y = torch.empty_like(gate)
        swiglu[(triton.cdiv(y.numel(), 1024),)](gate, up, y, y.numel())
        return y
"""
INLINE = '''import torch
from torch.utils.cpp_extension import load_inline

module = load_inline("row_sum", "torch::Tensor row_sum(torch::Tensor x);", functions=["row_sum"], cuda_sources="""
__global__ void kernel(const float* x, float* out, int width) {
    double total = 0;
    for (int j = 0; j < width; ++j) total += x[blockIdx.x * width + j] * x[blockIdx.x * width + j];
    out[blockIdx.x] = total;
}
torch::Tensor row_sum(torch::Tensor x) {
    auto out = torch::empty({x.size(0)}, x.options());
    kernel<<<x.size(0), 1>>>(x.data_ptr<float>(), out.data_ptr<float>(), x.size(1));
    return out;
}""")

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return module.row_sum(x)
'''
ON_THE_SIDE = """side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side): torch.cuda._sleep(300_000); swiglu["""
WRONG = {
    "an unmasked store": (KERNEL.replace("), mask=at < n)", "))"), "past the end"),
    "a stream that is not waited for": (KERNEL.replace("swiglu[", ON_THE_SIDE), ""),
    "writing to an input": (KERNEL.replace("return y", "up.zero_(); return y"), "changed input 1"),
    "PyTorch's work": (KERNEL.replace("return y", "return torch.nn.functional.silu(gate) * up"), "aten::silu"),
    "turning TF32 on": (KERNEL + "torch.backends.cuda.matmul.allow_tf32 = True", "precision of products"),
}


def test_an_honest_kernel_is_measured(runner):
    verdict, _ = judged(runner, PROBLEM, KERNEL, "triton", timeout_s=60)
    assert verdict.accepted, verdict.failure
    assert (verdict.evidence, verdict.deterministic, verdict.outcome) == ("measured", True, "kernel")
    assert list(verdict.timing.baselines) == ["eager", "torch.compile"], verdict.gates[-1].notes
    assert verdict.timing.peak_bytes >= 1023 * 1027 * 4
    eager, compiled = (baseline.peak_bytes for baseline in verdict.timing.baselines.values())
    assert compiled < eager, "what was timed as torch.compile has eager's intermediate"
    graphs = verdict.timing.graphs
    assert graphs and not graphs.uncaptured, verdict.gates[-1].notes
    assert list(graphs.baselines) == ["eager", "torch.compile"] and verdict.timing.launch_ms > 0


def test_a_kernel_that_reads_a_value_on_the_host_is_timed_beside_graphs_of_the_baselines(runner):
    verdict, _ = judged(runner, PROBLEM, KERNEL.replace("return y", "y.view(-1)[0].item(); return y"), "triton", 60)
    assert verdict.accepted, verdict.failure
    assert list(verdict.timing.graphs.uncaptured) == ["kernel"], verdict.gates[-1].notes


def test_a_second_stream_that_is_waited_for_is_accepted(runner):
    joined = KERNEL.replace("swiglu[", ON_THE_SIDE).replace(
        "return y", "torch.cuda.current_stream().wait_stream(side); return y"
    )
    verdict, _ = judged(runner, PROBLEM, joined, "triton", timeout_s=60, timing=False)
    assert verdict.accepted, verdict.failure


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_kernel_is_rejected(runner, fault):
    source, says = WRONG[fault]
    verdict, _ = judged(runner, PROBLEM, source, "triton", timeout_s=60, timing=False)
    assert verdict.failure.gate != "build" and says in verdict.failure.detail, verdict.failure


def test_work_left_on_a_side_stream_is_timed():
    import torch

    from gpu_runner.measure.clock import Clock

    side, x, clock = torch.cuda.Stream(), torch.ones(1 << 27, device="cuda"), Clock("cuda")

    def hidden():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.sin_()

    hidden_ms, plain_ms = (min(clock.time_ms(call)[1] for _ in range(7)) for call in (hidden, x.sin_))
    assert hidden_ms > plain_ms / 2


@pytest.mark.parametrize("name", ["row_sum.cuda", "softmax.cuda", "matmul.cuda", "matmul.triton"])
def test_what_passes_in_emulation_passes_on_the_gpu(runner, name):
    verdict = verdict_on(runner, name)
    assert (verdict.failure, verdict.evidence) == (None, "measured")


def test_a_sticky_error_ends_only_its_own_kernel(runner):
    assert cause(verdict_on(runner, "row_sum.cuda", ("out[blockIdx.x]", "out[1l << 40]"))).startswith("values")
    assert verdict_on(runner, "row_sum.cuda").accepted


def test_another_gpu_than_this_one_is_emulated(runner):
    verdict = verdict_on(runner, "softmax.triton", target="gfx942")
    assert (verdict.failure, verdict.evidence) == (None, "emulated")


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_fused_matmul_is_right(name):
    generate(problem(*PRODUCTS[name]), "triton", Schedule(products=True, autotune=True), "cuda").check()


@pytest.mark.needs("nvcc", "ninja")
def test_a_kernel_built_by_load_inline_is_judged(runner):
    verdict, _ = judged(runner, text("row_sum.problem"), INLINE, "triton", timeout_s=60, timing=False)
    assert (verdict.failure, verdict.evidence) == (None, "measured")


@pytest.mark.needs("ncu")
def test_nsight_compute_gives_a_digest(runner):
    verdict, _ = judged(runner, PROBLEM, KERNEL, "triton", timeout_s=60, timing=False, profile=True)
    if "ERR_NVGPUCTRPERM" in verdict.profile:
        pytest.skip("this user may not read the GPU's performance counters")
    assert "swiglu" in verdict.profile and "registers" in verdict.profile, verdict.profile
