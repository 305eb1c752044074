// Puts a convolution's weights in the order that convolve.cpp reads, and applies Winograd's transform to them.

namespace nhwc {

// One panel as [input][tap][lane].
static void turn(const RawWeights& raw, const Filter& f, Filter::Panel panel, float* to) {
    const int64_t taps = f.taps[0] * f.taps[1];
    const float* const own = raw.data + panel.group * raw.group + (panel.channel - panel.group * f.outputs) * raw.output;
    const auto taps_step_by = [&](int64_t step) { return (f.taps[0] == 1 || raw.row == f.taps[1] * step) && (f.taps[1] == 1 || raw.column == step); };
    const auto tap_at = [&](int64_t tap) { return tap / f.taps[1] * raw.row + tap % f.taps[1] * raw.column; };
    if ((f.inputs == 1 || raw.input == taps) && taps_step_by(1))
        return copy_block(Matrix<float>{own, 0, 1, raw.output}, f.inputs * taps, panel.channels, to, panel.lanes);
    if (raw.input <= raw.output || raw.output == 1) {
        for (int64_t tap = 0; tap < taps; ++tap)
            copy_block(Matrix<float>{own + tap_at(tap), 0, raw.input, raw.output}, f.inputs, panel.channels, to + tap * panel.lanes, taps * panel.lanes);
        return;
    }
    // A transposed filter: each input's weights are a short stretch, far from the next one's, with the taps reversed.
    constexpr int AHEAD = 8;
    const float* from = own;
    for (int64_t input = 0; input < f.inputs; ++input, from += raw.input, to += taps * panel.lanes) {
        for (int64_t k = -16; k < panel.channels * raw.output; k += 16) __builtin_prefetch(from + AHEAD * raw.input + k, 0, 2);
        if (taps_step_by(-1))
            copy_block(Matrix<float>{from + 1 - taps, 0, 1, raw.output}, taps, panel.channels, to + (taps - 1) * panel.lanes, -panel.lanes);
        else
            for (int64_t y = 0; y < f.taps[0]; ++y)
                copy_block(Matrix<float>{from + y * raw.row, 0, raw.column, raw.output}, f.taps[1], panel.channels, to + y * f.taps[1] * panel.lanes, panel.lanes);
    }
}

// The transform mixes a channel's weights, so the rounding error of a few that dwarf the others would reach outputs in
// which they meet only zeros. Trained models have many tiny weights, which do no harm.
static Weights judged(const float* weights, int64_t count, int64_t lanes, bool transforms) {
    Weights found = ORDINARY;
    for (int64_t lane = 0; lane < lanes; lane += W) {
        const auto size = [&](int64_t k) { return (vi)load(weights + k * lanes + lane, W) & INT32_MAX; };
        vi largest = {}, nonzero = {}, comparable = {};
        for (int64_t k = 0; k < count; ++k) largest = at_least(largest, size(k));
        if (!all(largest < SIZE_OF_INFINITY)) return NOT_FINITE;
        if (!transforms) continue;
        const vi least = at_least(largest - 9 * OCTAVE, vi{});
        for (int64_t k = 0; k < count; ++k) nonzero -= size(k) > 0, comparable -= size(k) > least;
        if (!all((largest < SIZE_OF_ONE + 40 * OCTAVE) & (8 * comparable >= nonzero))) found = UNEVEN;
    }
    return found;
}

// What tap k adds to the weight at point p, for a tile of this many outputs.
static float share(int tile, int p, int k) {
    if (tile == 1) return 1;
    if (p == tile + 1) return k == 2;
    if (tile == 2) return p == 0 ? k == 0 : p == 2 && k == 1 ? -0.5f : 0.5f;
    if (p == 0) return (k == 0) / (NEAR2 * FAR2);
    const double x = (p < 3 ? NEAR : FAR) * (p % 2 ? 1 : -1), other = p < 3 ? FAR2 : NEAR2;
    return __builtin_powi(x, k) / (2 * x * x * (x * x - other));
}

// The points lie `apart`. It writes a row of them at a time, as they may all share one set of the cache.
static void transform_weights(const float* weights, const Filter& f, int64_t lanes, float* to, int64_t apart) {
    const int64_t inputs = f.inputs, rows = f.taps[0], columns = f.points(1);
    vf across[6][3], down[3];
    for (int q = 0; q < columns; ++q)
        for (int k = 0; k < 3; ++k) across[q][k] = splat(share(f.tile[1], q, k));
    for (int p = 0; p < f.points(0); ++p, to += columns * apart) {
        for (int k = 0; k < rows; ++k) down[k] = splat(share(f.tile[0], p, k));
        for (int64_t input = 0; input < inputs; ++input)
            for (int64_t lane = 0; lane < lanes; lane += W) {
                const float* from = weights + input * rows * 3 * lanes + lane;
                vf left = {}, middle = {}, right = {};
                for (int k = 0; k < rows; ++k, from += 3 * lanes) {
                    left = vfma(down[k], load(from, W), left), middle = vfma(down[k], load(from + lanes, W), middle);
                    right = vfma(down[k], load(from + 2 * lanes, W), right);
                }
                for (int q = 0; q < columns; ++q)
                    store(to + q * apart + input * lanes + lane, vfma(across[q][0], left, vfma(across[q][1], middle, across[q][2] * right)), W);
            }
    }
}

Weights prepare_panel(const RawWeights& raw, const Filter& filter, Filter::Panel panel, float* turned, float* direct, float* transformed, int64_t apart) {
    const Filter f = filter;
    const int64_t taps = f.taps[0] * f.taps[1];
    if (taps == 1) turned = direct;
    turn(raw, f, panel, turned);
    for (int64_t tap = 0; tap < taps && taps > 1; ++tap)
        for (int64_t input = 0; input < f.inputs; ++input)
            for (int64_t lane = 0; lane < panel.lanes; lane += W)
                store(direct + (tap * f.inputs + input) * panel.lanes + lane, load(turned + (input * taps + tap) * panel.lanes + lane, W), W);
    const Weights found = judged(turned, f.inputs * taps, panel.lanes, f.transforms());
    if (f.transforms()) transform_weights(turned, f, panel.lanes, transformed, apart);
    return found;
}

void prepare(const RawWeights& raw, const Filter& f, float* to) {
    const int64_t panels = f.panels();
#pragma omp for schedule(static) nowait
    for (int64_t number = 0; number < panels; ++number) {
        const int64_t lowest = number - number % (CHUNK / PANEL);
        const Filter::Panel panel = f.panel(number), first = f.panel(lowest), last = f.panel(lesser(lowest + CHUNK / PANEL, panels) - 1);
        float *const turned = scratch<0>(f.inputs * f.taps[0] * f.taps[1] * PANEL);
        float* const transformed = to + f.transformed_at(first.lane) + (panel.lane - first.lane) * f.inputs;
        to[number] = prepare_panel(raw, f, panel, turned, to + f.direct_at(panel.lane), transformed, (last.lane + last.lanes - first.lane) * f.inputs);
    }
}

}  // namespace nhwc
