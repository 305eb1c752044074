// What nvcc gives the host code of a .cu file, for a C++ compiler that is building it instead.

#pragma once

#include <cuda_runtime.h>
#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include <type_traits>

#define FUSEWRIGHT_HOST_SIDE 1
#undef __launch_bounds__
#define __launch_bounds__(...)

// The runtime copies the arguments, and takes the function that called it for the kernel.
extern "C" void fusewright_stage(const void* kernel, const void* const* arguments, const size_t* sizes, size_t count);
extern "C" void fusewright_launch(dim3 grid, dim3 block, size_t shared_bytes);

namespace fusewright {

template <class... T> __attribute__((noinline)) void stage(const T&... given) {
    const void* arguments[] = {(const void*)&given..., nullptr};
    const size_t sizes[] = {sizeof(T)..., 0};
    fusewright_stage(__builtin_return_address(0), arguments, sizes, sizeof...(T));
}

inline void launch(dim3 grid, dim3 block, size_t shared_bytes = 0, cudaStream_t = nullptr) {
    fusewright_launch(grid, block, shared_bytes);
}

}  // namespace fusewright

// Torch declares this only for nvcc.
namespace torch::headeronly {
template <class T> struct RestrictPtrTraits {
    typedef T* __restrict__ PtrType;
};
}  // namespace torch::headeronly
namespace at {
using torch::headeronly::RestrictPtrTraits;
}

// These are exactly CUDA's overloads, so that a call is ambiguous here if it is under nvcc.
#define FUSEWRIGHT_EXTREMES(A, B)                                                                     \
    inline std::common_type_t<A, B> min(A a, B b) { return a != a || b < a ? b : a; } \
    inline std::common_type_t<A, B> max(A a, B b) { return a != a || b > a ? b : a; }
#define FUSEWRIGHT_MIXED(A, B) \
    FUSEWRIGHT_EXTREMES(A, A) FUSEWRIGHT_EXTREMES(A, B) FUSEWRIGHT_EXTREMES(B, A) FUSEWRIGHT_EXTREMES(B, B)
FUSEWRIGHT_MIXED(int, unsigned)
FUSEWRIGHT_MIXED(long, unsigned long)
FUSEWRIGHT_MIXED(long long, unsigned long long)
FUSEWRIGHT_MIXED(float, double)

inline float rsqrtf(float x) { return 1 / sqrtf(x); }

template <class T> cudaError_t cudaFuncSetAttribute(T* kernel, cudaFuncAttribute attribute, int value) {
    return ::cudaFuncSetAttribute((const void*)kernel, attribute, value);
}

template <class T> cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, T* kernel) {
    return ::cudaFuncGetAttributes(attributes, (const void*)kernel);
}

template <class T> cudaError_t cudaFuncSetCacheConfig(T* kernel, cudaFuncCache config) {
    return ::cudaFuncSetCacheConfig((const void*)kernel, config);
}

template <class T> cudaError_t cudaGetSymbolAddress(void** address, const T& symbol) {
    return ::cudaGetSymbolAddress(address, (const void*)&symbol);
}

template <class T>
cudaError_t cudaMemcpyToSymbol(const T& symbol, const void* from, size_t bytes, size_t offset = 0,
                               cudaMemcpyKind kind = cudaMemcpyHostToDevice) {
    return ::cudaMemcpyToSymbol((const void*)&symbol, from, bytes, offset, kind);
}

template <class T>
cudaError_t cudaMemcpyToSymbolAsync(const T& symbol, const void* from, size_t bytes, size_t offset = 0,
                                    cudaMemcpyKind kind = cudaMemcpyHostToDevice, cudaStream_t = nullptr) {
    return ::cudaMemcpyToSymbol((const void*)&symbol, from, bytes, offset, kind);
}

template <class T>
cudaError_t cudaMemcpyFromSymbol(void* to, const T& symbol, size_t bytes, size_t offset = 0,
                                 cudaMemcpyKind kind = cudaMemcpyDeviceToHost) {
    return ::cudaMemcpyFromSymbol(to, (const void*)&symbol, bytes, offset, kind);
}
