// What the template kernels share: a register tile, and copies of its operands in its order.

#include <omp.h>

#include <vector>

// A tile of results is MR rows by NV vectors, which with its operands fills the registers.
constexpr int MR = W == 8 ? 4 : 8, NV = 3, NR = NV * W;

INLINE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t pieces(int64_t whole, int64_t piece) { return (whole + piece - 1) / piece; }
INLINE int64_t round_up(int64_t n, int64_t unit) { return pieces(n, unit) * unit; }

// At most `most`, a multiple of `unit`, and as even as that allows.
INLINE int64_t even_piece(int64_t whole, int64_t most, int64_t unit) {
    return round_up(pieces(whole, pieces(whole, most)), unit);
}

// An odd number of cache lines, so that rows this far apart share no cache set.
INLINE int64_t skewed(int64_t floats) { return round_up(floats, 16) | 16; }

// This thread's own memory, which it keeps between calls.
template <int Use> static float* scratch(int64_t floats) {
    static thread_local std::vector<float> held;
    if (int64_t(held.size()) < floats + 16) held = std::vector<float>(floats + 16);
    return (float*)round_up(int64_t(held.data()), 64);
}

// to[r][v] (+)= the sum over k of left(k, r) * right(k, v). Adding last makes a long sum a blocked one, which rounds less.
template <int V, class Left, class Right>
INLINE void register_tile(int64_t depth, Left left, Right right, float* to, int64_t pitch, bool adds) {
    vf sums[MR][V];
#pragma GCC unroll 8
    for (int r = 0; r < MR; ++r)
#pragma GCC unroll 3
        for (int v = 0; v < V; ++v) sums[r][v] = vf{};
#pragma GCC unroll 4
    for (int64_t k = 0; k < depth; ++k) {
        vf across[V];
#pragma GCC unroll 3
        for (int v = 0; v < V; ++v) across[v] = load(right(k, v), W);
#pragma GCC unroll 8
        for (int r = 0; r < MR; ++r) {
            const vf down = splat(left(k, r));
#pragma GCC unroll 3
            for (int v = 0; v < V; ++v) sums[r][v] = vfma(down, across[v], sums[r][v]);
        }
    }
#pragma GCC unroll 8
    for (int r = 0; r < MR; ++r)
#pragma GCC unroll 3
        for (int v = 0; v < V; ++v) store(to + r * pitch + v * W, adds ? load(to + r * pitch + v * W, W) + sums[r][v] : sums[r][v], W);
}

// Lanes First, W + First, First + 1, W + First + 1, ... of a followed by b.
template <int First, int... L> INLINE vf zip(vf a, vf b, std::integer_sequence<int, L...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (First + L / 2 + L % 2 * W)...);
#else
    return __builtin_shuffle(a, b, vi{(First + L / 2 + L % 2 * W)...});
#endif
}
template <int First> INLINE vf zip(vf a, vf b) { return zip<First>(a, b, std::make_integer_sequence<int, W>{}); }

INLINE void transpose(vf (&rows)[W]) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    vf pairs[8], fours[8];
#pragma GCC unroll 4
    for (int r = 0; r < 8; r += 2)
        pairs[r] = _mm256_unpacklo_ps(rows[r], rows[r + 1]), pairs[r + 1] = _mm256_unpackhi_ps(rows[r], rows[r + 1]);
#pragma GCC unroll 4
    for (int r = 0; r < 4; ++r) {
        const vf a = pairs[r / 2 * 4 + r % 2], b = pairs[r / 2 * 4 + r % 2 + 2];
        fours[2 * r] = _mm256_shuffle_ps(a, b, 0x44), fours[2 * r + 1] = _mm256_shuffle_ps(a, b, 0xEE);
    }
#pragma GCC unroll 4
    for (int r = 0; r < 4; ++r) {
        rows[r] = _mm256_permute2f128_ps(fours[r], fours[r + 4], 0x20);
        rows[r + 4] = _mm256_permute2f128_ps(fours[r], fours[r + 4], 0x31);
    }
#else
    for (int round = 1; round < W; round *= 2) {
        vf zipped[W];
#pragma GCC unroll 8
        for (int r = 0; r < W / 2; ++r)
            zipped[2 * r] = zip<0>(rows[r], rows[r + W / 2]), zipped[2 * r + 1] = zip<W / 2>(rows[r], rows[r + W / 2]);
        __builtin_memcpy(rows, zipped, sizeof zipped);
    }
#endif
}

template <class T> struct Matrix {
    const T* data;
    int64_t next, down, across;  // The steps to the next matrix, row and column.
    INLINE Matrix at(int64_t matrix, int64_t row, int64_t column) const {
        return {data + matrix * next + row * down + column * across, next, down, across};
    }
    INLINE Matrix transposed() const { return {data, next, across, down}; }
};

// As float32 in rows `pitch` apart, filled out with zeros to whole vectors.
template <class T> static void copy_block(Matrix<T> from, int64_t rows, int64_t columns, float* to, int64_t pitch) {
    int64_t row = 0;
    for (; from.across != 1 && from.down == 1 && row + W <= rows; row += W)
        for (int64_t column = 0; column < columns; column += W) {
            vf block[W];
#pragma GCC unroll 16
            for (int k = 0; k < W; ++k) block[k] = column + k < columns ? load(from.at(0, row, column + k).data, W) : vf{};
            transpose(block);
#pragma GCC unroll 16
            for (int k = 0; k < W; ++k) store(to + (row + k) * pitch + column, block[k], W);
        }
    for (; row < rows; ++row)
        if (const T* source = from.data + row * from.down; from.across == 1)
            for_lanes<1>(0, columns, [&](int64_t k, auto lanes, int) { store(to + row * pitch + k, load(source + k, lanes), W); });
        else
            for (int64_t k = 0; k < columns; k += W)
                store(to + row * pitch + k, gather(source, [&](int lane) { return (k + lane) * from.across; }, lesser(W, columns - k)), W);
}

// Rows of `left` times one panel, which is `depth` rows of NR, into `to`. Both must have room for whole tiles.
// Meanwhile it fetches the panel `next`.
template <int V = NV>
static void times_panel(const float* left, int64_t left_pitch, const float* panel, int64_t rows, int64_t depth, int64_t columns,
                        float* to, int64_t pitch, bool adds, const float* next = nullptr) {
    if constexpr (V > 1)
        if (columns <= (V - 1) * W) return times_panel<V - 1>(left, left_pitch, panel, rows, depth, columns, to, pitch, adds, next);
    const int64_t lines = next ? pieces(depth * NR / 16, pieces(rows, MR)) : 0;
    for (int64_t row = 0; row < rows; row += MR, left += MR * left_pitch) {
        for (int64_t line = 0; line < lines; ++line, next += 16) __builtin_prefetch(next, 0, 2);
        register_tile<V>(
            depth, [=](int64_t k, int r) { return left[r * left_pitch + k]; }, [=](int64_t k, int v) { return panel + k * NR + v * W; },
            to + row * pitch, pitch, adds);
    }
}

// A panel of this depth stays in L1 while the rows pass it.
constexpr int64_t PANEL_DEPTH = W == 16 ? 128 : 256;
