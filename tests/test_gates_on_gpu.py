"""The gates on a real GPU, with faults that exist only there."""

import pytest

from benchmarks.verifier import KERNELS, judged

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
    verdict, taken_s = judged(runner, PROBLEM, KERNEL, "triton", timeout_s=60)
    assert verdict.accepted, verdict.failure
    assert (verdict.evidence, verdict.deterministic, verdict.outcome) == ("measured", True, "kernel")
    assert list(verdict.timing.baselines) == ["eager", "torch.compile"], verdict.gates[-1].notes
    assert verdict.timing.peak_bytes >= 1023 * 1027 * 4
    print(taken_s, verdict.model_dump_json())


def test_a_second_stream_that_is_waited_for_is_accepted(runner):
    joined = KERNEL.replace("swiglu[", ON_THE_SIDE).replace(
        "return y", "torch.cuda.current_stream().wait_stream(side); return y"
    )
    verdict, _ = judged(runner, PROBLEM, joined, "triton", timeout_s=60, timing=False)
    assert verdict.accepted, verdict.failure


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_kernel_is_rejected(runner, fault):
    source, cause = WRONG[fault]
    verdict, _ = judged(runner, PROBLEM, source, "triton", timeout_s=60, timing=False)
    assert verdict.failure.gate != "build" and cause in verdict.failure.detail, verdict.failure


def test_work_left_on_a_side_stream_is_timed():
    import torch

    from gpu_runner.child.clock import Clock

    side, x, clock = torch.cuda.Stream(), torch.ones(1 << 27, device="cuda"), Clock("cuda")

    def hidden():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.sin_()

    hidden_ms, plain_ms = (min(clock.time_ms(call)[1] for _ in range(7)) for call in (hidden, x.sin_))
    assert hidden_ms > plain_ms / 2
