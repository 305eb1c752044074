// A linear layer into cross-entropy, with its gradients. It holds the logits of one chunk of rows at a time.

namespace Head {

template <class T> struct Strided {
    const T* data;
    int64_t step;

    INLINE T at(int64_t k, T otherwise = {}) const { return data ? data[k * step] : otherwise; }
};

// The fields are those of the operator `linear_cross_entropy`. One that is absent has a null pointer.
struct Problem {
    int64_t rows, width, classes, chunk;
    float scale, cap;
    bool is_final;
    Gemm::Factor hidden, weight, logits, upstream;
    Strided<int64_t> labels;
    Strided<flag> wanted;
    Strided<float> bias, class_weights, on_label, on_all;
    float *picked, *spread;
    void* d_hidden;  // It has the type of `hidden`.
    float *d_weight, *d_bias, *scratch;
};

// Every thread of the team must call this.
void cross_entropy(const Problem&);

}  // namespace Head
