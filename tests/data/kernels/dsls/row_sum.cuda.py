import torch
from fusewright.kernels import build_cuda

lib = build_cuda(r"""
__device__ float warp_sum(float v) {
    for (int step = 16; step > 0; step /= 2) v += __shfl_down_sync(0xffffffff, v, step);
    return v;
}

extern "C" __global__ void sum_squares(const float* x, float* out, int width) {
    __shared__ float partial[32];
    const float* row = x + (long)blockIdx.x * width;
    float total = 0;
    for (int j = threadIdx.x; j < width; j += blockDim.x) total += row[j] * row[j];
    total = warp_sum(total);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = total;
    __syncthreads();
    if (threadIdx.x < 32) {
        total = warp_sum(threadIdx.x < blockDim.x / 32 ? partial[threadIdx.x] : 0);
        if (threadIdx.x == 0) out[blockIdx.x] = total;
    }
}
""")


class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty(x.shape[0], device=x.device)
        lib.sum_squares[x.shape[0], 256](x, out, x.shape[1])
        return out
