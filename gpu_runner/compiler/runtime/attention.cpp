// Attention, a chunk of keys at a time with a running max and sum, so that the scores never leave the L1 cache.
//
// The rows of the matrices that share their keys are stacked, and a stack is called a head here. A head with many rows
// has its keys and values packed for a register tile. One with few, as in decoding, reads them once where they lie.

namespace flash {

constexpr int STRIP = 6, VECTORS = W == 4 ? 4 : 2, PANEL = VECTORS * W;  // The register tile is STRIP by PANEL.
constexpr int64_t CHUNK = 256;         // The keys whose scores are held at once.
constexpr int64_t TALLEST = 8 * STRIP;  // The rows that pass a chunk while it is in the L2 cache.
constexpr int64_t FEW_ROWS = 12;       // With more, packing pays.
constexpr int64_t BLOCK = 32;          // The keys or values that few rows pass while those are in the L1 cache.
constexpr int64_t MANY_KEYS = 512;     // With fewer, splitting them between threads does not pay for its barriers.
constexpr int64_t EAGER_BLOCK = 512;   // Eager's causal kernel reads values up to the end of a row's block of this many.
constexpr float HIDDEN = -4000;        // A key whose logit is surely below this is masked.
constexpr float VANISHING = 200;       // A key this far below the row's max has a weight of exactly zero.
constexpr float LOWEST = -__FLT_MAX__;

struct Range {
    int64_t begin, end;
};

// One row of a head, and its running softmax.
struct Row {
    vf sums;
    float max;
    int64_t matrix, row;
    float* total;
};

// The largest magnitude among some vectors. It is NaN if any of them has one.
struct Magnitude {
    vi largest{};
    INLINE vf take(vf v) {
        largest = at_least(largest, (vi)v & INT32_MAX);
        return v;
    }
    float result() const {
        int32_t most = 0;
        for (int lane = 0; lane < W; ++lane) most = at_least(most, int32_t(largest[lane]));
        return bits<float>(most);
    }
};

template <class Op> INLINE float across_lanes(vf v) {
    Running<Op, float, 1> lanes(0.0f);
    lanes.part[0] = v;
    return lanes.result();
}

// The fewest parts to cut each of `count` things into, for the threads to get equal shares.
static int64_t parts_for(int64_t count, int threads) {
    int64_t parts = 1;
    while (count * parts % threads && count * parts < 8 * threads) ++parts;
    return parts;
}

// Starts `count` of a head's rows from `top`, and copies their queries. Returns the largest magnitude among those.
static float begin_rows(const Problem& p, int64_t head, int64_t top, int64_t count, Row* rows, float* queries, float* totals) {
    const int64_t depth = round_up(p.depth, W), width = round_up(p.width, PANEL);
    int64_t matrix = head * p.group + top / p.rows, row = top % p.rows;
    Magnitude magnitude;
    for (int64_t r = 0; r < count; row = 0, ++matrix) {
        const int64_t end = lesser(p.rows, row + count - r);
        for (Rows from = p.query(matrix, row, end, queries + r * depth); row < end; ++row, ++r, from.data += from.pitch) {
            rows[r] = {vf{}, LOWEST, matrix, row, totals + r * width};
            for_lanes<1>(0, p.depth, [&](int64_t k, auto lanes, int) { store(queries + r * depth + k, magnitude.take(load(from.data + k, lanes)), W); });
        }
    }
    return magnitude.result();
}

static void scale_row(float* total, int64_t width, vf by) {
    for (int64_t k = 0; k < width; k += W) store(total + k, load(total + k, W) * by, W);
}

// Turns the scores of some keys into weights, in place. If the rows `have_totals`, it rescales them to the new max.
static void weigh(const Problem& p, Row* rows, int64_t count, Range keys, float* scores, bool have_totals) {
    const int64_t length = keys.end - keys.begin, whole = length / W * W;
    const float factor = p.factor;
    for (int64_t r = 0; r < count; ++r) {
        Row& row = rows[r];
        float* const own = scores + r * CHUNK;
        if (p.logits.call) p.logits(row.matrix, row.row, keys.begin, keys.end, own);
        if (whole < length) store(own + whole, select(iota() < int32_t(length - whole), load(own + whole, W), splat(-inf)), W);
        Running<Peak, float, 2> max(row.max);
        for_lanes<2>(0, round_up(length, W), [&](int64_t k, auto, int u) { max.take(load(own + k, W), W, u); });
        const float top = max.result();
        if (have_totals && top > row.max) {
            const vf shrink = vexp_small(splat((row.max - top) * factor));
            row.sums *= shrink;
            scale_row(row.total, p.width, shrink);
        }
        row.max = top;
    }
    // A loop of its own, so that no exp waits for its row's max.
    for (int64_t r = 0; r < count; ++r) {
        float* const own = scores + r * CHUNK;
        const float top = rows[r].max;
        vf sums{};
        for (int64_t k = 0; k < length; k += W) {
            const vf weights = vexp_small((load(own + k, W) - top) * factor);
            store(own + k, weights, W);
            sums += weights;
        }
        rows[r].sums += sums;
    }
}

static void finish_rows(const Problem& p, const Row* rows, int64_t count) {
    for (int64_t r = 0; r < count; ++r) {
        const float sum = across_lanes<Sum>(rows[r].sums);
        scale_row(rows[r].total, p.width, splat(p.is_safe && sum == 0 ? 1 : 1 / sum));
    }
    for (int64_t r = 0; r < count; ++r) p.finish(rows[r].matrix, rows[r].row, 0, p.width, rows[r].total);
}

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

    void pack(int64_t wanted) {
        Magnitude of_keys, of_values;
        head = wanted;
        for (int64_t first = 0; first < p.keys; first += PANEL) {
            const int64_t count = lesser(PANEL, p.keys - first);
            Rows from = p.key(head * p.group, first, first + count, spare);
            for (int64_t j = 0; j < PANEL; j += W)
                for_lanes<1>(0, p.depth, [&](int64_t k, auto lanes, int) {
                    vf block[W];
#pragma GCC unroll 16
                    for (int r = 0; r < W; ++r) block[r] = of_keys.take(load(from.data + lesser(j + r, count - 1) * from.pitch + k, lanes));
                    transpose(block);
#pragma GCC unroll 16
                    for (int r = 0; r < lanes; ++r) store(keys + first * p.depth + (k + r) * PANEL + j, block[r], W);
                });
            from = p.value(head * p.group, first, first + count, spare);
            for (int64_t j = first; j < first + count; ++j, from.data += from.pitch)
                for (int64_t k = 0; k < width; k += W) {
                    const vf some = k < p.width ? load(from.data + k, int(lesser(W, p.width - k))) : vf{};
                    store(values + k / PANEL * PANEL * length + j * PANEL + k % PANEL, of_values.take(some), W);
                }
        }
        largest_key = of_keys.result(), has_finite_values = of_values.result() < inf;
    }

    // Returns the keys in `keys` from the first to the last that may count for the row, if no score is above `bound`.
    Range in_view(const Row& row, Range keys, float bound) const {
        const int64_t padded = round_up(keys.end - keys.begin, W);
        for (int64_t k = 0; k < padded; k += W) store(scores + k, splat(bound), W);
        p.logits(row.matrix, row.row, keys.begin, keys.end, scores);
        const auto is_hidden = [&](int64_t k) {
            return all((load(scores + k, W) * p.factor < HIDDEN) | (iota() >= int32_t(keys.end - keys.begin - k)));
        };
        Range found{0, padded};
        while (found.begin < found.end && is_hidden(found.end - W)) found.end -= W;
        while (found.begin < found.end && is_hidden(found.begin)) found.begin += W;
        return {keys.begin + found.begin, lesser(keys.begin + found.end, keys.end)};
    }

    // Drops the keys at either end that are masked in every row. It tries the ends first, to look at few that are not.
    Range unmasked(const Row* rows, int64_t count, int64_t length, float bound) const {
        int64_t begin = length, end = 0;
        for (int64_t r = count - 1; r >= 0; --r)
            for (int64_t at = length, step = r == count - 1 ? BLOCK : CHUNK; at > end; step = lesser(2 * step, CHUNK)) {
                const int64_t first = at_least(end, round_up(at, W) - step);
                if (const Range found = in_view(rows[r], {first, at}, bound); found.begin < found.end) end = found.end;
                at = first;
            }
        for (int64_t r = 0; r < count; ++r)
            for (int64_t at = 0, step = PANEL; at < lesser(begin, end); at += step, step = lesser(2 * step, CHUNK)) {
                const Range found = in_view(rows[r], {at, lesser(at + step, lesser(begin, end))}, bound);
                if (found.begin < found.end) begin = found.begin / PANEL * PANEL;
            }
        return {begin, end};
    }

    // Returns where the keys of some rows end. A value that is not finite must reach just the rows that it does in eager.
    int64_t causal_end(const Row* rows, int64_t count) const {
        if (!p.is_causal) return p.keys;
        const int64_t last = rows[0].matrix == rows[count - 1].matrix ? rows[count - 1].row : p.rows - 1;
        return lesser(p.keys, round_up(last + 1, has_finite_values ? W : EAGER_BLOCK));
    }

    // Computes `count` rows from `top`. If it `skips` masked keys, and a row has nothing larger in view, it writes
    // nothing and returns false.
    bool run(int64_t top, int64_t count, bool skips) {
        Row rows[TALLEST];
        Range ranges[TALLEST];
        bool is_trimmed[TALLEST];
        // Only finite scores and values vanish under a mask.
        const float bound = begin_rows(p, head, top, count, rows, queries, totals) * largest_key * p.depth * 2;
        skips = skips && bound < inf && has_finite_values;
        const int64_t strip = p.is_causal && !has_finite_values ? 1 : STRIP;
        for (int64_t r = 0; r < count; r += strip) {
            const int64_t height = lesser(strip, count - r), end = causal_end(rows + r, height);
            ranges[r] = skips ? unmasked(rows + r, height, end, bound) : Range{0, end};
            is_trimmed[r] = ranges[r].end - ranges[r].begin < end;
        }
        for (int64_t chunk = 0; chunk < p.keys; chunk += CHUNK)
            for (int64_t r = 0; r < count; r += strip) {
                const Range some{at_least(chunk, ranges[r].begin), lesser(chunk + CHUNK, ranges[r].end)};
                const int64_t height = lesser(strip, count - r), n = some.end - some.begin;
                const bool adds = some.begin > ranges[r].begin;
                if (n <= 0) continue;
                strip_times(height, queries + r * depth, depth, keys + some.begin * p.depth, PANEL * p.depth, p.depth, n, scores, CHUNK, false);
                weigh(p, rows + r, height, some, scores, adds);
                strip_times(height, scores, CHUNK, values + some.begin * PANEL, PANEL * length, n, width, rows[r].total, width, adds);
            }
        for (int64_t r = 0; skips && r < count; ++r)
            if (is_trimmed[r / STRIP * STRIP] && !(rows[r].max > LOWEST && rows[r].max * p.factor > HIDDEN + VANISHING)) return false;
        finish_rows(p, rows, count);
        return true;
    }
};

static void attend_packed(const Problem& p, int threads) {
    const int64_t heads = p.matrices / p.group, rows = p.rows * p.group, parts = lesser(parts_for(heads, threads), pieces(rows, STRIP));
    const int64_t tall = even_piece(pieces(rows, parts), TALLEST, STRIP), tasks = heads * parts;
    const bool skips = p.may_hide && p.keys > BLOCK;
    Packed packed{p};
    // A thread's tasks are neighbours, so that it packs few heads. Masks can make some heads much quicker than others.
    const int64_t batch = pieces(tasks, parts == 1 && rows * p.keys >= 64 * 64 ? 16 * threads : threads);
#pragma omp for schedule(dynamic, batch) nowait
    for (int64_t task = 0; task < tasks; ++task)
        // The parts of a head take turns, since under a causal mask the later rows have more keys.
        for (int64_t top = task % parts * tall; top < rows; top += parts * tall) {
            if (packed.head != task / parts) packed.pack(task / parts);
            if (!packed.run(top, lesser(tall, rows - top), skips)) packed.run(top, lesser(tall, rows - top), false);
        }
}

// Lane k of the result is the sum of the lanes of v[k].
INLINE vf lane_sums(vf (&v)[W]) {
    transpose(v);
#pragma GCC unroll 16
    for (int k = 1; k < W; ++k) v[0] += v[k];
    return v[0];
}

static void score_row(const float* query, Rows keys, int64_t count, int64_t depth, float* scores) {
    for (int64_t j = 0; j < count; j += W) {
        vf sums[W];
        const float* own[W];
#pragma GCC unroll 16
        for (int r = 0; r < W; ++r) sums[r] = vf{}, own[r] = keys.data + lesser(j + r, count - 1) * keys.pitch;
        for_lanes<1>(0, depth, [&](int64_t k, auto lanes, int) {
#pragma GCC unroll 16
            for (int r = 0; r < W; ++r) sums[r] = vfma(load(query + k, W), load(own[r] + k, lanes), sums[r]);
        });
        store(scores + j, lane_sums(sums), W);
    }
}

// Adds weighted values to columns [k, width) of a total, V vectors at a time and then fewer.
template <int V = 8> static void add_values(const float* weights, Rows values, int64_t count, int64_t k, int64_t width, float* total) {
    for (; V == 1 ? k < width : k + V * W <= width; k += V * W) {
        const int lanes = V == 1 ? lesser(W, width - k) : W;
        vf sums[V];
#pragma GCC unroll 8
        for (int v = 0; v < V; ++v) sums[v] = vf{};
        for (int64_t j = 0; j < count; ++j)
#pragma GCC unroll 8
            for (int v = 0; v < V; ++v) sums[v] = vfma(splat(weights[j]), load(values.data + j * values.pitch + k + v * W, lanes), sums[v]);
#pragma GCC unroll 8
        for (int v = 0; v < V; ++v) store(total + k + v * W, load(total + k + v * W, W) + sums[v], W);
    }
    if constexpr (V > 1)
        if (k < width) add_values<V / 2>(weights, values, count, k, width, total);
}

static bool are_all_zero(const float* weights, int64_t count) {
    for (int64_t r = 0; r < count; ++r)
        for (int64_t k = 0; k < BLOCK; k += W)
            if (!all(load(weights + r * CHUNK + k, W) == 0)) return false;
    return true;
}

// Takes a few rows past some of their keys. A whole block of values that no row weighs, such as the empty part of a
// static cache, is not read. Its keys are, since a NaN in one shows through a mask.
static void run_in_place(const Problem& p, int64_t head, int64_t top, int64_t count, Range keys, Row* rows, float* totals) {
    const int64_t depth = round_up(p.depth, W), width = round_up(p.width, PANEL);
    float* const scores = scratch<2>(FEW_ROWS * (CHUNK + depth) + BLOCK * (depth + width));
    float *const queries = scores + FEW_ROWS * CHUNK, *const spare = queries + FEW_ROWS * depth;
    begin_rows(p, head, top, count, rows, queries, totals);
    __builtin_memset(totals, 0, count * width * sizeof(float));
    for (int64_t chunk = keys.begin; chunk < keys.end; chunk += CHUNK) {
        const int64_t length = lesser(CHUNK, keys.end - chunk);
        for (int64_t j = 0; j < length; j += BLOCK) {
            const int64_t n = lesser(BLOCK, length - j);
            const Rows some = p.key(head * p.group, chunk + j, chunk + j + n, spare);
            for (int64_t r = 0; r < count; ++r) score_row(queries + r * depth, some, n, p.depth, scores + r * CHUNK + j);
        }
        weigh(p, rows, count, {chunk, chunk + length}, scores, chunk > keys.begin);
        for (int64_t j = 0; j < length; j += BLOCK) {
            const int64_t n = lesser(BLOCK, length - j);
            if (p.may_hide && n == BLOCK && are_all_zero(scores + j, count)) continue;
            const Rows some = p.value(head * p.group, chunk + j, chunk + j + n, spare);
            for (int64_t r = 0; r < count; ++r) add_values(scores + r * CHUNK + j, some, n, 0, p.width, rows[r].total);
        }
    }
}

// Merges into a row the same row's state for other keys.
static void merge(const Problem& p, Row& row, const Row& other) {
    const float top = at_least(row.max, other.max);
    const vf mine = vexp_small(splat((row.max - top) * p.factor)), theirs = vexp_small(splat((other.max - top) * p.factor));
    row.max = top, row.sums = row.sums * mine + other.sums * theirs;
    for (int64_t k = 0; k < p.width; k += W) store(row.total + k, load(row.total + k, W) * mine + load(other.total + k, W) * theirs, W);
}

// Cuts each head's keys into parts, so that the threads have equal shares and no key is read twice.
static void attend_in_parts(const Problem& p, int64_t keys, int64_t parts) {
    const int64_t heads = p.matrices / p.group, count = p.rows * p.group, width = round_up(p.width, PANEL);
    const int64_t step = round_up(pieces(keys, parts), BLOCK), states = heads * parts * count;
    float* totals;
    bool is_owner = false;
#pragma omp single copyprivate(totals)
    totals = scratch<3>(states * (width + sizeof(Row) / sizeof(float))), is_owner = true;
    Row* const rows = (Row*)(totals + states * width);
#pragma omp for schedule(static)
    for (int64_t task = 0; task < heads * parts; ++task) {
        const int64_t begin = task % parts * step;
        run_in_place(p, task / parts, 0, count, {begin, lesser(begin + step, keys)}, rows + task * count, totals + task * count * width);
    }
    // Only its owner knows how long the memory stays as it is.
    for (int64_t head = 0; is_owner && head < heads; ++head) {
        Row* const own = rows + head * parts * count;
        for (int64_t r = count; r < parts * count; ++r) merge(p, own[r % count], own[r]);
        finish_rows(p, own, count);
    }
}

void attend(const Problem& p) {
    const int threads = omp_get_num_threads(), thread = omp_get_thread_num();
    const int64_t count = p.rows * p.group, all_rows = p.matrices * p.rows;
    if (count > FEW_ROWS) return attend_packed(p, threads);
    const int64_t keys = p.is_causal ? lesser(p.keys, EAGER_BLOCK) : p.keys;
    const int64_t parts = lesser(parts_for(p.matrices / p.group, threads), 2 * keys / MANY_KEYS);
    if (parts > 1) return attend_in_parts(p, keys, parts);
    Row rows[FEW_ROWS];
    float* const totals = scratch<3>(FEW_ROWS * round_up(p.width, PANEL));
    for (int64_t at = all_rows * thread / threads, end = all_rows * (thread + 1) / threads; at < end;) {
        const int64_t height = lesser(count - at % count, end - at);
        run_in_place(p, at / count, at % count, height, {0, keys}, rows, totals);
        finish_rows(p, rows, height);
        at += height;
    }
}

}  // namespace flash
