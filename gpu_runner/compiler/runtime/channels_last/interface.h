// Convolutions on channels-last images. Vectors run along the output channels, and the weights are prepared first.

namespace nhwc {

// A register tile is ROWS pixels by one panel of output channels. A chunk of panels is finished together.
constexpr int ROWS = 6, VECTORS = W == 8 ? 2 : 4, PANEL = VECTORS * W, CHUNK = 64;

// What a panel's weights allow: anything, no transform, or only the terms inside the image, as 0 * inf is NaN.
enum Weights { ORDINARY, UNEVEN, NOT_FINITE };

struct Filter {
    int64_t groups, inputs, outputs;  // Channels are those of one group.
    int64_t taps[2];
    int tile[2];     // The outputs in a tile of Winograd's transform, down and across. 1 x 1 is no transform.
    bool depthwise;  // Then there is one group with one input, and each output reads the channel of its own number.

    bool transforms() const { return tile[1] > 1; }
    int64_t points(int axis) const { return tile[axis] + taps[axis] - 1; }
    int64_t points() const { return points(0) * points(1); }
    int64_t panels() const { return groups * pieces(outputs, PANEL); }

    // A panel's first output channel, and its first lane, which counts the zeros that fill out each group's last vector.
    struct Panel { int64_t group, channel, channels, lane, lanes; };
    Panel panel(int64_t number) const {
        const int64_t group = number / pieces(outputs, PANEL), first = number % pieces(outputs, PANEL) * PANEL;
        const int64_t channels = lesser(PANEL, outputs - first);
        return {group, group * outputs + first, channels, group * round_up(outputs, W) + first, round_up(channels, W)};
    }

    // The prepared weights are a `Weights` for each panel, the panels as [tap][input][lane], and then the transformed
    // ones as [chunk][point][panel][input][lane]. ir/convolution.py counts their size.
    int64_t direct_at(int64_t lane) const { return round_up(panels(), 16) + lane * inputs * taps[0] * taps[1]; }
    int64_t transformed_at(int64_t lane) const { return direct_at(groups * round_up(outputs, W)) + lane * inputs * points(); }
    int64_t floats() const { return transformed_at(transforms() ? groups * round_up(outputs, W) : 0); }
    bool are_ordinary(const float* prepared) const {
        for (int64_t k = panels(); k--;)
            if (prepared[k] != float(ORDINARY)) return false;
        return true;
    }
};

// The points of F(4, 3) are 0, +-NEAR, +-FAR and infinity, which round less than the textbook's. F(2, 3) has 0, +-1
// and infinity.
constexpr float NEAR = 0.625f, FAR = 1.5f, NEAR2 = NEAR * NEAR, FAR2 = FAR * FAR;

// Sizes are compared as the bits of |value|, in which NaN is the largest and a difference is a ratio.
constexpr int32_t OCTAVE = 1 << 23, SIZE_OF_ONE = 127 * OCTAVE, SIZE_OF_INFINITY = 255 * OCTAVE;

struct Tensor {
    const float* data;
    int64_t steps[4];
};

struct Axis {
    int64_t in, out, stride, padding, dilation;
};

// Samples, rows and columns.
struct Box {
    int64_t n, h, w;
    int64_t count() const { return n * h * w; }
};

// Weights as PyTorch holds them, with the step along each axis.
struct RawWeights {
    const float* data;
    int64_t group, output, input, row, column;
};

struct Convolution {
    Tensor image;          // As [sample][row][column][channel].
    const float* weights;  // As `prepare` left them, or null if each task prepares its own from `raw`.
    RawWeights raw;
    Filter filter;
    int64_t batch;
    Axis axes[2];
    bool may_transform;
    bool pads_with_zeros;  // Whether the padding was an operator of its own, whose zeros eager multiplies.
    bool transposed;

    // The inputs along an axis that this many outputs span.
    int64_t reach(int k, int64_t outputs) const { return (outputs - 1) * axes[k].stride + (filter.taps[k] - 1) * axes[k].dilation + 1; }
};

// How a filter's gradient is cut into tasks: by blocks of a group's channels, and by slices of the pixels.
struct Blocking {
    int64_t inputs, outputs, slices;
};

// Takes the channels [begin, end) of some pixels of a line. Each pixel's values are PITCH after the last one's.
constexpr int64_t PITCH = CHUNK + 16;
struct Epilogue {
    void (*call)(const void* state, int64_t line, int64_t first, int64_t pixels, int64_t begin, int64_t end, const float* values);
    const void* state;
};

// What a register tile reads for each pixel: `count` runs of `length` floats, each at its offset from the pixel.
struct Runs {
    const float* base;
    const int64_t* offsets;
    int64_t count, length;
};

// Multiplies pixels by a panel, and fetches the weights that follow it.
void times_panel(const Runs& runs, const int64_t* pixels, int32_t count, const float* weights, int64_t lanes, bool depthwise, float* to);

// Takes one tile's `floats` channels from pixels to points, or back. Points lie `apart`.
using Transform = void(float* pixels, int64_t down, int64_t across, float* points, int64_t apart, int64_t floats);
Transform* forward_transform(const Filter& filter);
Transform* inverse_transform(const Filter& filter);

// Copies `columns` pixels of a row from column `left` on, `pitch` apart. Those outside `rows` x `width` are zeros.
void copy_line(const Tensor& image, int64_t rows, int64_t width, int64_t sample, int64_t row, int64_t left, int64_t columns,
               int64_t channel, int64_t channels, float* to, int64_t pitch);

// Writes a panel as [tap][input][lane] to `direct`, and as [point][input][lane] to `transformed`, with the points `apart`.
// `turned` is room for as much as `direct`.
Weights prepare_panel(const RawWeights& raw, const Filter& filter, Filter::Panel panel, float* turned, float* direct, float* transformed, int64_t apart);
void prepare(const RawWeights& raw, const Filter& filter, float* to);
void run(const Convolution& convolution, Epilogue epilogue);
void run_depthwise(const Convolution& convolution, Epilogue epilogue);

// Of `axes`, the preparation reads only the strides and the dilations.
void prepare_transposed(const RawWeights& raw, const Filter& filter, const Axis (&axes)[2], float* to);
void run_transposed(const Convolution& convolution, Epilogue epilogue, decltype(&run) routine);
template <decltype(&run) Routine> static void transposed(const Convolution& convolution, Epilogue epilogue) { run_transposed(convolution, epilogue, Routine); }

// Writes each slice's part of the filter's gradient, as [slice][output][input][row][column]. `upstream` is the gradient
// of the convolution's result. It reads no weights.
void filter_gradient(const Convolution& convolution, const Tensor& upstream, Blocking blocking, float* to);

// Calls finish(sample * rows + row, column, begin, end, values) on every piece of every pixel of the result.
template <class Finish> static void convolve(decltype(&run) routine, const Convolution& convolution, const Finish& finish) {
    const auto call = [](const void* state, int64_t line, int64_t first, int64_t pixels, int64_t begin, int64_t end, const float* values) __attribute__((flatten)) {
        const Finish own = *(const Finish*)state;  // No store can change a copy, so its pointers stay in registers.
        for (int64_t k = 0; k < pixels; ++k) own(line, first + k, begin, end, values + k * PITCH);
    };
    routine(convolution, {call, &finish});
}

}  // namespace nhwc
