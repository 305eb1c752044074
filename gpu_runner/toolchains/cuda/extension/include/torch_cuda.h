// Takes the place of torch's headers for streams, device guards and errors, which need its CUDA build.

#pragma once

#include <c10/core/Device.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/Exception.h>
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <optional>

#define C10_CUDA_CHECK(call)                                                                  \
    do {                                                                                      \
        const cudaError_t status_ = (call);                                                   \
        TORCH_CHECK(status_ == cudaSuccess, "CUDA error: ", cudaGetErrorString(status_)); \
    } while (0)
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())
#define AT_CUDA_CHECK(call) C10_CUDA_CHECK(call)
#define TORCH_CUDABLAS_CHECK(call) (void)(call)

namespace c10::cuda {

struct CUDAStream {
    operator cudaStream_t() const { return nullptr; }
    cudaStream_t stream() const { return nullptr; }
    DeviceIndex device_index() const { return 0; }
    void synchronize() const {}
};

inline CUDAStream getCurrentCUDAStream(DeviceIndex = -1) { return {}; }
inline CUDAStream getDefaultCUDAStream(DeviceIndex = -1) { return {}; }
inline DeviceIndex current_device() { return 0; }
inline DeviceIndex device_count() { return 1; }
inline void set_device(DeviceIndex) {}
inline void device_synchronize() {}

inline CUDAStream getStreamFromPool(bool = false, DeviceIndex = -1) {
    cudaStream_t stream;
    cudaStreamCreate(&stream);
    return {};
}

struct CUDAGuard {
    explicit CUDAGuard(DeviceIndex) {}
    explicit CUDAGuard(Device) {}
    void set_device(Device) {}
    void set_index(DeviceIndex) {}
};

struct OptionalCUDAGuard {
    OptionalCUDAGuard() {}
    explicit OptionalCUDAGuard(std::optional<Device>) {}
    explicit OptionalCUDAGuard(std::optional<DeviceIndex>) {}
    void set_device(Device) {}
    void set_index(DeviceIndex) {}
};

struct CUDAStreamGuard {
    explicit CUDAStreamGuard(CUDAStream) {}
};

}  // namespace c10::cuda

namespace at::cuda {

using namespace c10::cuda;

inline int warp_size() { return 32; }
inline bool is_available() { return true; }
inline void* getCurrentCUDABlasHandle() { return nullptr; }

inline cudaDeviceProp* getDeviceProperties(c10::DeviceIndex) {
    static cudaDeviceProp properties;
    cudaGetDeviceProperties(&properties, 0);
    return &properties;
}

inline cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(0); }

}  // namespace at::cuda
