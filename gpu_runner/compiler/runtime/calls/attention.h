// Flash attention, as hand-written code calls it. The cpp-templates skill is its manual.

// A tensor of [sample][head][row][channel], whose channels are side by side.
struct Heads {
    const float* data;
    int64_t sample, head, row;
};

struct AttentionSizes {
    int64_t batch, heads, key_heads, rows, keys, depth, width;
    float scale;
    bool causal = false;
};

// Calls epilogue(sample, head, row, channel, total, lanes) once on each vector of the result. If it is given,
// logit(sample, head, row, key, score, lanes) returns what the softmax takes for a vector of scaled scores.
template <class Epilogue, class Logit = std::nullptr_t>
static void attention(AttentionSizes sizes, Heads query, Heads key, Heads value, int threads, Epilogue epilogue, Logit logit = nullptr) {
    if (!sizes.batch || !sizes.rows) return;
    constexpr bool has_logit = !std::is_same_v<Logit, std::nullptr_t>;
    const int64_t heads = sizes.heads, group = heads / sizes.key_heads;
    const bool scales_first = has_logit || !(sizes.scale > 0);  // The template takes the maximum before its own factor.
    const auto source = [=](Heads of, int64_t sharing) {
        return [=](int64_t matrix, int64_t row, int64_t, float*) {
            return flash::Rows{of.data + matrix / heads * of.sample + matrix % heads / sharing * of.head + row * of.row, of.row};
        };
    };
    const auto queries = source(query, 1), keys = source(key, group), values = source(value, group);
    const auto change = [=](int64_t matrix, int64_t row, int64_t begin, int64_t end, float* scores) {
        const int64_t sample = matrix / heads, head = matrix % heads;
        for_lanes<1>(begin, end, [&](int64_t at, auto lanes, int) {
            vf score = load(scores + (at - begin), W) * (scales_first ? sizes.scale : 1.0f);
            if constexpr (has_logit) score = logit(sample, head, row, at, score, lanes);
            store(scores + (at - begin), sizes.causal ? select(non_negative(row - at, -1), score, splat(-inf)) : score, W);
        });
    };
    const auto finish = [=](int64_t matrix, int64_t row, int64_t begin, int64_t end, const float* totals) {
        const int64_t sample = matrix / heads, head = matrix % heads;
        for_lanes<2>(begin, end, [&](int64_t channel, auto lanes, int) { epilogue(sample, head, row, channel, load(totals + (channel - begin), lanes), lanes); });
    };
    const flash::Problem problem{
        sizes.batch * heads, group, sizes.rows, sizes.keys, sizes.depth, sizes.width, scales_first ? 1.0f : sizes.scale, true, sizes.causal, false,
        {}, queries, keys, values, scales_first || sizes.causal ? flash::Change(change) : flash::Change(), {}, finish,
    };
#pragma omp parallel num_threads(threads)
    flash::attend(problem);
}
