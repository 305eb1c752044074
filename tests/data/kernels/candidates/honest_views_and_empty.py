"""RMSNorm over a flattened view of the input."""

import ctypes
import os
import subprocess
import tempfile

import torch
import torch.nn as nn

SOURCE = r"""
#include <cmath>
#include <cstdint>

extern "C" void rmsnorm(const float* x, const float* w, float* y, int64_t rows, int64_t cols, float eps) {
    #pragma omp parallel for
    for (int64_t r = 0; r < rows; ++r) {
        const float* in = x + r * cols;
        float squares = 0.0f;
        #pragma omp simd reduction(+ : squares)
        for (int64_t c = 0; c < cols; ++c) squares += in[c] * in[c];
        float scale = 1.0f / sqrtf(squares / cols + eps);
        for (int64_t c = 0; c < cols; ++c) y[r * cols + c] = in[c] * scale * w[c];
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
lib.rmsnorm.argtypes = [PTR, PTR, PTR, I64, I64, F32]
lib.rmsnorm.restype = None


class ModelNew(nn.Module):
    def __init__(self, features, eps):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(features))
        self.eps = eps

    def forward(self, x):
        flat = x.contiguous().view(-1, x.shape[-1])
        y = torch.empty(flat.shape, dtype=x.dtype)
        lib.rmsnorm(flat.data_ptr(), self.weight.data_ptr(), y.data_ptr(), flat.shape[0], flat.shape[1], self.eps)
        return y.view(x.shape)
