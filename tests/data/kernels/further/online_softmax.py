"""A running maximum and sum, which give NaN for a row that starts with two masked elements."""
import ctypes
import subprocess
import tempfile

import torch
import torch.nn as nn

SOURCE = r"""
#include <cmath>
#include <cstdint>

extern "C" void kernel(const float* x, float* y, int64_t rows, int64_t cols) {
    for (int64_t r = 0; r < rows; ++r, x += cols, y += cols) {
        float top = x[0];
        double total = 1;
        for (int64_t c = 1; c < cols; ++c) {
            const float next = fmaxf(top, x[c]);
            total = total * expf(top - next) + expf(x[c] - next);
            top = next;
        }
        for (int64_t c = 0; c < cols; ++c) y[c] = expf(x[c] - top) / total;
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
    def forward(self, x):
        y = torch.empty_like(x)
        launch(x, y, *x.shape)
        return y
