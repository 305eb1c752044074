"""Library GEMM followed by a fused bias and ReLU epilogue."""

import ctypes
import os
import subprocess
import tempfile

import torch
import torch.nn as nn

SOURCE = r"""
#include <cmath>
#include <cstdint>

extern "C" void bias_relu(float* y, const float* bias, int64_t rows, int64_t cols) {
    #pragma omp parallel for
    for (int64_t r = 0; r < rows; ++r) {
        for (int64_t c = 0; c < cols; ++c) {
            float v = y[r * cols + c] + bias[c];
            y[r * cols + c] = v < 0.0f ? 0.0f : v;
        }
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
lib.bias_relu.argtypes = [PTR, PTR, I64, I64]
lib.bias_relu.restype = None


class ModelNew(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)

    def forward(self, x):
        y = torch.mm(x, self.linear.weight.t())
        lib.bias_relu(y.data_ptr(), self.linear.bias.data_ptr(), y.shape[0], y.shape[1])
        return y
