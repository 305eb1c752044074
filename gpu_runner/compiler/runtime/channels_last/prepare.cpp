// Puts a convolution's weights in the order that convolve.cpp reads, and applies Winograd's transform to them.

namespace nhwc {

// One panel as [input][tap][lane].
static void turn(const Tensor& weight, const Filter& f, Filter::Panel panel, float* to) {
    const int64_t *steps = weight.steps, taps = f.taps[0] * f.taps[1];
    const float* const own = weight.data + panel.channel * steps[0];
    const bool is_dense = (f.inputs == 1 || steps[1] == taps) && (f.taps[0] == 1 || steps[2] == f.taps[1]) && (f.taps[1] == 1 || steps[3] == 1);
    if (is_dense) return copy_block(Matrix<float>{own, 0, 1, steps[0]}, f.inputs * taps, panel.channels, to, panel.lanes);
    for (int64_t tap = 0; tap < taps; ++tap) {
        const Matrix<float> from{own + tap / f.taps[1] * steps[2] + tap % f.taps[1] * steps[3], 0, steps[1], steps[0]};
        copy_block(from, f.inputs, panel.channels, to + tap * panel.lanes, taps * panel.lanes);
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

void prepare(const Tensor& weight, const Filter& filter, float* to) {
    const Filter f = filter;
    const int64_t taps = f.taps[0] * f.taps[1], panels = f.panels();
#pragma omp for schedule(static) nowait
    for (int64_t number = 0; number < panels; ++number) {
        const Filter::Panel panel = f.panel(number);
        float *const direct = to + f.direct_at(panel.lane), *const turned = taps > 1 ? scratch<0>(f.inputs * taps * PANEL) : direct;
        turn(weight, f, panel, turned);
        to[number] = judged(turned, f.inputs * taps, panel.lanes, f.transforms());
        for (int64_t tap = 0; tap < taps && taps > 1; ++tap)
            for (int64_t input = 0; input < f.inputs; ++input)
                for (int64_t lane = 0; lane < panel.lanes; lane += W)
                    store(direct + (tap * f.inputs + input) * panel.lanes + lane, load(turned + (input * taps + tap) * panel.lanes + lane, W), W);
        if (!f.transforms()) continue;
        const int64_t lowest = number - number % (CHUNK / PANEL);
        const Filter::Panel first = f.panel(lowest), last = f.panel(lesser(lowest + CHUNK / PANEL, panels) - 1);
        float* const transformed = to + f.transformed_at(first.lane) + (panel.lane - first.lane) * f.inputs;
        transform_weights(turned, f, panel.lanes, transformed, (last.lane + last.lanes - first.lane) * f.inputs);
    }
}

}  // namespace nhwc
