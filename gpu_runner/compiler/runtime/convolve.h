// Cuts a convolution that convolution.h has planned into tasks, and runs them on the threads.

// Some blocks of one plane, for one run of columns.
struct Task {
    int64_t sample, group, plane, level, block, blocks, first;
};

static Task task_of(const Convolution& c, int64_t number) {
    int64_t k = 0;
    while (number % c.tasks >= c.planes[k].first_task + c.planes[k].tasks) ++k;
    const Plane& plane = c.planes[k];
    const int64_t own = number % c.tasks - plane.first_task, bands = pieces(plane.blocks, plane.task_blocks);
    const int64_t runs = pieces(c.phases[2][0].count, c.run), block = own / runs % bands * plane.task_blocks;
    return {number / c.tasks / c.groups, number / c.tasks % c.groups, k, own / runs / bands, block, lesser(plane.task_blocks, plane.blocks - block), own % runs * c.run};
}

// Returns false, having written nothing, if the task's inputs do not suit the transform.
template <class X, class Finish> static bool run_task(const Convolution& c, Task task, Tensor5<X> x, const float* weights, const Finish& finish) {
    const auto [sample, group, which, level, block, blocks, first] = task;
    const Plane& plane = c.planes[which];
    const Phase& across = c.phases[2][0];
    const int64_t phases = c.phases[2].size(), vectors = pieces(lesser(c.run, across.count - first), W);
    const int64_t row_floats = c.is_tight ? c.pitch : vectors * W, sums_pitch = skewed(blocks * row_floats + W), apart = c.CHANNELS * sums_pitch;
    const int64_t staged_floats = plane.points * plane.lines * plane.line_floats, sums_floats = phases * plane.points * apart;
    float *const staged = scratch<0>(staged_floats + sums_floats + c.run * across.step), *const sums = staged + staged_floats;
    const bool is_dense = c.stride == 1 && x.steps[4] == 1;
    const auto stage = plane.points > 1 ? (is_dense ? &Convolution::stage<6, 1, X> : &Convolution::stage<6, 0, X>)
                                        : (is_dense ? &Convolution::stage<1, 1, X> : &Convolution::stage<1, 0, X>);
    if (!(c.*stage)(plane, x.data + sample * x.steps[0] + group * c.inputs * x.steps[1], x.steps, level, block, blocks, first, staged)) return false;
    const int64_t begin = first * across.step, end = lesser((first + c.run) * across.step, c.axes[2].out);
    const int64_t top = (plane.deep->first + level * plane.deep->step) * c.axes[1].out + plane.high->first;
    const int64_t rows = lesser(blocks * plane.rows, plane.high->count - block * plane.rows);
    for (int64_t lowest = 0; lowest < c.outputs; lowest += c.CHANNELS) {
        c.compute(plane, weights + group * c.weight_floats, staged, lowest, blocks, vectors, sums, sums_pitch);
        for (int64_t channel = 0; channel < lesser(c.CHANNELS, c.outputs - lowest); ++channel)
            for (int64_t row = 0, b = 0, within = 0; row < rows; ++row, ++within) {
                if (within == plane.rows) within = 0, ++b;
                const float* const from = sums + within * apart + channel * sums_pitch + b * row_floats;
                finish(sample, group * c.outputs + lowest + channel, top + (block * plane.rows + row) * plane.high->step, begin, end,
                       interleaved(from, plane.points * apart, phases, across.step, vectors * W, sums + sums_floats));
            }
    }
    return true;
}

// The input that a tap brings to an output, or -1 if that is padding.
INLINE int64_t source_of(const Axis& axis, bool transposed, int64_t out, int64_t tap) {
    const int64_t reach = tap * axis.dilation - axis.padding;
    if (transposed && (out - reach) % axis.stride) return -1;
    const int64_t in = transposed ? (out - reach) / axis.stride : out * axis.stride + reach;
    return in >= 0 && in < axis.in ? in : -1;
}

// Whether eager leaves padding out of its sums, as oneDNN's direct routines do. Its others multiply the zeros.
template <class X> static bool skips_padding(const Convolution& c) {
    const bool is_large = c.batch > 1 || c.inputs * c.axes[0].in * c.axes[1].in * c.axes[2].in > 20480;
    const bool is_onednn = std::is_same_v<X, float> && (is_large || c.groups > 1 || (c.axes[1].taps > 3 && c.axes[2].taps > 3));
    const bool is_dilated = c.axes[0].dilation * c.axes[1].dilation * c.axes[2].dilation > 1;
    return c.transposed || (is_onednn && !is_dilated && (c.groups == 1 || (c.inputs % 8 == 0 && c.outputs % 8 == 0)));
}

// One line of the result term by term, with no term for padding. It is slow, and serves weights that are not finite.
template <class X, class K>
__attribute__((cold)) static void line_by_terms(const Convolution& c, Tensor5<X> x, Tensor5<K> weight, int64_t sample, int64_t channel, int64_t line, float* to) {
    const int64_t group = channel / c.outputs, *steps = weight.steps;
    const K* const own = weight.data + group * (c.transposed ? c.inputs : c.outputs) * steps[0] + channel % c.outputs * steps[c.transposed];
    const X* const image = x.data + sample * x.steps[0] + group * c.inputs * x.steps[1];
    for (int64_t column = 0; column < c.axes[2].out; ++column) {
        double sum = 0;
        for (int64_t deep = 0; deep < c.axes[0].taps; ++deep)
            for (int64_t high = 0; high < c.axes[1].taps; ++high)
                for (int64_t across = 0; across < c.axes[2].taps; ++across) {
                    const int64_t z = source_of(c.axes[0], c.transposed, line / c.axes[1].out, deep);
                    const int64_t y = source_of(c.axes[1], c.transposed, line % c.axes[1].out, high), at = source_of(c.axes[2], c.transposed, column, across);
                    for (int64_t input = 0; input < c.inputs && (z | y | at) >= 0; ++input)
                        sum += load_one(image + input * x.steps[1] + z * x.steps[2] + y * x.steps[3] + at * x.steps[4]) *
                               load_one(own + input * steps[!c.transposed] + deep * steps[2] + high * steps[3] + across * steps[4]);
                }
        to[column] = sum;
    }
}

// Calls finish(sample, channel, line, begin, end, values) on every piece of every line of the result.
template <class X, class K, class Finish> static void convolve(Tensor5<X> x, Tensor5<K> weight, Convolution c, int threads, Finish finish) {
    struct Shared {
        float* weights;
        std::vector<Task> declined;
        int worst = ORDINARY;
    } own, *shared;
    Convolution direct = c;
    c.plan(threads);
#pragma omp single copyprivate(shared)
    own.weights = scratch<1>(c.groups * c.weight_floats), shared = &own;
    int worst = ORDINARY;
#pragma omp for collapse(2) nowait
    for (int64_t group = 0; group < c.groups; ++group)
        for (int64_t first = 0; first < c.outputs; first += MR) worst = at_least<int>(worst, c.arrange(weight, group, first, shared->weights + group * c.weight_floats));
#pragma omp critical
    shared->worst = at_least(shared->worst, worst);
#pragma omp barrier
    if (shared->worst == NOT_FINITE && skips_padding<X>(c)) {
        const int64_t lines = c.axes[0].out * c.axes[1].out, channels = c.groups * c.outputs;
        float* const values = scratch<0>(c.axes[2].out);
#pragma omp for
        for (int64_t at = 0; at < c.batch * channels * lines; ++at) {
            line_by_terms(c, x, weight, at / lines / channels, at / lines % channels, at % lines, values);
            finish(at / lines / channels, at / lines % channels, at % lines, 0, c.axes[2].out, values);
        }
        return;
    }
#pragma omp for schedule(guided)
    for (int64_t number = 0; number < c.batch * c.groups * c.tasks; ++number) {
        const Task task = task_of(c, number);
        if ((shared->worst != ORDINARY && c.planes[task.plane].points > 1) || !run_task(c, task, x, shared->weights, finish)) {
#pragma omp critical
            shared->declined.push_back(task);
        }
    }
    const std::vector<Task> declined = shared->declined;
#pragma omp barrier
    if (declined.empty()) return;

    // The same rows again, without the transform. There a block is one row.
    direct.transforms = false;
    direct.plan(threads);
    float* weights;
#pragma omp single copyprivate(weights)
    weights = scratch<1>(c.groups * direct.weight_floats);
#pragma omp for collapse(2)
    for (int64_t group = 0; group < c.groups; ++group)
        for (int64_t first = 0; first < c.outputs; first += MR) direct.arrange(weight, group, first, weights + group * direct.weight_floats);
#pragma omp for schedule(guided)
    for (std::size_t k = 0; k < declined.size(); ++k) {
        Task task = declined[k];
        const Plane& plane = direct.planes[task.plane];
        const int64_t rows = c.planes[task.plane].rows, end = lesser((task.block + task.blocks) * rows, plane.blocks);
        for (task.block *= rows; task.block < end; task.block += task.blocks) {
            task.blocks = lesser(plane.task_blocks, end - task.block);
            run_task(direct, task, x, weights, finish);
        }
    }
}
