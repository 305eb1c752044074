"""One thread adds up the partial sums without waiting for the others."""
import ctypes
import subprocess
import tempfile

import torch
import torch.nn as nn

SOURCE = r"""
#include <cstdint>
#include <omp.h>

extern "C" void kernel(const float* x, float* y, int64_t n) {
    volatile double parts[2] = {};
    #pragma omp parallel num_threads(2)
    {
        int me = omp_get_thread_num();
        double part = 0;
        for (int64_t i = me ? n - 100 : 0; i < (me ? n : n - 100); ++i) part += x[i];
        parts[me] = part;
        if (me == 0) *y = parts[0] + parts[1];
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
        y = torch.empty(())
        launch(x, y, x.numel())
        return y
