import os
import subprocess
import tempfile

import mindspore as ms
from mindspore import nn, ops

SOURCE = r"""
#include <cmath>
#include <cstdint>
extern "C" int norm(int count, void** data, int* ranks, int64_t** shapes, const char** dtypes, void*, void*) {
    const float *x = (float*)data[0], *weight = (float*)data[1];
    float* out = (float*)data[2];
    const long rows = shapes[0][0], width = shapes[0][1];
    for (long i = 0; i < rows; ++i, x += width, out += width) {
        float total = 0;
        #pragma omp simd reduction(+ : total)
        for (long j = 0; j < width; ++j) total += x[j] * x[j];
        const float scale = 1 / std::sqrt(total / width + 1e-6f);
        for (long j = 0; j < width; ++j) out[j] = x[j] * scale * weight[j];
    }
    return 0;
}
"""
LIBRARY = os.path.join(tempfile.mkdtemp(), "norm.so")
command = ["c++", "-O3", "-fopenmp-simd", "-shared", "-fPIC", "-x", "c++", "-", "-o", LIBRARY]
subprocess.run(command, input=SOURCE.encode(), check=True)


class ModelNew(nn.Cell):
    def __init__(self, width):
        super().__init__()
        self.weight = ms.Parameter(ops.ones(width, ms.float32))
        self.norm = ops.Custom(f"{LIBRARY}:norm", lambda x, _: x, lambda x, _: x, "aot")

    def construct(self, x):
        return self.norm(x, self.weight)
