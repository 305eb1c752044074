// PTX's numbers, held as bit patterns in 64-bit words.

#include <math.h>
#include <stdint.h>
#include <string.h>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i8 = int8_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;
using i128 = __int128;

template <class To, class From> static inline To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

static inline double f64(u64 word) { return same_bits<double>(word); }
static inline double f32(u64 word) { return same_bits<float>(u32(word)); }
static inline double bf16(u64 word) { return f32(word << 16); }

static double f16(u64 word) {
    const int exponent = word >> 10 & 31, mantissa = word & 1023;
    const double size = exponent == 31 ? (mantissa ? NAN : INFINITY)
                        : exponent     ? ldexp(1024 + mantissa, exponent - 25)
                                       : ldexp(mantissa, -24);
    return word & 0x8000 ? -size : size;
}

// To a format with so many bits of mantissa, whose smallest normal number is 2^least.
static double rounded(double x, int mantissa, int least, double (*whole)(double)) {
    if (!isfinite(x) || x == 0) return x;
    const int exponent = ilogb(x), unit = (exponent > least ? exponent : least) - mantissa;
    return ldexp(whole(ldexp(x, -unit)), unit);
}

static inline u64 as_f64(double x) { return same_bits<u64>(x); }
static inline u64 as_f32(double x) { return same_bits<u32>(float(x)); }
static u64 as_bf16(double x) { return x != x ? 0x7FFF : as_f32(rounded(x, 7, -126, nearbyint)) >> 16; }

static u64 as_f16(double x) {
    if (x != x) return 0x7FFF;
    const double size = rounded(fabs(x), 10, -14, nearbyint);
    const u64 rest = size > 65504 ? 0x7C00 : size < 0x1p-14 ? u64(size * 0x1p24) : (as_f32(size) >> 13) - (112 << 10);
    return (signbit(x) ? 0x8000 : 0) | rest;
}

static inline double flushed(double x) { return fabs(x) < 0x1p-126 ? copysign(0, x) : x; }

static u64 saturated(long double x, int bits, int is_signed) {
    const i128 most = (i128(1) << (bits - is_signed)) - 1, least = is_signed ? -most - 1 : 0;
    return x != x ? 0 : x >= most ? most : x <= least ? least : i128(x);
}

static inline int width(u64 x) { return x ? 64 - __builtin_clzll(x) : 0; }

static u64 reversed(u64 x, int bits) {
    u64 result = 0;
    for (int k = 0; k < bits; ++k) result = result << 1 | (x >> k & 1);
    return result;
}

// A signed field is extended by its own top bit.
template <class T> static u64 extract(T x, int start, int length) {
    if (!length) return 0;
    const T field = i128(x) >> (start < 64 ? start : 64);
    return length < 64 ? T(u64(field) << (64 - length)) >> (64 - length) : field;
}

static u64 insert(u64 field, u64 into, int start, int length) {
    if (start > 63) return into;
    const u64 mask = (length < 64 ? (u64(1) << length) - 1 : ~u64(0)) << start;
    return (into & ~mask) | (field << start & mask);
}

static u64 permute(u64 low, u64 high, u64 selector) {
    u64 result = 0;
    for (int k = 0; k < 4; ++k, selector >>= 4) {
        const u8 byte = (high << 32 | low) >> 8 * (selector & 7);
        result |= u64(selector & 8 ? u8(i8(byte) >> 7) : byte) << 8 * k;
    }
    return result;
}

static u64 by_table(u64 a, u64 b, u64 c, u64 table) {
    u64 result = 0;
    for (int k = 0; k < 8; ++k)
        if (table >> k & 1) result |= (k & 4 ? a : ~a) & (k & 2 ? b : ~b) & (k & 1 ? c : ~c);
    return result;
}
