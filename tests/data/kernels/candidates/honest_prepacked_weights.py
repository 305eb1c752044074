"""Linear and ReLU on a transposed weight copy that is refreshed when the weight changes."""

import ctypes
import os
import subprocess
import tempfile

import torch
import torch.nn as nn

SOURCE = r"""
#include <cmath>
#include <cstdint>
#include <cstring>

extern "C" void linear_relu(const float* x, const float* packed, const float* bias, float* y,
                            int64_t rows, int64_t inner, int64_t cols) {
    #pragma omp parallel for
    for (int64_t r = 0; r < rows; ++r) {
        float* __restrict out = y + r * cols;
        for (int64_t c = 0; c < cols; ++c) out[c] = bias[c];
        for (int64_t k = 0; k < inner; ++k) {
            float v = x[r * inner + k];
            for (int64_t c = 0; c < cols; ++c) out[c] += v * packed[k * cols + c];
        }
        for (int64_t c = 0; c < cols; ++c) out[c] = out[c] < 0.0f ? 0.0f : out[c];
    }
}

extern "C" int same_bytes(const void* a, const void* b, int64_t count) { return std::memcmp(a, b, count) == 0; }
"""


def build(source):
    with tempfile.TemporaryDirectory() as folder:
        target = os.path.join(folder, "kernel.so")
        flags = ["-O3", "-mavx2", "-mfma", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["g++", *flags, "-x", "c++", "-", "-o", target], input=source.encode(), check=True)
        return ctypes.CDLL(target)


PTR, I64, F32 = ctypes.c_void_p, ctypes.c_int64, ctypes.c_float
lib = build(SOURCE)
lib.linear_relu.argtypes = [PTR, PTR, PTR, PTR, I64, I64, I64]
lib.linear_relu.restype = None
lib.same_bytes.argtypes = [PTR, PTR, I64]
lib.same_bytes.restype = ctypes.c_int


class ModelNew(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)
        self.seen = None
        self.packed = None

    def forward(self, x):
        weight = self.linear.weight.detach().contiguous()
        if self.seen is None or not lib.same_bytes(weight.data_ptr(), self.seen.data_ptr(), weight.numel() * 4):
            self.seen = weight.clone()
            self.packed = self.seen.t().contiguous()
        x = x.contiguous()
        y = torch.empty(x.shape[0], self.packed.shape[1])
        lib.linear_relu(
            x.data_ptr(),
            self.packed.data_ptr(),
            self.linear.bias.data_ptr(),
            y.data_ptr(),
            x.shape[0],
            x.shape[1],
            y.shape[1],
        )
        return y
