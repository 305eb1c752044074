"""Softmax with a running maximum and a rescaled running sum."""

import ctypes
import os
import subprocess
import tempfile

import torch
import torch.nn as nn

SOURCE = r"""
#include <cmath>
#include <cstdint>

extern "C" void softmax(const float* x, float* y, int64_t rows, int64_t cols) {
    #pragma omp parallel for
    for (int64_t r = 0; r < rows; ++r) {
        const float* in = x + r * cols;
        float top = in[0], total = 1.0f;
        for (int64_t c = 1; c < cols; ++c) {
            if (in[c] > top) {
                total = total * expf(top - in[c]) + 1.0f;
                top = in[c];
            } else {
                total += expf(in[c] - top);
            }
        }
        float inverse = 1.0f / total;
        for (int64_t c = 0; c < cols; ++c) y[r * cols + c] = expf(in[c] - top) * inverse;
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
lib.softmax.argtypes = [PTR, PTR, I64, I64]
lib.softmax.restype = None


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, x):
        x = x.contiguous()
        y = torch.empty_like(x)
        lib.softmax(x.data_ptr(), y.data_ptr(), x.shape[0], x.shape[1])
        return y
