// Trigonometric and special functions, and powers. It follows maths.h, and its blocks are chosen in the same way.

// A vector's lanes as doubles, in two registers. Compilers make poor code of a vector that is twice a register's size.
struct Doubles {
    using Half = double __attribute__((vector_size(W * 4)));
    using Bits = uint64_t __attribute__((vector_size(W * 4)));
    Half half[2];
#if defined(__AVX512F__)
    INLINE Doubles(vf v) : half{_mm512_cvtps_pd(_mm512_castps512_ps256(v)), _mm512_cvtps_pd(_mm512_extractf32x8_ps(v, 1))} {}
    INLINE vf narrow() const { return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(half[0])), _mm512_cvtpd_ps(half[1]), 1); }
    static INLINE Half fma(Half a, Half b, Half c) { return _mm512_fmadd_pd(a, b, c); }
#elif defined(__AVX2__)
    INLINE Doubles(vf v) : half{_mm256_cvtps_pd(_mm256_castps256_ps128(v)), _mm256_cvtps_pd(_mm256_extractf128_ps(v, 1))} {}
    INLINE vf narrow() const { return _mm256_set_m128(_mm256_cvtpd_ps(half[1]), _mm256_cvtpd_ps(half[0])); }
    static INLINE Half fma(Half a, Half b, Half c) { return _mm256_fmadd_pd(a, b, c); }
#else
    INLINE Doubles(vf v) : half{Half{v[0], v[1]}, Half{v[2], v[3]}} {}
    INLINE vf narrow() const { return vf{float(half[0][0]), float(half[0][1]), float(half[1][0]), float(half[1][1])}; }
    static INLINE Half fma(Half a, Half b, Half c) { return a * b + c; }
#endif
};

// `quick`, but in the rare lanes that it does not cover, which get exact(lane). No lane's value depends on another's.
template <class F> INLINE vf except_in(vi rare, vf quick, F exact) {
    if (__builtin_expect(all(~rare), true)) return quick;
    return each<vf>([&](int lane) { return rare[lane] ? exact(lane) : quick[lane]; });
}

// The largest whole n for which x - n y is taken with vfma: `most` where that rounds once, and none elsewhere.
INLINE float exact_multiples(float most) {
#if defined(__AVX2__) || defined(__aarch64__)
    return most;
#else
    return 0.0f;
#endif
}

// Any finite a as whole quarter turns, modulo 4, and the rest in radians. 2 / pi comes in pieces so short that their
// products with a float are exact in doubles, so each product's whole turns can be dropped before anything rounds.
struct Reduced {
    vi quarters;
    vf rest;
    static __attribute__((noinline)) Reduced of(vf a) {
        constexpr double PIECES[] = {0x145f306dp-29, 0x19391054p-58, 0x14fe13abp-87, 0x1d1f534dp-116,
                                     0x1b81b6c5p-145, 0x5664f10p-174, 0x1c820ff2p-203};
        const Doubles wide(a);
        const Doubles::Half most = Doubles::Half{} + 0x1p54;  // From here on, every double is a whole number of turns.
        Doubles count(vf{}), rest(vf{});
#pragma GCC unroll 14
        for (int step = 0; step < 14; ++step) {  // The halves take turns, since each step waits for its half's last.
            const int k = step % 2;
            const auto term = at_most(wide.half[k] * PIECES[step / 2], most);
            const auto sum = rest.half[k] + (term - (term + most - most)), nearest = sum + 0x1.8p52 - 0x1.8p52;
            count.half[k] += nearest;
            rest.half[k] = sum - nearest;
        }
        for (auto& half : rest.half) half *= 1.5707963267948966;
        return {convert<vi>(count.narrow()), rest.narrow() + a * 0.0f};
    }
};

// |x| as whole quarter turns and a rest within 0.8, and the sine and cosine of that rest, from minimax fits with relative
// errors under 5e-9. Three floats hold enough of pi / 2 for 2^18 quarters. No lane's value depends on another's.
struct Angle {
    vi quarters;
    vf sine, cosine;
    INLINE Angle(vf x) {
        const vf shifted = vfma(vabs(x), splat(0.636619772f), splat(0x1.8p23f)), n = shifted - 0x1.8p23f;
        vf r = vfma(n, splat(1.7151245e-15f), vfma(n, splat(4.371139e-08f), vfma(n, splat(-1.5707964f), vabs(x))));
        quarters = (vi)shifted;
        if (const vi is_huge = n > exact_multiples(0x1p18f); __builtin_expect(!all(~is_huge), false)) {
            const Reduced exact = Reduced::of(vabs(x));
            quarters = is_huge ? exact.quarters : quarters;
            r = is_huge ? exact.rest : r;
        }
        const vf z = r * r;
        sine = vfma(r * z, polynomial(z, -0.16666654f, 0.008332095f, -0.0001950554f), r);
        cosine = polynomial(z, 1.0f, -0.5f, 0.04166664f, -0.001388713f, 2.4412086e-05f);
    }
};

INLINE vf vsin(vf x) {
    const Angle a(x);
    return (vf)((vi)(a.quarters << 31 < 0 ? a.cosine : a.sine) ^ (((a.quarters << 30) ^ (vi)x) & INT32_MIN));
}

INLINE vf vcos(vf x) {
    const Angle a(x);
    return (vf)((vi)(a.quarters << 31 < 0 ? a.sine : a.cosine) ^ (((a.quarters + 1) << 30) & INT32_MIN));
}

INLINE vf vtan(vf x) {
    const Angle a(x);
    const vi is_even = (a.quarters & 1) == 0;
    return (vf)((vi)((is_even ? a.sine : -a.cosine) / (is_even ? a.cosine : a.sine)) ^ ((vi)x & INT32_MIN));
}

// atan(t) for t in [0, 1]: a minimax fit with relative error 1.7e-8.
INLINE vf atan_near(vf t) {
    const vf z = t * t;
    return vfma(t * z, polynomial(z, -0.33333153f, 0.19993767f, -0.14211002f, 0.106657706f, -0.07551671f, 0.043204986f,
                                  -0.016363451f, 0.002919518f), t);
}

INLINE vf vatan(vf x) {
    const vf a = vabs(x), near = atan_near(a > 1.0f ? 1.0f / a : a);
    return vcopysign(a > 1.0f ? 1.57079633f - near : near, x);
}

// Two zeros lie on the x axis, and two infinities on a diagonal.
INLINE vf vatan2(vf y, vf x) {
    const vf up = vabs(y), along = vabs(x), slope = (up > along ? along : up) / (up > along ? up : along);
    const vf near = atan_near(up == along ? (up == 0.0f ? up : splat(1.0f)) : slope);
    const vf turn = ((vi)x < 0) ^ (up > along) ? -near : near;
    return vcopysign(turn + (up > along ? splat(1.57079633f) : (vi)x < 0 ? splat(3.14159265f) : vf{}), y);
}

// asin(a) for a up to 1/2, from a minimax fit with relative error 4.9e-9. For a larger a, it gives acos(a) / 2.
INLINE vf asin_folded(vf a) {
    const vf z = a > 0.5f ? 0.5f - 0.5f * a : a * a, s = a > 0.5f ? vsqrt(z) : a;
    return vfma(s * z, polynomial(z, 0.16666752f, 0.074953094f, 0.04546915f, 0.024184778f, 0.042158306f), s);
}

INLINE vf vasin(vf x) {
    const vf y = asin_folded(vabs(x));
    return vcopysign(vabs(x) > 0.5f ? 1.57079633f - 2.0f * y : y, x);
}

INLINE vf vacos(vf x) {
    const vf y = asin_folded(vabs(x));
    return x > 0.5f ? 2.0f * y : x < -0.5f ? 3.14159265f - 2.0f * y : 1.57079633f - vcopysign(y, x);
}

// (exp(a) + sign exp(-a)) / 2, for a >= 0. A large one is a square, since exp(a) overflows before its half does.
INLINE vf exp_pair(vf a, float sign) {
    const vf e = vexp(a > 80.0f ? 0.5f * a : a);
    return a > 80.0f ? 0.5f * e * e : 0.5f * e + 0.5f * sign / e;
}

// Below 1 the difference would cancel, so a minimax fit with relative error 2.4e-8 stands for it.
INLINE vf vsinh(vf x) {
    const vf a = vabs(x), z = a * a, small = vfma(a * z, polynomial(z, 0.16666716f, 0.008330273f, 0.00020372935f), a);
    return vcopysign(a < 1.0f ? small : exp_pair(a, -1.0f), x);
}

INLINE vf vcosh(vf x) { return exp_pair(vabs(x), 1.0f); }

// These two are log(a + sqrt(a^2 +- 1)) with the 1 taken out, and log(2 a) before the square can overflow.
INLINE vf vasinh(vf x) {
    const vf a = vabs(x), y = vlog1p(a > 0x1p26f ? a : vfma(a, a / (1.0f + vsqrt(vfma(a, a, splat(1.0f)))), a));
    return vcopysign(a > 0x1p26f ? y + 0.693147181f : y, x);
}

INLINE vf vacosh(vf x) {
    const vf t = x - 1.0f, y = vlog1p(x > 0x1p26f ? x : t + vsqrt(vfma(t, t, t + t)));
    return x > 0x1p26f ? y + 0.693147181f : x >= 1.0f ? y : splat(__builtin_nanf(""));
}

INLINE vf vatanh(vf x) {
    const vf a = vabs(x);
    return vcopysign(0.5f * vlog1p((a + a) / (1.0f - a)), x);
}

// A power of two keeps the squares in range. An infinite side wins over NaN.
INLINE vf vhypot(vf x, vf y) {
    const vf longer = at_least(vabs(x), vabs(y));
    const vf scale = longer > 0x1p60f ? splat(0x1p-70f) : longer < 0x1p-50f ? splat(0x1p100f) : splat(1.0f);
    const vf a = x * scale, b = y * scale, inverse = (vf)(0x7f000000 - (vi)scale);
    return ((vabs(x) == inf) | (vabs(y) == inf)) ? splat(inf) : vsqrt(vfma(a, a, b * b)) * inverse;
}

// From 1/2 to 8, lgamma(x) / ((x - 1) (x - 2)) is a rational minimax fit with relative error 9.6e-9, so both roots are
// exact. Below that it is lgamma(x + 1) - log(x), and above it Stirling's series. A negative x is libm's.
INLINE vf vlgamma(vf x) {
    const vi is_small = x < 0.5f;
    const vf t = is_small ? x + 0.5f : x - 0.5f, logarithm = vlog(x), r = 1.0f / x;
    const vf p = polynomial(t, 0.76315325f, 2.1435168f, 1.7475058f, 0.4397669f, 0.025939826f, 8.138889e-05f);
    const vf q = polynomial(t, 1.0f, 3.5726166f, 4.078231f, 1.7042582f, 0.23501599f, 0.007388319f);
    const vf middle = vfma((x - 1.0f) * (is_small ? x : x - 2.0f), p / q, is_small ? -logarithm : vf{});
    const vf large = vfma(t, logarithm - 1.0f, vfma(r, polynomial(r * r, 1.0f / 12, -1.0f / 360), splat(0.418938533f)));
    return except_in(x < 0.0f, x < 8.0f ? middle : large, [&](int lane) { return __builtin_lgammaf(x[lane]); });
}

template <class V, class... Higher> INLINE auto wide_polynomial(V x, double lowest, double next, Higher... higher) {
    const V pair = Doubles::fma(x, V{} + next, V{} + lowest);
    if constexpr (sizeof...(higher) == 0) return pair;
    else return Doubles::fma(wide_polynomial(x, higher...), x * x, pair);
}

// 2^(y log2 |x|) in doubles, with minimax fits whose relative errors are 2.7e-14 and 4.7e-11. So a power that a float
// can hold, such as 10^3, is exact.
INLINE vf vpow(vf x, vf y) {
    const vf a = vabs(x);
    const vi tiny = a < 0x1p-126f, raw = (vi)(tiny ? a * 0x1p24f : a), n = (raw - 0x3f3504f3) >> 23;
    const vf octaves = a == 0.0f ? splat(-inf) : a < inf ? convert<vf>(n - (tiny & 24)) : a;
    const Doubles fraction((vf)(raw - n * (1 << 23))), wide_octaves(octaves);
    Doubles t(y), powers(vf{});
#pragma GCC unroll 2
    for (int k = 0; k < 2; ++k) {
        const auto s = (fraction.half[k] - 1.0) / (fraction.half[k] + 1.0);
        const auto slope = wide_polynomial(s * s, 2.88539008177785, 0.961796694113696, 0.577077942253164, 0.412209263398622,
                                           0.319905252630988, 0.282906546426425);
        t.half[k] *= Doubles::fma(s, slope, wide_octaves.half[k]);
    }
#pragma GCC unroll 2
    for (int k = 0; k < 2; ++k) {
        const auto shifted = t.half[k] + (0x1.8p52 + 1023), f = t.half[k] - (shifted - (0x1.8p52 + 1023));
        const auto near = wide_polynomial(f, 1.0, 0.693147180704535, 0.240226510665629, 0.0555041036598841, 0.00961803813185597,
                                          0.00133339350573132, 0.000154667563750801, 1.51961562322241e-05);
        powers.half[k] = near * (Doubles::Half)((Doubles::Bits)shifted << 52);
    }
    const vf rough = t.narrow(), power = powers.narrow();
    const vf size = rough > 200.0f ? splat(inf) : rough < -200.0f ? vf{} : power;
    const vi is_whole = vrint(y) == y, is_odd = is_whole & (vrint(0.5f * y) != 0.5f * y);
    const vf result = (x < 0.0f) & (x > -inf) & ~is_whole ? splat(__builtin_nanf("")) : vcopysign(size, (vf)((vi)x & is_odd));
    return (y == 0.0f) | (x == 1.0f) | ((a == 1.0f) & (vabs(y) == inf)) ? splat(1.0f) : result;
}

// The exact rest of a / b, for a quotient up to 2^23. That may have been rounded up, which leaves the rest below 0.
INLINE vf short_rest(vf a, vf b) {
    const vf rest = vfma(-vtrunc(a / b), b, a);
    return rest < 0.0f ? rest + b : rest;
}

// A longer quotient is taken 21 bits at a time, against b times a power of two. A subnormal or infinite b is libm's.
struct LongRest {
    static __attribute__((noinline)) vf of(vf given, vf b) {
        const vi is_usual = (b >= 0x1p-126f) & (b < inf) & (given < inf) & splat(exact_multiples(1.0f) > 0);
        vf a = is_usual ? given : vf{};
        for (vi spare = splat(1); !all(spare == 0);) {
            spare = at_least(((vi)a >> 23) - ((vi)b >> 23) - 21, vi{}) & is_usual;
            a = short_rest(a, (vf)((vi)b + (spare << 23)));
        }
        return except_in(~is_usual, a, [&](int lane) { return __builtin_fmodf(given[lane], b[lane]); });
    }
};

INLINE vf vfmod(vf x, vf y) {
    const vf a = vabs(x), b = vabs(y);
    const vi is_long = (vtrunc(a / b) > exact_multiples(0x1p23f)) | (b == inf);
    return vcopysign(__builtin_expect(all(~is_long), true) ? short_rest(a, b) : LongRest::of(a, b), x);
}
