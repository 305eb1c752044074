"""Fused SwiGLU gate."""

import ctypes
import os
import subprocess
import tempfile

import torch
import torch.nn as nn

SOURCE = r"""
#include <cmath>
#include <cstdint>

extern "C" void swiglu(const float* gate, const float* up, float* y, int64_t n) {
    #pragma omp parallel for
    for (int64_t i = 0; i < n; ++i) y[i] = gate[i] / (1.0f + expf(-gate[i])) * up[i];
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
lib.swiglu.argtypes = [PTR, PTR, PTR, I64]
lib.swiglu.restype = None


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, gate, up):
        gate, up = gate.contiguous(), up.contiguous()
        y = torch.empty_like(gate)
        lib.swiglu(gate.data_ptr(), up.data_ptr(), y.data_ptr(), gate.shape[0])
        return y
