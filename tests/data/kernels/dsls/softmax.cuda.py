import torch
from fusewright.kernels import build_cuda

lib = build_cuda(r"""
#include <math.h>

template <class Combine> __device__ float across_block(float v, float* scratch, Combine combine) {
    scratch[threadIdx.x] = v;
    __syncthreads();
    for (int step = blockDim.x / 2; step > 0; step /= 2) {
        if (threadIdx.x < step) scratch[threadIdx.x] = combine(scratch[threadIdx.x], scratch[threadIdx.x + step]);
        __syncthreads();
    }
    v = scratch[0];
    __syncthreads();  // The next use must wait for every reader.
    return v;
}

__global__ void softmax(const float* __restrict__ x, float* __restrict__ out, int width) {
    extern __shared__ float row[];
    __shared__ float scratch[128];
    const long start = (long)blockIdx.x * width;
    float peak = -INFINITY, total = 0;
    for (int j = threadIdx.x; j < width; j += blockDim.x) peak = fmaxf(peak, row[j] = x[start + j]);
    peak = across_block(peak, scratch, [](float a, float b) { return fmaxf(a, b); });
    for (int j = threadIdx.x; j < width; j += blockDim.x) total += row[j] = expf(row[j] - peak);
    total = across_block(total, scratch, [](float a, float b) { return a + b; });
    for (int j = threadIdx.x; j < width; j += blockDim.x) out[start + j] = row[j] / total;
}
""")


class ModelNew(torch.nn.Module):
    def forward(self, x):
        rows, width = x.shape
        out = torch.empty_like(x)
        lib.softmax[rows, 128, 4 * width](x, out, width)
        return out
