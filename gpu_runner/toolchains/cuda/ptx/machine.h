// A GPU, one thread at a time. Every access is checked for its bounds, its alignment, and races.
//
// Blocks run one after another, and a clock ticks at each barrier. Two accesses by different threads race if one
// writes and no barrier that both took part in came between them. So a race is found whatever order was taken.

#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>

#include <vector>

// A generic address is one within a space, plus the space's own number. Global addresses are the host's.
enum : u64 { GLOBAL = 0, PARAM = 1, GENERIC = 2, SHARED = u64(0x51) << 56, LOCAL = u64(0x52) << 56 };
enum State { RUNNING, WARP, BLOCK, DONE };
enum Shuffle { UP, DOWN, BFLY, IDX };
enum Kind : u8 { READ, WRITE, ATOMIC };
enum Failure { FAULT = 1, UNSUPPORTED };

struct Region {
    u64 start, size;
    const char* name;
};

struct Access {
    u32 time;  // 0 if there has been none.
    u16 thread : 10, kind : 2;
    u16 line;
};

// The last write to GRAIN bytes; and the first and last reads since a barrier, one of which is another thread's.
struct History {
    Access write, reads[2];
};

struct Memory : Region {
    char* data;
    History* history;
    size_t history_bytes() const { return (size / GRAIN + 1) * sizeof(History); }
};

struct Copy {
    u64 target;
    int size, line, group;
    char data[16];
};

struct Thread {
    u32 id, index[3], resume, line, mask, present, warp_synced;
    State state;
    u64 posted, *words;
    char* local;
    int groups;
    std::vector<Copy> copies;
};

struct Kernel {
    void (*thread)(Thread&, void**);
    size_t words, local_bytes;
    const Region* shared;
};

static struct {
    u32 grid[3], block[3], dynamic_bytes, backwards, index[3];
    u32 now, block_started, block_synced, ayes, voters;
    size_t local_bytes;
    std::vector<Memory> global, shared;
    u64 posted[1024];
    char* message;
} m;

[[noreturn]] static void lacks(const char* what) {
    snprintf(m.message, 500, "%s", what);
    throw UNSUPPORTED;
}

[[noreturn]] static void fail(const Thread& t, int line, const char* format, ...) {
    int used = snprintf(m.message, 500, "at line %d of the CUDA, thread %u of block (%u, %u, %u) ", line, t.id,
                        m.index[0], m.index[1], m.index[2]);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(m.message + used, 500 - used, format, arguments);
    throw FAULT;
}

static const char* verb(int kind) { return kind == READ ? "reads" : kind == WRITE ? "writes" : "updates"; }

static inline bool unordered(const Access& earlier, const Thread& t, bool is_shared) {
    // With fences, blocks may be taking turns properly.
    if (earlier.time < m.block_started) return earlier.time && !is_shared && !HAS_FENCES;
    if (earlier.time < m.block_synced || earlier.thread == t.id) return false;
    return earlier.thread / 32 != t.id / 32 || earlier.time >= t.warp_synced;
}

[[noreturn]] static void race(const Thread& t, int line, Kind kind, const Memory& memory, u64 at, Access other) {
    if (other.time < m.block_started)
        fail(t, line, "%s byte %lu of %s, which another block %s at line %d: they race", verb(kind), at, memory.name,
             verb(other.kind), other.line);
    fail(t, line, "%s byte %lu of %s, which thread %d %s at line %d, with no barrier in between: they race",
         verb(kind), at, memory.name, other.thread, verb(other.kind), other.line);
}

static inline void record(Memory& memory, bool is_shared, const Thread& t, int line, Kind kind, u64 at, int size,
                          const char* written) {
    const Access access{m.now, u16(t.id), kind, u16(line)};
    for (int k = 0; k < size; k += GRAIN) {
        History& past = memory.history[(at + k) / GRAIN];
        // Threads may all store the same value, and a compare-and-swap loop starts with a plain read.
        const bool alike = kind == past.write.kind &&
                           (kind == ATOMIC || (kind == WRITE && !memcmp(memory.data + at + k, written + k, GRAIN)));
        const bool may_swap = HAS_SWAPS && kind == READ && past.write.kind == ATOMIC;
        if (!alike && !may_swap && unordered(past.write, t, is_shared)) race(t, line, kind, memory, at + k, past.write);
        if (kind == READ) {
            const Access& first = past.reads[0];
            const bool spent = first.time < m.block_synced && !unordered(first, t, is_shared);
            if (spent || first.thread != t.id) past.reads[!spent] = access;
            else if (first.time >= m.block_synced) past.reads[0] = access;
            continue;
        }
        for (const Access& read : past.reads)
            if (!(HAS_SWAPS && kind == ATOMIC) && unordered(read, t, is_shared)) race(t, line, kind, memory, at + k, read);
        past.write = access;
    }
}

[[noreturn]] static void stray(const Thread& t, int line, Kind kind, u64 address, const std::vector<Memory>& all) {
    const Memory* nearest = nullptr;
    u64 least = 1 << 19;
    for (const Memory& memory : all) {
        const u64 end = memory.start + memory.size;
        const u64 gap = address < memory.start ? memory.start - address : address > end ? address - end : 0;
        if (gap < least) least = gap, nearest = &memory;
    }
    if (!nearest) fail(t, line, "%s out of bounds, far from every array that it was given", verb(kind));
    fail(t, line, "%s out of bounds: byte %ld of %s, which has %lu", verb(kind), i64(address - nearest->start),
         nearest->name, nearest->size);
}

__attribute__((noinline)) static char* locate(u64 space, Thread& t, int line, Kind kind, u64 address, int size,
                                              const void* written = nullptr) {
    if (space == GENERIC) {
        space = address >> 56 << 56;
        space = space == SHARED || space == LOCAL ? space : GLOBAL;
        address -= space;
    }
    if (address & (size - 1)) fail(t, line, "%s %d bytes at an address that is not a multiple of that", verb(kind), size);
    if (space == LOCAL) {
        if (address >= m.local_bytes) fail(t, line, "%s past the end of a local array", verb(kind));
        return t.local + address;
    }
    auto& all = space == SHARED ? m.shared : m.global;
    if (space == SHARED) address = u32(address);
    for (Memory& memory : all)
        if (const u64 at = address - memory.start; at < memory.size && at + size <= memory.size) {
            record(memory, space == SHARED, t, line, kind, at, size, (const char*)written);
            return memory.data + at;
        }
    stray(t, line, kind, address, all);
}

static inline void load(u64 space, Thread& t, int line, u64 address, void* into, int size) {
    memcpy(into, space == PARAM ? (char*)address : locate(space, t, line, READ, address, size), size);
}

static inline void store(u64 space, Thread& t, int line, u64 address, const void* from, int size) {
    memcpy(space == PARAM ? (char*)address : locate(space, t, line, WRITE, address, size, from), from, size);
}

static inline char* atomically(u64 space, Thread& t, int line, u64 address, int size) {
    return locate(space, t, line, ATOMIC, address, size);
}

// An asynchronous copy lands only when it is waited for.
static void start_copy(Thread& t, int line, u64 target, u64 source, int size, int present) {
    Copy copy{target, size, line, t.groups, {}};
    for (int k = 0; k < present; ++k) load(GLOBAL, t, line, source + k, copy.data + k, 1);
    if (present && source % size) fail(t, line, "copies %d bytes from an address that is not a multiple of that", size);
    t.copies.push_back(copy);
}

static void finish_copies(Thread& t, int groups) {
    for (; !t.copies.empty() && t.copies[0].group < groups; t.copies.erase(t.copies.begin()))
        store(SHARED, t, t.copies[0].line, t.copies[0].target, t.copies[0].data, t.copies[0].size);
}

static inline void wait(Thread& t, u32 resume, u32 line, State state, u64 posted, u32 mask) {
    t.resume = resume, t.line = line, t.state = state, t.posted = posted, t.mask = mask;
}

// What is read from a lane that takes no part is undefined, so here it is NaN.
static u64 shuffled(const Thread& t, Shuffle mode, u32 b, u32 c, u64& in_range) {
    const int lane = t.id & 31, segment = c >> 8 & 31, base = lane & segment, last = base | (c & 31 & ~segment);
    const int step = b & 31;
    int from = mode == UP ? lane - step : mode == DOWN ? lane + step : mode == BFLY ? lane ^ step : base | (step & ~segment);
    if (!(in_range = mode == UP ? from >= last : from <= last)) from = lane;
    return t.present >> from & 1 ? m.posted[t.id - lane + from] : 0xFFFFFFFF;
}

template <class Combine> static u64 folded(const Thread& t, Combine combine) {
    const u64* posted = m.posted + (t.id & ~31);
    u64 result = posted[__builtin_ctz(t.present)];
    for (u32 left = t.present; (left &= left - 1);) result = combine(result, posted[__builtin_ctz(left)]);
    return result;
}

static u64 ballot(const Thread& t) {
    u32 ayes = 0;
    for (int lane = 0; lane < 32; ++lane) ayes |= u32(t.present >> lane & m.posted[(t.id & ~31) + lane] & 1) << lane;
    return ayes;
}

// Lets go each group of a warp whose living members have all arrived. A mask of 0 asks who is here.
static bool release_warps(std::vector<Thread>& threads) {
    bool any = false;
    for (size_t first = 0; first < threads.size(); first += 32) {
        Thread* warp = &threads[first];
        const int lanes = threads.size() - first < 32 ? threads.size() - first : 32;
        for (int lane = 0; lane < lanes; ++lane) {
            const Thread& t = warp[lane];
            if (t.state != WARP) continue;
            if (t.mask && !(t.mask >> lane & 1)) fail(t, t.line, "is not in the mask that it synchronises with");
            u32 here = 0, living = 0;
            for (int k = 0; k < lanes; ++k) {
                living |= u32(warp[k].state != DONE) << k;
                here |= u32(warp[k].state == WARP && warp[k].mask == t.mask && (t.mask || warp[k].resume == t.resume)) << k;
            }
            if (t.mask & living & ~here) continue;
            if (t.mask) here &= t.mask;
            const bool synchronises = t.mask;
            any = true, ++m.now;
            for (int k = 0; k < lanes; ++k)
                if (here >> k & 1) {
                    m.posted[first + k] = warp[k].posted, warp[k].present = here, warp[k].state = RUNNING;
                    if (synchronises) warp[k].warp_synced = m.now;
                }
        }
    }
    return any;
}

static bool release_block(std::vector<Thread>& threads) {
    m.ayes = m.voters = 0, m.block_synced = ++m.now;
    for (Thread& t : threads) {
        if (t.state == WARP) fail(t, t.line, "waits for lanes of its warp that never come: a deadlock");
        if (t.state == BLOCK) t.state = RUNNING, m.ayes += t.posted, ++m.voters;
    }
    return m.voters;
}

static void run_block(const Kernel& kernel, std::vector<Thread>& threads, void** parameters) {
    m.block_started = m.block_synced = ++m.now;
    for (Memory& memory : m.shared) memset(memory.data, 0xFF, memory.size);  // NaN, until it is written.
    for (Thread& t : threads) {
        t.state = RUNNING, t.resume = t.groups = 0, t.copies.clear();
        memset(t.local, 0xFF, kernel.local_bytes);
    }
    do
        for (size_t k = 0; k < threads.size(); ++k)
            if (Thread& t = threads[m.backwards ? threads.size() - 1 - k : k]; t.state == RUNNING)
                t.state = DONE, kernel.thread(t, parameters);
    while (release_warps(threads) || release_block(threads));
}

static void run_grid(const Kernel& kernel, void** parameters) {
    std::vector<Thread> threads(m.block[0] * m.block[1] * m.block[2]);
    std::vector<u64> words(threads.size() * kernel.words), locals(threads.size() * kernel.local_bytes / 8 + 1);
    for (u32 k = 0; k < threads.size(); ++k)
        threads[k] = {.id = k,
                      .index = {k % m.block[0], k / m.block[0] % m.block[1], k / m.block[0] / m.block[1]},
                      .words = &words[k * kernel.words],
                      .local = (char*)locals.data() + k * kernel.local_bytes};
    const u64 blocks = u64(m.grid[0]) * m.grid[1] * m.grid[2];
    for (u64 k = 0; k < blocks; ++k) {
        const u64 at = m.backwards ? blocks - 1 - k : k;
        m.index[0] = at % m.grid[0], m.index[1] = at / m.grid[0] % m.grid[1], m.index[2] = at / m.grid[0] / m.grid[1];
        run_block(kernel, threads, parameters);
    }
}

static int run(const Kernel& kernel, u32* shape, void** parameters, const Region* regions, int count, char* message) {
    memcpy(m.grid, shape, 12), memcpy(m.block, shape + 3, 12);
    m.dynamic_bytes = shape[6], m.backwards = shape[7], m.now = 0, m.message = message;
    m.local_bytes = kernel.local_bytes;
    m.global.clear(), m.shared.clear();
    for (int k = 0; k < count; ++k) m.global.push_back({regions[k], (char*)regions[k].start});
    std::vector<std::vector<char>> arrays;
    for (const Region* each = kernel.shared; each->name; ++each) {
        const u64 size = each->size ? each->size : m.dynamic_bytes;
        m.shared.push_back({{(m.shared.size() + 1) << 20, size, each->name}, arrays.emplace_back(size + 1).data()});
    }
    int status = 0;
    try {
        for (auto* all : {&m.global, &m.shared})
            for (Memory& memory : *all) {
                const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
                void* zeros = mmap(nullptr, memory.history_bytes(), PROT_READ | PROT_WRITE, flags, -1, 0);
                if (zeros == MAP_FAILED) lacks("more memory than can be watched");
                memory.history = (History*)zeros;
            }
        run_grid(kernel, parameters);
    } catch (Failure failure) {
        status = failure;
    }
    for (auto* all : {&m.global, &m.shared})
        for (Memory& memory : *all)
            if (memory.history) munmap(memory.history, memory.history_bytes());
    return status;
}
