// The part of the emulated CUDA runtime that must know the layout of CUDA's types. runtime.py answers its questions.

#include <cuda_runtime_api.h>
#include <string.h>

#include <stdexcept>

// Returns a call's status, or a negative number after writing why the kernel must stop.
extern "C" long (*fusewright_answer)(const char* call, const long* arguments, char* message);

namespace {

constexpr size_t MOST_ARGUMENTS = 512, MOST_ARGUMENT_BYTES = 32764;

thread_local struct {
    const void* kernel;
    void* arguments[MOST_ARGUMENTS];
    char bytes[MOST_ARGUMENT_BYTES + 16 * MOST_ARGUMENTS];
    dim3 grid, block;
    size_t shared_bytes;
} next;

template <class... T> long ask(const char* call, T... given) {
    const long arguments[10] = {(long)given...};
    char message[1000];
    const long status = fusewright_answer(call, arguments, message);
    if (status < 0) throw std::runtime_error(message);
    return status;
}

}  // namespace

// Defines a function whose arguments are all integers or pointers. It reads eight, and runtime.py ignores the surplus.
#define FORWARD(name)                                                                     \
    extern "C" long forward_##name(long, long, long, long, long, long, long, long) asm(#name); \
    long forward_##name(long a, long b, long c, long d, long e, long f, long g, long h) {      \
        return ask(#name, a, b, c, d, e, f, g, h);                                        \
    }

// The linker wraps the typed forms of data_ptr, which are in libtorch.
#define WRAP(name)                                \
    extern "C" void* __real_##name(const void*);  \
    extern "C" void* __wrap_##name(const void* tensor) { \
        void* data = __real_##name(tensor);       \
        return fusewright_data(tensor), data;     \
    }

extern "C" {

__attribute__((weak)) void* fusewright_data(const void* tensor);

// The untyped forms are inline functions, and these replace the extension's copies of them.
void* mutable_data(const void* tensor) asm("_ZNK2at10TensorBase16mutable_data_ptrEv");
void* mutable_data(const void* tensor) { return fusewright_data(tensor); }
void* const_data(const void* tensor) asm("_ZNK2at10TensorBase14const_data_ptrEv");
void* const_data(const void* tensor) { return fusewright_data(tensor); }

// So are the tests of where a tensor is.
bool tensor_is_cuda() asm("_ZNK2at10TensorBase7is_cudaEv");
bool tensor_is_cuda() { return true; }
bool device_is_cuda() asm("_ZNK3c106Device7is_cudaEv");
bool device_is_cuda() { return true; }
bool type_is_cuda() asm("_ZNK2at24DeprecatedTypeProperties7is_cudaEv");
bool type_is_cuda() { return true; }

void fusewright_record(const void* start, size_t bytes, const long* shape, size_t rank, void* data, size_t integers) {
    ask("record", start, bytes, shape, rank, data, integers);
}

void fusewright_keep_on_host(const void* start, bool is_kept) { ask("keep_on_host", start, is_kept); }

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t) {
    return cudaError_t(ask("launch", kernel, &grid, &block, arguments, shared));
}

void fusewright_stage(const void* kernel, const void* const* arguments, const size_t* sizes, size_t count) {
    next.kernel = kernel;
    size_t used = 0;
    for (size_t k = 0; k < count; used += (sizes[k++] + 15) / 16 * 16) {
        if (k == MOST_ARGUMENTS || used + sizes[k] > sizeof next.bytes) ask("a kernel with so many arguments");
        next.arguments[k] = memcpy(next.bytes + used, arguments[k], sizes[k]);
    }
}

void fusewright_launch(dim3 grid, dim3 block, size_t shared_bytes) {
    const void* kernel = next.kernel;
    next.kernel = nullptr;
    cudaLaunchKernel(kernel, grid, block, next.arguments, shared_bytes, nullptr);
}

// What nvcc's own host code calls. Nothing is registered, since a kernel is found by its stub's symbol.
void** __cudaRegisterFatBinary(void*) { return next.arguments; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
int __cudaGetKernel(const void** handle, const void* kernel) { return *handle = kernel, 0; }

int __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t) {
    return cudaLaunchKernel(kernel, grid, block, arguments, shared, nullptr);
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void*) {
    return next.grid = grid, next.block = block, next.shared_bytes = shared_bytes, 0;
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
    return *grid = next.grid, *block = next.block, *shared_bytes = next.shared_bytes, *stream = nullptr, 0;
}

const char* cudaGetErrorString(cudaError_t status) { return status ? "invalid argument" : "no error"; }
const char* cudaGetErrorName(cudaError_t status) { return status ? "cudaErrorInvalidValue" : "cudaSuccess"; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int) {
    *p = {};
#define FILL(field, attribute) p->field = ask("attribute", cudaDevAttr##attribute)
    FILL(major, ComputeCapabilityMajor), FILL(minor, ComputeCapabilityMinor), FILL(warpSize, WarpSize);
    FILL(multiProcessorCount, MultiProcessorCount), FILL(l2CacheSize, L2CacheSize);
    FILL(maxThreadsPerBlock, MaxThreadsPerBlock), FILL(maxThreadsPerMultiProcessor, MaxThreadsPerMultiProcessor);
    FILL(maxThreadsDim[0], MaxBlockDimX), FILL(maxThreadsDim[1], MaxBlockDimY), FILL(maxThreadsDim[2], MaxBlockDimZ);
    FILL(maxGridSize[0], MaxGridDimX), FILL(maxGridSize[1], MaxGridDimY), FILL(maxGridSize[2], MaxGridDimZ);
    FILL(sharedMemPerBlock, MaxSharedMemoryPerBlock), FILL(sharedMemPerBlockOptin, MaxSharedMemoryPerBlockOptin);
    FILL(sharedMemPerMultiprocessor, MaxSharedMemoryPerMultiprocessor), FILL(totalConstMem, TotalConstantMemory);
    FILL(regsPerBlock, MaxRegistersPerBlock), FILL(regsPerMultiprocessor, MaxRegistersPerMultiprocessor);
    FILL(maxBlocksPerMultiProcessor, MaxBlocksPerMultiprocessor);
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* a, const void* kernel) {
    long usage[4];
    ask("usage", kernel, usage);
    *a = {};
    a->numRegs = usage[0], a->sharedSizeBytes = usage[1], a->maxThreadsPerBlock = usage[2];
    a->maxDynamicSharedSizeBytes = usage[3];
    a->ptxVersion = a->binaryVersion =
        10 * ask("attribute", cudaDevAttrComputeCapabilityMajor) + ask("attribute", cudaDevAttrComputeCapabilityMinor);
    return cudaSuccess;
}

}  // extern "C"
