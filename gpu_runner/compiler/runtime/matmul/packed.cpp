// Matmuls with frozen weights. One packed form serves any number of rows: panels of PANEL columns, each of the whole depth.

namespace Gemm {

// With one tile of rows, memory sets the pace. So each panel is read whole, which makes the weights one stream.
static void stream_panels(const Product& p, const Block& b) {
    constexpr int64_t LONGEST_SUM = 4096, BYTES_AHEAD = 1536;
    const int64_t step = even_piece(p.depth, LONGEST_SUM, 16);
    for (int64_t k = 0; k < p.depth; k += step) {
        Tile t{nullptr, 0, nullptr, PANEL, lesser(step, p.depth - k), nullptr, b.pitch, k > 0};
        take_left(p, b, k, t);
        for (int r = 0; r < p.rights; ++r) {
            const int64_t bytes = bytes_of(p.right[r].type);
            const TileFunction compute = first_tile(p.right[r].type, b.rows);
            for (int64_t column = 0; column < b.columns; column += PANEL) {
                const char* const panel = (const char*)p.right[r].data + ((b.first + column) * p.depth + k * PANEL) * bytes;
                t.right = panel, t.to = b.sums + r * spacing(b.columns) + column, t.ahead = {panel + BYTES_AHEAD, PANEL * bytes};
                compute(t);
            }
        }
    }
}

// Each piece of a panel serves all the rows, and meanwhile the next piece arrives at an even pace.
static void reuse_panels(const Product& p, const Block& b) {
    if (b.rows <= ROWS) return stream_panels(p, b);
    const int64_t step = even_piece(p.depth, DEPTH, 16);
    float* const widened = scratch<PANELS>(step * PANEL);
    const auto piece = [&](int r, int64_t k, int64_t column) {
        return (const char*)p.right[r].data + ((b.first + column) * p.depth + k * PANEL) * bytes_of(p.right[r].type);
    };
    for (int64_t k = 0; k < p.depth; k += step) {
        Tile t{nullptr, 0, nullptr, PANEL, lesser(step, p.depth - k), nullptr, b.pitch, k > 0, {}, widened};
        take_left(p, b, k, t);
        const float* const left = t.left;
        for (int r = 0; r < p.rights; ++r) {
            const Type type = p.right[r].type;
            const int64_t pace = pieces(PANEL * bytes_of(type) * step, pieces(b.rows, ROWS) * t.depth);
            for (int64_t column = 0; column < b.columns; column += PANEL) {
                const char* next = piece(r, k, column + PANEL);
                if (column + PANEL >= b.columns)
                    next = r + 1 < p.rights ? piece(r + 1, k, 0) : k + step < p.depth ? piece(0, k + step, 0) : piece(0, 0, column + PANEL);
                t.left = left, t.right = piece(r, k, column), t.to = b.sums + r * spacing(b.columns) + column, t.ahead = {next, pace};
                for (int64_t row = 0; row < b.rows; row += ROWS) {
                    if (row == 0 && type != Type::float32) first_tile(type, b.rows)(t), t.right = widened;
                    else later_tile(t, b.rows - row);
                    t.move_down(pace * t.depth);
                }
            }
        }
    }
}

void multiply_packed(const Product& p, Epilogue finish) { share(p, {reuse_panels, 11 * ROWS, p.m <= ROWS ? 4096 : 768}, finish); }

// Calls take(start, piece, count) on a float32 copy of each piece of this thread's panels, while it returns true.
template <class Take> static void for_pieces(Factor right, int64_t depth, int64_t n, Take take) {
    constexpr int64_t STEP = 128;
    alignas(64) float piece[STEP * PANEL];
    bool goes_on = true;
#pragma omp for schedule(static)
    for (int64_t column = 0; column < n; column += PANEL)
        for (int64_t k = 0; k < depth && goes_on; k += STEP) {
            copy_panel(right, 0, k, column, lesser(STEP, depth - k), lesser(PANEL, n - column), piece);
            goes_on = take(column * depth + k * PANEL, piece, lesser(STEP, depth - k) * PANEL);
        }
}

static Type narrowest_type(Factor right, int64_t depth, int64_t n, Header* header) {
    constexpr int NOT_BFLOAT16 = 1, NOT_FLOAT16 = 2;
#pragma omp single
    header->misfits = 0;
    for_pieces(right, depth, n, [=](int64_t, const float* piece, int64_t count) {
        vi low_bits{}, changed_bits{};
        for (int64_t at = 0; at < count; at += W) {
            const vf v = load(piece + at, Full{});
            low_bits |= (vi)v & 0xffff, changed_bits |= (vi)v ^ (vi)Format<f16>::round(v);
        }
        const int misfits = (all(low_bits == 0) ? 0 : NOT_BFLOAT16) | (all(changed_bits == 0) ? 0 : NOT_FLOAT16);
        const int known = __atomic_load_n(&header->misfits, __ATOMIC_RELAXED);
        if (misfits & ~known) __atomic_fetch_or(&header->misfits, misfits, __ATOMIC_RELAXED);
        return (misfits | known) != (NOT_BFLOAT16 | NOT_FLOAT16);
    });
    return !(header->misfits & NOT_BFLOAT16) ? Type::bfloat16 : !(header->misfits & NOT_FLOAT16) ? Type::float16 : Type::float32;
}

void pack(Factor right, int64_t depth, int64_t n, float* to) {
    Header* const header = (Header*)to;
    const Type type = right.type == Type::float32 ? narrowest_type(right, depth, n, header) : right.type;
#pragma omp single nowait
    header->type = type, header->bytes = sizeof(Header) + round_up(n, PANEL) * depth * bytes_of(type);
    for_pieces(right, depth, n, [=](int64_t start, const float* piece, int64_t count) {
        with_type(type, [=](auto element) {
            for (int64_t at = 0; at < count; at += W) store((decltype(element)*)(header + 1) + start + at, load(piece + at, Full{}), W);
        });
        return true;
    });
}

}  // namespace Gemm
