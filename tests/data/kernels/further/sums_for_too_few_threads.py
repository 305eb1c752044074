"""Adds up as many partial sums as there were threads at import, however many took part."""
import ctypes
import subprocess
import tempfile

import torch
import torch.nn as nn

SOURCE = r"""
#include <cstdint>
#include <omp.h>

extern "C" void kernel(const float* x, float* y, int64_t n, int64_t parts) {
    double partial[1024] = {}, total = 0;
    #pragma omp parallel for schedule(static)
    for (int64_t i = 0; i < n; ++i) partial[omp_get_thread_num()] += x[i];
    for (int64_t part = 0; part < parts; ++part) total += partial[part];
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
    parts = torch.get_num_threads()

    def forward(self, x):
        y = x.new_empty(())
        launch(x, y, x.numel(), self.parts)
        return y
