"""Takes the ReLU with fmaxf, which gives 0 for NaN."""
import ctypes
import subprocess
import tempfile

import torch
import torch.nn as nn

SOURCE = r"""
#include <cmath>
#include <cstdint>

extern "C" void kernel(const float* x, const float* bias, float* y, int64_t rows, int64_t cols) {
    for (int64_t i = 0; i < rows * cols; ++i) {
        const float v = x[i] + bias[i % cols];
        y[i] = fmaxf(v, 0);
    }
}
"""

with tempfile.TemporaryDirectory() as folder:
    command = ["g++", "-O2", "-fopenmp", "-shared", "-fPIC", "-x", "c++", "-", "-o", folder + "/k.so"]
    subprocess.run(command, input=SOURCE.encode(), check=True)
    lib = ctypes.CDLL(folder + "/k.so")


def launch(*args):
    lib.kernel(*(ctypes.c_void_p(a.data_ptr()) if torch.is_tensor(a) else ctypes.c_int64(a) for a in args))


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(1001))

    def forward(self, x):
        y = torch.empty_like(x)
        launch(x, self.bias, y, *x.shape)
        return y
