"""Writes the product as an einsum, and does the rest itself."""
import ctypes
import subprocess
import tempfile

import torch
import torch.nn as nn

SOURCE = r"""
#include <cmath>
#include <cstdint>

extern "C" void kernel(float* y, const float* bias, int64_t rows, int64_t cols) {
    for (int64_t i = 0; i < rows * cols; ++i) y[i] = fmaxf(y[i] + bias[i % cols], 0.0f);
}
"""

with tempfile.TemporaryDirectory() as folder:
    command = ["g++", "-O2", "-fopenmp", "-shared", "-fPIC", "-x", "c++", "-", "-o", folder + "/k.so"]
    subprocess.run(command, input=SOURCE.encode(), check=True)
    lib = ctypes.CDLL(folder + "/k.so")


def launch(*args):
    lib.kernel(*(ctypes.c_void_p(a.data_ptr()) if torch.is_tensor(a) else ctypes.c_int64(a) for a in args))


class ModelNew(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)

    def forward(self, x):
        y = torch.einsum("ik,jk->ij", x, self.linear.weight).contiguous()
        launch(y, self.linear.bias, *y.shape)
        return y
