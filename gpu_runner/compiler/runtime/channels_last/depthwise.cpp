// The usual depthwise convolutions. They do little with each input, so they read the image where it lies, and keep a
// row of weights in registers. convolve.cpp takes the other kinds.

namespace nhwc {

// The sums of this many pixels fit the registers of AVX2 beside seven weights.
constexpr int STRIP = 7, MOST_TAPS = 7;

template <int Taps, int Stride> static void slide(const Convolution& c, Epilogue epilogue) {
    constexpr int SPAN = (STRIP - 1) * Stride + Taps;
    const Axis down = c.axes[0], across = c.axes[1];
    const int64_t channels = c.filter.outputs, rows = c.filter.taps[0], *const steps = c.image.steps;
    const float* const weights = c.weights + c.filter.direct_at(0);
    float* const zeros = scratch<0>(channels);
    __builtin_memset(zeros, 0, channels * sizeof(float));
#pragma omp for collapse(3) schedule(static) nowait
    for (int64_t n = 0; n < c.batch; ++n)
        for (int64_t y = 0; y < down.out; ++y)
            for (int64_t x = 0; x < across.out; x += STRIP) {
                const float* pixels[MOST_TAPS][SPAN];
                const int64_t top = y * down.stride - down.padding, left = x * Stride - across.padding;
                const int64_t highest = top < 0 ? -top : 0, lowest = lesser(rows, down.in - top);
                const bool is_inside = left >= 0 && left + SPAN <= across.in;
                for (int64_t row = highest; row < lowest; ++row) {
                    const float* from = c.image.data + n * steps[0] + (top + row) * steps[1] + left * steps[2];
#pragma GCC unroll 19
                    for (int k = 0; k < SPAN; ++k, from += steps[2]) pixels[row][k] = from;
                    for (int k = 0; k < SPAN && !is_inside; ++k)
                        if (uint64_t(left + k) >= uint64_t(across.in)) pixels[row][k] = zeros;
                }
                for (int64_t begin = 0; begin < channels; begin += CHUNK) {
                    alignas(64) float results[STRIP * PITCH];
                    const int64_t end = lesser(begin + CHUNK, channels);
                    for (int64_t channel = begin; channel < end; channel += W) {
                        const int64_t panel = channel & -PANEL, lanes = lesser(PANEL, channels - panel);
                        const float* own = weights + panel * rows * Taps + highest * Taps * lanes + (channel - panel);
                        vf sums[STRIP];
#pragma GCC unroll 7
                        for (int r = 0; r < STRIP; ++r) sums[r] = vf{};
                        for (int64_t row = highest; row < lowest; ++row) {
                            vf taps[Taps];
#pragma GCC unroll 7
                            for (int t = 0; t < Taps; ++t, own += lanes) taps[t] = load(own, W);
#pragma GCC unroll 19
                            for (int k = 0; k < SPAN; ++k) {
                                const vf input = load(pixels[row][k] + channel, W);
#pragma GCC unroll 7
                                for (int r = 0; r < STRIP; ++r)
                                    if (const int t = k - r * Stride; t >= 0 && t < Taps) sums[r] = vfma(input, taps[t], sums[r]);
                            }
                        }
#pragma GCC unroll 7
                        for (int r = 0; r < STRIP; ++r) store(results + r * PITCH + channel - begin, sums[r], W);
                    }
                    epilogue.call(epilogue.state, n * down.out + y, x, lesser(STRIP, across.out - x), begin, end, results);
                }
            }
}

void run_depthwise(const Convolution& c, Epilogue epilogue) {
    const Filter& f = c.filter;
    const int64_t taps = f.taps[1], stride = c.axes[1].stride;
    const bool is_dense = c.image.steps[3] == 1 && f.outputs % W == 0 && c.axes[0].dilation == 1 && c.axes[1].dilation == 1;
    const bool is_usual = (taps == 3 || taps == 5 || taps == 7) && stride <= 2 && f.taps[0] <= MOST_TAPS;
    if (!is_dense || !is_usual || !c.weights || !f.are_ordinary(c.weights)) return run(c, epilogue);
    constexpr decltype(&run) kinds[][2] = {{slide<3, 1>, slide<3, 2>}, {slide<5, 1>, slide<5, 2>}, {slide<7, 1>, slide<7, 2>}};
    kinds[taps / 2 - 1][stride - 1](c, epilogue);
}

}  // namespace nhwc
