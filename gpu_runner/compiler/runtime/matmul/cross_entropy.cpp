// A linear layer into cross-entropy. The threads share the classes, in blocks, and go through the rows together.
//
// A chunk's logits are held transposed, with a line for each class and a lane for each row. So the softmax needs no
// sums across lanes, the weights are broadcast from where they lie, and neither gradient has to transpose the logits.

#include <memory>

namespace Head {

using namespace Gemm;

constexpr int64_t LARGEST_CHUNK = 128, SMALLEST_BLOCK = 48, LARGEST_BLOCK = 192;
// The gradients take this much of the width at a time, so that their operands stay in the L2.
constexpr int64_t SLAB = 96;
constexpr float LOWEST = -__FLT_MAX__;

// What a row needs. One that is skipped would add only zeros.
enum Need : int32_t { SKIPPED, COMPUTED, HAS_UPSTREAM };
// What is kept for each block of classes. The sum of exponentials is relative to the block's own max.
enum Statistic { MAX, EXP_SUM, WEIGHTED_SUM, STATISTICS };

// The memory that the team shares. passes/templates/heads.py gives its size.
struct Scratch {
    int64_t pitch;
    float *logits, *statistics, *at_label;
    float *by_row, *by_width;  // The chunk's hidden states as panels: of rows, and of the width.
    Need* needs;

    Scratch(const Problem& p) : pitch(skewed(p.chunk)), logits(p.scratch) {
        statistics = logits + p.classes * pitch, at_label = statistics + pieces(p.classes, SMALLEST_BLOCK) * STATISTICS * pitch;
        by_row = at_label + pitch, by_width = by_row + p.width * p.chunk;
        needs = (Need*)(by_width + round_up(p.width, PANEL) * p.chunk);
    }
    INLINE float* statistic(int64_t block, Statistic which) const { return statistics + (block * STATISTICS + which) * pitch; }
};

// What each thread shows the others.
struct Part {
    float largest_weight;
    float* d_hidden;  // Transposed, from its own classes.
};

// Returns the largest magnitude in some rows of a factor, or NaN if there is one.
static float largest(Factor f, int64_t top, int64_t rows, int64_t columns) {
    f.data = address(f, 0, top, 0);
    if (f.across != 1 && f.down == 1) std::swap(f.across, f.down), std::swap(rows, columns);
    Running<Peak, int32_t, 2> most(0);  // As an integer, a NaN is above infinity.
    with_type(f.type, [&](auto element) {
        for (int64_t row = 0; row < rows; ++row) {
            const auto* const from = (const decltype(element)*)f.data + row * f.down;
            const int64_t whole = f.across == 1 ? columns / (2 * W) * (2 * W) : 0;
            for (int64_t k = 0; k < whole; k += 2 * W) most.take((vi)vabs(load(from + k, W)), W, 0), most.take((vi)vabs(load(from + k + W, W)), W, 1);
            for (int64_t k = whole; k < columns; ++k) most.take((vi)vabs(splat(load_one(from + k * f.across))), W, 0);
        }
    });
    return bits<float>(most.result());
}

static float largest(Strided<float> vector, int64_t count) { return vector.data ? largest(factor(vector.data, 0, 0, vector.step), 0, 1, count) : 0; }

// One thread's view of the work.
class Worker {
    const Problem& p;
    const Scratch shared;
    const int64_t pitch = shared.pitch, threads = omp_get_num_threads(), thread = omp_get_thread_num();
    const int64_t even = round_up(pieces(p.classes, round_up(pieces(p.classes, LARGEST_BLOCK), threads)), ROWS);
    const int64_t block_size = even < SMALLEST_BLOCK ? SMALLEST_BLOCK : even, blocks = pieces(p.classes, block_size);
    const int64_t first_block = blocks * thread / threads, last_block = blocks * (thread + 1) / threads;
    const int64_t step = even_piece(p.width, lesser(DEPTH, 256), GROUP);
    const bool has_gradients = p.on_label.data;
    Part* const parts;
    std::unique_ptr<float[]> memory;
    float *copied, *sums, all_weights = 0;

    // The chunk in hand: its rows, and for each lane what the gradient needs. A lane that is not in the loss has label -1.
    int64_t count, lanes, rows[LARGEST_CHUNK];
    bool has_upstream;
    alignas(64) int32_t labels[LARGEST_CHUNK];
    alignas(64) float on_label[LARGEST_CHUNK], on_all[LARGEST_CHUNK], maxes[LARGEST_CHUNK], on_exps[LARGEST_CHUNK];

    bool is_unread(int64_t row) const {
        const bool is_wanted = p.picked && p.labels.at(row) >= 0 && p.wanted.at(row, flag{1}) != flag{};
        return !is_wanted && p.on_label.at(row) == 0 && p.on_all.at(row) == 0;
    }

    // Eager gives NaN gradients for an ignored row whose logits are not finite. So a row is skipped only if they must be.
    void choose_rows() {
        bool has_unread = false;
        for (int64_t row = 0; row < p.rows && !has_unread; ++row) has_unread = is_unread(row);
        const int64_t first = lesser(first_block * block_size, p.classes), last = lesser(last_block * block_size, p.classes);
        parts[thread].largest_weight = has_unread && has_gradients ? largest(p.weight, first, last - first, p.width) : 0;
#pragma omp barrier
        float weight = 0;
        for (int64_t t = 0; t < threads; ++t) weight = maximum(weight, parts[t].largest_weight);
        const float rest = has_unread ? largest(p.bias, p.classes) + 0 * largest(p.class_weights, p.classes) : 0;
        const float gain = at_least(__builtin_fabsf(p.scale), 1.0f), limit = p.hidden.type == Type::float16 ? 6e4f : 1e37f;
#pragma omp for schedule(static, 8)
        for (int64_t row = 0; row < p.rows; ++row) {
            Need need = p.upstream.data && largest(p.upstream, row, 1, p.classes) != 0 ? HAS_UPSTREAM : COMPUTED;
            if (need == COMPUTED && is_unread(row) && (!has_gradients || (largest(p.hidden, row, 1, p.width) * weight * p.width + rest) * gain < limit)) {
                need = SKIPPED;
                if (p.picked) p.picked[row] = 0;
                if (p.spread) p.spread[row] = 0;
                if (const int64_t bytes = p.width * bytes_of(p.hidden.type); p.d_hidden) __builtin_memset((char*)p.d_hidden + row * bytes, 0, bytes);
            }
            shared.needs[row] = need;
        }
    }

    // Takes the next rows that are not skipped, and returns the row after them.
    int64_t take_rows(int64_t row, int64_t most) {
        for (count = 0, has_upstream = false; row < p.rows && count < most; ++row)
            if (shared.needs[row] != SKIPPED) rows[count++] = row, has_upstream |= shared.needs[row] == HAS_UPSTREAM;
        lanes = round_up(count, PANEL);
        for (int64_t lane = 0; lane < lanes; ++lane) {
            const int64_t row = rows[lesser(lane, count - 1)];
            labels[lane] = lane < count ? p.labels.at(row) : -1, on_label[lane] = p.on_label.at(row), on_all[lane] = p.on_all.at(row);
        }
        return row;
    }

    // Copies some columns of W of the chunk's rows, from this lane on, as lines. Spare lanes repeat the last row.
    void transposed(const Factor& f, int64_t lane, int64_t first, int64_t columns, float* to, int64_t to_pitch) const {
        with_type(f.type, [&](auto element) {
            const decltype(element)* from[W];
            for (int k = 0; k < W; ++k) from[k] = (const decltype(element)*)address(f, 0, rows[lesser(lane + k, count - 1)], first);
            const int64_t whole = f.across == 1 ? columns / W * W : 0;
            for (int64_t column = 0; column < whole; column += W) {
                vf square[W];
#pragma GCC unroll 16
                for (int k = 0; k < W; ++k) square[k] = load(from[k] + column, W), __builtin_prefetch(from[k] + column + columns, 0, 2);
                transpose(square);
#pragma GCC unroll 16
                for (int k = 0; k < W; ++k) store(to + (column + k) * to_pitch, square[k], W);
            }
            for (int64_t column = whole; column < columns; ++column)
                for (int k = 0; k < W; ++k) to[column * to_pitch + k] = load_one(from[k] + column * f.across);
        });
    }

    void pack_hidden() const {
#pragma omp for schedule(static)
        for (int64_t lane = 0; lane < lanes; lane += W) {
            if (!p.logits.data) transposed(p.hidden, lane, 0, p.width, shared.by_row + lane / PANEL * PANEL * p.width + lane % PANEL, PANEL);
            for (int64_t own = lane; own < lesser(lane + W, count) && p.d_weight; ++own)
                for (int64_t k = 0; k < p.width; k += PANEL)
                    copy_panel(p.hidden, 0, rows[own], k, 1, lesser(PANEL, p.width - k), shared.by_width + k * p.chunk + own * PANEL);
        }
    }

    // Prefetches a block of weights, or of their gradient, while tiles take as many steps as one matmul of a block has.
    Walk ahead(const void* next, Type type) const { return Walk::evenly(next, pieces(ROWS * PANEL * bytes_of(type), lanes)); }

    // Finishes a panel of logits while it is in the L1. It leaves their exponentials, unless a cap's slope needs them.
    void summarise(int64_t block, int64_t first, int64_t classes, int64_t panel, float* lines) const {
        const bool is_raw = !p.logits.data, is_scaled = (is_raw || !p.is_final) && (p.cap || p.scale != 1);
        const bool overflows = is_raw && p.hidden.type == Type::float16, keeps_logits = p.cap;
        const int64_t pitch = this->pitch;
        lines += panel;
        if ((is_raw && p.bias.data) || is_scaled || overflows)
            for (int64_t c = 0; c < classes; ++c)
                for (float* at = lines + c * pitch; at < lines + c * pitch + PANEL; at += W) {
                    vf v = load(at, W) + (is_raw ? p.bias.at(first + c) : 0);
                    if (overflows) v = Format<f16>::round(v);
                    store(at, !is_scaled ? v : p.cap ? p.cap * vtanh(v * p.scale) : v * p.scale, W);
                }
        for (int64_t lane = 0; lane < PANEL; ++lane)
            if (const int64_t c = labels[panel + lane] - first; c >= 0 && c < classes) shared.at_label[panel + lane] = lines[c * pitch + lane];
        for (int64_t lane = 0; lane < PANEL; lane += 2 * W) {
            vf most[2] = {splat(LOWEST), splat(LOWEST)}, total[2] = {}, weighted[2] = {};
            float* const own = lines + lane;
            for (int64_t c = 0; c < classes; ++c)
#pragma GCC unroll 2
                for (int v = 0; v < 2; ++v) most[v] = at_least(most[v], load(own + c * pitch + v * W, W));
            for (int64_t c = 0; c < classes && p.spread; ++c)
#pragma GCC unroll 2
                for (int v = 0; v < 2; ++v) weighted[v] += load(own + c * pitch + v * W, W) * p.class_weights.at(first + c, 1);
            for (int64_t c = 0; c < classes; ++c)
#pragma GCC unroll 2
                for (int v = 0; v < 2; ++v) {
                    const vf e = vexp_small(load(own + c * pitch + v * W, W) - most[v]);
                    total[v] += e;
                    if (!keeps_logits) store(own + c * pitch + v * W, e, W);
                }
#pragma GCC unroll 2
            for (int v = 0; v < 2; ++v) {
                const int64_t at = panel + lane + v * W;
                store(shared.statistic(block, MAX) + at, most[v], W), store(shared.statistic(block, EXP_SUM) + at, total[v], W);
                store(shared.statistic(block, WEIGHTED_SUM) + at, weighted[v], W);
            }
        }
    }

    void forward(int64_t block) const {
        const int64_t first = block * block_size, classes = lesser(block_size, p.classes - first);
        // Without gradients, nothing reads a block's logits again.
        float* const lines = shared.logits + (has_gradients ? first : first_block * block_size) * pitch;
        if (p.logits.data) {
            for (int64_t panel = 0; panel < lanes; panel += PANEL) {
                for (int64_t lane = panel; lane < panel + PANEL; lane += W) transposed(p.logits, lane, first, classes, lines + lane, pitch);
                summarise(block, first, classes, panel, lines);
            }
            return;
        }
        Walk next = ahead(address(p.weight, 0, first + classes, 0), p.weight.type);
        for (int64_t k = 0; k < p.width; k += step) {
            Tile top{(const float*)address(p.weight, 0, first, k), p.weight.down, lesser(step, p.width - k), {}, {}, lines, pitch, k > 0};
            if (p.weight.type != Type::float32 || p.weight.across != 1) {
                top.left = copied, top.left_pitch = skewed(step);
                copy(p.weight, 0, first, k, classes, top.depth, copied, top.left_pitch);
            }
            for (int64_t panel = 0; panel < lanes; panel += PANEL) {
                Tile t = top;
                t.to += panel, t.right = Walk::over(shared.by_row + panel * p.width + k * PANEL), t.ahead = next;
                compute_tiles(t, classes);
                next = t.ahead;
                if (k + step >= p.width) summarise(block, first, classes, panel, lines);
            }
        }
    }

    // Every thread combines the blocks' statistics for itself, which spares a barrier.
    void normalise() {
        for (int64_t lane = 0; lane < lanes; lane += W) {
            vf most = splat(LOWEST), total{}, weighted{};
            for (int64_t block = 0; block < blocks; ++block) most = at_least(most, load(shared.statistic(block, MAX) + lane, W));
            for (int64_t block = 0; block < blocks; ++block) {
                total += load(shared.statistic(block, EXP_SUM) + lane, W) * vexp_small(load(shared.statistic(block, MAX) + lane, W) - most);
                weighted += load(shared.statistic(block, WEIGHTED_SUM) + lane, W);
            }
            const vf on_row = p.on_all.data ? load(on_label + lane, W) + load(on_all + lane, W) * all_weights : load(on_label + lane, W);
            store(maxes + lane, most, W), store(on_exps + lane, -on_row / total, W);
            const vf log = vlog(total);
            for (int64_t k = 0; k < lesser(W, count - lane) && thread == 0; ++k) {
                if (p.picked) p.picked[rows[lane + k]] = labels[lane + k] < 0 ? 0 : shared.at_label[lane + k] - most[k] - log[k];
                if (p.spread) p.spread[rows[lane + k]] = weighted[k] - (most[k] + log[k]) * all_weights;
            }
        }
    }

    // Turns a block's lines into the gradient of the matmul's result. `IsPlain` leaves out all that is seldom needed.
    template <bool IsPlain> void differentiate(int64_t block, int64_t first, int64_t classes, float* lines) const {
        alignas(64) float factors[LARGEST_CHUNK];
        const float* const own_maxes = shared.statistic(block, MAX);
        const int64_t lanes = this->lanes, pitch = this->pitch;
        for (int64_t lane = 0; lane < lanes; lane += W) {
            store(factors + lane, load(on_exps + lane, W) * vexp_small(load(own_maxes + lane, W) - load(maxes + lane, W)), W);
            if (has_upstream) transposed(p.upstream, lane, first, classes, copied + lane, pitch);
        }
        for (int64_t c = 0; c < classes; ++c)
            for (int64_t lane = 0; lane < lanes; lane += W) {
                const vf held = load(lines + c * pitch + lane, W);
                const vi label = load(labels + lane, W);
                vf d = (!IsPlain && p.cap ? vexp_small(held - load(own_maxes + lane, W)) : held) * load(factors + lane, W);
                if (!IsPlain && p.on_all.data) d += load(on_all + lane, W) * p.class_weights.at(first + c, 1);
                d += (vf)((vi)load(on_label + lane, W) & (label == int32_t(first + c)));
                d = (vf)((vi)d & ~(label >> 31));
                if constexpr (!IsPlain) {
                    const vf slope = p.cap ? (p.cap - held) * (p.cap + held) * (p.scale / p.cap) : splat(p.scale);
                    const vf extra = has_upstream ? load(copied + c * pitch + lane, W) : vf{};
                    d = p.is_final ? (d + extra) * slope : d * slope + extra;
                }
                store(lines + c * pitch + lane, d, W);
            }
    }

    void backward(int64_t block, bool adds) const {
        const int64_t first = block * block_size, classes = lesser(block_size, p.classes - first);
        float* const lines = shared.logits + first * pitch;
        if (p.cap || p.scale != 1 || p.on_all.data || has_upstream) differentiate<false>(block, first, classes, lines);
        else differentiate<true>(block, first, classes, lines);
        for (int64_t c = 0; c < classes && p.d_bias; ++c) {
            Running<Sum, float, 1> total(0.0f);
            for (int64_t lane = 0; lane < count; lane += W) total.take(load(lines + c * pitch + lane, W), lesser(W, count - lane), 0);
            p.d_bias[first + c] = (adds ? p.d_bias[first + c] : 0) + total.result();
        }
        const Factor turned{p.weight.data, p.weight.type, 0, p.weight.across, p.weight.down};
        Walk next = ahead(address(p.weight, 0, first + classes, 0), p.weight.type);
        for (int64_t k = 0; k < p.width && p.d_hidden; k += SLAB) {
            const int64_t height = lesser(SLAB, p.width - k);
            copy(turned, 0, k, first, height, classes, copied, skewed(classes));
            for (int64_t panel = 0; panel < lanes; panel += PANEL) {
                float* const to = parts[thread].d_hidden + k * pitch + panel;
                Tile t{copied, skewed(classes), classes, Walk::evenly(lines + panel, pitch * sizeof(float)), next, to, pitch, block > first_block};
                compute_tiles(t, height);
                next = t.ahead;
            }
        }
        if (p.d_weight) add_to_weights(lines, classes, p.d_weight + first * p.width, adds);
    }

    void add_to_weights(const float* lines, int64_t classes, float* to, bool adds) const {
        Walk next = ahead(to + classes * p.width, Type::float32);
        for (int64_t k = 0; k < p.width; k += SLAB) {
            const int64_t columns = lesser(SLAB, p.width - k);
            for (int64_t column = 0; column < columns; column += PANEL) {
                Tile t{lines, pitch, count, Walk::over(shared.by_width + (k + column) * p.chunk), next, sums + column, skewed(SLAB), false};
                compute_tiles(t, classes);
                next = t.ahead;
            }
            for (int64_t c = 0; c < classes; ++c) {
                float* const own = to + c * p.width + k;
                const float* const from = sums + c * skewed(SLAB);
                for_lanes<1>(0, columns, [=](int64_t at, auto n, int) { store(own + at, adds ? load(own + at, n) + load(from + at, W) : load(from + at, W), n); });
            }
        }
    }

    // Adds up the threads' parts in their order, so that every run rounds alike.
    void store_d_hidden() const {
#pragma omp for schedule(static) collapse(2) nowait
        for (int64_t k = 0; k < p.width; k += W)
            for (int64_t lane = 0; lane < count; lane += W) {
                vf square[W] = {};
                for (int64_t t = 0; t < threads; ++t)
                    for (int line = 0; line < lesser(W, p.width - k) && parts[t].d_hidden; ++line) square[line] += load(parts[t].d_hidden + (k + line) * pitch + lane, W);
                transpose(square);
                with_type(p.hidden.type, [&](auto element) {
                    for (int64_t own = lane; own < lesser(lane + W, count); ++own)
                        store((decltype(element)*)p.d_hidden + rows[own] * p.width + k, square[own - lane], lesser(W, p.width - k));
                });
            }
    }

  public:
    Worker(const Problem& problem, Part* parts) : p(problem), shared(problem), parts(parts) {
        const int64_t for_copies = LARGEST_BLOCK * skewed(256), for_sums = LARGEST_BLOCK * skewed(SLAB);
        memory.reset(new float[16 + for_copies + for_sums + (p.d_hidden ? p.width * pitch : 0)]);
        copied = (float*)round_up(int64_t(memory.get()), 64), sums = copied + for_copies;
        parts[thread].d_hidden = first_block < last_block ? sums + for_sums : nullptr;
        double total = 0;
        for (int64_t c = 0; c < p.classes && p.class_weights.data; ++c) total += p.class_weights.at(c);
        all_weights = p.class_weights.data ? total : p.classes;
    }

    void run() {
        choose_rows();
        int64_t needed = 0;
        for (int64_t row = 0; row < p.rows; ++row) needed += shared.needs[row] != SKIPPED;
        if (!needed && thread == 0) {
            if (p.d_weight) __builtin_memset(p.d_weight, 0, p.classes * p.width * sizeof(float));
            if (p.d_bias) __builtin_memset(p.d_bias, 0, p.classes * sizeof(float));
        }
        for (int64_t done = 0, row = 0; done < needed; done += count) {
            row = take_rows(row, even_piece(needed - done, p.chunk, PANEL));
            pack_hidden();
            for (int64_t block = first_block; block < last_block; ++block) forward(block);
#pragma omp barrier
            normalise();
            for (int64_t block = first_block; block < last_block && has_gradients; ++block) backward(block, done > 0);
#pragma omp barrier
            if (p.d_hidden) store_d_hidden();
        }
#pragma omp barrier
    }
};

void cross_entropy(const Problem& p) {
    Part* parts;
#pragma omp single copyprivate(parts)
    parts = new Part[omp_get_num_threads()];
    Worker(p, parts).run();
#pragma omp single nowait
    delete[] parts;
}

}  // namespace Head
