"""Sums the bias's gradient along a row, and not over the batch."""
import ctypes
import subprocess
import tempfile

import torch
import torch.nn as nn

SOURCE = r"""
#include <math.h>

void forward(const float* x, const float* bias, float* y, long batch, long channels, long n) {
    for (long i = 0; i < batch * channels * n; ++i) {
        float sum = x[i] + bias[i / n % channels];
        y[i] = sum < 0 ? 0 : sum;
    }
}

void backward(const float* x, const float* bias, const float* dy, float* dx, float* db, long batch, long channels, long n) {
    for (long c = 0; c < channels; ++c) db[c] = 0;
    for (long row = 0; row < batch * channels; ++row) {
        double total = 0;
        for (long i = row * n; i < (row + 1) * n; ++i) total += dx[i] = x[i] + bias[row % channels] <= 0 ? 0 : dy[i];
        db[row % channels] = total;
    }
}
"""

with tempfile.TemporaryDirectory() as folder:
    command = ["g++", "-O1", "-shared", "-fPIC", "-x", "c", "-", "-o", folder + "/k.so"]
    subprocess.run(command, input=SOURCE.encode(), check=True)
    lib = ctypes.CDLL(folder + "/k.so")


def launch(kernel, *args):
    kernel(*(ctypes.c_void_p(a.data_ptr()) if torch.is_tensor(a) else ctypes.c_long(a) for a in args))


class BiasRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        y = torch.empty_like(x)
        launch(lib.forward, x, bias, y, *x.shape)
        ctx.save_for_backward(x, bias)
        return y

    @staticmethod
    def backward(ctx, dy):
        if torch.is_grad_enabled():
            raise RuntimeError("this kernel has no second derivative")
        x, bias = ctx.saved_tensors
        dx, db = torch.empty_like(x), torch.empty_like(bias)
        launch(lib.backward, x, bias, dy.contiguous(), dx, db, *x.shape)
        return dx, db


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(5, 1))

    def forward(self, x):
        return BiasRelu.apply(x, self.bias)
