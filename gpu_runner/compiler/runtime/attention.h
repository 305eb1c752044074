// Attention, on the register tile of tiles.h.

// weigh(q k) v, a few rows at a time, so that the scores never leave the cache. weigh(matrix, row, scores, weights)
// turns one row of n into the other.
template <class Q, class K, class V, class Weigh, class Finish>
static void attend(Matrix<Q> q, Matrix<K> k, Matrix<V> v, int64_t matrices, int64_t m, int64_t depth, int64_t n, int64_t width,
                   int threads, Weigh weigh, Finish finish) {
    const int64_t tall = even_piece(m, 8 * MR, MR), step = even_piece(n, PANEL_DEPTH, W);
    const int64_t q_pitch = skewed(depth), pitch = skewed(n), out_pitch = skewed(width);
    {
        const int64_t key_floats = round_up(n, NR) * depth, value_floats = round_up(width, NR) * n;
        float *const keys = scratch<0>(key_floats + value_floats + tall * (q_pitch + 2 * pitch + out_pitch)), *const values = keys + key_floats;
        float *const queries = values + value_floats, *const scores = queries + tall * q_pitch;
        float *const weights = scores + tall * pitch, *const sums = weights + tall * pitch;
        __builtin_memset(queries, 0, tall * (q_pitch + 2 * pitch) * sizeof(float));
        int64_t held = -1;
#pragma omp for collapse(2) schedule(static) nowait
        for (int64_t matrix = 0; matrix < matrices; ++matrix)
            for (int64_t top = 0; top < m; top += tall) {
                if (held != matrix) {
                    for (int64_t j = 0; j < n; j += NR) copy_block(k.at(matrix, 0, j), depth, lesser(NR, n - j), keys + j * depth, NR);
                    for (int64_t j = 0; j < width; j += NR) copy_block(v.at(matrix, 0, j), n, lesser(NR, width - j), values + j * n, NR);
                    held = matrix;
                }
                const int64_t rows = lesser(tall, m - top);
                copy_block(q.at(matrix, top, 0), rows, depth, queries, q_pitch);
                for (int64_t j = 0; j < n; j += NR) times_panel(queries, q_pitch, keys + j * depth, rows, depth, n - j, scores + j, pitch, false);
                for (int64_t row = 0; row < rows; ++row) weigh(matrix, top + row, scores + row * pitch, weights + row * pitch);
                for (int64_t at = 0; at < n; at += step)
                    for (int64_t j = 0; j < width; j += NR)
                        times_panel(weights + at, pitch, values + j * n + at * NR, rows, lesser(step, n - at), width - j, sums + j, out_pitch, at > 0);
                for (int64_t row = 0; row < rows; ++row) finish(matrix, top + row, 0, width, sums + row * out_pitch);
            }
    }
}
