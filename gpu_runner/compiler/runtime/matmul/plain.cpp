// Matmuls that read their right factor where it lies.

namespace Gemm {

// R rows times three contiguous columns at a time, with vectors along the depth.
template <int R, class T> static void dots(const Tile& t, const Factor& weights, int64_t rows, int64_t columns) {
    for (int64_t column = 0; column < columns; column += 3) {
        const T* right[3];
        for (int c = 0; c < 3; ++c) right[c] = (const T*)weights.data + lesser(column + c, columns - 1) * weights.across;
        for (int64_t row = 0; row < rows; row += R) {
            const float* left[R];
            for (int r = 0; r < R; ++r) left[r] = t.left + lesser(row + r, rows - 1) * t.left_pitch;
            vf sums[R * 3] = {};
            const int64_t whole = t.depth / W * W, next = 3 * weights.across;
            for (int64_t k = 0; k < whole; k += W) {
                const vf across[3] = {load(right[0] + k, Full{}), load(right[1] + k, Full{}), load(right[2] + k, Full{})};
#pragma GCC unroll 12
                for (int s = 0; s < R * 3; ++s) sums[s] = vfma(load(left[s / 3] + k, Full{}), across[s % 3], sums[s]);
#pragma GCC unroll 3
                for (int c = 0; c < 3; ++c) __builtin_prefetch(right[c] + next + k, 0, 2);
            }
            float totals[R * 3];
#pragma GCC unroll 12
            for (int s = 0; s < R * 3; ++s) {
                Running<Sum, float, 1> lanes(0.0f);
                lanes.part[0] = sums[s], totals[s] = lanes.result();
            }
            for (int64_t k = whole; k < t.depth; ++k)
                for (int s = 0; s < R * 3; ++s) totals[s] += left[s / 3][k] * load_one(right[s % 3] + k);
            for (int r = 0; r < lesser(R, rows - row); ++r)
                for (int c = 0; c < lesser(3, columns - column); ++c) {
                    float& sum = t.to[(row + r) * t.pitch + column + c];
                    sum = t.adds ? sum + t.scale * totals[r * 3 + c] : totals[r * 3 + c];
                }
        }
    }
}

// For a few rows and a linear layer's weights, whose bytes then set the time.
static void by_dots(const Product& p, const Block& b) {
    Tile t = top_tile(p, b, 0, p.depth);
    for (int r = 0; r < p.rights; ++r, t.to += spacing(b.columns)) {
        Factor weights = p.right[r];
        weights.data = address(weights, b.matrix, 0, b.first);
        with_type(weights.type, [&](auto element) {
            (b.rows == 1 ? dots<1, decltype(element)> : dots<4, decltype(element)>)(t, weights, b.rows, b.columns);
        });
    }
}

// The product's transpose is b' a', so the roles can be exchanged: the rows become panels, and a linear layer's float32
// weights are broadcast from where they lie. Transposing a few rows and their results is less work than the weights.
static void by_exchange(const Product& p, const Block& b) {
    const int64_t lanes = round_up(b.rows, PANEL), step = even_piece(p.depth, 1024, 16);
    float* const panels = scratch<PANELS>(lanes * (p.depth + b.columns));
    float* const turned = panels + lanes * p.depth;
    const Factor left{address(p.left, b.matrix, b.top, 0), p.left.type, 0, p.left.across, p.left.down};
    for (int64_t row = 0; row < b.rows; row += PANEL) copy_panel(left, 0, 0, row, p.depth, lesser(PANEL, b.rows - row), panels + row * p.depth);
    for (int r = 0; r < p.rights; ++r) {
        const int64_t across = p.right[r].across, pace = pieces(ROWS * sizeof(float) * PANEL, lanes);
        for (int64_t column = 0; column < b.columns; column += ROWS) {
            const float* const weights = (const float*)address(p.right[r], b.matrix, 0, b.first + column);
            Walk ahead = Walk::evenly(weights + ROWS * across, pace);
            for (int64_t k = 0; k < p.depth; k += step)
                for (int64_t row = 0; row < lanes; row += PANEL) {
                    const int64_t steps = lesser(step, p.depth - k);
                    const Walk panel = Walk::over(panels + row * p.depth + k * PANEL);
                    compute_tile({weights + k, across, steps, panel, ahead, turned + column * lanes + row, lanes, k > 0}, b.columns - column);
                    ahead.skip(steps);
                }
        }
        copy({turned, Type::float32, 0, 1, lanes}, 0, 0, 0, b.rows, b.columns, b.sums + r * spacing(b.columns), b.pitch);
    }
}

// For a right factor in any layout. Each panel is copied, and meanwhile the memory after it arrives.
static void by_copies(const Product& p, const Block& b) {
    const int64_t step = even_piece(p.depth, DEPTH, 16);
    float* const panel = scratch<PANELS>(step * PANEL);
    const Tile whole = top_tile(p, b, 0, p.depth);
    for (int r = 0; r < p.rights; ++r)
        for (int64_t column = 0; column < b.columns; column += PANEL) {
            const Factor& right = p.right[r];
            const int64_t pace = pieces(PANEL * bytes_of(right.type), pieces(b.rows, ROWS));
            Walk ahead = Walk::evenly(address(right, b.matrix, 0, b.first + column + PANEL), pace);
            // With only one panel, it is the left factor that has to come from memory.
            if (p.n <= PANEL) ahead = Walk::evenly(whole.left + ROWS * whole.left_pitch, step < p.depth ? 0 : ROWS * sizeof(float));
            for (int64_t k = 0; k < p.depth; k += step) {
                float* const to = b.sums + r * spacing(b.columns) + column;
                Tile t{whole.left + k, whole.left_pitch, lesser(step, p.depth - k), Walk::over(panel), ahead, to, b.pitch, b.adds || k > 0, nullptr, b.scale};
                copy_panel(right, b.matrix, k, b.first + column, t.depth, lesser(PANEL, b.columns - column), panel);
                compute_tiles(t, b.rows, Type::float32, b.columns - column);
                ahead = t.ahead;
            }
        }
}

// For a right factor whose rows are contiguous. The first tile reads a panel in place, and keeps it for the others.
// With few rows the panels are shallow, so that the right factor is read as a few streams, one for each of its rows.
static void by_strides(const Product& p, const Block& b) {
    const int64_t tiles = pieces(b.rows, ROWS), step = even_piece(p.depth, tiles == 1 ? 8 : tiles <= 8 ? 32 : lesser(384, DEPTH), GROUP);
    float* const panel = scratch<PANELS>(step * PANEL);
    for (int64_t k = 0; k < p.depth; k += step) {
        const Tile top = top_tile(p, b, k, step);
        for (int r = 0; r < p.rights; ++r)
            for (int64_t column = 0; column < b.columns; column += PANEL) {
                const Factor& right = p.right[r];
                const int64_t down = right.down * bytes_of(right.type);
                const char* const own = address(right, b.matrix, k, b.first + column);
                const bool is_whole = column + PANEL <= b.columns;
                if (!is_whole) copy_panel(right, b.matrix, k, b.first + column, top.depth, b.columns - column, panel);
                // Shallow panels are prefetched a whole row of them ahead, and deep ones just one ahead.
                const char* next = own + step * down;
                if (tiles > 8) next = column + PANEL < b.columns ? own + PANEL * bytes_of(right.type) : address(right, b.matrix, k + step, b.first);
                Tile t = top;
                t.to += r * spacing(b.columns) + column, t.kept = panel;
                for (int64_t tile = 0; tile < tiles; ++tile, t.move_down(ROWS)) {
                    const bool is_in_place = tile == 0 && is_whole;
                    t.right = is_in_place ? Walk::evenly(own, down) : Walk::over(panel);
                    // If there are enough tiles, each prefetches one step in every group.
                    if (tiles >= GROUP && tile < GROUP) t.ahead = {next + tile * down, 0, GROUP * down};
                    else t.ahead = tile == 0 ? Walk::evenly(next, down) : Walk::evenly(panel, 0);
                    compute_tile(t, b.rows - tile * ROWS, is_in_place ? right.type : Type::float32, is_in_place);
                }
            }
    }
}

// For a weight's gradient, in which both factors have a contiguous row for each step. The right one is copied into
// panels, which stay in the L2. The first tile of each strip of rows keeps the left factor for the others.
static void by_strips(const Product& p, const Block& b) {
    constexpr int64_t LINE = 64 / sizeof(float);
    const Factor& right = p.right[0];
    const int64_t step = even_piece(p.depth, 192, GROUP), count = pieces(b.columns, PANEL), size = skewed(step * PANEL);
    const int64_t whole = b.rows / ROWS * ROWS, pitch = p.left.across;
    float* const panels = scratch<PANELS>(count * size + step * ROWS);
    float* const strip = panels + count * size;
    for (int64_t k = 0; k < p.depth; k += step) {
        const int64_t depth = lesser(step, p.depth - k);
        const float* const from = (const float*)address(right, b.matrix, k, b.first);
        for (int64_t s = 0; s < depth; ++s)
            for (int64_t c = 0; c < b.columns / PANEL; ++c) {
                __builtin_prefetch(from + (s + GROUP) * right.down + c * PANEL);
                __builtin_memcpy(panels + c * size + s * PANEL, from + s * right.down + c * PANEL, PANEL * sizeof(float));
            }
        if (const int64_t rest = b.columns % PANEL) copy_panel(right, b.matrix, k, b.first + b.columns - rest, depth, rest, panels + (count - 1) * size);
        const float* const left = (const float*)address(p.left, b.matrix, b.top, k);
        // Each tile prefetches either a quarter of the left factor's next cache lines, or a row of the next panels.
        int64_t quarters = GROUP, fetched_rows = 0;
        const float* lines = left;
        for (int64_t row = 0; row < whole; row += ROWS) {
            if (row % LINE < ROWS) lines = row + 2 * LINE < b.rows ? left + row + 2 * LINE : left + step * pitch + (row + 2 * LINE - b.rows), quarters = 0;
            Tile t{left + row, pitch, depth, {}, {}, b.sums + row * b.pitch, b.pitch, b.adds || k > 0, strip, b.scale};
            for (int64_t c = 0; c < count; ++c, t.to += PANEL, t.left = strip) {
                t.right = Walk::over(panels + c * size);
                if (c > 0 && quarters < GROUP) t.ahead = Walk::evenly(lines + quarters++ * pitch, pitch * sizeof(float));
                else if (fetched_rows < step) t.ahead = Walk::evenly(from + (step + fetched_rows++) * right.down, pieces(b.columns * sizeof(float), depth));
                else t.ahead = Walk::evenly(strip, 0);
                compute_turned_tile(t, c == 0);
            }
        }
        if (whole == b.rows) continue;
        Block rest = b;
        rest.top += whole, rest.rows -= whole, rest.sums += whole * b.pitch;
        Tile t = top_tile(p, rest, k, step);
        for (int64_t c = 0; c < count; ++c, t.to += PANEL) t.right = t.ahead = Walk::over(panels + c * size), compute_tile(t, rest.rows);
    }
}

static Method method_for(const Product&, bool adds);

// For a transposed left factor and a few columns. The product's transpose has a few rows, and reads that factor in place.
static void by_transposition(const Product& p, const Block& b) {
    const auto turned = [](const Factor& f) { return Factor{f.data, f.type, f.next, f.across, f.down}; };
    const Product other{p.matrices, p.n, p.depth, p.m, turned(p.right[0]), 1, {turned(p.left)}};
    const int64_t pitch = skewed(spacing(b.rows));
    float* const sums = scratch<TURNED_SUMS>(b.columns * pitch);
    method_for(other, true).compute(other, {b.matrix, b.first, b.columns, b.top, b.rows, sums, pitch});
    copy({sums, Type::float32, 0, 1, pitch}, 0, 0, 0, b.rows, b.columns, b.sums, b.pitch);
}

// One running sum of more terms is too inaccurate, and a copy of so long a left factor too large.
constexpr int64_t LONGEST_DEPTH = 32768;

static Product slab_of(Product p, int64_t k) {
    p.depth = lesser(LONGEST_DEPTH, p.depth - k), p.left.data = address(p.left, 0, 0, k);
    for (int r = 0; r < p.rights; ++r) p.right[r].data = address(p.right[r], 0, k, 0);
    return p;
}

// For any greater depth. Each slab of it is summed by itself.
static void by_slabs(const Product& p, const Block& b) {
    Block own = b;
    own.pitch = skewed(p.rights * spacing(b.columns)), own.sums = scratch<SLAB_SUMS>(b.rows * own.pitch), own.adds = false, own.scale = 1;
    for (int64_t k = 0; k < p.depth; k += LONGEST_DEPTH) {
        const Product slab = slab_of(p, k);
        method_for(slab, false).compute(slab, own);
        for (int64_t row = 0; row < b.rows; ++row)
            for (int64_t column = 0; column < p.rights * spacing(b.columns); column += W) {
                float* const to = b.sums + row * b.pitch + column;
                const vf sums = load(own.sums + row * own.pitch + column, W);
                store(to, b.adds || k > 0 ? vfma(sums, splat(b.scale), load(to, W)) : sums, W);
            }
    }
}

// Two of the methods can only overwrite their sums, and so are no use to a block that `adds`.
static Method method_for(const Product& p, bool adds) {
    if (p.depth > LONGEST_DEPTH) {
        const Method slabs = method_for(slab_of(p, 0), false);
        return {by_slabs, slabs.tall, slabs.wide};
    }
    bool along_depth = true, along_rows = true, is_float32 = true;
    for (int r = 0; r < p.rights; ++r)
        along_depth &= p.right[r].down == 1, along_rows &= p.right[r].across == 1, is_float32 &= p.right[r].type == Type::float32;
    const bool is_gradient = along_rows && p.rights == 1 && p.left.down == 1 && p.left.across != 1 && p.m > 8 * ROWS;
    // A tall block spreads the cost of copying the panels, as long as its rows stay in the cache.
    const int64_t tall = lesser(42 * ROWS, round_up(pieces(1 << 18, p.depth + 1), 8 * ROWS));
    if (along_depth && (p.m <= 8 || p.n < W / 2 || (p.n < W && p.m <= 8 * ROWS))) return {by_dots, tall, 4096};
    if (is_gradient && p.n <= PANEL && !adds) return {by_transposition, 128 * ROWS, 4096};
    if (is_gradient && is_float32 && p.left.type == Type::float32) return {by_strips, 86 * ROWS, 256};
    // Copying a panel first costs less than keeping it, if it is shallow or the only one.
    const bool is_skinny = p.m > 8 * ROWS && (p.n <= PANEL || p.depth <= 32);
    if (along_rows && !is_skinny) return {by_strides, 42 * ROWS, p.m <= ROWS ? 4096 : p.m <= 8 * ROWS ? 512 : 256};
    if (along_depth && is_float32 && !adds && p.m <= 48 && round_up(p.m, PANEL) < p.m + 8) return {by_exchange, 48, 2048};
    return {by_copies, tall, 256};
}

void in_place(const Product& p, const Block& b) { method_for(p, b.adds).compute(p, b); }

void multiply(const Product& p, Epilogue finish) { share(p, method_for(p, false), finish); }

}  // namespace Gemm
