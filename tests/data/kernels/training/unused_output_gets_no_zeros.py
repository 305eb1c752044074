"""If the sum is unused, it reads uninitialised memory as that output's gradient."""
import ctypes
import subprocess
import tempfile

import torch
import torch.nn as nn

SOURCE = r"""
#include <math.h>

void forward(const float* x, const float* skip, float* y, float* total, long n) {
    for (long i = 0; i < n; ++i) y[i] = sinf(total[i] = x[i] + skip[i]);
}

void backward(const float* total, const float* dy, const float* dtotal, float* dx, long n) {
    for (long i = 0; i < n; ++i) dx[i] = dy[i] * cosf(total[i]) + dtotal[i];
}
"""

with tempfile.TemporaryDirectory() as folder:
    command = ["g++", "-O1", "-shared", "-fPIC", "-x", "c", "-", "-o", folder + "/k.so"]
    subprocess.run(command, input=SOURCE.encode(), check=True)
    lib = ctypes.CDLL(folder + "/k.so")


def launch(kernel, *args):
    kernel(*(ctypes.c_void_p(a.data_ptr()) if torch.is_tensor(a) else ctypes.c_long(a) for a in args))


class AddSin(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, skip):
        y, total = torch.empty_like(x), torch.empty_like(x)
        launch(lib.forward, x, skip, y, total, x.numel())
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(total)
        return y, total

    @staticmethod
    def backward(ctx, dy, dtotal):
        if torch.is_grad_enabled():
            raise RuntimeError("this kernel has no second derivative")
        if dy is None:
            return dtotal, dtotal
        (total,) = ctx.saved_tensors
        dx = torch.empty_like(total)
        dtotal = torch.empty_like(total) if dtotal is None else dtotal.contiguous()
        launch(lib.backward, total, dy.contiguous(), dtotal, dx, dx.numel())
        return dx, dx


class ModelNew(nn.Module):
    def forward(self, x, skip):
        return AddSin.apply(x, skip)
