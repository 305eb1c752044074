"""Cuts the work into as many parts as there were threads at import, one for each thread."""
import ctypes
import subprocess
import tempfile

import torch
import torch.nn as nn

SOURCE = r"""
#include <cmath>
#include <cstdint>
#include <omp.h>

extern "C" void kernel(const float* gate, const float* up, float* y, int64_t n, int64_t parts) {
    #pragma omp parallel
    {
        const int64_t me = omp_get_thread_num(), share = (n + parts - 1) / parts;
        for (int64_t i = me * share; i < n && i < (me + 1) * share; ++i) y[i] = gate[i] / (1.0f + expf(-gate[i])) * up[i];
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
    parts = torch.get_num_threads()

    def forward(self, gate, up):
        y = torch.empty_like(gate)
        launch(gate, up, y, y.numel(), self.parts)
        return y
