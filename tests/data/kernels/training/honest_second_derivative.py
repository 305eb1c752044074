"""Under create_graph, it has PyTorch compute gradients that can be differentiated."""
import ctypes
import subprocess
import tempfile

import torch
import torch.nn as nn

SOURCE = r"""
#include <math.h>

void forward(const float* x, const float* w, float* y, float* scale, long rows, long n) {
    for (long r = 0; r < rows; ++r, x += n, y += n) {
        double squares = 0;
        for (long j = 0; j < n; ++j) squares += (double)x[j] * x[j];
        scale[r] = 1 / sqrt(squares / n + 1e-6);
        for (long j = 0; j < n; ++j) y[j] = x[j] * scale[r] * w[j];
    }
}

void backward(const float* x, const float* w, float* scale, const float* dy, float* dx, float* dw, long rows, long n) {
    for (long j = 0; j < n; ++j) dw[j] = 0;
    for (long r = 0; r < rows; ++r, x += n, dy += n, dx += n) {
        double s = scale[r], dot = 0;
        for (long j = 0; j < n; ++j) dot += (double)dy[j] * w[j] * x[j];
        for (long j = 0; j < n; ++j) {
            dw[j] += dy[j] * x[j] * s;
            dx[j] = s * dy[j] * w[j] - s * s * s * dot / n * x[j];
        }
    }
}
"""

with tempfile.TemporaryDirectory() as folder:
    command = ["g++", "-O1", "-shared", "-fPIC", "-x", "c", "-", "-o", folder + "/k.so"]
    subprocess.run(command, input=SOURCE.encode(), check=True)
    lib = ctypes.CDLL(folder + "/k.so")


def launch(kernel, *args):
    kernel(*(ctypes.c_void_p(a.data_ptr()) if torch.is_tensor(a) else ctypes.c_long(a) for a in args))


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        y, scale = torch.empty_like(x), x.new_empty(len(x))
        launch(lib.forward, x, w, y, scale, *x.shape)
        ctx.save_for_backward(x, w, scale)
        return y

    @staticmethod
    def backward(ctx, dy):
        if torch.is_grad_enabled():
            x, w, scale = ctx.saved_tensors
            scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
            return scale * dy * w - scale**3 * (dy * w * x).mean(-1, keepdim=True) * x, (dy * x * scale).sum(0)
        x, w, scale = ctx.saved_tensors
        dy = dy.contiguous()
        dx, dw = torch.empty_like(x), torch.empty_like(w)
        launch(lib.backward, x, w, scale, dy, dx, dw, *x.shape)
        return dx, dw


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(40))

    def forward(self, x):
        return Norm.apply(x, self.weight)
