// Lets CPU tensors pass for the GPU's, and tells the emulator the bounds of each tensor whose address is taken.

#pragma once

#include <ATen/core/Tensor.h>

extern "C" void fusewright_record(const void* start, size_t bytes, const int64_t* shape, size_t rank, void* data,
                                  size_t integer_bytes);
extern "C" void fusewright_keep_on_host(const void* start, bool is_kept);

// The linker sends every form of data_ptr here.
extern "C" __attribute__((weak)) void* fusewright_data(const at::TensorBase& tensor) {
    void* data = tensor.unsafeGetTensorImpl()->mutable_data();
    const size_t integer_bytes = tensor.is_contiguous() && !tensor.is_floating_point() ? tensor.nbytes() : 0;
    const c10::Storage& storage = tensor.storage();
    fusewright_record(storage.data(), storage.nbytes(), tensor.sizes().data(), tensor.dim(), data, integer_bytes);
    return data;
}

namespace fusewright {

// Marks a tensor that was made with no device, for as long as its variable lives.
struct OnHost {
    at::Tensor tensor;
    OnHost(const at::Tensor& made) : tensor(made) { fusewright_keep_on_host(tensor.storage().data(), true); }
    ~OnHost() { fusewright_keep_on_host(tensor.storage().data(), false); }
};

inline bool is_available() { return true; }
inline int device_count() { return 1; }
inline void synchronize(int64_t = -1) {}

}  // namespace fusewright

#define kCUDA kCPU
