// The CPU allocator for timing. Whether malloc hands out memory that is still in the cache depends on a process's
// history, and can make one copy of the same code a third faster than another. Here the block freed last comes first.

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <sys/mman.h>

#include <atomic>
#include <bit>
#include <mutex>
#include <new>
#include <unordered_map>
#include <utility>
#include <vector>

namespace {

struct Pool : c10::Allocator {
    static constexpr size_t SMALLEST = 1 << 15;
    std::mutex lock;
    std::unordered_map<void*, size_t> sizes;
    std::unordered_map<size_t, std::vector<void*>> spare;
    // While memory is measured, freed blocks go back to the system, and `counted` has the size of each live tensor.
    std::atomic<bool> counting{false};
    std::unordered_map<void*, size_t> counted;

    static Pool& only() {
        static Pool* pool = new Pool;  // Never destroyed, since tensors are freed until the very end.
        return *pool;
    }

    c10::DataPtr allocate(size_t bytes) override {
        void* block = bytes < SMALLEST ? c10::alloc_cpu(bytes) : take(bytes);
        if (counting) {
            std::lock_guard<std::mutex> held(lock);
            counted[block] = bytes;
        }
        return {block, block, give_back, c10::Device(c10::DeviceType::CPU)};
    }

    void* take(size_t bytes) {
        const size_t step = std::bit_floor(bytes) / 8, size = (bytes + step - 1) / step * step;
        std::lock_guard<std::mutex> held(lock);
        if (auto& blocks = spare[size]; !blocks.empty()) {
            void* block = blocks.back();
            blocks.pop_back();
            return block;
        }
        void* block = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (block == MAP_FAILED) throw std::bad_alloc();
        sizes[block] = size;
        return block;
    }

    static void give_back(void* block) {
        Pool& pool = only();
        std::lock_guard<std::mutex> held(pool.lock);
        if (pool.counting) pool.counted.erase(block);
        const auto found = pool.sizes.find(block);
        if (found == pool.sizes.end()) {
            c10::free_cpu(block);
        } else if (pool.counting) {
            munmap(block, found->second);
            pool.sizes.erase(found);
        } else {
            pool.spare[found->second].push_back(block);
        }
    }

    c10::DeleterFnPtr raw_deleter() const override { return give_back; }
    void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace

extern "C" void use_pool() { c10::SetCPUAllocator(&Pool::only(), 255); }

extern "C" void count_bytes(bool on) {
    Pool& pool = Pool::only();
    std::lock_guard<std::mutex> held(pool.lock);
    pool.counting = on;
    pool.counted.clear();
}

extern "C" size_t counted_bytes() {
    Pool& pool = Pool::only();
    std::lock_guard<std::mutex> held(pool.lock);
    size_t total = 0;
    for (const auto& [block, bytes] : pool.counted) total += bytes;
    return total;
}

extern "C" void empty_pool() {
    Pool& pool = Pool::only();
    std::lock_guard<std::mutex> held(pool.lock);
    for (auto& [size, blocks] : std::exchange(pool.spare, {})) {
        for (void* block : blocks) {
            munmap(block, size);
            pool.sizes.erase(block);
        }
    }
}
