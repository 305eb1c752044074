// Runs a transposed convolution, which is also the gradient of a convolution's input. The outputs that are a stride
// apart form a phase. They all meet the same taps, so each phase is an ordinary convolution with those taps reversed.

namespace nhwc {

// The taps along one axis that meet the outputs at which `(output + padding) % stride` is `remainder`.
struct PhaseTaps {
    int64_t count = 0, last = 0, apart = 1;

    PhaseTaps(Axis axis, int64_t taps, int64_t remainder) {
        for (int64_t tap = 0; tap < taps; ++tap) {
            if (tap * axis.dilation % axis.stride != remainder) continue;
            if (count++) apart = tap - last;
            last = tap;
        }
    }
};

struct Phase {
    int64_t remainders[2];
    PhaseTaps taps[2];
    Filter filter;
    RawWeights raw;

    Phase(const RawWeights& whole, const Filter& f, const Axis (&axes)[2], int64_t number)
        : remainders{number / axes[1].stride, number % axes[1].stride},
          taps{{axes[0], f.taps[0], remainders[0]}, {axes[1], f.taps[1], remainders[1]}}, filter(f), raw(whole) {
        filter.taps[0] = taps[0].count, filter.taps[1] = taps[1].count;
        if (raw.data) raw.data += taps[0].last * raw.row + taps[1].last * raw.column;
        raw.row *= -taps[0].apart, raw.column *= -taps[1].apart;
    }
    bool is_empty() const { return !taps[0].count || !taps[1].count; }
};

void prepare_transposed(const RawWeights& raw, const Filter& filter, const Axis (&axes)[2], float* to) {
    for (int64_t number = 0; number < axes[0].stride * axes[1].stride; ++number)
        if (const Phase phase(raw, filter, axes, number); !phase.is_empty()) prepare(phase.raw, phase.filter, to), to += phase.filter.floats();
}

// Hands the pixels of a phase to the whole result's epilogue.
struct Interleaver {
    Epilogue whole;
    const Axis *given, *own;
    int64_t first[2];

    static void call(const void* state, int64_t line, int64_t column, int64_t pixels, int64_t begin, int64_t end, const float* values) {
        const Interleaver& to = *(const Interleaver*)state;
        const int64_t row = line / to.own[0].out * to.given[0].out + to.first[0] + line % to.own[0].out * to.given[0].stride;
        for (int64_t k = 0; k < pixels; ++k)
            to.whole.call(to.whole.state, row, to.first[1] + (column + k) * to.given[1].stride, 1, begin, end, values + k * PITCH);
    }
};

static void run_zeros(const Convolution& c, Epilogue epilogue) {
    static constexpr float zeros[PITCH] = {};
    const int64_t channels = c.filter.groups * c.filter.outputs;
#pragma omp for schedule(static) nowait
    for (int64_t line = 0; line < c.batch * c.axes[0].out; ++line)
        for (int64_t x = 0; x < c.axes[1].out; ++x)
            for (int64_t begin = 0; begin < channels; begin += CHUNK) epilogue.call(epilogue.state, line, x, 1, begin, lesser(begin + CHUNK, channels), zeros);
}

void run_transposed(const Convolution& c, Epilogue epilogue, decltype(&run) routine) {
    const int64_t phases = c.axes[0].stride * c.axes[1].stride;
    Convolution own = c;
    for (int64_t number = 0; number < phases; ++number) {
        const Phase phase(c.raw, c.filter, c.axes, number);
        Interleaver interleaver{epilogue, c.axes, own.axes, {}};
        own.filter = phase.filter, own.raw = phase.raw;
        for (int k = 0; k < 2; ++k) {
            const auto [in, out, stride, padding, dilation] = c.axes[k];
            const PhaseTaps taps = phase.taps[k];
            const int64_t first = interleaver.first[k] = (phase.remainders[k] + stride - padding % stride) % stride;
            own.axes[k] = {in, pieces(out - first, stride), 1, (taps.last * dilation - first - padding) / stride, taps.count > 1 ? taps.apart * dilation / stride : 1};
        }
        if (own.axes[0].out && own.axes[1].out)
            (phase.is_empty() ? run_zeros : routine)(own, phases == 1 ? epilogue : Epilogue{Interleaver::call, &interleaver});
        if (own.weights && !phase.is_empty()) own.weights += phase.filter.floats();
    }
}

}  // namespace nhwc
