// The convolution of contiguous tensors, as hand-written code calls it. The cpp-templates skill is its manual.

struct ConvolutionSizes {
    int64_t batch, inputs, outputs, groups = 1;  // Channels are those of all groups.
    bool transposed = false, winograd = false;
};

struct Window {
    int64_t size, taps, stride = 1, padding = 0, dilation = 1, output_padding = 0;

    Axis axis(bool transposed) const {
        const int64_t reach = dilation * (taps - 1) + 1;
        const int64_t out = transposed ? (size - 1) * stride - 2 * padding + reach + output_padding : (size + 2 * padding - reach) / stride + 1;
        return {size, out, taps, stride, padding, dilation};
    }
};

template <class T> INLINE Tensor5<T> dense(const T* data, int64_t second, int64_t deep, int64_t high, int64_t wide) {
    return {data, {second * deep * high * wide, deep * high * wide, high * wide, wide, 1}};
}

// Calls epilogue(sample, channel, position, total, lanes) once on each vector of the result. `position` counts through
// one channel of one sample.
template <class X, class K, int Rank, class Epilogue>
static void convolution(ConvolutionSizes sizes, const Window (&windows)[Rank], const X* image, const K* weight, int threads, Epilogue epilogue) {
    static_assert(Rank <= 3, "fw::convolution takes up to three windows");
    if (!sizes.batch) return;
    Axis axes[3];
    for (int k = 0; k < 3; ++k) axes[k] = (k < 3 - Rank ? Window{1, 1} : windows[k - (3 - Rank)]).axis(sizes.transposed);
    const Axis deep = axes[0], high = axes[1], wide = axes[2];
    const int64_t inputs = sizes.inputs / sizes.groups, outputs = sizes.outputs / sizes.groups;
    const bool transforms = sizes.winograd && !sizes.transposed && high.stride == 1 && high.dilation == 1 && high.taps > 1 && high.taps < 6;
    const auto finish = [=](int64_t sample, int64_t channel, int64_t line, int64_t begin, int64_t end, const float* values) {
        for_lanes<2>(begin, end, [&](int64_t column, auto lanes, int) {
            epilogue(sample, channel, line * wide.out + column, load(values + (column - begin), lanes), lanes);
        });
    };
#pragma omp parallel num_threads(threads)
    convolve(dense(image, sizes.inputs, deep.in, high.in, wide.in),
             dense(weight, sizes.transposed ? outputs : inputs, deep.taps, high.taps, wide.taps),
             {sizes.batch, sizes.groups, inputs, outputs, {deep, high, wide}, sizes.transposed, transforms}, omp_get_num_threads(), finish);
}
