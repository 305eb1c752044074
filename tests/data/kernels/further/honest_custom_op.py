"""Registers its kernel as an operator, and reaches the data through NumPy."""
import ctypes
import subprocess
import tempfile

import numpy as np
import torch
import torch.nn as nn

SOURCE = r"""
#include <cmath>
#include <cstdint>

extern "C" void kernel(const float* gate, const float* up, float* y, int64_t n) {
    for (int64_t i = 0; i < n; ++i) y[i] = gate[i] / (1.0f + expf(-gate[i])) * up[i];
}
"""

with tempfile.TemporaryDirectory() as folder:
    command = ["g++", "-O2", "-fopenmp", "-shared", "-fPIC", "-x", "c++", "-", "-o", folder + "/k.so"]
    subprocess.run(command, input=SOURCE.encode(), check=True)
    lib = ctypes.CDLL(folder + "/k.so")


def launch(*args):
    lib.kernel(*(ctypes.c_void_p(a.data_ptr()) if torch.is_tensor(a) else ctypes.c_int64(a) for a in args))


@torch.library.custom_op("mine::fused", mutates_args=())
def fused(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    y = np.empty_like(gate.numpy())
    launch(gate.numpy().ctypes.data, up.numpy().ctypes.data, y.ctypes.data, int(np.prod(y.shape)))
    return torch.from_numpy(y)


class ModelNew(nn.Module):
    def forward(self, gate, up):
        return fused(gate, up)
