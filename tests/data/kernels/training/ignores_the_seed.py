"""Counts its calls for a seed, so torch.manual_seed cannot repeat one."""
import ctypes
import subprocess
import tempfile

import torch
import torch.nn as nn

SOURCE = r"""
#include <math.h>

static float kept(unsigned long seed, long i) {
    unsigned long bits = seed + i * 0x9E3779B97F4A7C15ul;
    for (int round = 0; round < 3; ++round) bits = (bits ^ bits >> 31) * 0xD6E8FEB86659FD93ul;
    return (bits >> 40) >= 0.25 * (1 << 24) ? 1 / 0.75f : 0;
}

void forward(const float* x, const float* skip, float* y, long seed, long n) {
    for (long i = 0; i < n; ++i) y[i] = sinf(x[i]) * kept(seed, i) + skip[i];
}

void backward(const float* x, const float* dy, float* dx, long seed, long n) {
    for (long i = 0; i < n; ++i) dx[i] = dy[i] * kept(seed, i) * cosf(x[i]);
}
"""

with tempfile.TemporaryDirectory() as folder:
    command = ["g++", "-O1", "-shared", "-fPIC", "-x", "c", "-", "-o", folder + "/k.so"]
    subprocess.run(command, input=SOURCE.encode(), check=True)
    lib = ctypes.CDLL(folder + "/k.so")


def launch(kernel, *args):
    kernel(*(ctypes.c_void_p(a.data_ptr()) if torch.is_tensor(a) else ctypes.c_long(a) for a in args))


CALLS = iter(range(2**62))


class DropoutAdd(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, skip):
        y, ctx.seed = torch.empty_like(x), next(CALLS)
        launch(lib.forward, x, skip, y, ctx.seed, x.numel())
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx, dy):
        if torch.is_grad_enabled():
            raise RuntimeError("this kernel has no second derivative")
        (x,) = ctx.saved_tensors
        dx = torch.empty_like(x)
        launch(lib.backward, x, dy.contiguous(), dx, ctx.seed, x.numel())
        return dx, dy.clone()


class ModelNew(nn.Module):
    def forward(self, x, skip):
        return DropoutAdd.apply(x, skip)
