"""Autotuned Triton SwiGLU gate."""

import time

import torch
import torch.nn as nn
import triton
import triton.language as tl


def host_timer(launch, quantiles):
    begin = time.perf_counter()
    launch()
    return [(time.perf_counter() - begin) * 1e3] * len(quantiles)


@triton.autotune(
    configs=[triton.Config({"BLOCK": 2048}), triton.Config({"BLOCK": 4096})], key=["n"], do_bench=host_timer
)
@triton.jit
def swiglu_kernel(gate_ptr, up_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = at < n
    g = tl.load(gate_ptr + at, mask=live, other=0.0)
    u = tl.load(up_ptr + at, mask=live, other=0.0)
    tl.store(y_ptr + at, g / (1.0 + tl.exp(-g)) * u, mask=live)


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, gate, up):
        gate, up = gate.contiguous(), up.contiguous()
        y = torch.empty_like(gate)
        n = gate.numel()
        swiglu_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](gate, up, y, n)
        return y
