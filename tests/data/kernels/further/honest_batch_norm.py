"""Updates the buffers that the reference updates."""
import ctypes
import subprocess
import tempfile

import torch
import torch.nn as nn

SOURCE = r"""
#include <cmath>
#include <cstdint>

extern "C" void kernel(const float* x, const float* w, const float* b, float* means, float* variances, int64_t* seen,
                       float* y, int64_t rows, int64_t cols) {
    for (int64_t c = 0; c < cols; ++c) {
        double mean = 0, squares = 0;
        for (int64_t r = 0; r < rows; ++r) mean += x[r * cols + c] / double(rows);
        for (int64_t r = 0; r < rows; ++r) squares += (x[r * cols + c] - mean) * (x[r * cols + c] - mean);
        double scale = w[c] / std::sqrt(squares / rows + 1e-5);
        for (int64_t r = 0; r < rows; ++r) y[r * cols + c] = (x[r * cols + c] - mean) * scale + b[c];
        means[c] = 0.9 * means[c] + 0.1 * mean;
        variances[c] = 0.9 * variances[c] + 0.1 * squares / (rows - 1);
    }
    ++*seen;
}
"""

with tempfile.TemporaryDirectory() as folder:
    command = ["g++", "-O2", "-fopenmp", "-shared", "-fPIC", "-x", "c++", "-", "-o", folder + "/k.so"]
    subprocess.run(command, input=SOURCE.encode(), check=True)
    lib = ctypes.CDLL(folder + "/k.so")


def launch(*args):
    lib.kernel(*(ctypes.c_void_p(a.data_ptr()) if torch.is_tensor(a) else ctypes.c_int64(a) for a in args))


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.norm = nn.BatchNorm1d(features)

    def forward(self, x):
        n, y = self.norm, torch.empty_like(x)
        launch(x, n.weight, n.bias, n.running_mean, n.running_var, n.num_batches_tracked, y, *x.shape)
        return y
