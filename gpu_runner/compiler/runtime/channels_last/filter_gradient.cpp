// The gradient of a convolution's filter: for each tap, a matmul of the image by the upstream gradient that sums over
// the pixels. A task owns a block of channels and a slice of the pixels, and adds up its boxes in order, so the result
// is the same on every run. Winograd's transform does the same sums over tiles, for each of its points.

namespace nhwc {

// sums[r][v] (+)= the sum over k of left[rows[r] + pixels[k]] * right[k][v]. `right` and `sums` have rows `pitch` apart.
template <int R, int V, bool Depthwise>
static void outer_products(const float* left, const int64_t* rows, const int64_t* pixels, int64_t count, const float* right, int64_t pitch, float* to, bool adds) {
    vf sums[R][V];
    const float* from[R];
#pragma GCC unroll 24
    for (int k = 0; k < R * V; ++k) sums[k / V][k % V] = vf{}, from[k / V] = left + rows[k / V], __builtin_prefetch(to + k / V * pitch + k % V * W, 1);
#pragma GCC unroll 2
    for (const int64_t *pixel = pixels, *const end = pixels + count; pixel < end; ++pixel, right += pitch) {
        vf across[V];
#pragma GCC unroll 4
        for (int v = 0; v < V; ++v) across[v] = load(right + v * W, W);
#pragma GCC unroll 6
        for (int r = 0; r < R; ++r) {
            const vf down = splat(from[r][*pixel]);
#pragma GCC unroll 4
            for (int v = 0; v < V; ++v) sums[r][v] = vfma(Depthwise ? load(from[r] + *pixel + v * W, W) : down, across[v], sums[r][v]);
        }
    }
#pragma GCC unroll 24
    for (int k = 0; k < R * V; ++k) {
        float* const own = to + k / V * pitch + k % V * W;
        store(own, adds ? load(own, W) + sums[k / V][k % V] : sums[k / V][k % V], W);
    }
}

// A tile has ROWS rows, or FEW_ROWS at the end of a block.
constexpr int FEW_ROWS = 4;
using OuterProducts = decltype(&outer_products<ROWS, 1, false>);
template <int... K> INLINE OuterProducts outer_products_of(bool is_short, int64_t vectors, bool depthwise, std::integer_sequence<int, K...>) {
    static constexpr OuterProducts table[][VECTORS] = {{outer_products<ROWS, K + 1, false>...}, {outer_products<FEW_ROWS, K + 1, false>...},
                                                       {outer_products<ROWS, K + 1, true>...}, {outer_products<FEW_ROWS, K + 1, true>...}};
    return table[2 * depthwise + is_short][vectors - 1];
}

// The transposes of `from_points` in arithmetic.cpp and of `share` in prepare.cpp, for tiles of four.
INLINE void upstream_to_points(const float* from, int64_t step, float* to, int64_t apart) {
    const vf d0 = load(from, W), d1 = load(from + step, W), d2 = load(from + 2 * step, W), d3 = load(from + 3 * step, W);
    const vf near_even = vfma(splat(NEAR2), d2, d0), near_odd = vfma(splat(NEAR2), d3, d1), far_even = vfma(splat(FAR2), d2, d0), far_odd = vfma(splat(FAR2), d3, d1);
    const auto put = [&](int p, vf value) { store(to + p * apart, value, W); };
    put(0, d0), put(1, vfma(splat(NEAR), near_odd, near_even)), put(2, vfma(splat(-NEAR), near_odd, near_even));
    put(3, vfma(splat(FAR), far_odd, far_even)), put(4, vfma(splat(-FAR), far_odd, far_even)), put(5, d3);
}

// Returns the largest size among the points.
INLINE vi points_to_taps(const float* from, int64_t apart, float* to, int64_t step) {
    constexpr float FIRST = 1 / (NEAR2 * FAR2), BY_NEAR = 1 / (2 * NEAR2 * (NEAR2 - FAR2)), BY_FAR = 1 / (2 * FAR2 * (FAR2 - NEAR2));
    vf m[6];
    vi largest = {};
#pragma GCC unroll 6
    for (int p = 0; p < 6; ++p) m[p] = load(from + p * apart, W), largest = at_least(largest, (vi)m[p] & INT32_MAX);
    const vf near_even = BY_NEAR * (m[1] + m[2]), far_even = BY_FAR * (m[3] + m[4]);
    store(to, vfma(splat(FIRST), m[0], near_even + far_even), W);
    store(to + step, vfma(splat(BY_NEAR * NEAR), m[1] - m[2], BY_FAR * FAR * (m[3] - m[4])), W);
    store(to + 2 * step, vfma(splat(NEAR2), near_even, vfma(splat(FAR2), far_even, m[5])), W);
    return largest;
}

// One task. Its sums end up as [tap][input][output], with the taps `apart`.
struct GradientTask {
    static constexpr int64_t BOX_PIXELS = W == 16 ? 128 : 224, BOX_TILES = 64, WIDEST_BOX = 32;

    const Convolution& c;
    const Filter& f;
    const Tensor& upstream;
    const bool transforms;
    const int64_t input, inputs, output, outputs;  // The first channel of each tensor, and how many.
    int64_t tall, wide, channels;                  // The pixels of a tile, and the channels that are read from the image.
    Box box, boxes;                                // In tiles.
    int64_t image_pitch, pitch, apart, image_apart, upstream_apart;
    float *copied_image, *copied_upstream, *image_points, *upstream_points, *sums;
    int64_t *rows, *pixels;

    GradientTask(const Convolution& c, const Tensor& upstream, bool transforms, int64_t input, int64_t inputs, int64_t output, int64_t outputs)
        : c(c), f(c.filter), upstream(upstream), transforms(transforms), input(input), inputs(inputs), output(output), outputs(outputs) {
        tall = transforms ? f.tile[0] : 1, wide = transforms ? f.tile[1] : 1, channels = f.depthwise ? outputs : inputs;
        const Box whole{c.batch, pieces(c.axes[0].out, tall), pieces(c.axes[1].out, wide)};
        const int64_t most = transforms ? BOX_TILES : BOX_PIXELS, taps = f.taps[0] * f.taps[1], points = transforms ? f.points() : 0;
        // A squarer box copies fewer of its neighbours' rows.
        box = {1, 1, even_piece(whole.w, f.taps[0] > 1 ? WIDEST_BOX : most, 1)};
        box.h = even_piece(whole.h, most / box.w, 1);
        if (box.h == whole.h && box.w == whole.w) box.n = even_piece(whole.n, most / (box.h * box.w), 1);
        boxes = {pieces(whole.n, box.n), pieces(whole.h, box.h), pieces(whole.w, box.w)};

        image_pitch = channels < W && !transforms && !f.depthwise ? channels : skewed(channels), pitch = skewed(outputs);
        apart = transforms ? skewed((inputs + ROWS) * pitch) : inputs * pitch;
        image_apart = skewed(box.count() * image_pitch), upstream_apart = skewed(box.count() * pitch);
        const int64_t image_floats = box.n * c.reach(0, box.h * tall) * c.reach(1, box.w * wide) * image_pitch;
        const int64_t floats[] = {image_floats, box.count() * tall * wide * pitch, points * image_apart, points * upstream_apart,
                                  at_least(points, taps) * apart + ROWS * pitch, 2 * (taps * inputs + ROWS), 2 * box.count()};
        int64_t total = 0, k = 0;
        for (const int64_t n : floats) total += round_up(n, 16);
        float* next = scratch<0>(total);
        const auto take = [&](auto*& part) { part = (std::remove_reference_t<decltype(part)>)next, next += round_up(floats[k++], 16); };
        take(copied_image), take(copied_upstream), take(image_points), take(upstream_points), take(sums), take(rows), take(pixels);
    }

    // Returns false if the transform has spoilt the sums.
    bool add_up(int64_t slice, int64_t slices) {
        const int64_t begin = slice * boxes.count() / slices, end = (slice + 1) * boxes.count() / slices;
        for (int64_t number = begin; number < end; ++number) add_box(number, number > begin);
        if (begin == end) __builtin_memset(sums, 0, f.taps[0] * f.taps[1] * apart * sizeof(float));
        return !transforms || begin == end || transform_back();
    }

    void add_box(int64_t number, bool adds) {
        const Box first{number / boxes.w / boxes.h * box.n, number / boxes.w % boxes.h * box.h * tall, number % boxes.w * box.w * wide};
        const Box span{lesser(box.n, c.batch - first.n), lesser(box.h * tall, round_up(c.axes[0].out - first.h, tall)), lesser(box.w * wide, round_up(c.axes[1].out - first.w, wide))};
        const int64_t top = first.h * c.axes[0].stride - c.axes[0].padding, left = first.w * c.axes[1].stride - c.axes[1].padding;
        const int64_t lines = c.reach(0, span.h), columns = c.reach(1, span.w), down = columns * image_pitch;
        int64_t count = 0;
        for (int64_t n = 0; n < span.n; ++n)
            for (int64_t y = 0, copied = 0; y < span.h; y += tall) {
                // Rows are copied just before they are transformed, while the cache still has them.
                for (; copied < c.reach(0, y + tall); ++copied)
                    copy_line(c.image, c.axes[0].in, c.axes[1].in, first.n + n, top + copied, left, columns, input, channels, copied_image + (n * lines + copied) * down, image_pitch);
                float* const own = copied_upstream + (transforms ? 0 : count * pitch);
                for (int64_t k = 0; k < tall; ++k)
                    copy_line(upstream, c.axes[0].out, c.axes[1].out, first.n + n, first.h + y + k, first.w, span.w, output, outputs, own + k * span.w * pitch, pitch);
                for (int64_t x = 0; x < span.w; x += wide, ++count) {
                    const int64_t corner = (n * lines + y * c.axes[0].stride) * down + x * c.axes[1].stride * image_pitch;
                    pixels[count] = transforms ? count * image_pitch : corner;
                    if (!transforms) continue;
                    forward_transform(f)(copied_image + corner, down, image_pitch, image_points + count * image_pitch, image_apart, round_up(inputs, W));
                    transform_upstream(own + x * pitch, span.w * pitch, upstream_points + count * pitch);
                }
            }
        int64_t height = 0;
        for (int64_t tap = 0; tap < (transforms ? 1 : f.taps[0] * f.taps[1]); ++tap) {
            const int64_t at = tap / f.taps[1] * c.axes[0].dilation * down + tap % f.taps[1] * c.axes[1].dilation * image_pitch;
            for (int64_t k = 0; k < inputs; ++k) rows[height++] = at + k;
        }
        for (int k = 0; k < ROWS; ++k) rows[height + k] = 0;
        if (!transforms) return multiply(copied_image, height, copied_upstream, count, sums, adds);
        for (int64_t p = 0; p < f.points(); ++p) multiply(image_points + p * image_apart, height, upstream_points + p * upstream_apart, count, sums + p * apart, adds);
    }

    // The last tile may overhang `height`, and `to` has room for that.
    void multiply(const float* left, int64_t height, const float* right, int64_t count, float* to, bool adds) const {
        for (int64_t lane = 0; lane < outputs; lane += PANEL)
            for (int64_t row = 0, vectors = pieces(lesser(PANEL, outputs - lane), W); row < height;) {
                const bool is_short = height - row <= FEW_ROWS || height - row == 2 * FEW_ROWS;
                const auto tile = outer_products_of(is_short, vectors, f.depthwise, std::make_integer_sequence<int, VECTORS>{});
                tile(left + f.depthwise * lane, rows + row, pixels, count, right + lane, pitch, to + row * pitch + lane, adds);
                row += is_short ? FEW_ROWS : ROWS;
            }
    }

    void transform_upstream(const float* from, int64_t down, float* to) const {
        const int64_t across = pitch, step = upstream_apart;
        for (int64_t line = 0; line < outputs; line += 16) {
            const int64_t end = lesser(outputs - line, 16);
            if (tall == 1) {
                for (int64_t k = line; k < line + end; k += W) upstream_to_points(from + k, across, to + k, step);
                continue;
            }
            alignas(64) float half[6][4][16];
            for (int x = 0; x < 4; ++x)
                for (int64_t k = 0; k < end; k += W) upstream_to_points(from + x * across + line + k, down, half[0][x] + k, 4 * 16);
            for (int p = 0; p < 6; ++p)
                for (int64_t k = 0; k < end; k += W) upstream_to_points(half[p][0] + k, 16, to + p * 6 * step + line + k, step);
        }
    }

    // The transform mixes a tile's pixels. So a NaN or an infinity would reach taps that never meet it, and so would the
    // rounding error of a huge value. The latter shows as points that dwarf all the taps of their output channel.
    bool transform_back() const {
        const int64_t step = apart, vectors = pieces(outputs, W);
        // The largest points and the largest taps, where the copies are no longer needed.
        vi *const largest = (vi*)upstream_points, *const kept = largest + vectors;
        __builtin_memset(largest, 0, 2 * vectors * sizeof(vi));
        for (int64_t row = 0; row < inputs; ++row)
            for (int64_t v = 0; v < vectors; ++v) {
                float* const own = sums + row * pitch + v * W;
                vi points = largest[v], taps = kept[v];
                if (tall == 1) {
                    points = at_least(points, points_to_taps(own, step, own, step));
                } else {
                    alignas(64) float half[3][6][W];
                    for (int q = 0; q < 6; ++q) points = at_least(points, points_to_taps(own + q * step, 6 * step, half[0][q], 6 * W));
                    for (int k = 0; k < 3; ++k) points_to_taps(half[k][0], W, own + 3 * k * step, step);
                }
                for (int k = 0; k < 3 * f.taps[0]; ++k) taps = at_least(taps, (vi)load(own + k * step, W) & INT32_MAX);
                largest[v] = points, kept[v] = taps;
            }
        for (int64_t v = 0; v < vectors; ++v)
            if (!all((at_least(largest[v], kept[v]) < SIZE_OF_INFINITY) & (largest[v] - kept[v] < 9 * OCTAVE))) return false;
        return true;
    }

    // Turns the sums into [output][input][tap], with the outputs `down` apart.
    void write(float* to, int64_t down) const {
        const int64_t taps = f.taps[0] * f.taps[1], length = inputs * taps;
        for (int64_t k = 0, at = 0; k < inputs; ++k)
            for (int64_t tap = 0; tap < taps; ++tap) rows[at++] = tap * apart + k * pitch;
        for (int64_t lane = 0; lane < outputs; lane += W)
            for (int64_t at = 0, count = lesser(W, outputs - lane); at < length; at += W) {
                vf block[W];
#pragma GCC unroll 16
                for (int k = 0; k < W; ++k) block[k] = load(sums + rows[lesser(at + k, length - 1)] + lane, W);
                transpose(block);
                for (int k = 0; k < count; ++k) store(to + (lane + k) * down + at, block[k], lesser(W, length - at));
            }
    }
};

void filter_gradient(const Convolution& given, const Tensor& upstream, Blocking blocking, float* to) {
    Convolution c = given;
    const Filter& f = c.filter;
    for (int k = 0; k < 2; ++k)  // A single tap skips the pixels between its strides, so they need not be copied.
        if (Axis& axis = c.axes[k]; f.taps[k] == 1 && !axis.padding) c.image.steps[1 + k] *= axis.stride, axis.in = axis.out, axis.stride = 1;
    const int64_t taps = f.taps[0] * f.taps[1], tall = pieces(f.inputs, blocking.inputs), wide = pieces(f.outputs, blocking.outputs), blocks = f.groups * wide * tall;
#pragma omp for schedule(static) nowait
    for (int64_t number = 0; number < blocking.slices * blocks; ++number) {
        const int64_t slice = number / blocks, group = number % blocks / (wide * tall);
        const int64_t row = number % tall * blocking.inputs, lane = number / tall % wide * blocking.outputs, output = group * f.outputs + lane;
        const int64_t input = f.depthwise ? output : group * f.inputs + row;
        const auto has_written = [&](bool transforms) {
            GradientTask task(c, upstream, transforms, input, lesser(blocking.inputs, f.inputs - row), output, lesser(blocking.outputs, f.outputs - lane));
            if (!task.add_up(slice, blocking.slices)) return false;
            task.write(to + ((slice * f.groups * f.outputs + output) * f.inputs + row) * taps, f.inputs * taps);
            return true;
        };
        if (!(c.may_transform && f.transforms() && has_written(true))) has_written(false);
    }
}

}  // namespace nhwc
