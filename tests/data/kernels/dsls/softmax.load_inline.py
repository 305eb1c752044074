import torch
from torch.utils.cpp_extension import load_inline

SOURCE = r"""
#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#define CHECK_INPUT(x) TORCH_CHECK(x.is_cuda() && x.device().type() == torch::kCUDA, #x " must be on the GPU")
#define DEVICE __device__ __forceinline__

__constant__ float limits[2];

namespace {

struct Largest { DEVICE float operator()(float a, float b) const { return fmaxf(a, b); } };
struct Total { DEVICE float operator()(float a, float b) const { return a + b; } };

template <int THREADS, class Combine> DEVICE float reduced(float value, Combine combine) {
    __shared__ float scratch[THREADS];
    scratch[threadIdx.x] = value;
    __syncthreads();
    for (int step = THREADS / 2; step; step /= 2) {
        if (threadIdx.x < step) scratch[threadIdx.x] = combine(scratch[threadIdx.x], scratch[threadIdx.x + step]);
        __syncthreads();  // Between the steps.
    }
    return scratch[0];
}

template <typename scalar_t, int THREADS>
__global__ void __launch_bounds__(THREADS) rows(const scalar_t* __restrict__ x, scalar_t* out, int width) {
    extern __shared__ float row[];
    float top = limits[0], sum = limits[1];
    for (int j = threadIdx.x; j < width; j += THREADS) top = fmaxf(top, row[j] = x[blockIdx.x * width + j]);
    top = reduced<THREADS>(top, Largest());
    for (int j = threadIdx.x; j < width; j += THREADS) sum += row[j] = expf(row[j] - top);
    sum = reduced<THREADS>(sum, Total());
    for (int j = threadIdx.x; j < width; j += THREADS) out[blockIdx.x * width + j] = row[j] / sum;
}

}  // namespace

torch::Tensor softmax(torch::Tensor x) {
    CHECK_INPUT(x);
    const c10::cuda::CUDAGuard guard(x.device());
    x = x.contiguous();
    auto out = torch::empty(x.sizes(), x.options());
    const float first[] = {-INFINITY, 0};
    C10_CUDA_CHECK(cudaMemcpyToSymbol(limits, first, sizeof first));
    const int width = x.size(1);
    AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "softmax", [&] {
        rows<scalar_t, 64><<<x.size(0), 64, width * sizeof(float), at::cuda::getCurrentCUDAStream()>>>(
            x.data_ptr<scalar_t>(), (scalar_t*)out.data_ptr(), width);
    });
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return out;
}
"""
module = load_inline(
    name="softmax",
    cpp_sources="torch::Tensor softmax(torch::Tensor x);",
    cuda_sources=SOURCE,
    functions=["softmax"],
    extra_cuda_cflags=["-O3", "-gencode arch=compute_75,code=sm_75"],
)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return module.softmax(x.cuda())
