// Convolutions of any stride, dilation and grouping, transposed or not, on the register tile of tiles.h.
//
// Vectors run along the last axis. A task copies the lines of input that it needs, one for each channel and each tap
// of the other two axes; a tap of the last axis is then just an offset into a line.

struct Axis {
    int64_t in, out, taps, stride, padding, dilation;
};

template <class T> struct Tensor5 {
    const T* data;
    int64_t steps[5];
};

// The outputs first, first + step, ... of one axis. Output j of them reads input j * stride + shift for each tap.
// A transposed convolution has `step` such phases, each with its own taps, and so multiplies no inserted zeros.
struct Phase {
    struct Tap { int64_t index, shift; };
    int64_t first, step, count, stride;
    std::vector<Tap> taps;  // By rising shift.
};

static std::vector<Phase> phases_of(Axis axis, bool transposed) {
    std::vector<Phase> all;
    const int64_t step = transposed ? axis.stride : 1;
    for (int64_t first = 0; first < step && first < axis.out; ++first) {
        Phase phase{first, step, pieces(axis.out - first, step), transposed ? 1 : axis.stride, {}};
        for (int64_t k = 0; k < axis.taps; ++k) {
            const int64_t index = transposed ? axis.taps - 1 - k : k, reach = index * axis.dilation - axis.padding;
            if (!transposed) phase.taps.push_back({index, reach});
            else if ((first - reach) % step == 0) phase.taps.push_back({index, (first - reach) / step});
        }
        all.push_back(phase);
    }
    return all;
}

// Winograd's transform along the middle axis: r taps give 7 - r rows from 6 products, about half of the usual number.
// Its points are 0, +-NEAR, +-FAR and infinity, which round less than the textbook's.
constexpr float NEAR = 0.625f, FAR = 1.5f, NEAR2 = NEAR * NEAR, FAR2 = FAR * FAR;

INLINE void to_points(vf (&d)[6]) {
    const auto mix = [](float scale, vf a, vf b) { return vfma(splat(scale), a, b); };
    const vf near_even = mix(-FAR2, d[2], d[4]), near_odd = mix(-FAR2, d[1], d[3]);
    const vf far_even = mix(-NEAR2, d[2], d[4]), far_odd = mix(-NEAR2, d[1], d[3]);
    d[0] = mix(NEAR2 * FAR2, d[0], mix(-NEAR2 - FAR2, d[2], d[4])), d[5] = mix(NEAR2 * FAR2, d[1], mix(-NEAR2 - FAR2, d[3], d[5]));
    d[1] = mix(NEAR, near_odd, near_even), d[2] = mix(-NEAR, near_odd, near_even);
    d[3] = mix(FAR, far_odd, far_even), d[4] = mix(-FAR, far_odd, far_even);
}

template <int Rows> static void from_points(float* at, int64_t apart, int64_t floats) {
    for (const float* end = at + floats; at < end; at += W) {
        const auto point = [&](int p) { return load(at + p * apart, W); };
        const vf near[2] = {point(1) + point(2), point(1) - point(2)}, far[2] = {point(3) + point(4), point(3) - point(4)};
        const vf zero = point(0), infinity = point(5);
        float near_power = 1, far_power = 1;
#pragma GCC unroll 5
        for (int row = 0; row < Rows; ++row, near_power *= NEAR, far_power *= FAR) {
            const vf sum = vfma(splat(near_power), near[row % 2], far_power * far[row % 2]);
            store(at + row * apart, row == 0 ? sum + zero : row == Rows - 1 ? sum + infinity : sum, W);
        }
    }
}

// What tap k of r adds to the weight at point p.
static float at_point(int p, int k, int r) {
    if (p == 0 || p == 5) return p == 0 ? (k == 0) / (NEAR2 * FAR2) : k == r - 1;
    const double x = (p < 3 ? NEAR : FAR) * (p % 2 ? 1 : -1), other = p < 3 ? FAR2 : NEAR2;
    return __builtin_powi(x, k) / (2 * x * x * (x * x - other));
}

// The transform mixes six rows, so a NaN, an infinity or the rounding error of a value that dwarfs the others would
// reach outputs whose windows do not hold it. Sizes are compared as the bits of |value|, in which NaN is the largest
// and a difference is a ratio.
constexpr int32_t OCTAVE = 1 << 23, SIZE_OF_ONE = 127 * OCTAVE, SIZE_OF_INFINITY = 255 * OCTAVE;

// Whether a block of `rows` outputs of r taps is safe from that. `sizes` holds each row's largest over the channels.
INLINE bool may_mix(const vi* sizes, int rows, int r) {
    vi largest = {}, least_row = splat(INT32_MAX), least_window = least_row;
    for (int k = 0; k < 6; ++k) largest = at_least(largest, sizes[k]), least_row = sizes[k] > 0 ? at_most(least_row, sizes[k]) : least_row;
    for (int row = 0; row < rows; ++row) {
        vi window = {};
        for (int k = 0; k < r; ++k) window = at_least(window, sizes[row + k]);
        least_window = at_most(least_window, window);
    }
    // Single rows count too, by a wider margin, since a window's largest value may meet a weight of zero.
    return all((largest < SIZE_OF_ONE + 60 * OCTAVE) & (largest - least_window <= 6 * OCTAVE) & (largest - least_row <= 16 * OCTAVE));
}

// What the weights allow: anything, no transform, or only the terms inside the image, as 0 * inf is NaN.
enum Weights { ORDINARY, UNEVEN, NOT_FINITE };

// One phase of the first axis with one of the second.
struct Plane {
    const Phase *deep, *high;
    int points, rows;  // Products and rows of output in a block: 1 and 1 without the transform.
    int64_t lines, blocks, task_blocks, part_floats, line_floats, first_task, tasks;
    struct Across { int64_t weights; std::vector<int32_t> offsets; };
    std::vector<Across> across;  // For each phase of the last axis.
};

struct Convolution {
    int64_t batch, groups, inputs, outputs;  // Channels are those of one group.
    Axis axes[3];
    bool transposed, transforms;

    std::vector<Phase> phases[3];
    std::vector<Plane> planes;
    int64_t least_shift = 0, run, pitch, stride, weight_floats = 0, tasks = 0;
    bool is_tight;  // Short rows follow one another with no gap, and vectors run on from one into the next.
    static constexpr int64_t CHANNELS = 8 * MR, TASK_VECTORS = 24;

    void plan(int threads) {
        for (int k = 0; k < 3; ++k) phases[k] = phases_of(axes[k], transposed);
        int64_t most_shift = 0, across_taps = 0;
        for (const Phase& phase : phases[2])
            for (const Phase::Tap& tap : phase.taps) {
                if (!across_taps++) least_shift = most_shift = tap.shift;
                least_shift = lesser(least_shift, tap.shift), most_shift = -lesser(-most_shift, -tap.shift);
            }
        // A line holds `run` outputs' inputs. With a stride it is dealt into that many parts, each `pitch` long.
        const int64_t count = phases[2][0].count;
        stride = phases[2][0].stride, run = even_piece(count, TASK_VECTORS * W, count > TASK_VECTORS * W ? NR : W);
        const int64_t reach = (most_shift - least_shift) / stride;
        is_tight = count <= run && 8 * (count + reach) <= 7 * run;
        pitch = is_tight ? count + reach : round_up(run + reach, W);
        for (const Phase& deep : phases[0])
            for (const Phase& high : phases[1]) {
                const int64_t r = high.taps.size(), depth = inputs * deep.taps.size();
                const bool pays = transforms && high.stride == 1 && r >= 2 && r <= 5 && depth * across_taps >= 12 * int64_t(phases[2].size()) &&
                                  high.taps.back().shift - high.taps[0].shift == r - 1 && 7 * pieces(high.count, 7 - r) < r * high.count;
                Plane plane{&deep, &high, pays ? 6 : 1, pays ? 7 - int(r) : 1, pays ? depth : depth * r};
                plane.blocks = pieces(high.count, plane.rows);
                const int64_t others = batch * groups * deep.count * pieces(count, run);
                int64_t blocks = lesser(plane.blocks, TASK_VECTORS * W / (is_tight ? pitch : run));
                while (blocks > 1 && (others * pieces(plane.blocks, blocks) < 4 * threads || plane.points * plane.lines * blocks * stride * pitch > 1 << 16)) --blocks;
                plane.task_blocks = is_tight ? even_piece(plane.blocks, blocks, 1) : blocks > NV && run % NR ? blocks / NV * NV : blocks;
                plane.part_floats = round_up(plane.task_blocks * pitch + is_tight * (W + reach), W);
                plane.line_floats = skewed(stride * plane.part_floats);
                plane.first_task = tasks, tasks += plane.tasks = deep.count * pieces(count, run) * pieces(plane.blocks, plane.task_blocks);
                for (const Phase& phase : phases[2]) {
                    Plane::Across across{weight_floats, {}};
                    for (int64_t line = 0; line < plane.lines; ++line)
                        for (const Phase::Tap& tap : phase.taps)
                            across.offsets.push_back(line * plane.line_floats + (tap.shift - least_shift) % stride * plane.part_floats + (tap.shift - least_shift) / stride);
                    weight_floats += plane.points * round_up(outputs, MR) * across.offsets.size();
                    plane.across.push_back(across);
                }
                planes.push_back(plane);
            }
    }

    // For MR output channels, as [point][channel / MR][line][tap][channel % MR].
    template <class T> Weights arrange(Tensor5<T> weight, int64_t group, int64_t first, float* to) const {
        const int64_t* steps = weight.steps;
        const int64_t out_step = steps[transposed], in_step = steps[!transposed];
        const T* const own = weight.data + group * (transposed ? inputs : outputs) * steps[0] + first * out_step;
        typedef float Channels __attribute__((vector_size(MR * sizeof(float))));
        typedef int32_t Sizes __attribute__((vector_size(MR * sizeof(float))));
        Sizes largest = {}, size_sum = {}, nonzero = {};
        for (const Plane& plane : planes) {
            const int64_t r = plane.high->taps.size(), mixed = plane.points > 1 ? r : 1;
            float shares[6][5] = {{1}};
            for (int p = 0; p < 6 && plane.points > 1; ++p)
                for (int k = 0; k < r; ++k) shares[p][k] = at_point(p, k, r);
            for (std::size_t phase = 0; phase < phases[2].size(); ++phase) {
                const int64_t depth = plane.across[phase].offsets.size();
                float* next = to + plane.across[phase].weights + first * depth;
                for (int64_t input = 0; input < inputs; ++input)
                    for (const Phase::Tap& deep : plane.deep->taps)
                        for (int64_t high = 0; high < r; high += mixed)
                            for (const Phase::Tap& across : phases[2][phase].taps) {
                                const T* const from = own + input * in_step + deep.index * steps[2] + across.index * steps[4];
                                Channels taps[5] = {};
                                for (int k = 0; k < mixed; ++k)
                                    for (int c = 0; c < lesser(MR, outputs - first); ++c)
                                        taps[k][c] = load_one(from + c * out_step + plane.high->taps[high + k].index * steps[3]);
                                for (int k = 0; k < mixed; ++k) {
                                    const Sizes size = (Sizes)taps[k] & INT32_MAX;
                                    largest = at_least(largest, size), size_sum += size >> 23, nonzero -= size > 0;
                                }
                                for (int p = 0; p < plane.points; ++p) {
                                    Channels sum = {};
                                    for (int k = 0; k < mixed; ++k) sum += shares[p][k] * taps[k];
                                    __builtin_memcpy(next + p * round_up(outputs, MR) * depth, &sum, sizeof sum);
                                }
                                next += MR;
                            }
            }
        }
        Weights found = ORDINARY;
        for (int c = 0; c < MR; ++c) {
            if (largest[c] >= SIZE_OF_INFINITY) return NOT_FINITE;
            // The mean exponent stands for the usual weight, since a few huge ones hardly move it.
            if (nonzero[c] && (largest[c] > SIZE_OF_ONE + 40 * OCTAVE || largest[c] / OCTAVE - size_sum[c] / nonzero[c] > 9)) found = UNEVEN;
        }
        return found;
    }

    // As [point][line][part of the line][block]. Outside the image it is zero. `Step` is that between lanes, if not 0.
    // Returns false if these blocks must be computed without the transform.
    template <int Points, int Step, class T>
    bool stage(const Plane& plane, const T* image, const int64_t* steps, int64_t level, int64_t block, int64_t blocks, int64_t first, float* to) const {
        const int64_t start = first * stride + least_shift, apart = plane.lines * plane.line_floats, height = axes[1].in;
        const int64_t r = Points > 1 ? 1 : plane.high->taps.size(), parts = Step ? Step : stride, vectors = pieces(pitch, W);
        const int64_t lane_step = Step ? Step : stride * steps[4], down = steps[3], block_step = plane.rows * plane.high->stride;
        const int64_t part_floats = plane.part_floats, row_floats = pitch;
        vi* const inside = (vi*)scratch<2>(parts * vectors * (1 + 6 * blocks) * W);
        vi* const sizes = inside + parts * vectors;
        if constexpr (Points > 1) __builtin_memset(sizes, 0, parts * vectors * 6 * blocks * sizeof(vi));
        for (int64_t part = 0; part < parts; ++part)
            for (int64_t v = 0, x = start + part; v < vectors; ++v, x += W * stride)
                inside[part * vectors + v] = non_negative(x, stride) & non_negative(axes[2].in - 1 - x, -stride);
        for (int64_t input = 0; input < inputs; ++input)
            for (const Phase::Tap& deep : plane.deep->taps)
                for (int64_t high = 0; high < r; ++high, to += plane.line_floats) {
                    const int64_t z = level * plane.deep->stride + deep.shift, rows = z >= 0 && z < axes[0].in ? height : 0;
                    vi* size = sizes;
                    for (int64_t part = 0; part < parts; ++part) {
                        const T* const sheet = image + input * steps[1] + z * steps[2] + (start + part) * steps[4];
                        for (int64_t b = 0, y = block * block_step + plane.high->taps[high].shift; b < blocks; ++b, y += block_step)
                            for (int64_t v = 0; v < vectors; ++v) {
                                const vi mask = inside[part * vectors + v];
                                const bool is_whole = all(mask);
                                vf d[Points];
#pragma GCC unroll 6
                                for (int k = 0; k < Points; ++k) {
                                    const T* const from = sheet + (y + k) * down + v * W * lane_step;
                                    d[k] = uint64_t(y + k) >= uint64_t(rows) ? vf{} : is_whole ? load(from, W, lane_step) : load_some(mask, from, W, lane_step);
                                }
                                if constexpr (Points > 1) {
#pragma GCC unroll 6
                                    for (int k = 0; k < 6; ++k, ++size) *size = at_least(*size, (vi)d[k] & INT32_MAX);
                                    to_points(d);
                                }
#pragma GCC unroll 6
                                for (int k = 0; k < Points; ++k) store(to + part * part_floats + b * row_floats + v * W + k * apart, d[k], W);
                            }
                    }
                }
        for (int64_t at = 0; at < parts * blocks * vectors && Points > 1; ++at) {
            const int64_t rows = lesser(plane.rows, plane.high->count - (block + at / vectors % blocks) * plane.rows);
            if (!may_mix(sizes + 6 * at, rows, 7 - plane.rows)) return false;
        }
        return true;
    }

    template <int V = NV>
    static void times_lines(const float* weights, const std::vector<int32_t>& offsets, const float* const* lines, int vectors, int64_t channels, float* to, int64_t pitch) {
        if constexpr (V > 1)
            if (vectors < V) return times_lines<V - 1>(weights, offsets, lines, vectors, channels, to, pitch);
        const int32_t* const at = offsets.data();
        const float *const a = lines[0], *const b = lines[V > 1], *const c = lines[V - 1];
        for (int64_t channel = 0; channel < channels; channel += MR, weights += MR * offsets.size())
            register_tile<V>(
                offsets.size(), [=](int64_t k, int r) { return weights[k * MR + r]; },
                [=](int64_t k, int v) { return (v == 0 ? a : v == 1 ? b : c) + at[k]; }, to + channel * pitch, pitch, false);
    }

    // Up to CHANNELS channels of a task, as [phase][row of a block][channel][block][column], for `vectors` to a row.
    void compute(const Plane& plane, const float* weights, const float* staged, int64_t first, int64_t blocks, int64_t vectors, float* sums, int64_t sums_pitch) const {
        const int64_t channels = lesser(CHANNELS, outputs - first), apart = CHANNELS * sums_pitch;
        const int64_t count = is_tight ? pieces(blocks * pitch, W) : blocks * vectors;
        for (const Plane::Across& across : plane.across) {
            for (int p = 0; p < plane.points; ++p)
                for (int64_t v = 0; v < count; v += NV) {
                    const float* lines[NV];
                    for (int k = 0; k < NV; ++k)
                        lines[k] = staged + p * plane.lines * plane.line_floats + (is_tight ? (v + k) * W : (v + k) / vectors * pitch + (v + k) % vectors * W);
                    const float* const own = weights + across.weights + (p * round_up(outputs, MR) + first) * across.offsets.size();
                    times_lines(own, across.offsets, lines, lesser(NV, count - v), channels, sums + p * apart + v * W, sums_pitch);
                }
            constexpr decltype(&from_points<2>) back[] = {from_points<2>, from_points<3>, from_points<4>, from_points<5>};
            for (int64_t c = 0; c < channels && plane.points > 1; ++c) back[plane.rows - 2](sums + c * sums_pitch, apart, count * W);
            sums += plane.points * apart;
        }
    }
};

// The phases of a row, which lie `apart`, dealt together.
static const float* interleaved(const float* from, int64_t apart, int64_t phases, int64_t step, int64_t floats, float* to) {
    if (step == 1) return from;
    for (int64_t j = 0; j < floats && phases == 2 && step == 2; j += W) {
        const vf even = load(from + j, W), odd = load(from + apart + j, W);
        store(to + 2 * j, zip<0>(even, odd), W), store(to + 2 * j + W, zip<W / 2>(even, odd), W);
    }
    for (int64_t phase = 0; phase < phases && !(phases == 2 && step == 2); ++phase)
        for (int64_t j = 0; j < floats; ++j) to[j * step + phase] = from[phase * apart + j];
    return to;
}
