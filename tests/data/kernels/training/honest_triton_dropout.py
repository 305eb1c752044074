"""Draws its mask with Triton's Philox generator, from one seed of torch's."""
import torch
import torch.nn as nn
import triton
import triton.language as tl


@triton.jit
def kernel(x, other, out, seed, n, IS_FORWARD: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    scale = tl.where(tl.rand(seed, i) > 0.25, 1 / 0.75, 0.0)
    a, b = tl.load(x + i, i < n), tl.load(other + i, i < n)
    if IS_FORWARD:
        tl.store(out + i, tl.sin(a) * scale + b, i < n)
    else:
        tl.store(out + i, tl.cos(a) * scale * b, i < n)


def launch(x, other, seed, is_forward):
    out = torch.empty_like(x)
    kernel[(triton.cdiv(x.numel(), 1024),)](x, other, out, seed, x.numel(), is_forward, 1024)
    return out


class DropoutAdd(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, skip):
        ctx.seed = int(torch.randint(2**31, ()))
        ctx.save_for_backward(x)
        return launch(x, skip, ctx.seed, True)

    @staticmethod
    def backward(ctx, dy):
        return launch(*ctx.saved_tensors, dy.contiguous(), ctx.seed, False), dy


class ModelNew(nn.Module):
    def forward(self, x, skip):
        return DropoutAdd.apply(x, skip)
