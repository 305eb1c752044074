// What attention and its gradients do to a head's keys: pack them for a register tile, and find those that a mask hides.

namespace flash {

constexpr float HIDDEN = -4000;           // A key whose logit is surely below this is masked.
constexpr float VANISHING = 200;          // A key this far below the row's max has a weight of exactly zero.

// Transposes `count` rows into a panel, which is `depth` rows of PANEL. The last row fills any columns that are left.
inline void pack_panel(Rows from, int64_t count, int64_t depth, float* panel, Magnitude& magnitude) {
    Magnitude own = magnitude;
    for (int64_t j = 0; j < PANEL; j += W)
        for_lanes<1>(0, depth, [&](int64_t k, auto lanes, int) {
            vf block[W];
#pragma GCC unroll 16
            for (int r = 0; r < W; ++r) block[r] = own.take(load(from.data + lesser(j + r, count - 1) * from.pitch + k, lanes));
            transpose(block);
#pragma GCC unroll 16
            for (int r = 0; r < W; ++r)
                if (r < lanes) store(panel + (k + r) * PANEL + j, block[r], W);
        });
    magnitude = own;
}

// Returns those of up to CHUNK `keys` from the first to the last that may count for the row, if no score is above `bound`.
inline Range in_view(const Problem& p, const Row& row, Range keys, float bound) {
    float scores[CHUNK];
    const int64_t padded = round_up(keys.end - keys.begin, W);
    for (int64_t k = 0; k < padded; k += W) store(scores + k, splat(bound), W);
    p.logits(row.matrix, row.row, keys.begin, keys.end, scores);
    const auto is_hidden = [&](int64_t k) {
        return all((load(scores + k, W) * p.factor < HIDDEN) | (iota() >= int32_t(keys.end - keys.begin - k)));
    };
    Range found{0, padded};
    while (found.begin < found.end && is_hidden(found.end - W)) found.end -= W;
    while (found.begin < found.end && is_hidden(found.begin)) found.begin += W;
    return {keys.begin + found.begin, lesser(keys.begin + found.end, keys.end)};
}

// Drops the keys at either end that are masked in every row. It tries the ends first, to look at few that are not.
inline Range unmasked(const Problem& p, const Row* rows, int64_t count, int64_t length, float bound) {
    int64_t begin = length, end = 0;
    if (p.span.call) {
        for (int64_t r = 0; r < count; ++r)
            if (const Range own = p.span(rows[r].matrix, rows[r].row); own.begin < own.end) begin = lesser(begin, own.begin), end = at_least(end, own.end);
        return {begin / PANEL * PANEL, lesser(round_up(end, W), length)};
    }
    for (int64_t r = count - 1; r >= 0; --r)
        for (int64_t at = length, step = r == count - 1 ? PANEL : CHUNK; at > end; step = lesser(2 * step, CHUNK)) {
            const int64_t first = at_least(end, round_up(at, W) - step);
            if (const Range found = in_view(p, rows[r], {first, at}, bound); found.begin < found.end) end = found.end;
            at = first;
        }
    for (int64_t r = 0; r < count; ++r)
        for (int64_t at = 0, step = PANEL; at < lesser(begin, end); at += step, step = lesser(2 * step, CHUNK)) {
            const Range found = in_view(p, rows[r], {at, lesser(at + step, lesser(begin, end))}, bound);
            if (found.begin < found.end) begin = found.begin / PANEL * PANEL;
        }
    return {begin, end};
}

// Whether these rows' weights vanish on the masked keys. They do not in a row that has nothing in view.
inline bool outweigh_masked(const Problem& p, const Row* rows, int64_t count) {
    for (int64_t r = 0; r < count; ++r)
        if (!(rows[r].max > LOWEST && rows[r].max * p.factor > HIDDEN + VANISHING)) return false;
    return true;
}

}  // namespace flash
