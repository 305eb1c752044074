"""Triton RMSNorm with one program per row."""

import torch
import torch.nn as nn
import triton
import triton.language as tl


@triton.jit
def rmsnorm_kernel(x_ptr, w_ptr, y_ptr, width, BLOCK: tl.constexpr):
    lane = tl.arange(0, BLOCK)
    live = lane < width
    start = tl.program_id(0) * width
    v = tl.load(x_ptr + start + lane, mask=live, other=0.0)
    w = tl.load(w_ptr + lane, mask=live, other=0.0)
    tl.store(y_ptr + start + lane, v / tl.sqrt(tl.sum(v * v, axis=0) / width) * w, mask=live)


class ModelNew(nn.Module):
    def __init__(self, features, eps):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(features))
        self.eps = eps

    def forward(self, x):
        x = x.contiguous()
        y = torch.empty_like(x)
        rmsnorm_kernel[(x.shape[0],)](x, self.weight, y, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
        return y
