// Attention for heads with few rows, whose keys and values are read once where they lie.

namespace flash {

constexpr int64_t FEW_ROWS = 12;    // With more, packing pays.
constexpr int64_t BLOCK = 32;       // The keys or values that few rows pass while those are in the L1 cache.
constexpr int64_t MANY_KEYS = 512;  // With fewer, splitting them between threads does not pay for its barriers.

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
    // With several rows there is enough arithmetic for the hardware's prefetcher to fall idle.
    const int64_t matrix = head * p.group, share = pieces(BLOCK, count);
    Ahead ahead{p.key, matrix, keys, p.depth};
    ahead.fetch(BLOCK);
    for (int64_t chunk = keys.begin; chunk < keys.end; chunk += CHUNK) {
        const int64_t length = lesser(CHUNK, keys.end - chunk);
        for (int64_t j = 0; j < length; j += BLOCK) {
            const int64_t n = lesser(BLOCK, length - j);
            const Rows some = p.key(matrix, chunk + j, chunk + j + n, spare);
            for (int64_t r = 0; r < count; ++r) ahead.fetch(share), score_row(queries + r * depth, some, n, p.depth, scores + r * CHUNK + j);
        }
        weigh(p, rows, count, {chunk, chunk + length}, scores, chunk > keys.begin);
        for (int64_t j = 0; j < length; j += BLOCK) {
            const int64_t n = lesser(BLOCK, length - j), end = chunk + j + n;
            if (p.may_hide && n == BLOCK && are_all_zero(scores + j, count)) continue;
            const Rows some = p.value(matrix, chunk + j, end, spare);
            Ahead next{p.value, matrix, {end, lesser(end + BLOCK, keys.end)}, p.width};
            for (int64_t r = 0; r < count; ++r) next.fetch(share), add_values(scores + r * CHUNK + j, some, n, 0, p.width, rows[r].total);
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
