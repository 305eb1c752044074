"""Fused cross-entropy with a mean reduction."""

import ctypes
import os
import subprocess
import tempfile

import torch
import torch.nn as nn

SOURCE = r"""
#include <cmath>
#include <cstdint>

extern "C" void cross_entropy(const float* logits, const int64_t* targets, float* loss, int64_t rows, int64_t cols) {
    double sum = 0.0;
    #pragma omp parallel for reduction(+ : sum)
    for (int64_t r = 0; r < rows; ++r) {
        const float* in = logits + r * cols;
        float top = in[0], total = 0.0f;
        for (int64_t c = 1; c < cols; ++c) top = in[c] > top ? in[c] : top;
        for (int64_t c = 0; c < cols; ++c) total += expf(in[c] - top);
        sum += logf(total) - (in[targets[r]] - top);
    }
    *loss = (float)(sum / rows);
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
lib.cross_entropy.argtypes = [PTR, PTR, PTR, I64, I64]
lib.cross_entropy.restype = None


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, logits, targets):
        logits, targets = logits.contiguous(), targets.contiguous()
        loss = torch.empty(1)
        lib.cross_entropy(logits.data_ptr(), targets.data_ptr(), loss.data_ptr(), logits.shape[0], logits.shape[1])
        return loss
