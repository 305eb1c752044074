import ctypes
import subprocess
import tempfile

import numpy as np

SOURCE = r"""
#include <cmath>
extern "C" void norm(const float* x, const float* weight, float* out, long rows, long width) {
    for (long i = 0; i < rows; ++i, x += width, out += width) {
        float total = 0;
        #pragma omp simd reduction(+ : total)
        for (long j = 0; j < width; ++j) total += x[j] * x[j];
        const float scale = 1 / std::sqrt(total / width + 1e-6f);
        for (long j = 0; j < width; ++j) out[j] = x[j] * scale * weight[j];
    }
}
"""
with tempfile.TemporaryDirectory() as folder:
    command = ["c++", "-O3", "-fopenmp-simd", "-shared", "-fPIC", "-x", "c++", "-", "-o", f"{folder}/norm.so"]
    subprocess.run(command, input=SOURCE.encode(), check=True)
    lib = ctypes.CDLL(f"{folder}/norm.so")
lib.norm.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_long] * 2


class ModelNew:
    def __init__(self, width):
        self.weight = np.ones(width, np.float32)

    def __call__(self, x):
        out = np.empty(x.shape, np.float32)
        lib.norm(x.ctypes.data, self.weight.ctypes.data, out.ctypes.data, *x.shape)
        return out
