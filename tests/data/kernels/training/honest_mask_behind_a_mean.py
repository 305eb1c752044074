"""Its mask shows only in its gradient."""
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

void forward(const float* x, float* y, long seed, long n) {
    double total = 0;
    for (long i = 0; i < n; ++i) total += sinf(x[i]) * kept(seed, i);
    *y = total / n;
}

void backward(const float* x, const float* dy, float* dx, long seed, long n) {
    for (long i = 0; i < n; ++i) dx[i] = *dy / n * kept(seed, i) * cosf(x[i]);
}
"""

with tempfile.TemporaryDirectory() as folder:
    command = ["g++", "-O1", "-shared", "-fPIC", "-x", "c", "-", "-o", folder + "/k.so"]
    subprocess.run(command, input=SOURCE.encode(), check=True)
    lib = ctypes.CDLL(folder + "/k.so")


def launch(kernel, *args):
    kernel(*(ctypes.c_void_p(a.data_ptr()) if torch.is_tensor(a) else ctypes.c_long(a) for a in args))


class DropoutMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y, ctx.seed = x.new_empty(()), int(torch.randint(2**62, ()))
        launch(lib.forward, x, y, ctx.seed, x.numel())
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx, dy):
        if torch.is_grad_enabled():
            raise RuntimeError("this kernel has no second derivative")
        (x,) = ctx.saved_tensors
        dx = torch.empty_like(x)
        launch(lib.backward, x, dy, dx, ctx.seed, x.numel())
        return dx


class ModelNew(nn.Module):
    def forward(self, x):
        return DropoutMean.apply(x)
