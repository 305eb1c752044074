// Matmuls with frozen weights, in one packed form that serves any number of rows.
//
// The weights are cut into panels of PANEL columns, and step k of every panel lies in plane k % GROUP. So a tile reads
// GROUP streams at once, and a core draws a third more from memory that way than from one stream.

namespace Gemm {

// Planes start a quarter of a page apart, so that the streams do not compete for cache sets.
static int64_t plane_bytes(Type type, int64_t depth, int64_t n) { return round_up(round_up(n, PANEL) * pieces(depth, GROUP) * bytes_of(type), 2048) | 1024; }

// The walk along the panel that starts at this column, from step k on. Each plane has all the panels, in their order.
static Walk panel_walk(const void* planes, Type type, int64_t depth, int64_t n, int64_t k, int64_t column) {
    const int64_t groups = pieces(depth, GROUP), bytes = bytes_of(type);
    return {(const char*)planes + (column * groups + k / GROUP * PANEL) * bytes, plane_bytes(type, depth, n), PANEL * bytes};
}

// Each piece of a panel serves all the rows, and meanwhile the next piece arrives at an even pace. With one tile of
// rows, memory sets the pace: the streams are then broken less often, and prefetched a short way ahead.
void from_packed(const Product& p, const Block& b) {
    constexpr int64_t LONGEST_SUM = 4096, BYTES_AHEAD = 384;
    const int64_t tiles = pieces(b.rows, ROWS), step = even_piece(p.depth, tiles == 1 ? LONGEST_SUM : DEPTH, 16);
    float* const widened = tiles == 1 ? nullptr : scratch<PANELS>(step * PANEL);
    const auto piece = [&](int r, int64_t k, int64_t column) { return panel_walk(p.right[r].data, p.right[r].type, p.depth, p.n, k, b.first + column); };
    for (int64_t k = 0; k < p.depth; k += step) {
        const Tile top = top_tile(p, b, k, step);
        for (int r = 0; r < p.rights; ++r)
            for (int64_t column = 0; column < b.columns; column += PANEL) {
                Tile t = top;
                t.right = t.ahead = piece(r, k, column), t.to += r * spacing(b.columns) + column, t.kept = widened;
                if (tiles == 1) t.ahead.at += BYTES_AHEAD;
                else if (column + PANEL < b.columns) t.ahead = piece(r, k, column + PANEL);
                else if (r + 1 < p.rights) t.ahead = piece(r + 1, k, 0);
                else t.ahead = k + step < p.depth ? piece(0, k + step, 0) : piece(0, 0, column + PANEL);
                t.ahead.stride = pieces(t.ahead.stride, tiles);
                compute_tiles(t, b.rows, p.right[r].type);
            }
    }
}

void multiply_packed(const Product& p, Epilogue finish) {
    // A wide block reuses the left factor. A few short rows stay in the cache anyway, and then so can the sums.
    const int64_t wide = p.m <= ROWS ? 4096 : p.m <= 8 * ROWS && p.depth <= DEPTH ? 128 * p.rights : 768;
    share(p, {from_packed, 11 * ROWS, wide}, finish);
}

// Calls take(k, column, piece, steps) on a float32 copy of each piece of this thread's panels, while it returns true.
template <class Take> static void for_pieces(Factor right, int64_t depth, int64_t n, Take take) {
    constexpr int64_t STEP = 128;
    alignas(64) float piece[STEP * PANEL];
    bool goes_on = true;
#pragma omp for schedule(static)
    for (int64_t column = 0; column < n; column += PANEL)
        for (int64_t k = 0; k < depth && goes_on; k += STEP) {
            copy_panel(right, 0, k, column, lesser(STEP, depth - k), lesser(PANEL, n - column), piece);
            goes_on = take(k, column, piece, lesser(STEP, depth - k));
        }
}

static Type narrowest_type(Factor right, int64_t depth, int64_t n, Header* header) {
    constexpr int NOT_BFLOAT16 = 1, NOT_FLOAT16 = 2;
#pragma omp single
    header->misfits = 0;
    for_pieces(right, depth, n, [=](int64_t, int64_t, const float* piece, int64_t steps) {
        vi low_bits{}, changed_bits{};
        for (int64_t at = 0; at < steps * PANEL; at += W) {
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
    header->type = type, header->bytes = sizeof(Header) + GROUP * plane_bytes(type, depth, n);
    for_pieces(right, depth, n, [=](int64_t k, int64_t column, const float* piece, int64_t steps) {
        const Walk walk = panel_walk(header + 1, type, depth, n, k, column);
        with_type(type, [=](auto element) {
            for (int64_t step = 0; step < steps; ++step) {
                auto* const own = (decltype(element)*)(walk.at + step / GROUP * walk.stride + step % GROUP * walk.gap);
                for (int v = 0; v < VECTORS; ++v) store(own + v * W, load(piece + step * PANEL + v * W, Full{}), W);
            }
        });
        return true;
    });
}

}  // namespace Gemm
