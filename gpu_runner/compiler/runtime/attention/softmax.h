// The running softmax, which takes a chunk of keys at a time, so that the scores never leave the L1 cache.
//
// The rows of the matrices that share their keys are stacked, and a stack is called a head here.

namespace flash {

constexpr int STRIP = 6, VECTORS = W == 4 ? 4 : 2, PANEL = VECTORS * W;  // The register tile is STRIP by PANEL.
constexpr int64_t CHUNK = 256;                                           // The keys whose scores are held at once.
constexpr int64_t EAGER_BLOCK = 512;                                     // Eager's causal kernel reads values up to the end of a row's block of this many.
constexpr float LOWEST = -__FLT_MAX__;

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

// Rows that will soon be read, to be fetched a few at a time. The hardware does not follow a head's wide steps.
struct Ahead {
    const char* at = nullptr;
    int64_t step = 0, bytes = 0, left = 0;
    Ahead() = default;
    Ahead(const Source& source, int64_t matrix, Range some, int64_t length) {
        const Rows rows = source(matrix, some.begin, some.begin, nullptr);  // Null if they must be converted.
        at = (const char*)rows.data, step = rows.pitch * sizeof(float), bytes = length * sizeof(float), left = at ? some.end - some.begin : 0;
    }
    INLINE void fetch(int64_t count) {
        for (; count > 0 && left > 0; --count, --left, at += step)
            for (int64_t k = 0; k < bytes; k += 64) __builtin_prefetch(at + k, 0, 2);
    }
};

template <class Op> INLINE float across_lanes(vf v) {
    Running<Op, float, 1> lanes(0.0f);
    lanes.part[0] = v;
    return lanes.result();
}

// The fewest parts to cut each of `count` things into, for the threads to get equal shares.
inline int64_t parts_for(int64_t count, int threads) {
    int64_t parts = 1;
    while (count * parts % threads && count * parts < 8 * threads) ++parts;
    return parts;
}

// Starts `count` of a head's rows from `top`, and copies their queries. Returns the largest magnitude among those.
inline float begin_rows(const Problem& p, int64_t head, int64_t top, int64_t count, Row* rows, float* queries, float* totals) {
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

inline void scale_row(float* total, int64_t width, vf by) {
    for (int64_t k = 0; k < width; k += W) store(total + k, load(total + k, W) * by, W);
}

// Replaces U vectors of logits by `vexp_small((logit - top) * factor)`, and returns their sum. It takes each step for
// all U before the next, since the processor does not look far enough ahead to overlap whole chains this long.
template <int U> INLINE vf to_weights(float* logits, float top, float factor) {
    constexpr float BIAS = 0x1.8p23f + 191, SCALE = 0x1p-64f;
    constexpr float TERMS[] = {0.00967151263f, 0.0555073374f, 0.240222421f, 0.693146978f, 1};  // Those of `exp2_near`.
    const float rate = factor * 1.44269504f, least = -191 / rate;
    vf x[U], whole[U], power[U], sum{};
    const auto for_each = [](auto step) __attribute__((always_inline)) {
#pragma GCC unroll 4
        for (int u = 0; u < U; ++u) step(u);
    };
    for_each([&](int u) { x[u] = at_least(load(logits + u * W, W) - top, splat(least)); });
    for_each([&](int u) { whole[u] = vfma(x[u], splat(rate), splat(BIAS)); });
    for_each([&](int u) { x[u] = vfma(x[u], splat(rate), BIAS - whole[u]), power[u] = splat(SCALE * 0.00132647272f); });
#pragma GCC unroll 5
    for (int k = 0; k < 5; ++k) for_each([&](int u) { power[u] = vfma(power[u], x[u], splat(SCALE * TERMS[k])); });
    for_each([&](int u) { power[u] *= (vf)((vec<uint32_t>)whole[u] << 23); });
    for_each([&](int u) { store(logits + u * W, power[u], W), sum = u ? sum + power[u] : power[u]; });
    return sum;
}

// Turns the scores of some keys into weights, in place. If the rows `have_totals`, it rescales them to the new max.
inline void weigh(const Problem& p, Row* rows, int64_t count, Range keys, float* scores, bool have_totals, int64_t pitch = CHUNK) {
    const int64_t length = keys.end - keys.begin, whole = length / W * W;
    const float factor = p.factor;
    for (int64_t r = 0; r < count; ++r) {
        Row& row = rows[r];
        float* const own = scores + r * pitch;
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
        float* const own = scores + r * pitch;
        const float top = rows[r].max;
        vf sums{};
        int64_t k = 0;
        for (; k + 3 * W < length; k += 4 * W) sums += to_weights<4>(own + k, top, factor);
        for (; k < length; k += W) sums += to_weights<1>(own + k, top, factor);
        rows[r].sums += sums;
    }
    for (int64_t r = 0; p.dropout.call && r < count; ++r) p.dropout(rows[r].matrix, rows[r].row, keys.begin, keys.end, scores + r * pitch);
}

inline void finish_rows(const Problem& p, const Row* rows, int64_t count) {
    for (int64_t r = 0; r < count; ++r) {
        const float sum = across_lanes<Sum>(rows[r].sums);
        scale_row(rows[r].total, p.width, splat(p.is_safe && sum == 0 ? 1 : 1 / sum));
    }
    for (int64_t r = 0; r < count; ++r) p.finish(rows[r].matrix, rows[r].row, 0, p.width, rows[r].total);
}

// Attention for heads with many rows. Every thread of the team must call it.
void attend_packed(const Problem& p, int threads);

}  // namespace flash
