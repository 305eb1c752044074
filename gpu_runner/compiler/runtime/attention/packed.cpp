// Attention for heads with many rows, whose keys and values are packed for a register tile.

namespace flash {

constexpr int64_t TALLEST = 8 * STRIP;    // The rows that pass a chunk while it is in the L2 cache.
constexpr int64_t SMALL_HEAD = 48 << 10;  // The floats of a head whose successor fits in the L2 cache beside it.

// Up to R rows of `left`, times panels that are `depth` rows of PANEL and lie `next` apart.
template <int R = STRIP>
static void strip_times(int64_t rows, const float* left, int64_t left_pitch, const float* panels, int64_t next, int64_t depth,
                        int64_t columns, float* to, int64_t pitch, bool adds) {
    if constexpr (R > 1)
        if (rows < R) return strip_times<R - 1>(rows, left, left_pitch, panels, next, depth, columns, to, pitch, adds);
    for (const float* const end = to + columns; to < end; to += PANEL, panels += next) {
        vf sums[R * VECTORS];
#pragma GCC unroll 24
        for (int s = 0; s < R * VECTORS; ++s) sums[s] = vf{};
#pragma GCC unroll 2
        for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 24
            for (int s = 0; s < R * VECTORS; ++s)
                sums[s] = vfma(splat(left[s / VECTORS * left_pitch + k]), load(panels + k * PANEL + s % VECTORS * W, W), sums[s]);
        }
#pragma GCC unroll 24
        for (int s = 0; s < R * VECTORS; ++s) {
            float* const at = to + s / VECTORS * pitch + s % VECTORS * W;
            store(at, adds ? load(at, W) + sums[s] : sums[s], W);
        }
    }
}

// One thread's state for heads with many rows.
struct Packed {
    const Problem& p;
    const int64_t depth = round_up(p.depth, W), width = round_up(p.width, PANEL), length = round_up(p.keys, PANEL);
    float* const keys = scratch<2>(length * (p.depth + width) + TALLEST * (depth + width) + STRIP * CHUNK + PANEL * (depth + width));
    float *const values = keys + length * p.depth, *const queries = values + length * width, *const totals = queries + TALLEST * depth;
    float *const scores = totals + TALLEST * width, *const spare = scores + STRIP * CHUNK;
    int64_t head = -1;
    float largest_key = 0;
    bool has_finite_values = true;
    Ahead next_keys, next_values, next_queries;

    bool is_small() const { return (p.keys + p.rows) * (p.depth + p.width) <= SMALL_HEAD; }

    void look_ahead(int64_t to) {
        next_keys = {p.key, to * p.group, {0, p.keys}, p.depth}, next_values = {p.value, to * p.group, {0, p.keys}, p.width};
        next_queries = {p.query, to * p.group, {0, p.rows}, p.depth};
    }

    void pack(int64_t wanted) {
        Magnitude of_keys, of_values;
        const bool is_fetched = head >= 0 && wanted == head + 1 && is_small();
        head = wanted;
        if (!is_fetched) look_ahead(head), next_keys.fetch(PANEL), next_values.fetch(PANEL);
        for (int64_t first = 0; first < p.keys; first += PANEL) {
            const int64_t count = lesser(PANEL, p.keys - first);
            next_keys.fetch(PANEL), next_values.fetch(PANEL);
            pack_panel(p.key(head * p.group, first, first + count, spare), count, p.depth, keys + first * p.depth, of_keys);
            const Rows from = p.value(head * p.group, first, first + count, spare);
            for (int64_t k = 0; k < width; k += W) {
                float* const to = values + k / PANEL * PANEL * length + first * PANEL + k % PANEL;
                const int lanes = at_least(int64_t(0), lesser(W, p.width - k));
                for (int64_t j = 0; j < count; ++j) store(to + j * PANEL, of_values.take(load(from.data + j * from.pitch + k, lanes)), W);
            }
        }
        largest_key = of_keys.result(), has_finite_values = of_values.result() < inf;
        if (is_small() && (head + 1) * p.group < p.matrices) look_ahead(head + 1);
    }

    // Returns where the keys of some rows end. A value that is not finite must reach just the rows that it does in eager.
    int64_t causal_end(const Row* rows, int64_t count) const {
        if (!p.is_causal) return p.keys;
        const int64_t last = rows[0].matrix == rows[count - 1].matrix ? rows[count - 1].row : p.rows - 1;
        return lesser(p.keys, round_up(last + 1, has_finite_values ? W : EAGER_BLOCK));
    }

    // Computes `count` rows from `top`. If it `skips` masked keys that turn out to count, it does their rows again.
    void run(int64_t top, int64_t count, bool skips) {
        Row rows[TALLEST];
        Range ranges[TALLEST];
        bool is_done[TALLEST] = {};
        // Only finite scores and values vanish under a mask.
        const float bound = begin_rows(p, head, top, count, rows, queries, totals) * largest_key * p.depth * 2;
        skips = skips && bound < inf && has_finite_values;
        const int64_t strip = p.is_causal && !has_finite_values ? 1 : STRIP, share = pieces(STRIP * p.keys, p.rows * p.group);
        for (int64_t r = 0; r < count; r += strip) {
            const int64_t height = lesser(strip, count - r), end = causal_end(rows + r, height);
            ranges[r] = skips ? unmasked(p, rows + r, height, end, bound) : Range{0, end};
        }
        for (int64_t chunk = 0; chunk < p.keys; chunk += CHUNK)
            for (int64_t r = 0; r < count; r += strip) {
                const Range all = ranges[r], some{at_least(chunk, all.begin), lesser(chunk + CHUNK, all.end)};
                const int64_t height = lesser(strip, count - r), n = some.end - some.begin;
                const bool adds = some.begin > all.begin;
                if (n <= 0) continue;
                next_keys.fetch(share);
                strip_times(height, queries + r * depth, depth, keys + some.begin * p.depth, PANEL * p.depth, p.depth, n, scores, CHUNK, false);
                next_queries.fetch(STRIP);
                weigh(p, rows + r, height, some, scores, adds);
                next_values.fetch(share);
                strip_times(height, scores, CHUNK, values + some.begin * PANEL, PANEL * length, n, width, rows[r].total, width, adds);
                if (some.end < all.end) continue;
                is_done[r] = all.end - all.begin == causal_end(rows + r, height) || outweigh_masked(p, rows + r, height);
                if (is_done[r]) finish_rows(p, rows + r, height);
            }
        for (int64_t r = 0; r < count; r += strip)
            if (!is_done[r]) run(top + r, lesser(strip, count - r), false);
    }
};

void attend_packed(const Problem& p, int threads) {
    const int64_t heads = p.matrices / p.group, rows = p.rows * p.group, parts = lesser(parts_for(heads, threads), pieces(rows, STRIP));
    const int64_t tall = even_piece(pieces(rows, parts), TALLEST, STRIP), tasks = heads * parts;
    const bool skips = p.may_hide && p.keys > 2 * PANEL;
    Packed packed{p};
    // A thread's tasks are neighbours, so that it packs few heads. Masks can make some heads much quicker than others.
    const int64_t batch = pieces(tasks, parts == 1 && rows * p.keys >= 64 * 64 ? 16 * threads : threads);
#pragma omp for schedule(dynamic, batch) nowait
    for (int64_t task = 0; task < tasks; ++task)
        // The parts of a head take turns, since under a causal mask the later rows have more keys.
        for (int64_t top = task % parts * tall; top < rows; top += parts * tall) {
            if (packed.head != task / parts) packed.pack(task / parts);
            packed.run(top, lesser(tall, rows - top), skips);
        }
}

}  // namespace flash
