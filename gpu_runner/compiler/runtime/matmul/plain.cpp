// Matmuls that read their right factor where it lies.

namespace Gemm {

// R rows times three contiguous columns at a time, with vectors along the depth.
template <int R, class T> static void dots(const Tile& t, int64_t rows, int64_t columns) {
    for (int64_t column = 0; column < columns; column += 3) {
        const T* right[3];
        for (int c = 0; c < 3; ++c) right[c] = (const T*)t.right + lesser(column + c, columns - 1) * t.right_pitch;
        for (int64_t row = 0; row < rows; row += R) {
            const float* left[R];
            for (int r = 0; r < R; ++r) left[r] = t.left + lesser(row + r, rows - 1) * t.left_pitch;
            vf sums[R * 3] = {};
            const int64_t whole = t.depth / W * W, next = 3 * t.right_pitch;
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
                for (int c = 0; c < lesser(3, columns - column); ++c) t.to[(row + r) * t.pitch + column + c] = totals[r * 3 + c];
        }
    }
}

// For a few rows and a linear layer's weights, whose bytes then set the time.
static void by_dots(const Product& p, const Block& b) {
    Tile t{nullptr, 0, nullptr, 0, p.depth, nullptr, b.pitch};
    take_left(p, b, 0, t);
    for (int r = 0; r < p.rights; ++r) {
        const Factor& right = p.right[r];
        t.right = address(right, b.matrix, 0, b.first), t.right_pitch = right.across, t.to = b.sums + r * spacing(b.columns);
        with_type(right.type, [&](auto element) { (b.rows == 1 ? dots<1, decltype(element)> : dots<4, decltype(element)>)(t, b.rows, b.columns); });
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
            Ahead ahead{(const char*)(weights + ROWS * across), pace};
            for (int64_t k = 0; k < p.depth; k += step)
                for (int64_t row = 0; row < lanes; row += PANEL) {
                    const int64_t steps = lesser(step, p.depth - k);
                    const float* const panel = panels + row * p.depth + k * PANEL;
                    later_tile({weights + k, across, panel, PANEL, steps, turned + column * lanes + row, lanes, k > 0, ahead}, b.columns - column);
                    ahead.at += pace * steps;
                }
        }
        copy({turned, Type::float32, 0, 1, lanes}, 0, 0, 0, b.rows, b.columns, b.sums + r * spacing(b.columns), b.pitch);
    }
}

// For a right factor in any layout. Each panel is copied, and meanwhile the memory after it arrives.
static void by_copies(const Product& p, const Block& b) {
    const int64_t step = even_piece(p.depth, DEPTH, 16);
    float* const panel = scratch<PANELS>(step * PANEL);
    Tile whole{nullptr, 0, panel, PANEL, p.depth, nullptr, b.pitch};
    take_left(p, b, 0, whole);
    for (int r = 0; r < p.rights; ++r)
        for (int64_t column = 0; column < b.columns; column += PANEL) {
            const Factor& right = p.right[r];
            Ahead ahead{address(right, b.matrix, 0, b.first + column + PANEL), pieces(PANEL * bytes_of(right.type), pieces(b.rows, ROWS))};
            for (int64_t k = 0; k < p.depth; k += step) {
                Tile t = whole;
                t.left += k, t.depth = lesser(step, p.depth - k), t.to = b.sums + r * spacing(b.columns) + column, t.adds = k > 0, t.ahead = ahead;
                copy_panel(right, b.matrix, k, b.first + column, t.depth, lesser(PANEL, b.columns - column), panel);
                for (int64_t row = 0; row < b.rows; row += ROWS) later_tile(t, b.rows - row), t.move_down(t.ahead.step * t.depth);
                ahead = t.ahead;
            }
        }
}

// For a right factor whose rows are contiguous. The first tile reads a panel in place, and keeps it for the others.
// With few rows the panels are shallow, so that the right factor is read as a few streams, one for each of its rows.
static void by_strides(const Product& p, const Block& b) {
    const int64_t step = even_piece(p.depth, b.rows <= ROWS ? 8 : b.rows <= 8 * ROWS ? 32 : 128, 4);
    float* const panel = scratch<PANELS>(step * PANEL);
    for (int64_t k = 0; k < p.depth; k += step) {
        Tile top{nullptr, 0, panel, PANEL, lesser(step, p.depth - k), nullptr, b.pitch, k > 0, {}, panel};
        take_left(p, b, k, top);
        for (int r = 0; r < p.rights; ++r) {
            const Factor& right = p.right[r];
            const TileFunction first = first_tile(right.type, b.rows);
            const int64_t down = right.down * bytes_of(right.type);
            for (int64_t column = 0; column < b.columns; column += PANEL) {
                const bool is_whole = column + PANEL <= b.columns;
                Tile t = top;
                t.to = b.sums + r * spacing(b.columns) + column;
                t.ahead = {address(right, b.matrix, k + step, b.first + column), down};
                if (is_whole) t.right = address(right, b.matrix, k, b.first + column), t.right_pitch = right.down;
                else copy_panel(right, b.matrix, k, b.first + column, t.depth, b.columns - column, panel);
                for (int64_t row = 0; row < b.rows; row += ROWS) {
                    // The other tiles prefetch in every second step: the even rows of the panel below, then its odd ones.
                    if (row == 0 && is_whole) first(t), t.right = panel, t.right_pitch = PANEL;
                    else later_tile(t, b.rows - row);
                    t.move_down(row == 0 ? down : 0);
                    if (row > 0) t.ahead.step = 0;
                }
            }
        }
    }
}

void multiply(const Product& p, Epilogue finish) {
    bool along_depth = true, along_rows = true, is_float32 = true;
    for (int r = 0; r < p.rights; ++r)
        along_depth &= p.right[r].down == 1, along_rows &= p.right[r].across == 1, is_float32 &= p.right[r].type == Type::float32;
    // A tall block spreads the cost of copying the panels, as long as its rows stay in the cache.
    const int64_t tall = lesser(42 * ROWS, round_up(pieces(1 << 18, p.depth + 1), 8 * ROWS));
    if (along_depth && (p.m <= 8 || p.n < W)) share(p, {by_dots, tall, 4096}, finish);
    else if (along_rows) share(p, {by_strides, 42 * ROWS, p.m <= ROWS ? 4096 : p.m <= 8 * ROWS ? 512 : 256}, finish);
    else if (along_depth && is_float32 && p.m <= 48 && round_up(p.m, PANEL) < p.m + 8) share(p, {by_exchange, 48, 2048}, finish);
    else share(p, {by_copies, tall, 256}, finish);
}

}  // namespace Gemm
