// Runs a channels-last convolution. A task is a box of pixels and some chunks of output channels. It copies the inputs
// that it needs, padding and all, so a tap is just an offset from a pixel.

namespace nhwc {

// How the result is cut into tasks. Boxes count tiles, which are single pixels without the transform.
struct Plan {
    bool transforms, copies;
    int64_t tall, wide;          // The pixels of a tile.
    int64_t chunks, channels;    // The chunks of the result, and the most input channels that one reads.
    Box whole, box, boxes;
    int64_t splits;              // Of the chunks, between the tasks of one box.

    Plan(const Convolution& c, bool transformed, int64_t threads) : transforms(transformed) {
        const Filter& f = c.filter;
        tall = transforms ? f.tile[0] : 1, wide = transforms ? f.tile[1] : 1;
        whole = {c.batch, pieces(c.axes[0].out, tall), pieces(c.axes[1].out, wide)}, chunks = pieces(f.panels(), CHUNK / PANEL);
        channels = f.depthwise ? CHUNK : f.inputs * lesser(f.groups, CHUNK / PANEL);
        copies = transforms || f.depthwise || (c.image.steps[3] != 1 && f.groups * f.inputs > 1);
        for (int k = 0; k < 2; ++k) copies |= c.axes[k].padding || c.reach(k, c.axes[k].out) > c.axes[k].in;
        float best = inf;
        for (int64_t most = 6; most <= 1536; most += most & (most - 1) ? most / 3 : most / 2) {
            for (const int64_t columns : {most, pieces(most, 4)}) {
                Box own{1, 1, even_piece(whole.w, columns, 1)};
                own.h = even_piece(whole.h, most / own.w, 1);
                if (own.h == whole.h && own.w == whole.w) own.n = even_piece(whole.n, most / (own.h * own.w), 1);
                const Box all{pieces(whole.n, own.n), pieces(whole.h, own.h), pieces(whole.w, own.w)};
                for (int64_t parts = 1; parts <= lesser(chunks, threads); parts = parts < threads ? lesser(2 * parts, threads) : parts + 1)
                    if (const float time = time_of(c, own, all.count(), parts, threads); time < best) best = time, box = own, boxes = all, splits = parts;
            }
            if (most >= whole.count()) break;
        }
    }

    Box inputs_of(const Convolution& c, Box tiles) const { return {tiles.n, c.reach(0, tiles.h * tall), c.reach(1, tiles.w * wide)}; }

    // In multiply-adds. A small box reads the weights more often and copies more of its neighbours' pixels, a large one
    // spills from the L2, and each part of the chunks repeats the copy and the transform. Threads that write parts of one
    // pixel also take cache lines from each other, by prefetching.
    float time_of(const Convolution& c, Box own, int64_t count, int64_t parts, int64_t threads) const {
        constexpr float COPY = 3, TRANSFORM = 6, L2_FLOATS = 1 << 17, CACHED_WEIGHTS = 1 << 20, CALL = 4000, SHARING = 24, PREPARING = 12;
        const Filter& f = c.filter;
        const float terms = transforms ? f.points() : f.taps[0] * f.taps[1], points = transforms ? terms : 0, tiles = own.count();
        const float copied = inputs_of(c, own).count() * channels, own_chunks = pieces(chunks, parts);
        const float footprint = copied + tiles * (points * (channels + PITCH) + tall * wide * PITCH);
        const float reread = !c.weights ? PREPARING : terms * f.inputs * f.groups * f.outputs > CACHED_WEIGHTS ? 6 : 2.5f;
        const float products = (tiles + reread) * terms * f.inputs * CHUNK * (1 + (c.weights ? 0.06f : 0.01f) * footprint / L2_FLOATS) + CALL;
        const float staging = (copied * COPY + tiles * points * channels * TRANSFORM) * (f.groups > 1 || f.depthwise ? own_chunks : 1);
        const float writing = (parts > 1) * tiles * tall * wide * CHUNK * SHARING;
        // If each thread has a part of every box, the smaller boxes at the edges save time.
        const float fullness = parts % threads ? 1 : whole.count() / (tiles * count);
        return pieces(count * parts, threads) * (staging + own_chunks * (products + writing)) * fullness;
    }
};

// Whether eager leaves padding out of its sums, as oneDNN's direct routines do. Its others multiply the zeros.
static bool skips_padding(const Convolution& c) {
    const Filter& f = c.filter;
    if (c.pads_with_zeros || f.depthwise || c.transposed) return !c.pads_with_zeros;
    const bool is_onednn = c.batch > 1 || f.inputs * c.axes[0].in * c.axes[1].in > 20480 || f.groups > 1 || (f.taps[0] > 3 && f.taps[1] > 3);
    return is_onednn && c.axes[0].dilation * c.axes[1].dilation == 1 && (f.groups == 1 || (f.inputs % 8 == 0 && f.outputs % 8 == 0));
}

// One thread's memory, and what it holds of the box that the thread is at.
struct Worker {
    const Convolution& c;
    const Filter& f;
    const Plan& plan;
    int64_t pitch, points_apart, sums_apart;  // Between copied pixels, and between points before and after the products.
    float *copied, *points, *sums, *results;
    float *turned, *direct, *transformed;     // The weights of one panel, if they come unprepared.
    int32_t *sizes, *declined;
    int64_t *pixels, *tiles, *taps;
    Box first, size, span;                    // In pixels of the result. `span` is `size` filled out to whole tiles.
    const float* source;
    Box steps;                                // Of `source`.
    int64_t lowest, highest, runs;            // The input channels that `source` has, and the runs in `taps`.

    Worker(const Convolution& c, const Plan& plan) : c(c), f(c.filter), plan(plan) {
        const int64_t count = plan.box.count(), inputs = plan.inputs_of(c, plan.box).count(), all = plan.transforms ? f.points() : 0;
        const int64_t outputs = count * plan.tall * plan.wide, lanes = round_up(plan.channels, W), panel = c.weights ? 0 : f.inputs * PANEL;
        // With few channels, the taps of a row are one run only if its pixels have no gaps.
        pitch = plan.channels < W && !plan.transforms ? plan.channels : lanes % 128 ? lanes : lanes + 16;
        points_apart = skewed(count * pitch), sums_apart = skewed(count * PITCH);
        const int64_t floats[] = {plan.copies * inputs * pitch + W, all * points_apart, all * sums_apart, outputs * PITCH, inputs, count,
                                  2 * outputs, 2 * count, 2 * f.taps[0] * f.taps[1], panel * f.taps[0] * f.taps[1], panel * f.taps[0] * f.taps[1], panel * f.points()};
        int64_t total = 0, k = 0;
        for (const int64_t n : floats) total += round_up(n, 16);
        float* next = scratch<0>(total);
        const auto take = [&](auto*& part) { part = (std::remove_reference_t<decltype(part)>)next, next += round_up(floats[k++], 16); };
        take(copied), take(points), take(sums), take(results), take(sizes), take(declined), take(pixels), take(tiles), take(taps);
        take(turned), take(direct), take(transformed);
        for (k = 0; k < count; ++k) tiles[k] = k * pitch;
    }

    void enter(int64_t number) {
        const Box &box = plan.box, &boxes = plan.boxes;
        first = {number / boxes.w / boxes.h * box.n, number / boxes.w % boxes.h * box.h * plan.tall, number % boxes.w * box.w * plan.wide};
        size = {lesser(box.n, c.batch - first.n), lesser(box.h * plan.tall, c.axes[0].out - first.h), lesser(box.w * plan.wide, c.axes[1].out - first.w)};
        span = {size.n, round_up(size.h, plan.tall), round_up(size.w, plan.wide)};
        const int64_t across = c.reach(1, span.w) * pitch, *const given = c.image.steps;
        steps = plan.copies ? Box{c.reach(0, span.h) * across, across, pitch} : Box{given[0], given[1], given[2]};
        int64_t* at = pixels;
        for (int64_t n = 0; n < span.n; ++n)
            for (int64_t y = 0; y < span.h; ++y)
                for (int64_t x = 0; x < span.w; ++x) *at++ = n * steps.n + y * c.axes[0].stride * steps.h + x * c.axes[1].stride * steps.w;
        const bool is_one_run = !f.depthwise && c.axes[1].dilation * steps.w == f.inputs;
        runs = lowest = highest = 0;
        for (int64_t y = 0; y < f.taps[0]; ++y)
            for (int64_t x = 0; x < (is_one_run ? 1 : f.taps[1]); ++x) taps[runs++] = y * c.axes[0].dilation * steps.h + x * c.axes[1].dilation * steps.w;
    }

    // Has `source` hold these input channels, and transforms them.
    void stage(int64_t begin, int64_t end) {
        if (begin == lowest && end == highest) return;
        lowest = begin, highest = end;
        const int64_t *const given = c.image.steps, top = first.h * c.axes[0].stride - c.axes[0].padding, left = first.w * c.axes[1].stride - c.axes[1].padding;
        source = c.image.data + first.n * given[0] + top * given[1] + left * given[2] + begin * given[3];
        if (!plan.copies) return;
        const int64_t rows = c.reach(0, span.h), columns = c.reach(1, span.w);
        float* to = copied;
        for (int64_t n = 0; n < span.n; ++n)
            for (int64_t y = 0; y < rows; ++y, to += steps.h) {
                copy_line(c.image, c.axes[0].in, c.axes[1].in, first.n + n, top + y, left, columns, begin, end - begin, to, pitch);
                if (plan.transforms) measure(to, columns, sizes + (n * rows + y) * columns);
            }
        source = copied;
        if (!plan.transforms) return;
        const auto forward = forward_transform(f);
        for_tiles([&](int64_t number, int64_t n, int64_t y, int64_t x) {
            declined[number] = !may_mix(sizes + (n * rows + y) * columns + x, columns, lesser(plan.tall, size.h - y), lesser(plan.wide, size.w - x));
            forward(copied + n * steps.n + y * steps.h + x * pitch, steps.h, pitch, points + number * pitch, points_apart, round_up(end - begin, W));
        });
    }

    template <class Body> INLINE void for_tiles(Body body) const {
        for (int64_t n = 0, number = 0; n < span.n; ++n)
            for (int64_t y = 0; y < span.h; y += plan.tall)
                for (int64_t x = 0; x < span.w; x += plan.wide) body(number++, n, y, x);
    }

    // Finds each pixel's largest size over the channels.
    void measure(const float* from, int64_t count, int32_t* to) const {
        for (int64_t x = 0, channels = highest - lowest; x < count; ++x, from += pitch) {
            Running<Peak, int32_t, 1> largest(0);
            for (int64_t k = 0; k < channels; k += W) largest.take((vi)load(from + k, W) & INT32_MAX, W, 0);
            to[x] = largest.result();
        }
    }

    // The transform mixes a tile's pixels, so a NaN, an infinity or the rounding error of a value that dwarfs the others
    // would reach outputs whose windows do not hold it. Returns whether the first rows x columns are safe from that.
    bool may_mix(const int32_t* own, int64_t down, int64_t rows, int64_t columns) const {
        int32_t largest = 0, least = INT32_MAX, least_window = INT32_MAX;
        for (int64_t y = 0; y < f.points(0); ++y)
            for (int64_t x = 0; x < f.points(1); ++x) largest = at_least(largest, own[y * down + x]), least = at_most(least, own[y * down + x] ?: INT32_MAX);
        // Single pixels count too, by a wider margin, since a window's largest value may meet a weight of zero.
        if (largest >= SIZE_OF_ONE + 60 * OCTAVE || largest - least > 16 * OCTAVE) return false;
        const int32_t enough = largest - 5 * OCTAVE;
        for (int64_t y = 0; y < rows; ++y)
            for (int64_t x = 0; x < columns; ++x) {
                int32_t window = own[(y + f.taps[0] / 2) * down + x + 1];
                for (int64_t k = 0; window < enough && k < 3 * f.taps[0]; ++k) window = at_least(window, own[(y + k / 3) * down + x + k % 3]);
                least_window = at_most(least_window, window);
            }
        return least_window >= enough;
    }

    // The first input channel that a panel reads.
    int64_t input_of(Filter::Panel panel) const { return f.depthwise ? panel.channel : panel.group * f.inputs; }

    // Some neighbouring panels, where their prepared weights start, and where their results go.
    struct Panels {
        const Filter::Panel *first, *end;
        const float *direct, *transformed;
        float* results;
    };

    const float* direct_weights(const Panels& own, const Filter::Panel* panel) const { return own.direct + f.direct_at(panel->lane) - f.direct_at(own.first->lane); }

    void directly(const Panels& own, int64_t pixel, int64_t many) const {
        for (const Filter::Panel* panel = own.first; panel < own.end; ++panel) {
            const Runs read{source + input_of(*panel) - lowest, taps, runs, f.inputs * f.taps[0] * f.taps[1] / runs};
            times_panel(read, pixels + pixel, many, direct_weights(own, panel), panel->lanes, f.depthwise, own.results + pixel * PITCH + panel->channel - own.first->channel);
        }
    }

    void by_points(const Panels& own) const {
        const int64_t none = 0, many = span.count() / (plan.tall * plan.wide), channels = own.end[-1].channel + own.end[-1].channels - own.first->channel;
        const float* weights = own.transformed;
        for (int64_t p = 0; p < f.points(); ++p)
            for (const Filter::Panel* panel = own.first; panel < own.end; weights += f.inputs * panel++->lanes) {
                const Runs read{points + p * points_apart + input_of(*panel) - lowest, &none, 1, f.inputs};
                times_panel(read, tiles, many, weights, panel->lanes, false, sums + p * sums_apart + panel->channel - own.first->channel);
            }
        const auto back = inverse_transform(f);
        for_tiles([&](int64_t number, int64_t n, int64_t y, int64_t x) {
            const int64_t pixel = (n * span.h + y) * span.w + x;
            if (!declined[number]) return back(own.results + pixel * PITCH, span.w * PITCH, PITCH, sums + number * PITCH, sums_apart, round_up(channels, W));
            for (int64_t row = 0; row < plan.tall; ++row) directly(own, pixel + row * span.w, plan.wide);
        });
    }

    // Computes the box again with no term for padding. It is slow, and serves weights that are not finite.
    __attribute__((cold)) void by_terms(Filter::Panel panel, const float* weights, float* to) const {
        for (int64_t pixel = 0; pixel < span.count(); ++pixel)
            for (int64_t lane = 0, y = pixel / span.w % span.h, x = pixel % span.w; lane < panel.channels; ++lane) {
                double sum = 0;
                for (int64_t tap = 0; tap < f.taps[0] * f.taps[1]; ++tap) {
                    const int64_t down = tap / f.taps[1] * c.axes[0].dilation, across = tap % f.taps[1] * c.axes[1].dilation;
                    const uint64_t row = (first.h + y) * c.axes[0].stride - c.axes[0].padding + down, column = (first.w + x) * c.axes[1].stride - c.axes[1].padding + across;
                    const float* const from = source + pixels[pixel] + down * steps.h + across * steps.w + input_of(panel) - lowest + f.depthwise * lane;
                    for (int64_t input = 0; input < f.inputs && row < uint64_t(c.axes[0].in) && column < uint64_t(c.axes[1].in); ++input)
                        sum += from[input] * weights[(tap * f.inputs + input) * panel.lanes + lane];
                }
                to[pixel * PITCH + lane] = sum;
            }
    }

    // `kinds` has a `Weights` for each panel.
    void multiply(const Panels& own, const float* kinds) const {
        if (plan.transforms && kinds[0] == float(ORDINARY)) by_points(own);
        else directly(own, 0, span.count());
        for (const Filter::Panel* panel = own.first; panel < own.end; ++panel)
            if (kinds[panel - own.first] == float(NOT_FINITE) && skips_padding(c))
                by_terms(*panel, direct_weights(own, panel), own.results + panel->channel - own.first->channel);
    }

    void compute(int64_t chunk, Epilogue epilogue) {
        Filter::Panel panels[CHUNK / PANEL];
        const int64_t number = chunk * (CHUNK / PANEL), count = lesser(CHUNK / PANEL, f.panels() - number);
        for (int64_t k = 0; k < count; ++k) panels[k] = f.panel(number + k);
        const Filter::Panel last = panels[count - 1];
        stage(input_of(panels[0]), input_of(last) + (f.depthwise ? last.channels : f.inputs));
        if (c.weights)
            multiply({panels, panels + count, c.weights + f.direct_at(panels->lane), c.weights + f.transformed_at(panels->lane), results}, c.weights + number);
        for (const Filter::Panel* panel = panels; !c.weights && panel < panels + count; ++panel) {
            const float kind = prepare_panel(c.raw, f, *panel, turned, direct, transformed, f.inputs * panel->lanes);
            multiply({panel, panel + 1, direct, transformed, results + panel->channel - panels->channel}, &kind);
        }
        for (int64_t n = 0; n < size.n; ++n)
            for (int64_t y = 0; y < size.h; ++y) {
                const int64_t line = (first.n + n) * c.axes[0].out + first.h + y;
                epilogue.call(epilogue.state, line, first.w, size.w, panels[0].channel, last.channel + last.channels, results + (n * span.h + y) * span.w * PITCH);
            }
    }
};

static void run_boxes(const Convolution& c, Epilogue epilogue) {
    const bool transforms = c.may_transform && c.filter.transforms() && (!c.weights || c.filter.are_ordinary(c.weights));
    const Plan plan(c, transforms, omp_get_num_threads());
    const int64_t boxes = plan.boxes.count();
    Worker worker(c, plan);
#pragma omp for schedule(static) nowait
    for (int64_t task = 0; task < boxes * plan.splits; ++task) {
        const int64_t part = task / boxes;
        worker.enter(task % boxes);
        for (int64_t chunk = part * plan.chunks / plan.splits; chunk < (part + 1) * plan.chunks / plan.splits; ++chunk) worker.compute(chunk, epilogue);
    }
}

void run(const Convolution& c, Epilogue epilogue) {
    const int64_t *const steps = c.image.steps, rows = c.axes[0].out, columns = c.axes[1].out;
    bool is_flat = (rows == 1 || steps[1] == columns * steps[2]) && (c.batch == 1 || steps[0] == rows * columns * steps[2]);
    for (int k = 0; k < 2; ++k) is_flat &= c.filter.taps[k] == 1 && c.axes[k].stride == 1 && c.axes[k].in == c.axes[k].out && !c.axes[k].padding;
    if (!is_flat) return run_boxes(c, epilogue);
    // With a single tap all the pixels are one long line, which threads can share evenly.
    Convolution flat = c;
    flat.batch = flat.axes[0].in = flat.axes[0].out = 1, flat.axes[1].in = flat.axes[1].out = c.batch * rows * columns;
    const std::pair state{epilogue, columns};
    const auto by_lines = [](const void* given, int64_t, int64_t first, int64_t pixels, int64_t begin, int64_t end, const float* values) {
        const auto [own, width] = *(decltype(state)*)given;
        for (int64_t line = first / width, x = first % width, count; pixels; ++line, x = 0, pixels -= count, values += count * PITCH)
            own.call(own.state, line, x, count = lesser(pixels, width - x), begin, end, values);
    };
    run_boxes(flat, {by_lines, &state});
}

}  // namespace nhwc
