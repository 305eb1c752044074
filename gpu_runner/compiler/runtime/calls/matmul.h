// The matmul, as hand-written code calls it. The cpp-templates skill is its manual.

// A batch of matrices, with the steps to the next row, column and matrix.
struct Operand {
    Gemm::Factor factor;
    template <class T> Operand(const T* data, int64_t down, int64_t across, int64_t next = 0) : factor(Gemm::factor(data, next, down, across)) {
        static_assert(std::is_same_v<T, float> || std::is_same_v<T, bf16> || std::is_same_v<T, f16>, "fw::matmul reads float, fw::bf16 or fw::f16");
    }
};

struct MatmulSizes {
    int64_t rows, depth, columns, matrices = 1;
};

// Calls epilogue(matrix, row, column, total, lanes) once on each vector of the product.
template <class Epilogue> static void matmul(MatmulSizes sizes, Operand left, Operand right, int threads, Epilogue epilogue) {
    if (!sizes.matrices || !sizes.rows || !sizes.columns) return;
    const auto finish = [=](int64_t matrix, int64_t row, int64_t begin, int64_t end, const float* values) {
        for_lanes<2>(begin, end, [&](int64_t column, auto lanes, int) { epilogue(matrix, row, column, load(values + (column - begin), lanes), lanes); });
    };
    if (!sizes.depth) {
        const std::vector<float> zeros(sizes.columns);
        for (int64_t at = 0; at < sizes.matrices * sizes.rows; ++at) finish(at / sizes.rows, at % sizes.rows, 0, sizes.columns, zeros.data());
        return;
    }
#pragma omp parallel num_threads(threads)
    Gemm::multiply({sizes.matrices, sizes.rows, sizes.depth, sizes.columns, left.factor, 1, {right.factor}}, finish);
}
