// What every way to multiply shares: the float32 tiles, and the division of the work between threads.

namespace Gemm {

// Hides how a value was derived. The compiler would otherwise keep an offset for each row and step, and spill them.
template <class T> INLINE void hide(T& value) { asm volatile("" : "+r"(value)); }

// sum += a * b. With x86's 16 registers all in use, GCC would otherwise move the sums about, and spill one.
INLINE void accumulate(vf& sum, vf a, vf b) {
#if defined(__AVX2__) && defined(__FMA__)
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
    sum = vfma(a, b, sum);
#endif
}

// Adding to `to` last makes a long sum a blocked one, which rounds less.
template <int R, int V> static INLINE void put(const Tile& t, vf* sums) {
    float* const to = t.to;
    const int64_t pitch = t.pitch;
    if (t.adds) {
        const vf scale = splat(t.scale);
#pragma GCC unroll 24
        for (int s = 0; s < R * V; ++s) sums[s] = vfma(sums[s], scale, load(to + s / V * pitch + s % V * W, Full{}));
    }
#pragma GCC unroll 24
    for (int s = 0; s < R * V; ++s) store(to + s / V * pitch + s % V * W, sums[s], W);
}

// R rows by the first V vectors of a panel.
template <int R, class T, bool Keeps = false, int V = VECTORS> static INLINE void tile(const Tile& t) {
    // With few results, several sets of sums take turns, so that no FMA waits for the one before.
    constexpr int RESULTS = R * V, SETS = R == 1 ? 4 : RESULTS <= 3 * VECTORS ? 2 : 1;
    vf sums[SETS * RESULTS];
#pragma GCC unroll 24
    for (int s = 0; s < SETS * RESULTS; ++s) sums[s] = vf{};
    const int64_t grouped = t.depth / GROUP * GROUP;
    const float* left[R];
#pragma GCC unroll 6
    for (int r = 0; r < R; ++r) left[r] = t.left + r * t.left_pitch + grouped, hide(left[r]);
    Walk right = t.right, ahead = t.ahead;
    float* kept = t.kept;
    int64_t k = -grouped;  // Counting up to zero saves a comparison.
    const auto step = [&](int u) __attribute__((always_inline)) {
        vf across[V];
#pragma GCC unroll 4
        for (int v = 0; v < V; ++v) {
            across[v] = load((const T*)(right.at + u * right.gap) + v * W, Full{});
            if constexpr (Keeps) store(kept + u * PANEL + v * W, across[v], W);
        }
#pragma GCC unroll 6
        for (int r = 0; r < R; ++r) {
            const vf down = splat((left[r] + u)[k]);
            vf* const own = sums + u % SETS * RESULTS + r * V;
#pragma GCC unroll 4
            for (int v = 0; v < V; ++v) accumulate(own[v], down, across[v]);
        }
#pragma GCC unroll 4
        for (unsigned line = 0; line < PANEL * sizeof(T); line += 64) __builtin_prefetch(ahead.at + u * ahead.gap + line, 0, 2);
    };
    for (; k; k += GROUP, right.at += right.stride, ahead.at += ahead.stride, kept += Keeps * GROUP * PANEL) {
        hide(right.at), hide(right.gap), hide(ahead.at), hide(ahead.gap);
#pragma GCC unroll 8
        for (int u = 0; u < GROUP; ++u) step(u);
    }
    for (; k < t.depth - grouped; ++k, right.at += right.gap, kept += Keeps * PANEL) step(0);
#pragma GCC unroll 24
    for (int s = RESULTS; s < SETS * RESULTS; ++s) sums[s % RESULTS] += sums[s];
    put<R, V>(t, sums);
}

// The panel is contiguous, and so is the left factor unless the tile keeps it.
template <bool Keeps> static INLINE void turned_tile(const Tile& t) {
    vf sums[ROWS * VECTORS];
#pragma GCC unroll 24
    for (vf& sum : sums) sum = vf{};
    const int64_t pitch = Keeps ? t.left_pitch : ROWS;
    const float *left = t.left, *right = (const float*)t.right.at;
    Walk ahead = t.ahead;
    float* kept = t.kept;
    const auto step = [&]() __attribute__((always_inline)) {
        vf across[VECTORS];
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; ++v) across[v] = load(right + v * W, Full{});
#pragma GCC unroll 6
        for (int r = 0; r < ROWS; ++r) {
            const vf down = splat(left[r]);
#pragma GCC unroll 4
            for (int v = 0; v < VECTORS; ++v) accumulate(sums[r * VECTORS + v], down, across[v]);
        }
        if constexpr (Keeps) __builtin_memcpy(kept, left, ROWS * sizeof(float)), kept += ROWS;
        left += pitch, right += PANEL;
    };
    for (int64_t groups = t.depth / GROUP; groups; --groups, ahead.at += ahead.stride) {
        __builtin_prefetch(ahead.at, 0, 2);
#pragma GCC unroll 8
        for (int u = 0; u < GROUP; ++u) step();
    }
    for (int64_t rest = t.depth % GROUP; rest; --rest) step();
    put<ROWS, VECTORS>(t, sums);
}

void compute_turned_tile(const Tile& t, bool keeps) { keeps ? turned_tile<true>(t) : turned_tile<false>(t); }

template <class T> constexpr void (*TILES[])(const Tile&) = {tile<1, T>, tile<2, T>, tile<3, T>, tile<4, T>, tile<5, T>, tile<6, T>, tile<6, T, true>};

void compute_tile(const Tile& t, int64_t rows, Type type, bool keeps) {
    with_type(type, [&](auto element) { TILES<decltype(element)>[lesser(rows, ROWS + keeps) - 1](t); });
}

// One loop over many tiles sets up their addresses once, which is worth 1% at a depth of 400.
template <int V> __attribute__((noinline)) static void whole_tiles(Tile& given, int64_t count) {
    Tile t = given;
    for (; count > 0; --count, t.move_down(ROWS)) tile<ROWS, float, false, V>(t);
    given = t;
}

void compute_tiles(Tile& t, int64_t rows, Type type, int64_t columns) {
    if (type != Type::float32) {
        compute_tile(t, rows, type, true);
        t.move_down(ROWS), t.right = Walk::over(t.kept), rows -= ROWS;
    }
    if (const int64_t count = rows / ROWS - (rows % ROWS != 0); count > 0) {
        (columns > PANEL / 2 ? whole_tiles<VECTORS> : whole_tiles<VECTORS / 2>)(t, count);
        rows -= count * ROWS;
    }
    // The last two tiles share their rows evenly, as a tile of few rows has too few FMAs for its loads.
    for (int64_t height; rows > 0; t.move_down(height), rows -= height) {
        height = rows > ROWS ? pieces(rows, 2) : rows;
        compute_tile(t, height);
    }
}

void copy(const Factor& f, int64_t matrix, int64_t row, int64_t column, int64_t rows, int64_t columns, float* to, int64_t pitch) {
    const char* const from = address(f, matrix, row, column);
    with_type(f.type, [&](auto element) {
        using T = decltype(element);
        copy_block(Matrix<T>{(const T*)from, 0, f.down, f.across}, rows, columns, to, pitch);
    });
}

void copy_panel(const Factor& f, int64_t matrix, int64_t row, int64_t column, int64_t rows, int64_t columns, float* to) {
    if (columns <= PANEL - W) __builtin_memset(to, 0, rows * PANEL * sizeof(float));
    copy(f, matrix, row, column, rows, columns, to, PANEL);
}

Tile top_tile(const Product& p, const Block& b, int64_t k, int64_t steps) {
    Tile t{(const float*)address(p.left, b.matrix, b.top, k), p.left.down, lesser(steps, p.depth - k), {}, {}, b.sums, b.pitch, b.adds || k > 0, nullptr, b.scale};
    if (p.left.type == Type::float32 && p.left.across == 1) return t;
    t.left_pitch = skewed(t.depth);
    float* const rows = scratch<LEFT_ROWS>(b.rows * t.left_pitch);
    copy(p.left, b.matrix, b.top, k, b.rows, t.depth, rows, t.left_pitch);
    t.left = rows;
    return t;
}

// Calls work(begin, end) on this thread's part of [0, units). If the parts are `claimed`, they shrink towards the end,
// so that threads of unequal speed finish together.
template <class Work> static void divide(int64_t units, bool claimed, int64_t least, int64_t most, Work work) {
    const int64_t threads = omp_get_num_threads(), thread = omp_get_thread_num();
    if (!claimed || threads == 1) return work(units * thread / threads, units * (thread + 1) / threads);
    // Each part starts with cold caches, so the first of each thread is as large as a slow thread's fair share.
    const int64_t first = lesser(most, pieces(3 * units, 4 * threads));
    const auto after = [=](int64_t at) {
        return lesser(units, at + (at < threads * first ? first : lesser(most, round_up(pieces(units - at, 2 * threads), least))));
    };
    int64_t parts = 0, reached = 0, begin = 0;
    for (int64_t at = 0; at < units; at = after(at)) ++parts;
#pragma omp for schedule(monotonic : dynamic) nowait
    for (int64_t part = 0; part < parts; ++part) {
        for (; reached < part; ++reached) begin = after(begin);
        work(begin, after(begin));
    }
}

static int results_of(const Product& p) {
    int results = p.rights;
    for (int t = 0; t < p.terms; ++t) results += p.term[t].result == results;
    return results;
}

static void run(const Product& p, Method method, Epilogue finish, Block b) {
    b.pitch = skewed(results_of(p) * spacing(b.columns));
    b.sums = scratch<SUMS>(b.rows * b.pitch);
    method.compute(p, b);
    for (int t = 0, started = p.rights; t < p.terms; ++t) {
        const Term& term = p.term[t];
        Block own = b;
        own.sums += term.result * spacing(b.columns), own.adds = term.result < started, own.scale = term.scale;
        term.compute({p.matrices, p.m, term.depth, p.n, term.left, 1, {term.right}}, own);
        started += !own.adds;
    }
    for (int64_t row = 0; row < b.rows; ++row) finish(b.matrix, b.top + row, b.first, b.first + b.columns, b.sums + row * b.pitch);
}

// A unit of work is one panel's columns of one band of rows.
static void share_panels(const Product& p, Method method, Epilogue finish) {
    const int64_t threads = omp_get_num_threads(), panels = pieces(p.n, PANEL), widest = pieces(method.wide, results_of(p) * PANEL);
    const auto units_of = [&](int64_t rows) { return p.matrices * pieces(p.m, rows) * panels; };
    // Every band reads all the weights. So bands are made lower only while the threads would stand idle for over a ninth.
    int64_t tall = even_piece(p.m, method.tall, ROWS);
    while (tall > ROWS && 8 * round_up(units_of(tall), threads) > 9 * units_of(tall)) tall = even_piece(p.m, tall - ROWS, ROWS);
    const int64_t bands = pieces(p.m, tall), units = units_of(tall);
    // A part that is claimed should take some 20 us. With few rows, a thread does better to stream one run of weights.
    const int64_t least = pieces(W << 17, tall * PANEL * p.depth * p.rights + 1);
    divide(units, p.m > 8 * ROWS && units >= 8 * least * threads, least, round_up(least, panels), [&](int64_t at, int64_t end) {
        for (int64_t count; at < end; at += count) {
            const int64_t band = at / panels, top = band % bands * tall, first = at % panels * PANEL;
            count = even_piece(lesser(end - at, panels - at % panels), widest, 1);
            run(p, method, finish, {band / bands, top, lesser(tall, p.m - top), first, lesser(count * PANEL, p.n - first)});
        }
    });
}

// A unit of work is one tile's rows, whole.
static void share_rows(const Product& p, Method method, Epilogue finish) {
    const int64_t tiles = pieces(p.m, ROWS), most = method.tall / ROWS;
    divide(p.matrices * tiles, tiles >= 4 * most * omp_get_num_threads(), pieces(most, 4), most, [&](int64_t at, int64_t end) {
        for (int64_t count; at < end; at += count) {
            const int64_t top = at % tiles * ROWS;
            count = even_piece(lesser(end - at, tiles - at % tiles), most, 1);
            run(p, method, finish, {at / tiles, top, lesser(count * ROWS, p.m - top), 0, p.n});
        }
    });
}

// With too few rows to go round, the threads share the columns, and meet before the epilogue.
static void share_columns_then_rows(const Product& p, Method method, Epilogue finish) {
    float* sums;
#pragma omp single copyprivate(sums)
    sums = scratch<TEAM_SUMS>(p.matrices * p.m * p.n);
    share_panels(p, method, [=](int64_t matrix, int64_t row, int64_t begin, int64_t end, const float* values) {
        __builtin_memcpy(sums + (matrix * p.m + row) * p.n + begin, values, (end - begin) * sizeof(float));
    });
#pragma omp barrier
#pragma omp for schedule(static)
    for (int64_t row = 0; row < p.matrices * p.m; ++row) finish(row / p.m, row % p.m, 0, p.n, sums + row * p.n);
}

void share(const Product& p, Method method, Epilogue finish) {
    if (!(p.matrices && p.m && p.n)) return;
    if (!p.whole_rows) share_panels(p, method, finish);
    else if (p.matrices * p.m >= 8 * ROWS * omp_get_num_threads()) share_rows(p, method, finish);
    else share_columns_then_rows(p, method, finish);
}

}  // namespace Gemm
