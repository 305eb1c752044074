// Loads and stores of vectors. It follows simd.h, and its blocks are chosen in the same way.

// Starts on memory that is needed soon, once for each cache line if the loop is unrolled that far.
template <class T> INLINE void fetch(const T* from, int u) {
    if (u * W * sizeof(T) % 64 == 0) __builtin_prefetch(from, 0, 2);
}

// from[offset(lane)] in the live lanes of the mask, and zero in the others, which touch no memory.
template <class T, class F> INLINE auto gather(const T* from, F offset, int lanes, vi mask = splat(true)) {
    using Raw = typename Format<T>::Raw;
    if ((lanes == W || __builtin_constant_p(lanes)) && all(mask))
        return Format<T>::widen(each<vec<Raw>>([&](int lane) { return lane < lanes ? from[offset(lane)] : T{}; }));
    vec<Raw> raw{};
    for (int lane = 0; lane < lanes; ++lane)
        if (mask[lane]) raw[lane] = Raw(from[offset(lane)]);
    return Format<T>::widen(raw);
}

template <class T> INLINE auto load_some(vi mask, const T* from, int lanes, int64_t step) {
#if defined(__AVX2__)
    if constexpr (std::is_same_v<T, float>) {
        const vi live = mask & (iota() < lanes);
#if defined(__AVX512F__)
        const auto some = [](const float* at, vi m) { return (vf)_mm512_maskz_loadu_ps(_mm512_movepi32_mask((__m512i)m), at); };
        const vi low = (vi)_mm512_cvtepu32_epi64(_mm512_castsi512_si256((__m512i)live));
        const vi high = (vi)_mm512_slli_epi64(_mm512_cvtepu32_epi64(_mm512_extracti64x4_epi64((__m512i)live, 1)), 32);
#else
        const auto some = [](const float* at, vi m) { return (vf)_mm256_maskload_ps(at, (__m256i)m); };
        const vi low = (vi)_mm256_cvtepu32_epi64(_mm256_castsi256_si128((__m256i)live));
        const vi high = (vi)_mm256_slli_epi64(_mm256_cvtepu32_epi64(_mm256_extracti128_si256((__m256i)live, 1)), 32);
#endif
        if (step == 1) return some(from, live);
        if (step == 2) return pick<0, 2, 1>(some(from, low), some(from + W - 1, high));
    }
#endif
    return gather(from, [&](int lane) { return lane * step; }, lanes, mask);
}

// One colour of a row of pixels. The first two vectors have it in different lanes, so a blend joins them.
template <int... L> INLINE vf every_third(const float* from, std::integer_sequence<int, L...>) {
    vf first, second, third;
    __builtin_memcpy(&first, from, sizeof first);
    __builtin_memcpy(&second, from + W, sizeof second);
    __builtin_memcpy(&third, from + 2 * W - 2, sizeof third);  // Two early, to stop at the last element wanted.
    return shuffled<(3 * L < 2 * W ? 3 * L % W : 3 * L - W + 2)...>(shuffled<(L % 3 ? W + L : L)...>(first, second), third);
}

template <class T, class Lanes> INLINE auto load(const T* from, Lanes lanes, int64_t step = 1) {
    vec<typename Format<T>::Raw> raw{}, next{};
    if (lanes == W && (step == 1 || step == 2 || step == -1)) {
        __builtin_memcpy(&raw, step == -1 ? from + 1 - W : from, sizeof raw);
        if (step == 1) return Format<T>::widen(raw);
        if (step == -1) return pick<W - 1, -1>(Format<T>::widen(raw), Format<T>::widen(raw));
        __builtin_memcpy(&next, from + W - 1, sizeof next);  // One early, to stop at the last element wanted.
        return pick<0, 2, 1>(Format<T>::widen(raw), Format<T>::widen(next));
    }
    if constexpr (std::is_same_v<T, float>)
        if (lanes == W && __builtin_constant_p(step) && step == 3) return every_third(from, std::make_integer_sequence<int, W>{});
    return load_some(splat(true), from, lanes, step);
}

template <class T, class Lanes> INLINE auto load_if(vi mask, const T* from, Lanes lanes, int64_t step = 1) {
    return __builtin_expect(all(mask), true) ? load(from, lanes, step) : load_some(mask, from, lanes, step);
}

// row[places], all of which are in [0, extent). If one vector of the row holds them all, it is loaded and permuted.
template <class T> INLINE auto load_near(const T* row, int64_t extent, vi places, int lanes) {
    const int32_t first = places[0] < extent - W ? places[0] : extent - W;
    const vi within = places - first;
    if (first < 0 || !all((within & -W) == 0)) return gather(row, [&](int lane) { return places[lane]; }, lanes);
    const auto v = load(row + first, Full{});
#if defined(__clang__)
    return each<std::decay_t<decltype(v)>>([&](int lane) { return v[within[lane]]; });
#else
    return __builtin_shuffle(v, convert<decltype(v < v)>(within));
#endif
}

template <class T> INLINE auto load_one(const T* from) {
    if constexpr (std::is_enum_v<T>) return Format<T>::widen(splat(typename Format<T>::Raw(*from)))[0] * 1;
    else return *from;
}

template <class T, class V> INLINE void store(T* to, V value, int lanes, int64_t step = 1) {
    const auto raw = Format<T>::narrow(value);
#if defined(__AVX512F__)
    if constexpr (sizeof raw == 64)
        if (lanes != W && step == 1) return _mm512_mask_storeu_epi32(to, (1 << lanes) - 1, (__m512i)raw);
#endif
    if (lanes == W && step == 1) return void(__builtin_memcpy(to, &raw, sizeof raw));
    for_each_lane(lanes, [&](int lane) { to[lane * step] = T(raw[lane]); });
}

// Writes or adds each lane at to[offset(lane)], in order, since two lanes may have one offset.
template <bool Adds, class T, class F, class V> INLINE void scatter(T* to, F offset, V value, int lanes) {
    const auto raw = Format<T>::narrow(value);
    for_each_lane(lanes, [&](int lane) {
        T* const at = to + offset(lane);
        if constexpr (!Adds) *at = T(raw[lane]);
        else if constexpr (std::is_enum_v<T>) store(at, splat(load_one(at) + value[lane]), 1);
        else *at += value[lane];
    });
}

// A store that does not first read its cache line. Each thread must call drain() after its last one.
template <class T, class V> INLINE void stream(T* to, V value, int lanes) {
#if defined(__AVX2__)
    const auto raw = Format<T>::narrow(value);
    if (lanes == W && uintptr_t(to) % sizeof raw == 0) {
        if constexpr (sizeof raw == 16) return _mm_stream_si128((__m128i*)to, (__m128i)raw);
        if constexpr (sizeof raw == 32) return _mm256_stream_si256((__m256i*)to, (__m256i)raw);
#if defined(__AVX512F__)
        if constexpr (sizeof raw == 64) return _mm512_stream_si512((__m512i*)to, (__m512i)raw);
#endif
    }
#endif
    store(to, value, lanes);
}
INLINE void drain() {
#if defined(__AVX2__)
    _mm_sfence();
#endif
}

// An index read from data: itself if in range, else 0, and a failure if it was really wanted.
INLINE int64_t check_bounds(int64_t index, int64_t extent, bool wanted, int& failed) {
    if (uint64_t(index) < uint64_t(extent)) return index;
    if (wanted) __atomic_store_n(&failed, 1, __ATOMIC_RELAXED);
    return 0;
}
template <class V> INLINE vi check_bounds(V given, int32_t extent, vi wanted, int lanes, int& failed) {
    vi index, is_inside;
    if constexpr (std::is_same_v<V, vl>) index = (vi)Longs(given).low, is_inside = Longs(given).high == 0;
    else index = given, is_inside = splat(true);
    is_inside &= (vec<uint32_t>)index < uint32_t(extent);
    if (!all(is_inside | ~wanted | (iota() >= lanes))) failed = 1;
    return index & is_inside;
}

// A block on the stack, for a tensor in which element (row, column) is at `row + column * step`.
template <int Rows, int Columns> struct Transposed {
    alignas(64) float rows[Rows][Columns];
    // The next block starts `ahead` elements on.
    __attribute__((noinline, flatten)) void read(const float* from, int64_t step, int64_t height, int64_t width, int64_t ahead) {
        for (int64_t across = 0; across < width; across += W) {
            const int64_t column = at_least<int64_t>(at_most(across, width - W), 0), count = at_most<int64_t>(width, W);
            for (int64_t row = 0; row < height; row += 16)
                for_each_lane(W, [&](int k) { fetch(from + ahead + (column + k) * step + row, 0); });
            copy(from + column * step, step, &rows[0][column], Columns, count, height);
        }
    }
    __attribute__((noinline, flatten)) void write(float* to, int64_t step, int64_t height, int64_t width) const {
        copy(rows[0], Columns, to, step, height, width);
    }
    // to[j * to_step + i] = from[i * from_step + j]. A last square overlaps the one before.
    static INLINE void copy(const float* from, int64_t from_step, float* to, int64_t to_step, int64_t is, int64_t js) {
        if (is < W || js < W) {
            for (int64_t i = 0; i < is; ++i)
                for (int64_t j = 0; j < js; ++j) to[j * to_step + i] = from[i * from_step + j];
            return;
        }
        for (int64_t across = 0; across < js; across += W)
            for (int64_t down = 0; down < is; down += W) {
                const int64_t i = at_most(down, is - W), j = at_most(across, js - W);
                vf v[W];
                for_each_lane(W, [&](int k) { v[k] = load(from + (i + k) * from_step + j, Full{}); });
                exchange<W / 2>(v, std::make_integer_sequence<int, W>{});
                for_each_lane(W, [&](int k) { store(to + (j + k) * to_step + i, v[k], W); });
            }
    }
    // Exchanges one bit of each element's row with that of its lane, and then the lower bits.
    template <int Bit, int... L> static INLINE void exchange(vf* v, std::integer_sequence<int, L...> lanes) {
        for_each_lane(W, [&](int k) {
            if (k & Bit) return;
            const vf a = v[k], b = v[k + Bit];
            v[k] = shuffled<(L & Bit ? W + L - Bit : L)...>(a, b);
            v[k + Bit] = shuffled<(L & Bit ? W + L : L + Bit)...>(a, b);
        });
        if constexpr (Bit > 1) exchange<Bit / 2>(v, lanes);
    }
};
