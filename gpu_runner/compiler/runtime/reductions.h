// Reductions with several accumulators, and sorting. It follows special.h, and its blocks are chosen in the same way.

// The sum of exp(x - top) along a row, in one pass, before top is known. Each lane sums against a base of its own. The
// base rises only when a term is far above it, so even a sorted row is rescaled, and so rounded, only a few times.
template <int U> struct ExpSum {
    vf base = splat(-__FLT_MAX__), part[U] = {};
    INLINE void take(vf v, int lanes, int u) {
        v = lanes == W ? v : select(iota() < lanes, v, splat(-inf));
        if (__builtin_expect(all(~(v - base > 8.0f)), true)) part[u] += vexp_small(v - base);
        else raise(v);
    }
    static __attribute__((noinline, cold)) vf rare_exp(vf x) { return vexp(x); }  // Its constants stay out of the loop.
    INLINE void raise(vf v) {
        const vf higher = at_most(at_least(base, v), splat(__FLT_MAX__)), shrink = rare_exp(base - higher);
#pragma GCC unroll 8
        for (int u = 0; u < U; ++u) part[u] *= shrink;
        part[0] += rare_exp(v - higher);
        base = higher;
    }
    INLINE float result(float top) const {
        vf sum{};
        for (const vf& p : part) sum += p;
        Running<Sum, float, 1> total(0.0f);
        total.take(sum * vexp(base - top), W, 0);
        return total.result();
    }
};

// The sum of ((x - centre) * scale)^2 along a row, in one pass, before the centre is known. Distances are taken from
// the row's first element, in doubles, which have the range for any square and the digits for what then cancels.
struct Spread {
    Doubles::Half sum[2] = {}, squares[2] = {};
    float first = 0;
    int64_t count = 0;
    INLINE void take(vf v, int lanes, int) {
        if (__builtin_expect(!count, false)) first = v[0];
        count += lanes;
        const Doubles terms(lanes == W ? v : select(iota() < lanes, v, splat(first)));
#pragma GCC unroll 2
        for (int k = 0; k < 2; ++k) {
            const auto distance = terms.half[k] - double(first);
            sum[k] += distance;
            squares[k] += distance * distance;
        }
    }
    INLINE float result(float centre, float scale) const {
        double total = 0, spread = 0;
        for (int lane = 0; lane < W / 2; ++lane) total += (sum[0] + sum[1])[lane], spread += (squares[0] + squares[1])[lane];
        const double mean = total / count, miss = mean + first - centre;
        return (spread - total * mean + count * miss * miss) * scale * scale;
    }
};

struct Logaddexp {
    static INLINE vf of(vf a, vf b) {
        const vf high = maximum(a, b), low = minimum(a, b);
        return high + vlog1p(vexp(select(low == high, vf{}, low - high)));  // Equal infinities have no difference.
    }
    static INLINE float of(float a, float b) { return of(splat(a), splat(b))[0]; }
};

// The k largest keys of a row, in order. Keys come as high and low halves, and their low halves only ever fall.
struct Top {
    static constexpr int64_t FEW = 128;  // More than this many take a radix sort.
    const int64_t k, room;
    int64_t nearby[2 * (FEW + W)], *const keys, count = 0, sorted = 0;
    int64_t floor = INT64_MIN;  // Once k keys are known, a later one must have a high half above this.
    Top(int64_t k, int64_t length)
        : k(k), room((length <= 32 ? length : k <= 16 ? k : k <= FEW ? (2 * k < FEW ? 2 * k : FEW) : 4 * k < length ? 4 * k : length) + W),
          keys(k <= FEW ? nearby : new int64_t[2 * room]) {}
    ~Top() { if (keys != nearby) delete[] keys; }
    INLINE void take(vi high, vi low, int lanes) {
        if (sorted == k && all(high <= int32_t(floor))) return;
        int64_t *next = keys + count, bar = floor;  // Copies, since a store to `keys` might change any member.
        for_each_lane(lanes, [&](int lane) {
            *next = int64_t(uint64_t(high[lane]) << 32 | uint32_t(low[lane]));
            next += high[lane] > bar;
        });
        count = next - keys;
        if (count + W > room) result();
    }
    __attribute__((noinline)) const int64_t* result() {
        if (k <= FEW && count - sorted > W) by_counting();
        else if (k <= FEW) insert();
        else if (sorted < count) by_digits();
        if ((count = sorted = count < k ? count : k) == k) floor = keys[k - 1] >> 32;
        return keys;
    }
    void insert() {
        for (int64_t next = sorted; next < count; ++next) {
            const int64_t key = keys[next];
            int64_t at = next < k ? next : k;
            for (; at && keys[at - 1] < key; --at) keys[at] = keys[at - 1];
            keys[at] = key;
        }
    }
    // Each key's place is the number of keys that beat it. That takes no branch, so it is quicker for many new keys.
    void by_counting() {
        const int n = count;
        int64_t given[FEW + 2 * W], *const ranked = keys;
        int32_t places[FEW + 2 * W];
        for (int first = 0; first < n; first += W) {
            const vi high = each<vi>([&](int lane) { return (given[first + lane] = ranked[first + lane]) >> 32; });
            const vi at = iota() + first;
            vi place{};
            for (int other = 0; other < n; ++other) {
                const vi rival = splat(int32_t(ranked[other] >> 32));
                place -= (rival > high) | ((rival == high) & (at > other));
            }
            store(places + first, place, W);
        }
        for (int at = 0; at < n; ++at) ranked[places[at]] = given[at];
    }
    // A radix sort of the high halves. It is stable, so the low halves stay in order.
    void by_digits() {
        const auto digit = [](int64_t key, int pass) { return (uint64_t(key ^ INT64_MAX) >> (32 + 8 * pass)) & 255; };
        uint32_t starts[4][256] = {};
        for (int64_t at = 0; at < count; ++at)
            for (int pass = 0; pass < 4; ++pass) ++starts[pass][digit(keys[at], pass)];
        int64_t *from = keys, *to = keys + room;
        for (int pass = 0; pass < 4; ++pass, std::swap(from, to)) {
            uint32_t before = 0;
            for (uint32_t& start : starts[pass]) before += std::exchange(start, before);
            for (int64_t at = 0; at < count; ++at) to[starts[pass][digit(from[at], pass)]++] = from[at];
        }
    }
};

INLINE vi vhigh(vl key) { return Longs(key).high; }

INLINE vi vlow(vl key) { return (vi)Longs(key).low; }

INLINE vi vbits(vf v) { return (vi)v; }

INLINE vf vfrom_bits(vi v) { return (vf)v; }
