// Matmuls, on the register tile of tiles.h.

// A right factor that has been cut into panels ahead of time, each NR columns of its whole depth.
struct Panels { const float* data; };

template <class T> static void pack(Matrix<T> b, int64_t depth, int64_t n, int threads, float* to) {
#pragma omp for nowait
    for (int64_t column = 0; column < n; column += NR) copy_block(b.at(0, 0, column), depth, lesser(NR, n - column), to + column * depth, NR);
}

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
