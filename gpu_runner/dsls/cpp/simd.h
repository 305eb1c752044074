// The vector helpers of generated kernels. Blank lines separate blocks; a kernel gets only those it uses.

#include <cstdint>
#include <type_traits>
#include <utility>
#if defined(__AVX512F__)
#include <immintrin.h>
constexpr int W = 16;
#elif defined(__AVX2__)
#include <immintrin.h>
constexpr int W = 8;
#elif defined(__aarch64__)
#include <arm_neon.h>
constexpr int W = 4;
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

template <class V, class F> INLINE V each(F lane_value) {
    V v{};
    for (int lane = 0; lane < W; ++lane) v[lane] = lane_value(lane);
    return v;
}

template <int... L> INLINE vi iota(std::integer_sequence<int, L...>) { return vi{L...}; }
INLINE vi iota() { return iota(std::make_integer_sequence<int, W>{}); }

template <class V> INLINE V select(vi mask, V yes, V no) { return convert<decltype(yes < no)>(mask) ? yes : no; }

// The lanes in which first + lane * step >= 0.
INLINE vi non_negative(int64_t first, int32_t step) {
    return iota() * step >= int32_t(first > 1 << 30 ? -(1 << 30) : first < -(1 << 30) ? 1 << 30 : -first);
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

// Lanes First, First + Step, ... of a followed by b, leaving out b's first Skip lanes.
template <int First, int Step, int Skip, class V, int... L> INLINE V pick(V a, V b, std::integer_sequence<int, L...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (First + Step * L + (First + Step * L >= W ? Skip : 0))...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){(First + Step * L + (First + Step * L >= W ? Skip : 0))...});
#endif
}
template <int First, int Step = 1, int Skip = 0, class V> INLINE V pick(V a, V b) {
    return pick<First, Step, Skip>(a, b, std::make_integer_sequence<int, W>{});
}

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
    static INLINE vec<Raw> narrow(vi mask) { return convert<vec<Raw>>(convert<vec<uint16_t>>(mask & 1)); }
};

enum class bf16 : uint16_t {};
template <> struct Format<bf16> {
    using Raw = uint16_t;
    using Bits = vec<uint32_t>;
    static INLINE vf widen(vec<Raw> raw) {
#if defined(__AVX2__) && !defined(__AVX512F__)
        return (vf)((Bits)_mm256_cvtepu16_epi32((__m128i)raw) << 16);
#else
        return (vf)(convert<Bits>(raw) << 16);
#endif
    }
    static INLINE vf round(vf v) {  // To nearest, ties to even.
        const Bits nearest = ((Bits)v + 0x7fff + ((Bits)v >> 16 & 1)) & 0xffff0000;
        return v == v ? (vf)nearest : splat(__builtin_nanf(""));
    }
    static INLINE vec<Raw> narrow(vf v) {
        const Bits top = (Bits)round(v) >> 16;
#if defined(__AVX2__) && !defined(__AVX512F__)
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

// from[offset(lane)] in the live lanes of the mask, and zero in the others, which touch no memory.
template <class T, class F> INLINE auto gather(const T* from, F offset, int lanes, vi mask = splat(true)) {
    using Raw = typename Format<T>::Raw;
    vec<Raw> raw{};
    for (int lane = 0; lane < lanes; ++lane)
        if (mask[lane]) raw[lane] = Raw(from[offset(lane)]);
    return Format<T>::widen(raw);
}

template <class T, class Lanes> INLINE auto load(const T* from, Lanes lanes, int64_t step = 1) {
    vec<typename Format<T>::Raw> raw{}, next{};
    if (lanes == W && (step == 1 || step == 2)) {
        __builtin_memcpy(&raw, from, sizeof raw);
        if (step == 1) return Format<T>::widen(raw);
        __builtin_memcpy(&next, from + W - 1, sizeof next);  // One early, to stop at the last element wanted.
        return pick<0, 2, 1>(Format<T>::widen(raw), Format<T>::widen(next));
    }
#if defined(__AVX512F__)
    if constexpr (std::is_same_v<T, float>) if (step == 1) return (vf)_mm512_maskz_loadu_ps((1 << lanes) - 1, from);
#elif defined(__AVX2__)
    if constexpr (std::is_same_v<T, float>) if (step == 1) return (vf)_mm256_maskload_ps(from, (__m256i)(iota() < int(lanes)));
#endif
    return gather(from, [&](int lane) { return lane * step; }, lanes);
}

template <class T, class Lanes> INLINE auto load_if(vi mask, const T* from, Lanes lanes, int64_t step = 1) {
    if (__builtin_expect(all(mask), true)) return load(from, lanes, step);
    return gather(from, [&](int lane) { return lane * step; }, lanes, mask);
}

template <class T> INLINE auto load_one(const T* from) {
    if constexpr (sizeof(T) == 1) return *from != T{};
    else if constexpr (std::is_enum_v<T>) return Format<T>::widen(splat(typename Format<T>::Raw(*from)))[0] + 0;
    else return *from;
}

template <class T, class V> INLINE void store(T* to, V value, int lanes, int64_t step = 1) {
    const auto raw = Format<T>::narrow(value);
    if (lanes == W && step == 1) __builtin_memcpy(to, &raw, sizeof raw);
    else for (int lane = 0; lane < lanes; ++lane) to[lane * step] = T(raw[lane]);
}

// A store that does not first read its cache line. Each thread must call drain() after its last one.
template <class T, class V> INLINE void stream(T* to, V value, int lanes) {
#if defined(__AVX2__)
    const auto raw = Format<T>::narrow(value);
    if (lanes == W && uintptr_t(to) % sizeof raw == 0) {
        if constexpr (sizeof raw == 16) return _mm_stream_si128((__m128i*)to, (__m128i)raw);
        if constexpr (sizeof raw == 32) return _mm256_stream_si256((__m256i*)to, (__m256i)raw);
#if defined(__AVX512F__)
        if constexpr (sizeof raw == 64) return _mm512_stream_si512((__m512i*)to, (__m512i)raw);
#endif
    }
#endif
    store(to, value, lanes);
}
INLINE void drain() {
#if defined(__AVX2__)
    _mm_sfence();
#endif
}

// An index read from data: itself if in range, else 0, and a failure if it was really wanted.
INLINE int64_t confine(int64_t index, int64_t extent, bool wanted, int& failed) {
    if (uint64_t(index) < uint64_t(extent)) return index;
    if (wanted) __atomic_store_n(&failed, 1, __ATOMIC_RELAXED);
    return 0;
}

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

// A running sum along a row. The carry is a double so that error does not grow with the row.
template <class T> struct Prefix {
    std::conditional_t<std::is_same_v<T, float>, double, T> carry = 0;
    INLINE vec<T> next(vec<T> v) {
        v += pick<W - 1>(vec<T>{}, v);
        v += pick<W - 2>(vec<T>{}, v);
        if constexpr (W >= 8) v += pick<W - 4>(vec<T>{}, v);
        if constexpr (W >= 16) v += pick<W - 8>(vec<T>{}, v);
        const T before = carry;
        carry += v[W - 1];
        return v + before;
    }
};

// Contraction is off, so that a value computed in two passes is the same in both; polynomials fuse by hand.
INLINE vf vfma(vf a, vf b, vf c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return (vf)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
    return a * b + c;
#endif
}

template <class... Higher> INLINE vf polynomial(vf x, float lowest, Higher... higher) {
    if constexpr (sizeof...(higher) == 0) return splat(lowest);
    else return vfma(polynomial(x, higher...), x, splat(lowest));
}

template <class V> INLINE V vabs(V v) {
    if constexpr (std::is_same_v<V, vf>) return (vf)((vi)v & 0x7fffffff);
    else return v < 0 ? -v : v;
}

INLINE vf vsqrt(vf v) {
#if defined(__AVX512F__)
    return _mm512_sqrt_ps(v);
#elif defined(__AVX2__)
    return _mm256_sqrt_ps(v);
#else
    return each<vf>([&](int lane) { return __builtin_sqrtf(v[lane]); });
#endif
}

INLINE vf vrsqrt(vf v) { return 1.0f / vsqrt(v); }

INLINE vf vtrunc(vf v) { return vabs(v) < 0x1p23f ? convert<vf>(convert<vi>(v)) : v; }

INLINE vf vfloor(vf v) { return vtrunc(v) > v ? vtrunc(v) - 1.0f : vtrunc(v); }

INLINE vf vceil(vf v) { return vtrunc(v) < v ? vtrunc(v) + 1.0f : vtrunc(v); }

// (exp(r) - 1) / r for |r| <= ln(2) / 2: a minimax fit with relative error 1.3e-8.
INLINE vf exp_slope(vf r) { return polynomial(r, 1.0f, 0.499999982f, 0.166665435f, 0.0416672004f, 0.00836653816f, 0.0013882518f); }

// exp(x) = 2^n exp(r). 2^n is applied in two halves, which gives subnormals and infinity for free.
INLINE vf vexp(vf x) {
    const vi vanishes = x < -104.0f;  // Masked out, not computed: underflow is slow on some processors.
    x = at_most((vf)((vi)x & ~vanishes), splat(89.0f));
    const vf shifted = vfma(x, splat(1.44269504f), splat(0x1.8p23f + 254)), n = shifted - (0x1.8p23f + 254);
    const vf r = vfma(n, splat(2.12194440e-4f), vfma(n, splat(-0.693359375f), x));
    const auto biased = (vec<uint32_t>)shifted, half = biased >> 1;
    return vfma(exp_slope(r), r, splat(1.0f)) * (vf)(half << 23) * (vf)((vi)((biased - half) << 23) & ~vanishes);
}

INLINE vf vexpm1(vf x) { return vabs(x) < 0.3465f ? x * exp_slope(x) : vexp(x) - 1.0f; }

// log(x) = n log(2) + 2 atanh(s), with x = 2^n m, m near 1 and s = (m - 1) / (m + 1).
INLINE vf vlog(vf x) {
    const vi tiny = x < 0x1p-126f, raw = (vi)vabs(tiny ? x * 0x1p24f : x), n = (raw - 0x3f3504f3) >> 23;
    const vf m = (vf)(raw - n * (1 << 23)), s = (m - 1.0f) / (m + 1.0f);
    const vf y = vfma(convert<vf>(n - (tiny & 24)), splat(0.693147181f), s * polynomial(s * s, 2.0f, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9));
    return x > 0.0f ? (x < inf ? y : x) : (x == 0.0f ? splat(-inf) : splat(__builtin_nanf("")));
}

// The quotient undoes the rounding of 1 + x.
INLINE vf vlog1p(vf x) {
    const vf u = x + 1.0f;
    return (u == 1.0f) | (u == inf) ? x : vlog(u) * (x / (u - 1.0f));
}

INLINE vf vtanh(vf x) {
    const vf small = x * polynomial(x * x, 1.0f, -0.333333176f, 0.133325861f, -0.05385231f, 0.0210716794f, -0.00627424003f);
    return vabs(x) < 0.55f ? small : 1.0f - 2.0f / (vexp(x + x) + 1.0f);
}

// A rational minimax fit with relative error 1.9e-8. From 3.92 on, erf rounds to 1.
INLINE vf verf(vf x) {
    const vf z = x * x;
    const vf p = polynomial(z, 1.12837915f, 0.190406897f, 0.0527487861f, 0.00376563703f, 0.000284883453f, 2.0500876e-06f);
    const vf q = polynomial(z, 1.0f, 0.50207646f, 0.114109295f, 0.0149692566f, 0.00116254089f, 3.80917563e-05f);
    const vf magnitude = z > 15.3664f ? splat(1.0f) : at_most(vabs(x) * p / q, splat(1.0f));
    return (vf)((vi)magnitude | ((vi)x & INT32_MIN));
}

// The normal distribution function, from a fit to log2 of its tail: unlike 1 + erf, it does not cancel for negative x.
INLINE vf vndtr(vf x) {
    const vf a = at_most(vabs(x), splat(6.5f));
    const vf e = polynomial(a, -1.0f, -1.15111518f, -0.459123403f, -0.0527347066f, 0.00737199979f, -0.000341575011f,
                            -0.000117065218f, 2.96264152e-05f, -2.97469933e-06f, 1.16639001e-07f);
    const vf shifted = e + (0x1.8p23f + 127), r = (e - (shifted - (0x1.8p23f + 127))) * 0.693147181f;
    const vf tail = vfma(exp_slope(r), r, splat(1.0f)) * (vf)((vi)((vec<uint32_t>)shifted << 23) & (a < 6.5f));
    return x < 0.0f ? tail : 1.0f - tail;
}

INLINE vf vsin(vf x) { return each<vf>([&](int lane) { return __builtin_sinf(x[lane]); }); }

INLINE vf vcos(vf x) { return each<vf>([&](int lane) { return __builtin_cosf(x[lane]); }); }

INLINE vf vpow(vf x, vf y) { return each<vf>([&](int lane) { return __builtin_powf(x[lane], y[lane]); }); }
