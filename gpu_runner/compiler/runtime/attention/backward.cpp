// The gradients of attention. A thread takes a band of rows at a time, and holds the scores of that band alone.
//
// A band has all its keys at once, so its softmax and the softmax's gradient are computed as in eager, and the forward
// pass need save nothing but the queries, the keys and the values.

namespace flash {

constexpr int64_t BAND = 12 * STRIP;  // A taller band adds to the keys' gradients less often, and leaves the L2 cache sooner.

// to[r][c] (+)= the sum over k of left[r][k] * right[k][c], for STRIP rows and PANEL columns.
template <bool IsLeftTransposed> INLINE void band_tile(Rows left, Rows right, int64_t depth, float* to, int64_t pitch, bool adds) {
    vf sums[STRIP * VECTORS];
#pragma GCC unroll 24
    for (int s = 0; s < STRIP * VECTORS; ++s) sums[s] = vf{};
#pragma GCC unroll 4
    for (int64_t k = 0; k < depth; ++k, left.data += IsLeftTransposed ? left.pitch : 1, right.data += right.pitch) {
#pragma GCC unroll 24
        for (int s = 0; s < STRIP * VECTORS; ++s) {
            const float down = left.data[s / VECTORS * (IsLeftTransposed ? 1 : left.pitch)];
            sums[s] = vfma(splat(down), load(right.data + s % VECTORS * W, W), sums[s]);
        }
    }
#pragma GCC unroll 24
    for (int s = 0; s < STRIP * VECTORS; ++s) {
        float* const at = to + s / VECTORS * pitch + s % VECTORS * W;
        store(at, adds ? load(at, W) + sums[s] : sums[s], W);
    }
}

static void clear(float* begin, float* end) {
    if (begin < end) __builtin_memset(begin, 0, (end - begin) * sizeof(float));
}

// Copies rows of `length` to rows of `pitch`, which it fills out with zeros.
static void copy_rows(Rows from, int64_t count, int64_t length, float* to, int64_t pitch, Magnitude& magnitude) {
    Magnitude own = magnitude;
    for (int64_t r = 0; r < count; ++r, from.data += from.pitch, to += pitch) {
        for_lanes<1>(0, length, [&](int64_t k, auto lanes, int) { store(to + k, own.take(load(from.data + k, lanes)), W); });
        for (int64_t k = round_up(length, W); k < pitch; k += W) store(to + k, vf{}, W);
    }
    magnitude = own;
}

// One thread's state.
struct Backward {
    const Gradients& g;
    const Problem& p = g.forward;
    const bool has_scores_gradient = g.of_query.call || g.of_key.call;
    const int64_t depth = round_up(p.depth, PANEL), width = round_up(p.width, PANEL), length = round_up(p.keys, PANEL);
    const int64_t pitch = skewed(length + STRIP);

    // A matrix's sums are the keys' gradients and then the values'. Their last tile may overhang the keys.
    const int64_t summed_keys = round_up(p.keys + STRIP, 4), sums_size = summed_keys * (depth + width);

    float* const key_panels = scratch<2>(length * (2 * depth + width) + BAND * (3 * depth + 2 * width) + (2 * BAND + STRIP + 1) * pitch);
    float *const value_panels = key_panels + length * depth, *const keys = value_panels + length * width;
    float *const queries = keys + length * depth, *const upstream = queries + BAND * depth, *const query_sums = upstream + BAND * width;
    float *const spare = query_sums + BAND * depth, *const weights = spare + BAND * (depth + width), *const gradients = weights + BAND * pitch;
    float *const scores = gradients + BAND * pitch, *const probabilities = scores + STRIP * pitch;

    int64_t head = -1;
    float largest_key = 0, largest_value = 0;
    Ahead ahead[4];

    // The band: its height, the keys that count for each strip of its rows, and those that count for any.
    int64_t count = 0;
    Range ranges[BAND / STRIP], hull;

    void pack(int64_t wanted) {
        Magnitude of_keys, of_values;
        head = wanted;
        for (int64_t first = 0; first < p.keys; first += PANEL) {
            const int64_t n = lesser(PANEL, p.keys - first);
            const Rows some = p.key(head * p.group, first, first + n, spare);
            pack_panel(some, n, p.depth, key_panels + first * p.depth, of_keys);
            if (g.of_query.call) copy_rows(some, n, p.depth, keys + first * depth, depth, of_keys);
            if (has_scores_gradient) pack_panel(p.value(head * p.group, first, first + n, spare), n, p.width, value_panels + first * p.width, of_values);
        }
        largest_key = of_keys.result(), largest_value = of_values.result();
    }

    // Plans to fetch what the band from `top` will read. That is the next matrix's first if there are no more rows.
    void look_ahead(int64_t matrix, int64_t top, int64_t tall) {
        if (top >= p.rows && (top = 0, ++matrix == p.matrices)) return;
        const Range rows{top, lesser(top + tall, p.rows)}, some{0, matrix / p.group == head ? 0 : lesser(p.keys, CHUNK)};
        ahead[0] = {p.query, matrix, rows, p.depth}, ahead[1] = {g.upstream, matrix, rows, p.width};
        ahead[2] = {p.key, matrix, some, p.depth}, ahead[3] = {p.value, matrix, some, p.width};
    }

    // Multiplies the band's `rows` of `left` by the keys, or the values. A panel stays in the L1 cache as they pass it.
    __attribute__((noinline)) void times_panels(Range rows, Rows left, const float* panels, int64_t terms, float* to) const {
        for (int64_t key = hull.begin; key < hull.end; key += PANEL)
            for (int64_t r = rows.begin; r < rows.end; r += STRIP)
                if (const Range own = ranges[r / STRIP]; own.begin <= key && key < own.end)
                    band_tile<false>({left.data + r * left.pitch, left.pitch}, {panels + key * terms, PANEL}, terms, to + r * pitch + key, pitch, false);
    }

    void multiply(Range rows) const {
        times_panels(rows, {queries, depth}, key_panels, p.depth, weights);
        if (has_scores_gradient) times_panels(rows, {upstream, width}, value_panels, p.width, gradients);
    }

    // Turns the products of the strip at `r` into its weights and its scores' gradients. Returns false, and does not, if
    // keys that were skipped turn out to count.
    bool differentiate_strip(const Row* given, int64_t r) const {
        const Range own = ranges[r / STRIP];
        const int64_t height = lesser(STRIP, count - r), first = r * pitch + own.begin;
        Row rows[STRIP];
        float inverses[STRIP];
        for (int64_t k = 0; k < height; ++k) {
            rows[k] = given[k];
            if (g.reads_scores) __builtin_memcpy(scores + k * pitch, weights + first + k * pitch, (own.end - own.begin) * sizeof(float));
        }
        weigh(p, rows, height, own, weights + first, false, pitch);
        bool is_finite = true;
        for (int64_t k = 0; k < height; ++k) {
            const float sum = across_lanes<Sum>(rows[k].sums);
            inverses[k] = p.is_safe && sum == 0 ? 1 : 1 / sum, is_finite &= sum < inf;
        }
        if (own.end - own.begin < p.keys && !(is_finite && outweigh_masked(p, rows, height))) return false;
        for (int64_t k = 0, at = first; k < height; ++k, at += pitch)
            g.differentiate(rows[k].matrix, rows[k].row, own.begin, own.end, {inverses[k], weights + at, gradients + at, scores + k * pitch, probabilities});
        return true;
    }

    __attribute__((noinline)) void sum_over_keys() const {
        const int64_t step = at_least(int64_t(64), 4096 / depth);  // So many keys stay in the L1 cache.
        for (int64_t key = hull.begin; key < hull.end; key += step)
            for (int64_t r = 0; r < count; r += STRIP) {
                const Range own = ranges[r / STRIP], some{at_least(key, own.begin), lesser(key + step, own.end)};
                for (int64_t k = 0; some.begin < some.end && k < depth; k += PANEL)
                    band_tile<false>({gradients + r * pitch + some.begin, pitch}, {keys + some.begin * depth + k, depth}, some.end - some.begin,
                                     query_sums + r * depth + k, depth, some.begin > own.begin);
            }
    }

    // Adds `left` transposed, times `right`, to `sums`.
    __attribute__((noinline)) void sum_over_rows(float* left, Rows right, float* sums) {
        for (int64_t r = 0; r < count; ++r) {
            float* const row = left + r * pitch;
            clear(row + hull.begin, row + ranges[r / STRIP].begin), clear(row + ranges[r / STRIP].end, row + hull.end + STRIP);
        }
        for (int64_t key = hull.begin; key < hull.end; key += STRIP) {
            const auto misses = [&](int64_t r) { return ranges[r / STRIP].end <= key || key + STRIP <= ranges[r / STRIP].begin; };
            int64_t top = 0, end = count;
            while (top < end && misses(top)) top += STRIP;
            while (top < end && misses(end - 1)) end = (end - 1) / STRIP * STRIP;
            for (Ahead& some : ahead) some.fetch(STRIP);
            for (int64_t k = 0; top < end && k < right.pitch; k += PANEL)
                band_tile<true>({left + top * pitch + key, pitch}, {right.data + top * right.pitch + k, right.pitch}, end - top,
                                sums + key * right.pitch + k, right.pitch, true);
        }
    }

    // Finishes the gradients of `height` queries from `top`, and adds their share to the matrix's `sums`.
    void run(int64_t matrix, int64_t top, int64_t height, float* sums) {
        Magnitude of_queries, of_upstream;
        count = height;
        copy_rows(p.query(matrix, top, top + count, spare), count, p.depth, queries, depth, of_queries);
        copy_rows(g.upstream(matrix, top, top + count, spare), count, p.width, upstream, width, of_upstream);
        clear(queries + count * depth, queries + round_up(count, STRIP) * depth);
        clear(upstream + count * width, upstream + round_up(count, STRIP) * width);

        // Only finite products vanish under a mask.
        const float bound = of_queries.result() * largest_key * p.depth * 2;
        const bool skips = p.may_hide && p.keys > 2 * PANEL && bound < inf && of_upstream.result() * largest_value * p.width * 4 < inf;
        const Range every_key{0, p.keys};
        Row rows[BAND];
        for (int64_t r = 0; r < count; ++r) rows[r] = {vf{}, LOWEST, matrix, top + r, nullptr};
        hull = {p.keys, 0};
        for (int64_t r = 0; r < count; r += STRIP) {
            const Range found = skips ? unmasked(p, rows + r, lesser(STRIP, count - r), p.keys, bound) : every_key;
            const Range own = ranges[r / STRIP] = found.begin < found.end ? found : every_key;
            hull = {lesser(hull.begin, own.begin), at_least(hull.end, own.end)};
        }

        multiply({0, count});
        for (int64_t r = 0; r < count; r += STRIP)
            while (!differentiate_strip(rows + r, r)) ranges[r / STRIP] = hull = every_key, multiply({r, r + 1});
        if (g.of_query.call) {
            sum_over_keys();
            for (int64_t r = 0; r < count; ++r) g.of_query(matrix, top + r, 0, p.depth, query_sums + r * depth);
        }
        if (g.of_key.call) sum_over_rows(gradients, {queries, depth}, sums);
        if (g.of_value.call) sum_over_rows(weights, {upstream, width}, sums + summed_keys * depth);
    }

    // Adds up the sums of a matrix's `parts`, always in the same order, and stores the gradients of some keys.
    void finish(int64_t matrix, Range some, float* sums, int64_t parts) const {
        const auto finish_one = [&](const Finish& store_row, float* own, int64_t columns, int64_t down) {
            for (int64_t part = 1; store_row.call && part < parts; ++part)
                for (int64_t k = some.begin * down; k < some.end * down; k += W) store(own + k, load(own + k, W) + load(own + part * sums_size + k, W), W);
            for (int64_t key = some.begin; store_row.call && key < some.end; ++key) store_row(matrix, key, 0, columns, own + key * down);
        };
        finish_one(g.of_key, sums, p.depth, depth);
        finish_one(g.of_value, sums + summed_keys * depth, p.width, width);
    }
};

void differentiate(const Gradients& g) {
    const Problem& p = g.forward;
    const int64_t threads = omp_get_num_threads(), parts = lesser(parts_for(p.matrices, threads), pieces(p.rows, 4 * STRIP));
    const int64_t tasks = p.matrices * parts, tall = even_piece(pieces(p.rows, parts), BAND, STRIP);
    Backward own{g};
    // With too few matrices to go round, the threads share each one's rows, and keep their sums apart until the end.
    float* shared = nullptr;
    if (parts > 1) {
#pragma omp single copyprivate(shared)
        shared = scratch<3>(tasks * own.sums_size);
    }
    // A thread's tasks are neighbours, so that it packs few heads. Masks can make some heads much quicker than others.
    const int64_t batch = pieces(tasks, p.rows * p.keys >= 64 * 64 ? 16 * threads : threads);
#pragma omp for schedule(dynamic, batch) nowait
    for (int64_t task = 0; task < tasks; ++task) {
        const int64_t matrix = task / parts;
        float* const sums = shared ? shared + task * own.sums_size : scratch<3>(own.sums_size);
        clear(sums, sums + own.sums_size);
        if (own.head != matrix / p.group) own.pack(matrix / p.group);
        // The parts take turns, since under a causal mask the later rows have more keys.
        for (int64_t top = task % parts * tall; top < p.rows; top += parts * tall) {
            own.look_ahead(matrix, top + parts * tall, tall);
            own.run(matrix, top, lesser(tall, p.rows - top), sums);
        }
        if (!shared) own.finish(matrix, {0, p.keys}, sums, 1);
    }
    if (!shared) return;
    const int64_t blocks = pieces(p.keys, PANEL);
#pragma omp barrier
    // This ends in a barrier, since the thread that owns the sums may then reuse them.
#pragma omp for schedule(static)
    for (int64_t task = 0; task < p.matrices * blocks; ++task) {
        const int64_t matrix = task / blocks, first = task % blocks * PANEL;
        own.finish(matrix, {first, lesser(first + PANEL, p.keys)}, shared + matrix * parts * own.sums_size, parts);
    }
}

}  // namespace flash
