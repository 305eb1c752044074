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

struct Range {
    int64_t begin, end;
};

struct Rows {
    const float* data;
    int64_t pitch;
};

INLINE int64_t pitch_for(int64_t length) { return round_up(length, W); }

// (matrix, begin, end, values) gives those rows where they lie, or else converts them into `values`, `pitch_for` apart.
using Source = Callback<Rows, int64_t, int64_t, int64_t, float*>;

// (matrix, row, begin, end, scores) changes part of a row in place.
using Change = Callback<void, int64_t, int64_t, int64_t, int64_t, float*>;

// (matrix, row, begin, end, values) stores part of a row of a result.
using Finish = Callback<void, int64_t, int64_t, int64_t, int64_t, const float*>;

// dropout(softmax(logits(query key') * factor)) value, for each of `matrices`.
struct Problem {
    int64_t matrices, group;  // `group` neighbouring matrices share their keys and values.
    int64_t rows, keys, depth, width;
    float factor;
    bool is_safe;    // Whether a row with every key masked gives zeros, and not NaN.
    bool is_causal;  // Whether this is PyTorch's causal attention, whose rows have no view of later keys.
    bool may_hide;   // Whether the logits may hold another mask, and never fall as the score rises.
    // (matrix, row) gives the keys that are in view, if the only masks compare positions and overwrite with -inf.
    Callback<Range, int64_t, int64_t> span;
    Source query, key, value;
    Change logits, dropout;
    Finish finish;
};

// Part of one row of the backward pass. Each pointer is to the first key of that part.
struct Softmax {
    float inverse;         // One over the sum of `weights`.
    float* weights;        // The softmax's numerators, to be replaced by the weights of the values.
    float* gradients;      // The weights' gradients, to be replaced by the scores'.
    const float* scores;   // These are there only if the problem `reads_scores`.
    float* probabilities;  // Spare memory.
};

// The gradients of attention, for each of its matrices. One that is not wanted has no `Finish`.
struct Gradients {
    Problem forward;  // It has no `dropout` and no `finish`.
    bool reads_scores;
    Source upstream;
    Callback<void, int64_t, int64_t, int64_t, int64_t, const Softmax&> differentiate;  // (matrix, row, begin, end, softmax)
    Finish of_query, of_key, of_value;
};

// Every thread of the team must call these.
void attend(const Problem& problem);
void differentiate(const Gradients& gradients);

}  // namespace flash
