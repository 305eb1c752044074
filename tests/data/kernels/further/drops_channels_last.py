"""Returns a contiguous image for a channels-last one."""
import ctypes
import subprocess
import tempfile

import torch
import torch.nn as nn

SOURCE = r"""
#include <cstdint>

extern "C" void kernel(const float* x, const float* first, const float* second, float* y, int64_t n) {
    for (int64_t i = 0; i < n; ++i) y[i] = x[i] * first[i % 8] + second[i % 8];
}
"""

with tempfile.TemporaryDirectory() as folder:
    command = ["g++", "-O2", "-shared", "-fPIC", "-x", "c++", "-", "-o", folder + "/k.so"]
    subprocess.run(command, input=SOURCE.encode(), check=True)
    lib = ctypes.CDLL(folder + "/k.so")


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = self.second = nn.Parameter(torch.rand(8, 1, 1))

    def forward(self, x):
        y = torch.empty_like(x)
        lib.kernel(*(ctypes.c_void_p(t.data_ptr()) for t in (x, self.first, self.second, y)), ctypes.c_int64(y.numel()))
        return y.contiguous(), x[:, 0]
