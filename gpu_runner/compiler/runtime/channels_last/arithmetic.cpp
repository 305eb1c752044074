// The arithmetic of a channels-last convolution: its register tiles, and the copies and Winograd's transforms of images.

namespace nhwc {

// Meanwhile it fetches two lines from `ahead` for every four inputs, and moves on by `pace` bytes for each.
template <int R, int V, bool Depthwise>
static void tile(const Runs& runs, const int64_t* pixels, const float* weights, float* to, const char* ahead, int64_t pace) {
    vf sums[R][V];
#pragma GCC unroll 24
    for (int k = 0; k < R * V; ++k) sums[k / V][k % V] = vf{};
    const int64_t length = runs.length;
    for (int64_t run = 0; run < runs.count; ++run) {
        const float* from[R];
#pragma GCC unroll 6
        for (int r = 0; r < R; ++r) from[r] = runs.base + runs.offsets[run] + pixels[r];
        const auto step = [&](int64_t k) __attribute__((always_inline)) {
            vf across[V];
#pragma GCC unroll 4
            for (int v = 0; v < V; ++v) across[v] = load(weights + v * W, W);
            weights += V * W;
#pragma GCC unroll 6
            for (int r = 0; r < R; ++r) {
                const vf down = splat(from[r][k]);
#pragma GCC unroll 4
                for (int v = 0; v < V; ++v) sums[r][v] = vfma(Depthwise ? load(from[r] + v * W, W) : down, across[v], sums[r][v]);
            }
        };
        if constexpr (Depthwise) {
            step(0);
        } else {
            int64_t k = 0;
            for (; k + 4 <= length; k += 4, ahead += 2 * pace) {
                __builtin_prefetch(ahead, 0, 2), step(k), step(k + 1);
                __builtin_prefetch(ahead + pace, 0, 2), step(k + 2), step(k + 3);
            }
            for (; k < length; ++k) step(k);
        }
    }
#pragma GCC unroll 24
    for (int k = 0; k < R * V; ++k) store(to + k / V * PITCH + k % V * W, sums[k / V][k % V], W);
}

using Tile = decltype(&tile<1, 1, false>);
template <int... K> INLINE Tile tile_of(int64_t rows, int64_t vectors, bool depthwise, std::integer_sequence<int, K...>) {
    static constexpr Tile table[][sizeof...(K)] = {{tile<K / VECTORS + 1, K % VECTORS + 1, false>...}, {tile<K / VECTORS + 1, K % VECTORS + 1, true>...}};
    return table[depthwise][(rows - 1) * VECTORS + vectors - 1];
}

void times_panel(const Runs& runs, const int64_t* pixels, int32_t count, const float* weights, int64_t lanes, bool depthwise, float* to) {
    const int32_t tiles = (count + ROWS - 1) / ROWS, rows = count / tiles, longer = count % tiles;
    const int32_t pace = (int32_t(2 * lanes * sizeof(float)) + tiles - 1) / tiles;
    const int64_t depth = runs.count * runs.length;
    const char* ahead = (const char*)(weights + depth * lanes);
    for (int32_t t = 0; t < tiles; ++t, ahead += pace * depth / 2) {
        const int64_t own = rows + (t < longer);
        tile_of(own, lanes / W, depthwise, std::make_integer_sequence<int, ROWS * VECTORS>{})(runs, pixels, weights, to, ahead, pace);
        pixels += own, to += own * PITCH;
    }
}

void copy_line(const Tensor& image, int64_t rows, int64_t width, int64_t sample, int64_t row, int64_t left, int64_t columns,
               int64_t channel, int64_t channels, float* to, int64_t pitch) {
    const int64_t *const steps = image.steps, before = lesser(columns, left < 0 ? -left : 0);
    const int64_t count = uint64_t(row) < uint64_t(rows) ? at_least<int64_t>(lesser(columns, width - left) - before, 0) : 0;
    const Matrix<float> from{image.data + sample * steps[0] + row * steps[1] + (left + before) * steps[2] + channel * steps[3], 0, steps[2], steps[3]};
    __builtin_memset(to, 0, before * pitch * sizeof(float));
    if (pitch < W) {
        for (int64_t k = 0; k < channels; ++k)
            for (int64_t x = 0; x < count; ++x) to[(before + x) * pitch + k] = *from.at(0, x, k).data;
    } else {
        copy_block(from, count, channels, to + before * pitch, pitch);
    }
    __builtin_memset(to + (before + count) * pitch, 0, (columns - before - count) * pitch * sizeof(float));
}

// Winograd's transform of three taps along one axis, for M outputs. M = 1 stands for one tap, and does nothing.
template <int M> constexpr int POINTS = M == 1 ? 1 : M + 2;

INLINE vf mix(float scale, vf a, vf b) { return vfma(splat(scale), a, b); }

template <int M> INLINE void to_points(const float* from, int64_t step, float* to, int64_t apart) {
    const auto d = [&](int k) { return load(from + k * step, W); };
    const auto put = [&](int p, vf value) { store(to + p * apart, value, W); };
    if constexpr (M == 1) {
        put(0, d(0));
    } else if constexpr (M == 2) {
        const vf d0 = d(0), d1 = d(1), d2 = d(2), d3 = d(3);
        put(0, d0 - d2), put(1, d1 + d2), put(2, d2 - d1), put(3, d3 - d1);
    } else {
        const vf d0 = d(0), d1 = d(1), d2 = d(2), d3 = d(3), d4 = d(4), d5 = d(5);
        const vf near_even = mix(-FAR2, d2, d4), near_odd = mix(-FAR2, d1, d3), far_even = mix(-NEAR2, d2, d4), far_odd = mix(-NEAR2, d1, d3);
        put(0, mix(NEAR2 * FAR2, d0, mix(-NEAR2 - FAR2, d2, d4))), put(5, mix(NEAR2 * FAR2, d1, mix(-NEAR2 - FAR2, d3, d5)));
        put(1, mix(NEAR, near_odd, near_even)), put(2, mix(-NEAR, near_odd, near_even));
        put(3, mix(FAR, far_odd, far_even)), put(4, mix(-FAR, far_odd, far_even));
    }
}

template <int M> INLINE void from_points(const float* from, int64_t apart, float* to, int64_t step) {
    const auto m = [&](int p) { return load(from + p * apart, W); };
    const auto put = [&](int k, vf value) { store(to + k * step, value, W); };
    if constexpr (M == 1) {
        put(0, m(0));
    } else if constexpr (M == 2) {
        const vf m0 = m(0), m1 = m(1), m2 = m(2), m3 = m(3);
        put(0, m0 + (m1 + m2)), put(1, (m1 - m2) + m3);
    } else {
        const vf m0 = m(0), m5 = m(5), near_even = m(1) + m(2), near_odd = m(1) - m(2), far_even = m(3) + m(4), far_odd = m(3) - m(4);
        put(0, m0 + (near_even + far_even)), put(1, mix(NEAR, near_odd, FAR * far_odd));
        put(2, mix(NEAR2, near_even, FAR2 * far_even)), put(3, mix(NEAR2 * NEAR, near_odd, mix(FAR2 * FAR, far_odd, m5)));
    }
}

// It takes a cache line of channels at a time.
template <int H, int M, bool Back> static void transform(float* pixels, int64_t down, int64_t across, float* points, int64_t apart, int64_t floats) {
    constexpr int LINE = 16;
    alignas(64) float half[POINTS<H>][POINTS<M>][LINE];
    for (int64_t first = 0; first < floats; first += LINE, pixels += LINE, points += LINE) {
        const int64_t end = lesser(LINE, floats - first);
        if constexpr (Back) {
            for (int p = 0; p < POINTS<H>; ++p)
                for (int64_t k = 0; k < end; k += W) from_points<M>(points + p * POINTS<M> * apart + k, apart, half[p][0] + k, LINE);
            for (int x = 0; x < M; ++x)
                for (int64_t k = 0; k < end; k += W) from_points<H>(half[0][x] + k, POINTS<M> * LINE, pixels + x * across + k, down);
        } else {
            for (int x = 0; x < POINTS<M>; ++x)
                for (int64_t k = 0; k < end; k += W) to_points<H>(pixels + x * across + k, down, half[0][x] + k, POINTS<M> * LINE);
            for (int p = 0; p < POINTS<H>; ++p)
                for (int64_t k = 0; k < end; k += W) to_points<M>(half[p][0] + k, LINE, points + p * POINTS<M> * apart + k, apart);
        }
    }
}

template <bool Back> static Transform* transform_of(const Filter& f) {
    return f.tile[0] == 4 ? transform<4, 4, Back> : f.tile[0] == 1 ? transform<1, 4, Back> : f.tile[1] == 4 ? transform<2, 4, Back> : transform<2, 2, Back>;
}
Transform* forward_transform(const Filter& f) { return transform_of<false>(f); }
Transform* inverse_transform(const Filter& f) { return transform_of<true>(f); }

}  // namespace nhwc
