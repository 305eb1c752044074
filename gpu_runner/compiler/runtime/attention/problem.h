// What an attention kernel tells the code in this folder, which is compiled once for them all.

namespace flash {

// A lambda without its type. It must not outlive the lambda.
template <class Result, class... Args> struct Callback {
    const void* lambda = nullptr;
    Result (*call)(const void*, Args...) = nullptr;
    Callback() = default;
    template <class F> Callback(const F& f) : lambda(&f), call([](const void* own, Args... args) { return (*(const F*)own)(args...); }) {}
    INLINE Result operator()(Args... args) const { return call(lambda, args...); }
};

struct Rows {
    const float* data;
    int64_t pitch;
};

INLINE int64_t pitch_for(int64_t length) { return round_up(length, W); }

// (matrix, begin, end, values) gives those rows where they lie, or else converts them into `values`, `pitch_for` apart.
using Source = Callback<Rows, int64_t, int64_t, int64_t, float*>;

// softmax(logits(query key') * factor) value, for each of `matrices`.
struct Problem {
    int64_t matrices, group;  // `group` neighbouring matrices share their keys and values.
    int64_t rows, keys, depth, width;
    float factor;
    bool is_safe;    // Whether a row with every key masked gives zeros, and not NaN.
    bool is_causal;  // Whether this is PyTorch's causal attention, whose rows have no view of later keys.
    bool may_hide;   // Whether the logits may hold another mask, and never fall as the score rises.
    Source query, key, value;
    Callback<void, int64_t, int64_t, int64_t, int64_t, float*> logits;        // (matrix, row, begin, end, scores), in place.
    Callback<void, int64_t, int64_t, int64_t, int64_t, const float*> finish;  // (matrix, row, begin, end, values)
};

// Every thread of the team must call it.
void attend(const Problem& problem);

}  // namespace flash
