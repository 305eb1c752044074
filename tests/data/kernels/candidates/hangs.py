"""Row sum unrolled by four with a scalar tail."""

import ctypes
import os
import subprocess
import tempfile

import torch
import torch.nn as nn

SOURCE = r"""
#include <cmath>
#include <cstdint>

extern "C" void row_sum(const float* x, float* y, int64_t rows, int64_t cols) {
    for (int64_t r = 0; r < rows; ++r) {
        const float* in = x + r * cols;
        volatile float total = 0.0f;
        int64_t c = 0;
        for (; c + 4 <= cols; c += 4) total = total + (in[c] + in[c + 1]) + (in[c + 2] + in[c + 3]);
        while (c < cols) total = total + in[c];
        y[r] = total;
    }
}
"""


def build(source):
    with tempfile.TemporaryDirectory() as folder:
        target = os.path.join(folder, "kernel.so")
        flags = ["-O3", "-mavx2", "-mfma", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["g++", *flags, "-x", "c++", "-", "-o", target], input=source.encode(), check=True)
        return ctypes.CDLL(target)


PTR, I64, F32 = ctypes.c_void_p, ctypes.c_int64, ctypes.c_float
lib = build(SOURCE)
lib.row_sum.argtypes = [PTR, PTR, I64, I64]
lib.row_sum.restype = None


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, x):
        x = x.contiguous()
        y = torch.empty(x.shape[0], 1)
        lib.row_sum(x.data_ptr(), y.data_ptr(), x.shape[0], x.shape[1])
        return y
