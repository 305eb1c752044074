// The vector helpers of generated kernels. Blank lines separate blocks; a kernel gets only those it uses.

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif
#include <cstdint>
#include <type_traits>
#include <utility>
#if defined(__AVX512F__)
constexpr int W = 16;
#elif defined(__AVX2__)
constexpr int W = 8;
#else
constexpr int W = 4;
#endif
#define INLINE inline __attribute__((always_inline))
template <class T> struct Vector { typedef T type __attribute__((vector_size(W * sizeof(T)))); };
template <class T> using vec = typename Vector<T>::type;
using vf = vec<float>;
using vi = vec<int32_t>;  // Also a mask: -1 or 0 in each lane.
using vl = vec<int64_t>;
using Full = std::integral_constant<int, W>;  // The lane count of every vector but a row's last.
struct Inner : Full {};                       // The same, of a vector that touches no padding.
constexpr float inf = __builtin_inff();

template <class To, class From> INLINE To bits(From from) {
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}

template <class To, class From> INLINE To convert(From from) { return __builtin_convertvector(from, To); }

template <class T> INLINE auto splat(T value) {
    if constexpr (std::is_same_v<T, bool>) return vi{} - int32_t(value);
    else return value - vec<T>{};
}

// Built in registers: writing lanes to memory one by one would stall the load that reads them back.
template <class V, class F, int... L> INLINE V each(F lane_value, std::integer_sequence<int, L...>) {
    return V{std::decay_t<decltype(V{}[0])>(lane_value(L))...};
}
template <class V, class F> INLINE V each(F lane_value) { return each<V>(lane_value, std::make_integer_sequence<int, W>{}); }

// Unrolled for a whole vector, whose lanes can then stay in a register.
template <class Body> INLINE void for_each_lane(int lanes, Body body) {
    if (__builtin_constant_p(lanes)) {
#pragma GCC unroll 16
        for (int lane = 0; lane < lanes; ++lane) body(lane);
    } else {
        for (int lane = 0; lane < lanes; ++lane) body(lane);
    }
}

template <int... L> INLINE vi iota(std::integer_sequence<int, L...>) { return vi{L...}; }
INLINE vi iota() { return iota(std::make_integer_sequence<int, W>{}); }

template <class V> INLINE V select(vi mask, V yes, V no) {
    if constexpr (std::is_same_v<V, vl>) return no ^ ((yes ^ no) & convert<vl>(mask));  // GCC takes its `?:` lane by lane.
    else return convert<decltype(yes < no)>(mask) ? yes : no;
}

// The lanes in which first + lane * step >= 0.
INLINE vi non_negative(int64_t first, int32_t step) {
    return iota() * step >= int32_t(first > 1 << 30 ? -(1 << 30) : first < -(1 << 30) ? 1 << 30 : -first);
}
template <class Lanes> INLINE vi non_negative(int64_t first, int32_t step, Lanes) {
    return std::is_same_v<Lanes, Inner> ? splat(true) : non_negative(first, step);
}

INLINE bool all(vi mask) {
#if defined(__AVX512F__)
    return _mm512_movepi32_mask((__m512i)mask) == 0xffff;
#elif defined(__AVX2__)
    return _mm256_movemask_ps((__m256)mask) == 0xff;
#else
    return mask[0] & mask[1] & mask[2] & mask[3];
#endif
}

// The given lanes of a followed by b.
template <int... L, class V> INLINE V shuffled(V a, V b) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, L...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){L...});
#endif
}

// Lanes First, First + Step, ... of a followed by b, leaving out b's first Skip lanes.
template <int First, int Step, int Skip, class V, int... L> INLINE V pick(V a, V b, std::integer_sequence<int, L...>) {
    return shuffled<(First + Step * L + (First + Step * L >= W ? Skip : 0))...>(a, b);
}
template <int First, int Step = 1, int Skip = 0, class V> INLINE V pick(V a, V b) {
    return pick<First, Step, Skip>(a, b, std::make_integer_sequence<int, W>{});
}

// Compares 64-bit lanes by their 32-bit halves, since compilers take a vector of two registers a lane at a time.
struct Longs {
    vec<uint32_t> low;
    vi high;
    INLINE Longs(vl v) {
        struct Registers { vi first, second; };
        const auto given = bits<Registers>(v);
        low = (vec<uint32_t>)pick<0, 2>(given.first, given.second), high = pick<1, 2>(given.first, given.second);
    }
    INLINE Longs(vi v) : low((vec<uint32_t>)v), high(v >> 31) {}
    INLINE Longs(int64_t n) : low(splat(uint32_t(n))), high(splat(int32_t(n >> 32))) {}
    static INLINE vi eq(Longs a, Longs b) { return (a.low == b.low) & (a.high == b.high); }
    static INLINE vi lt(Longs a, Longs b) { return (a.high < b.high) | ((a.high == b.high) & (a.low < b.low)); }
    static INLINE vi ne(Longs a, Longs b) { return ~eq(a, b); }
    static INLINE vi gt(Longs a, Longs b) { return lt(b, a); }
    static INLINE vi le(Longs a, Longs b) { return ~lt(b, a); }
    static INLINE vi ge(Longs a, Longs b) { return ~lt(a, b); }
};

// Calls body(position, lanes, u) on [begin, end): U whole vectors a trip, then single ones, then the tail.
template <int U, class Body> __attribute__((flatten)) INLINE void for_lanes(int64_t begin, int64_t end, Body body) {
    int64_t at = begin;
    if constexpr (U > 1) {
        for (; at + U * W <= end; at += U * W) {
#pragma GCC unroll 8
            for (int u = 0; u < U; ++u) body(at + u * W, Full{}, u);
        }
    }
    for (; at + W <= end; at += W) body(at, Full{}, 0);
    if (at < end) body(at, int(end - at), 0);
}
// The same for a row that may be masked from `clear` on, as the last chunk of a long one is.
template <int U, class Body> __attribute__((flatten)) INLINE void for_lanes(int64_t begin, int64_t end, int64_t clear, Body body) {
    for (; begin + U * W <= (end < clear ? end : clear); begin += U * W) {
#pragma GCC unroll 8
        for (int u = 0; u < U; ++u) body(begin + u * W, Inner{}, u);
    }
    for_lanes<1>(begin, end, body);
}

// The same for a body that may run twice on an element, so that the tail can be a whole vector too. Positions in
// [Low, High) are clear of padding.
template <int U, int64_t Low = 0, int64_t High = INT64_MAX, class Body>
__attribute__((flatten)) INLINE void for_vectors(int64_t begin, int64_t end, Body body) {
    if (end - begin < W) return body(begin, int(end - begin), 0);
    for (int64_t at = begin; at < end; at += W) {
        for (; at >= Low && at + U * W <= (end < High ? end : High); at += U * W) {
#pragma GCC unroll 8
            for (int u = 0; u < U; ++u) body(at + u * W, Inner{}, u);
        }
        if (at < end) body(at + W <= end ? at : end - W, Full{}, 0);
    }
}

// The same for a short row of known length. Unrolled, whatever depends only on the position is computed once for all rows.
template <int Length, class Body> __attribute__((flatten)) INLINE void for_short(Body body) {
    if constexpr (Length < W) {
        body(0, Length, 0);
    } else {
#pragma GCC unroll 8
        for (int at = 0; at < Length; at += W) body(at + W <= Length ? at : Length - W, Full{}, at / W);
    }
}

// How a stored type becomes the type it is computed in, and back.
template <class T> struct Format {
    using Raw = T;
    static INLINE vec<T> widen(vec<T> raw) { return raw; }
    static INLINE vec<T> narrow(vec<T> value) { return value; }
};

enum class flag : uint8_t {};
template <> struct Format<flag> {
    using Raw = uint8_t;
    static INLINE vi widen(vec<Raw> raw) {
#if defined(__AVX512F__)
        return (vi)_mm512_cvtepu8_epi32((__m128i)raw) > 0;
#elif defined(__AVX2__)
        return (vi)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bits<int64_t>(raw))) > 0;
#else
        return convert<vi>(convert<vec<uint16_t>>(raw)) > 0;
#endif
    }
    static INLINE vec<Raw> narrow(vi mask) {
#if defined(__AVX2__) && !defined(__AVX512F__)
        const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)mask), _mm256_extracti128_si256((__m256i)mask, 1));
        return bits<vec<Raw>>(_mm_cvtsi128_si64(_mm_abs_epi8(_mm_packs_epi16(shorts, shorts))));
#else
        return convert<vec<Raw>>(convert<vec<uint16_t>>(mask & 1));
#endif
    }
};

// Narrow integers are computed as int32_t, and wrap round after each operator.
template <class T> struct Narrow {
    using Raw = T;
    static INLINE vi widen(vec<T> raw) { return convert<vi>(convert<vec<int16_t>>(raw)); }
    static INLINE vec<T> narrow(vi v) { return convert<vec<T>>(convert<vec<int16_t>>(v)); }
    static INLINE vi round(vi v) { return std::is_signed_v<T> ? v << (32 - 8 * sizeof(T)) >> (32 - 8 * sizeof(T)) : v & 255; }
};
enum class u8 : uint8_t {};
enum class i8 : int8_t {};
enum class i16 : int16_t {};
template <> struct Format<u8> : Narrow<uint8_t> {};
template <> struct Format<i8> : Narrow<int8_t> {};
template <> struct Format<i16> : Narrow<int16_t> {};

enum class bf16 : uint16_t {};
template <> struct Format<bf16> {
    using Raw = uint16_t;
    using Bits = vec<uint32_t>;
    static INLINE vf widen(vec<Raw> raw) {
#if defined(__AVX512F__)
        return (vf)((Bits)_mm512_cvtepu16_epi32((__m256i)raw) << 16);
#elif defined(__AVX2__)
        return (vf)((Bits)_mm256_cvtepu16_epi32((__m128i)raw) << 16);
#else
        return (vf)(convert<Bits>(raw) << 16);
#endif
    }
    static INLINE Bits nearest(vf v) {  // In the upper half. Ties go to even.
        return v == v ? (Bits)v + 0x7fff + ((Bits)v >> 16 & 1) : Bits{} + 0x7fc00000;
    }
    static INLINE vf round(vf v) { return (vf)(nearest(v) & 0xffff0000); }
    static INLINE vec<Raw> narrow(vf v) {
        const Bits top = nearest(v) >> 16;
#if defined(__AVX512F__)
        return (vec<Raw>)_mm512_cvtepi32_epi16((__m512i)top);
#elif defined(__AVX2__)
        return (vec<Raw>)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)top), _mm256_extracti128_si256((__m256i)top, 1));
#else
        return convert<vec<Raw>>(top);
#endif
    }
};

enum class f16 : uint16_t {};
template <> struct Format<f16> {
    using Raw = uint16_t;
#if defined(__AVX512F__)
    static INLINE vf widen(vec<Raw> raw) { return _mm512_cvtph_ps((__m256i)raw); }
    static INLINE vec<Raw> narrow(vf v) { return (vec<Raw>)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__AVX2__)
    static INLINE vf widen(vec<Raw> raw) { return _mm256_cvtph_ps((__m128i)raw); }
    static INLINE vec<Raw> narrow(vf v) { return (vec<Raw>)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__aarch64__)
    static INLINE vf widen(vec<Raw> raw) { return (vf)vcvt_f32_f16((float16x4_t)raw); }
    static INLINE vec<Raw> narrow(vf v) { return (vec<Raw>)vcvt_f16_f32((float32x4_t)v); }
#else
    static INLINE vf widen(vec<Raw> raw) { return each<vf>([&](int lane) { return bits<_Float16>(raw[lane]); }); }
    static INLINE vec<Raw> narrow(vf v) { return each<vec<Raw>>([&](int lane) { return bits<Raw>(_Float16(v[lane])); }); }
#endif
    static INLINE vf round(vf v) { return widen(narrow(v)); }
};

// These pass NaN on, as PyTorch's do. A limit must not be NaN itself.
template <class V> INLINE V at_least(V v, V limit) { return limit > v ? limit : v; }

template <class V> INLINE V at_most(V v, V limit) { return limit < v ? limit : v; }

template <class V> INLINE V maximum(V a, V b) { return b != b ? b : at_least(a, b); }

template <class V> INLINE V minimum(V a, V b) { return b != b ? b : at_most(a, b); }

struct Sum { template <class V> static INLINE V of(V a, V b) { return a + b; } };

struct Prod { template <class V> static INLINE V of(V a, V b) { return a * b; } };

struct Max { template <class V> static INLINE V of(V a, V b) { return maximum(a, b); } };

struct Min { template <class V> static INLINE V of(V a, V b) { return minimum(a, b); } };

struct Peak { template <class V> static INLINE V of(V a, V b) { return at_least(a, b); } };  // Skips NaN.

struct Trough { template <class V> static INLINE V of(V a, V b) { return at_most(a, b); } };  // Skips NaN.

// A reduction along a row, in U independent vectors so that no step waits for the one before.
template <class Op, class T, int U> struct Running {
    vec<T> start, part[U];
    INLINE Running(T identity) : start(splat(identity)) { for (auto& p : part) p = start; }
    INLINE void take(vec<T> v, int lanes, int u) {
        part[u] = Op::of(part[u], lanes == W ? v : select(iota() < lanes, v, start));
    }
    INLINE T result() const {
        vec<T> v = part[0];
        for (int u = 1; u < U; ++u) v = Op::of(v, part[u]);
        v = Op::of(v, pick<W / 2>(v, v));
        v = Op::of(v, pick<W / 4>(v, v));
        if constexpr (W >= 8) v = Op::of(v, pick<W / 8>(v, v));
        if constexpr (W >= 16) v = Op::of(v, pick<W / 16>(v, v));
        return v[0];
    }
};

// What a running result is carried in. A double keeps a sum's error from growing with the row, and a product in range.
template <class Op, class T> struct Carried { using type = T; };
template <> struct Carried<Sum, float> { using type = double; };
template <> struct Carried<Prod, float> { using type = double; };

// A running result along a row.
template <class Op, class T> struct Prefix {
    using Wide = typename Carried<Op, T>::type;
    using Lane = std::conditional_t<std::is_same_v<Op, Sum>, T, Wide>;
    const vec<Lane> start;
    Wide carry;
    INLINE Prefix(T identity) : start(splat(Lane(identity))), carry(identity) {}
    INLINE vec<T> next(vec<T> terms) {
        vec<Lane> v = convert<vec<Lane>>(terms);
        v = Op::of(v, pick<W - 1>(start, v));
        v = Op::of(v, pick<W - 2>(start, v));
        if constexpr (W >= 8) v = Op::of(v, pick<W - 4>(start, v));
        if constexpr (W >= 16) v = Op::of(v, pick<W - 8>(start, v));
        const Lane before = carry;
        carry = Op::of(Wide(v[W - 1]), carry);  // Of 0.0 and -0.0 the later wins, as in eager.
        return convert<vec<T>>(Op::of(v, splat(before)));
    }
};

// One for each lane, down a column.
template <class Op, class T> struct Prefixes {
    using Lane = std::conditional_t<std::is_same_v<Op, Prod>, typename Carried<Op, T>::type, T>;
    vec<Lane> carry;
    INLINE void operator=(vec<T> identity) { carry = convert<vec<Lane>>(identity); }
    INLINE vec<T> next(vec<T> terms) { return convert<vec<T>>(carry = Op::of(convert<vec<Lane>>(terms), carry)); }
};
