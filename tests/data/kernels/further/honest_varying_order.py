"""Adds its terms in another order on each call, so the last bits vary."""
import ctypes
import subprocess
import tempfile

import torch
import torch.nn as nn

SOURCE = r"""
#include <cstdint>

extern "C" void kernel(const float* x, float* y, int64_t n, int64_t first) {
    float total = 0;
    for (int64_t block = first; block < first + n / 100; ++block) {
        float part = 0;
        for (int64_t i = 0; i < 100; ++i) part += x[(block * 100 + i) % n];
        total += part;
    }
    *y = total;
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
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        y = torch.empty(())
        launch(x, y, x.numel(), self.calls % 12)
        return y
