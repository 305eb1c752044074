// Matmuls, as a kernel sees them. The arithmetic is compiled once, and calls back into the kernel for its epilogue.

namespace Gemm {

enum class Type : int64_t { float32, bfloat16, float16 };

// A batch of matrices, with the steps to the next matrix, row and column.
struct Factor {
    const void* data;
    Type type;
    int64_t next, down, across;
};

template <class T> INLINE Factor factor(const T* data, int64_t next, int64_t down, int64_t across) {
    return {data, std::is_same_v<T, bf16> ? Type::bfloat16 : std::is_same_v<T, f16> ? Type::float16 : Type::float32, next, down, across};
}

// Refers to a lambda finish(matrix, row, begin, end, values), which is called on every piece of every row of the
// product. values[0] is column `begin`. With several results, the values of each follow those of the one before.
class Epilogue {
    const void* lambda;
    void (*call)(const void*, int64_t, int64_t, int64_t, int64_t, const float*);

  public:
    template <class F> Epilogue(const F& finish) : lambda(&finish) {
        call = [](const void* own, int64_t matrix, int64_t row, int64_t begin, int64_t end, const float* values) {
            const F local = *(const F*)own;  // No store can alias a copy, so its pointers stay in registers.
            local(matrix, row, begin, end, values);
        };
    }
    void operator()(int64_t matrix, int64_t row, int64_t begin, int64_t end, const float* values) const {
        call(lambda, matrix, row, begin, end, values);
    }
};

// The columns from one result's values to the next one's, for a piece of this width.
INLINE int64_t spacing(int64_t columns) { return (columns + 31) / 32 * 32; }

constexpr int MOST_RIGHTS = 3;

struct Product;
struct Block;
using Compute = void(const Product&, const Block&);
Compute in_place, from_packed;

// A further matmul with a product's rows and columns. `scale` times its values are added to those of an earlier result,
// or else it starts the next result, and its scale is 1.
struct Term {
    Compute* compute;  // `from_packed` if its right factor is what `packed` returns, and else `in_place`.
    int64_t depth;
    Factor left, right;
    int result;
    float scale;
};

// `matrices` products of m x depth by depth x n, for each of the right factors.
struct Product {
    int64_t matrices, m, depth, n;
    Factor left;
    int rights;
    Factor right[MOST_RIGHTS];
    bool whole_rows = false;  // Whether the epilogue needs each row in one piece. There is then one result.
    int terms = 0;
    const Term* term = nullptr;
};

// Every thread of the team must call these. They end with no barrier.
void multiply(const Product&, Epilogue);
void multiply_packed(const Product&, Epilogue);  // Each right factor is what `packed` returns.
void pack(Factor right, int64_t depth, int64_t n, float* to);

// What `pack` writes first. The panels follow, in the narrowest type that holds every element exactly.
struct alignas(64) Header {
    int64_t bytes;  // Those in use, with the header's own. The rest of the buffer is never touched.
    Type type;
    int32_t misfits;  // A bit for each type that cannot hold some element.
};

INLINE Factor packed(const float* buffer) { return {(const Header*)buffer + 1, ((const Header*)buffer)->type}; }

}  // namespace Gemm
