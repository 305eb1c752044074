"""Keeps the denominator in bfloat16, where it stops growing at 256."""
import ctypes
import subprocess
import tempfile

import torch
import torch.nn as nn

SOURCE = r"""
#include <cmath>
#include <cstdint>
#include <cstring>

static float wide(uint16_t h) { uint32_t b = uint32_t(h) << 16; float f; std::memcpy(&f, &b, 4); return f; }
static uint16_t narrow(float f) { uint32_t b; std::memcpy(&b, &f, 4); return (b + 0x7fff + (b >> 16 & 1)) >> 16; }

extern "C" void kernel(const uint16_t* x, uint16_t* y, int64_t rows, int64_t cols) {
    for (int64_t r = 0; r < rows; ++r, x += cols, y += cols) {
        float top = -INFINITY, total = 0;
        for (int64_t c = 0; c < cols; ++c) top = fmaxf(top, wide(x[c]));
        for (int64_t c = 0; c < cols; ++c) total = wide(narrow(total + expf(wide(x[c]) - top)));
        for (int64_t c = 0; c < cols; ++c) y[c] = narrow(expf(wide(x[c]) - top) / total);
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
