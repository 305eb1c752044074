import torch
from fusewright.kernels import build_cuda

lib = build_cuda(r"""
#define TILE 16

extern "C" __global__ void matmul(const float* a, const float* b, float* c, int m, int k, int n) {
    __shared__ float left[TILE][TILE], right[TILE][TILE];
    const int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * TILE + y, column = blockIdx.x * TILE + x;
    float total = 0;
    for (int start = 0; start < k; start += TILE) {
        left[y][x] = row < m && start + x < k ? a[(long)row * k + start + x] : 0;
        right[y][x] = start + y < k && column < n ? b[(long)(start + y) * n + column] : 0;
        __syncthreads();
        for (int j = 0; j < TILE; ++j) total += left[y][j] * right[j][x];
        __syncthreads();  // Before the tiles are overwritten.
    }
    if (row < m && column < n) c[(long)row * n + column] = fmaxf(total, 0);
}
""")


class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        (m, k), n = a.shape, b.shape[1]
        c = a.new_empty(m, n)
        lib.matmul[(-(-n // 16), -(-m // 16)), (16, 16)](a, b, c, m, k, n)
        return c
