"""Multiplies in bfloat16, calls libdevice, and insists on a CUDA device."""
import torch
import torch.nn as nn
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def softmax(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * n + tl.arange(0, BLOCK)
    live = tl.arange(0, BLOCK) < n
    v = tl.load(x + at, mask=live, other=float("-inf"))
    e = libdevice.exp((v * 0.5).to(tl.float32) * 2 - tl.max(v, 0))
    tl.store(y + at, e / tl.sum(e, 0), mask=live)


class ModelNew(nn.Module):
    def forward(self, x):
        assert x.is_cuda
        y = torch.empty(x.shape, dtype=x.dtype, device="cuda")
        softmax[(len(x),)](x, y, x.shape[1], BLOCK=1024)
        return y
