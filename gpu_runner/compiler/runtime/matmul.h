// Matmuls. One register tile does all the arithmetic, on operands that have been copied into its order.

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

// A right factor that has been cut into panels ahead of time, each NR columns of its whole depth.
struct Panels { const float* data; };

template <class T> static void pack(Matrix<T> b, int64_t depth, int64_t n, int threads, float* to) {
#pragma omp for nowait
    for (int64_t column = 0; column < n; column += NR) copy_block(b.at(0, 0, column), depth, lesser(NR, n - column), to + column * depth, NR);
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

// With so few rows the right factor's bytes set the time, so it is read once where it lies.
template <int Rows, class A, class B> static void dots(Matrix<A> a, Matrix<B> b, int64_t rows, int64_t columns, int64_t depth, float* to, int64_t pitch) {
    for (int64_t column = 0; column < columns; column += 3) {
        const B* right[3];
        for (int c = 0; c < 3; ++c) right[c] = b.at(0, 0, lesser(column + c, columns - 1)).data;
        for (int64_t row = 0; row < rows; row += Rows) {
            const A* left[Rows];
            for (int r = 0; r < Rows; ++r) left[r] = a.at(0, lesser(row + r, rows - 1), 0).data;
            vf sums[Rows][3] = {};
            for_lanes<1>(0, depth, [&](int64_t k, auto lanes, int) {
                const vf across[3] = {load(right[0] + k, lanes), load(right[1] + k, lanes), load(right[2] + k, lanes)};
#pragma GCC unroll 4
                for (int r = 0; r < Rows; ++r) {
                    const vf down = load(left[r] + k, lanes);
#pragma GCC unroll 3
                    for (int c = 0; c < 3; ++c) sums[r][c] = vfma(down, across[c], sums[r][c]);
                }
#pragma GCC unroll 3
                for (int c = 0; c < 3; ++c) __builtin_prefetch(right[c] + 3 * b.across + k, 0, 2);
            });
#pragma GCC unroll 4
            for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 3
                for (int c = 0; c < 3; ++c) {
                    Running<Sum, float, 1> lanes(0.0f);
                    lanes.part[0] = sums[r][c];
                    to[(row + r) * pitch + column + c] = lanes.result();
                }
        }
    }
}

// The product's transpose is b' a', so the roles can be exchanged: `a` is cut into panels, and the columns of `b`, which
// are a linear layer's rows of weights, are broadcast from where they lie. Column j of the block goes to row j of `to`.
template <int V = NV>
static void panel_times(const float* panel, const float* b, int64_t across, int64_t rows, int64_t depth, int64_t columns,
                        float* to, int64_t pitch, bool adds) {
    if constexpr (V > 1)
        if (rows <= (V - 1) * W) return panel_times<V - 1>(panel, b, across, rows, depth, columns, to, pitch, adds);
    for (int64_t column = 0; column < columns; column += MR) {
        const float* own[MR];
        for (int c = 0; c < MR; ++c) {
            own[c] = b + lesser(column + c, columns - 1) * across;
            // Two lines of the next tile's column are enough to set the hardware's prefetcher going.
            __builtin_prefetch(own[c] + MR * across, 0, 2), __builtin_prefetch(own[c] + MR * across + 16, 0, 2);
        }
        register_tile<V>(
            depth, [&](int64_t k, int c) { return own[c][k]; }, [=](int64_t k, int v) { return panel + k * NR + v * W; },
            to + column * pitch, pitch, adds);
    }
}

// As `multiply`, for a float32 `b` whose columns are contiguous. It copies nothing of `b`.
template <class A, class Finish>
static void multiply_in_place(Matrix<A> a, Matrix<float> b, int64_t matrices, int64_t m, int64_t depth, int64_t n, int threads, Finish finish) {
    const int64_t step = even_piece(depth, PANEL_DEPTH, W), tall = even_piece(m, 4 * NR, NR);
    int64_t wide = even_piece(n, 512, 16);
    for (int64_t count; count = matrices * pieces(m, tall) * pieces(n, wide), count % threads && count < 8 * threads && wide > 32;) wide -= 16;
    const int64_t pitch = skewed(wide);
#pragma omp for collapse(3) schedule(dynamic) nowait
    for (int64_t matrix = 0; matrix < matrices; ++matrix)
        for (int64_t top = 0; top < m; top += tall)
            for (int64_t first = 0; first < n; first += wide) {
                const int64_t rows = lesser(tall, m - top), columns = lesser(wide, n - first);
                float* const turned = scratch<0>(tall * wide + NR * (step + pitch));
                float *const panel = turned + tall * wide, *const sums = panel + NR * step;
                for (int64_t k = 0; k < depth; k += step)
                    for (int64_t row = 0; row < rows; row += NR) {
                        const int64_t steps = lesser(step, depth - k), height = lesser(NR, rows - row);
                        copy_block(a.at(matrix, top + row, k).transposed(), steps, height, panel, NR);
                        panel_times(panel, b.at(matrix, k, first).data, b.across, height, steps, columns, turned + row * wide, NR, k > 0);
                    }
                for (int64_t row = 0; row < rows; row += NR) {
                    const int64_t height = lesser(NR, rows - row);
                    copy_block(Matrix<float>{turned + row * wide, 0, 1, NR}, round_up(height, W), columns, sums, pitch);
                    for (int64_t r = 0; r < height; ++r) finish(matrix, top + row + r, first, first + columns, sums + r * pitch);
                }
            }
}

// Calls finish(matrix, row, begin, end, values) on every piece of every row of the product. values[0] is column `begin`.
template <class A, class B, class Finish>
static void multiply(Matrix<A> a, B b, int64_t matrices, int64_t m, int64_t depth, int64_t n, int threads, Finish finish) {
    constexpr bool is_packed = std::is_same_v<B, Panels>;
    bool by_dots = false;
    if constexpr (!is_packed) by_dots = a.across == 1 && b.down == 1 && (m <= 16 || n < W);
    // Transposing the results is less work than transposing `b`, unless the product is tall and shallow.
    if constexpr (std::is_same_v<B, Matrix<float>>)
        if (!by_dots && b.down == 1 && m >= W && lesser(m, 256) < 2 * depth) return multiply_in_place(a, b, matrices, m, depth, n, threads, finish);
    const int64_t step = even_piece(depth, PANEL_DEPTH, W), left_pitch = skewed(step);
    int64_t tall = even_piece(m, 256, MR), wide = even_piece(n, 12 * NR, NR);
    // Smaller blocks until the threads have equal shares.
    for (int64_t count; count = matrices * pieces(m, tall) * pieces(n, wide), count % threads && count < 8 * threads;)
        if (wide > NR && (wide >= tall || tall <= 8 * MR)) wide -= NR;
        else if (tall > MR) tall -= MR;
        else break;
    const int64_t pitch = skewed(wide + 2);
#pragma omp for collapse(3) schedule(dynamic) nowait
    for (int64_t matrix = 0; matrix < matrices; ++matrix)
        for (int64_t top = 0; top < m; top += tall)
            for (int64_t first = 0; first < n; first += wide) {
                const int64_t rows = lesser(tall, m - top), columns = lesser(wide, n - first);
                float* const sums = scratch<0>(tall * (pitch + left_pitch) + step * NR);
                float *const left = sums + tall * pitch, *const panel = left + tall * left_pitch;
                if constexpr (!is_packed) {
                    if (by_dots && rows == 1) dots<1>(a.at(matrix, top, 0), b.at(matrix, 0, first), rows, columns, depth, sums, pitch);
                    if (by_dots && rows > 1) dots<4>(a.at(matrix, top, 0), b.at(matrix, 0, first), rows, columns, depth, sums, pitch);
                }
                for (int64_t k = 0; k < depth && !by_dots; k += step) {
                    const int64_t steps = lesser(step, depth - k);
                    copy_block(a.at(matrix, top, k), rows, steps, left, left_pitch);
                    for (int64_t row = rows; row % MR; ++row) __builtin_memset(left + row * left_pitch, 0, steps * sizeof(float));
                    for (int64_t column = 0; column < columns; column += NR) {
                        const int64_t width = lesser(NR, columns - column);
                        if constexpr (is_packed) {
                            const float* const own = b.data + (first + column) * depth + k * NR;
                            const float* const next = column + NR < columns ? own + NR * depth : own - column * depth + steps * NR;
                            times_panel(left, left_pitch, own, rows, steps, width, sums + column, pitch, k > 0, next);
                        } else {
                            copy_block(b.at(matrix, k, first + column), steps, width, panel, NR);
                            times_panel(left, left_pitch, panel, rows, steps, width, sums + column, pitch, k > 0);
                        }
                    }
                }
                for (int64_t row = 0; row < rows; ++row) finish(matrix, top + row, first, first + columns, sums + row * pitch);
            }
}
