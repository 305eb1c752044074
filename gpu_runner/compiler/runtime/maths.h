// Functions of vectors. It follows simd.h, and its blocks are chosen in the same way.

// -ffp-contract is off, so that a value computed in two loops is the same in both; polynomials fuse by hand.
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

INLINE vf vtrunc(vf v) { return vabs(v) < 0x1p23f ? (vf)((vi)convert<vf>(convert<vi>(v)) | ((vi)v & INT32_MIN)) : v; }

INLINE vf vrint(vf v) { return vabs(v) < 0x1p23f ? (vf)((vi)(vabs(v) + 0x1p23f - 0x1p23f) | ((vi)v & INT32_MIN)) : v; }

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

// 2^f for |f| <= 1/2, times `scale`: a minimax fit with relative error 9.2e-8 that is exact at 0.
INLINE vf exp2_near(vf f, float scale) {
    return polynomial(f, scale, scale * 0.693146978f, scale * 0.240222421f, scale * 0.0555073374f, scale * 0.00967151263f, scale * 0.00132647272f);
}

// As vexp, and exact for whole numbers.
INLINE vf vexp2(vf x) {
    const vi vanishes = x < -151.0f;
    x = at_most((vf)((vi)x & ~vanishes), splat(129.0f));
    const vf shifted = x + (0x1.8p23f + 254), f = x - (shifted - (0x1.8p23f + 254));
    const auto biased = (vec<uint32_t>)shifted, half = biased >> 1;
    return exp2_near(f, 1.0f) * (vf)(half << 23) * (vf)((vi)((biased - half) << 23) & ~vanishes);
}

// exp(x) in half the instructions, over the 254 powers of two from 2^-Bias. Rounding log2(e) costs 1.4e-8 |x|.
template <int Bias> INLINE vf exp_window(vf x, float scale) {
    x = at_least(x, splat(Bias * -0.693147181f));
    const vf shifted = vfma(x, splat(1.44269504f), splat(0x1.8p23f + Bias));
    return exp2_near(vfma(x, splat(1.44269504f), (0x1.8p23f + Bias) - shifted), scale) * (vf)((vec<uint32_t>)shifted << 23);
}

// For x below 40.
INLINE vf vexp_small(vf x) { return exp_window<191>(x, 0x1p-64f); }

// For adding to 1, which hides that it underflows early.
INLINE vf vexp_large(vf x) { return exp_window<126>(at_most(x, splat(89.0f)), 2.0f); }

// 2^n (exp(r) - 1) + (2^n - 1), halved until the end so that 2^n stays finite.
INLINE vf vexpm1(vf x) {
    const vf y = at_most(at_least(x, splat(-20.0f)), splat(89.0f));
    const vf shifted = vfma(y, splat(1.44269504f), splat(0x1.8p23f + 126)), n = shifted - (0x1.8p23f + 126);
    const vf r = vfma(n, splat(2.12194440e-4f), vfma(n, splat(-0.693359375f), y)), half = (vf)((vec<uint32_t>)shifted << 23);
    return vabs(x) < 0x1p-30f ? x : 2.0f * vfma(half, r * exp_slope(r), half - 0.5f);
}

// log(1 + f) = 2 atanh(f / (2 + f)), for a small f.
INLINE vf log_near(vf f) {
    const vf s = f / (f + 2.0f);
    return s * polynomial(s * s, 2.0f, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9);
}

// A logarithm of x = 2^n (1 + f), as in_base(n, log(1 + f)).
template <class InBase> INLINE vf log_from(vf x, InBase in_base) {
    const vi tiny = x < 0x1p-126f, raw = (vi)vabs(tiny ? x * 0x1p24f : x), n = (raw - 0x3f3504f3) >> 23;
    const vf y = in_base(convert<vf>(n - (tiny & 24)), log_near((vf)(raw - n * (1 << 23)) - 1.0f));
    return x > 0.0f ? (x < inf ? y : x) : (x == 0.0f ? splat(-inf) : splat(__builtin_nanf("")));
}

// log(2) comes in two parts, the first so short that n times it is exact. Powers of two then round as in eager.
INLINE vf vlog(vf x) {
    return log_from(x, [](vf n, vf rest) { return vfma(n, splat(0.693359375f), vfma(n, splat(-2.12194440e-4f), rest)); });
}

INLINE vf vlog2(vf x) { return log_from(x, [](vf n, vf rest) { return vfma(rest, splat(1.44269504f), n); }); }

// log10(2) comes in two parts likewise, which makes powers of ten exact.
INLINE vf vlog10(vf x) {
    return log_from(x, [](vf n, vf rest) { return vfma(n, splat(0.30078125f), vfma(rest, splat(0.434294482f), n * 2.48745664e-4f)); });
}

// Near 0, x itself stands for the rounded (1 + x) - 1. Further out that rounding costs under two ulps.
INLINE vf vlog1p(vf x) {
    const vf u = x + 1.0f;
    const vi n = ((vi)vabs(u) - 0x3f3504f3) >> 23;
    const vf y = vfma(convert<vf>(n), splat(0.693147181f), log_near(n == 0 ? x : (vf)((vi)vabs(u) - n * (1 << 23)) - 1.0f));
    return u > 0.0f ? (u == 1.0f ? x : u < inf ? y : x) : (u == 0.0f ? splat(-inf) : splat(__builtin_nanf("")));
}

INLINE vf vtanh(vf x) {
    const vf small = x * polynomial(x * x, 1.0f, -0.333333176f, 0.133325861f, -0.05385231f, 0.0210716794f, -0.00627424003f);
    return vabs(x) < 0.55f ? small : 1.0f - 2.0f / (vexp_large(x + x) + 1.0f);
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
    const vf shifted = e + (0x1.8p23f + 127);
    const vf tail = exp2_near(e - (shifted - (0x1.8p23f + 127)), 1.0f) * (vf)((vi)((vec<uint32_t>)shifted << 23) & (a < 6.5f));
    return x < 0.0f ? tail : 1.0f - tail;
}

// erfc(a) exp(a^2) is a rational minimax fit with relative error 6e-9. From 10.1 on, erfc rounds to 0.
INLINE vf verfc(vf x) {
    const vf a = at_most(vabs(x), splat(10.25f)), square = a * a, upper = (vf)((vi)a & ~0xfff);
    const vf lost = (upper * upper - square) + (a - upper) * (a + upper);  // By rounding the square; exp magnifies it.
    const vf p = polynomial(a, 1.0f, 1.2364594f, 0.7294573f, 0.22815305f, 0.032554965f);
    const vf q = polynomial(a, 1.0f, 2.3648388f, 2.3978846f, 1.3213421f, 0.4044177f, 0.057701457f);
    const vf ratio = p / q, tail = vexp(-square) * vfma(ratio, -lost, ratio);
    return x < 0.0f ? 2.0f - tail : tail;
}

// erfinv(x) / x is smooth in w = -log(1 - x^2), and nearly linear in the root of w further out. The two minimax fits
// have relative errors of 3.7e-8 and 6.3e-8.
INLINE vf verfinv(vf x) {
    const vf a = vabs(x), w = -vlog((1.0f - a) * (1.0f + a));
    const vf middle = polynomial(w, 0.8862269f, 0.23201483f, 0.011542722f, -0.0023211874f, -0.00014181214f, 5.3281427e-05f,
                                 8.922912e-07f, -1.3414276e-06f, 1.5101355e-07f, -5.5871556e-09f);
    const vf tail = polynomial(vsqrt(w) - 3.0f, 2.8329768f, 1.0016742f, 0.009440694f, -0.0076226266f, 0.0057314686f,
                               -0.003673893f, 0.0013620264f, 0.00010169187f, -0.00020679997f);
    return x * (w < 5.0f ? middle : w == inf ? w : tail);
}

INLINE vf vcopysign(vf size, vf sign) { return (vf)((vi)vabs(size) | ((vi)sign & INT32_MIN)); }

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

// |x| as whole quarter turns and a rest within 0.8, and the sine and cosine of that rest, from minimax fits with relative
// errors under 5e-9. Three floats hold enough of pi / 2 for 2^18 quarters; an angle beyond that is libm's.
struct Angle {
    vi quarters, is_huge;
    vf sine, cosine;
    INLINE Angle(vf x) {
        const vf shifted = vfma(vabs(x), splat(0.636619772f), splat(0x1.8p23f)), n = shifted - 0x1.8p23f;
        const vf r = vfma(n, splat(1.7151245e-15f), vfma(n, splat(4.371139e-08f), vfma(n, splat(-1.5707964f), vabs(x)))), z = r * r;
        quarters = (vi)shifted;
        is_huge = n > exact_multiples(0x1p18f);
        sine = vfma(r * z, polynomial(z, -0.16666654f, 0.008332095f, -0.0001950554f), r);
        cosine = polynomial(z, 1.0f, -0.5f, 0.04166664f, -0.001388713f, 2.4412086e-05f);
    }
};

INLINE vf vsin(vf x) {
    const Angle a(x);
    const vi sign = ((a.quarters << 30) ^ (vi)x) & INT32_MIN;
    const vf y = (vf)((vi)((a.quarters & 1) == 0 ? a.sine : a.cosine) ^ sign);
    return except_in(a.is_huge, y, [&](int lane) { return __builtin_sinf(x[lane]); });
}

INLINE vf vcos(vf x) {
    const Angle a(x);
    const vi sign = ((a.quarters + 1) << 30) & INT32_MIN;
    const vf y = (vf)((vi)((a.quarters & 1) == 0 ? a.cosine : a.sine) ^ sign);
    return except_in(a.is_huge, y, [&](int lane) { return __builtin_cosf(x[lane]); });
}

INLINE vf vtan(vf x) {
    const Angle a(x);
    const vi is_even = (a.quarters & 1) == 0;
    const vf y = (vf)((vi)((is_even ? a.sine : -a.cosine) / (is_even ? a.cosine : a.sine)) ^ ((vi)x & INT32_MIN));
    return except_in(a.is_huge, y, [&](int lane) { return __builtin_tanf(x[lane]); });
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

template <class... Higher> INLINE auto wide_polynomial(vec<double> x, double lowest, Higher... higher) {
    if constexpr (sizeof...(higher) == 0) return splat(lowest);
    else return wide_polynomial(x, higher...) * x + lowest;
}

// 2^(y log2 |x|) in doubles, with minimax fits whose relative errors are 2.7e-14 and 4.7e-11. So a power that a float
// can hold, such as 10^3, is exact.
INLINE vf vpow(vf x, vf y) {
    using vd = vec<double>;
    const vf a = vabs(x);
    const vi tiny = a < 0x1p-126f, raw = (vi)(tiny ? a * 0x1p24f : a), n = (raw - 0x3f3504f3) >> 23;
    const vf octaves = a == 0.0f ? splat(-inf) : a < inf ? convert<vf>(n - (tiny & 24)) : a;
    const vd m = convert<vd>((vf)(raw - n * (1 << 23))), s = (m - 1.0) / (m + 1.0);
    const vd rest = s * wide_polynomial(s * s, 2.88539008177785, 0.961796694113696, 0.577077942253164, 0.412209263398622,
                                        0.319905252630988, 0.282906546426425);
    const vd t = convert<vd>(y) * (convert<vd>(octaves) + rest), shifted = t + (0x1.8p52 + 1023);
    const vd near = wide_polynomial(t - (shifted - (0x1.8p52 + 1023)), 1.0, 0.693147180704535, 0.240226510665629, 0.0555041036598841,
                                    0.00961803813185597, 0.00133339350573132, 0.000154667563750801, 1.51961562322241e-05);
    const vf rough = convert<vf>(t), power = convert<vf>(near * (vd)((vec<uint64_t>)shifted << 52));
    const vf size = rough > 200.0f ? splat(inf) : rough < -200.0f ? vf{} : power;
    const vi is_whole = vrint(y) == y, is_odd = is_whole & (vrint(0.5f * y) != 0.5f * y);
    const vf result = (x < 0.0f) & (x > -inf) & ~is_whole ? splat(__builtin_nanf("")) : vcopysign(size, (vf)((vi)x & is_odd));
    return (y == 0.0f) | (x == 1.0f) | ((a == 1.0f) & (vabs(y) == inf)) ? splat(1.0f) : result;
}

// The rest is exact. The quotient may have been rounded up to a whole number, which leaves the rest below 0.
INLINE vf vfmod(vf x, vf y) {
    const vf a = vabs(x), b = vabs(y), n = vtrunc(a / b), rest = vfma(-n, b, a);
    const vi rare = (n > exact_multiples(0x1p23f)) | (b == inf);
    return except_in(rare, vcopysign(rest < 0.0f ? rest + b : rest, x), [&](int lane) { return __builtin_fmodf(x[lane], y[lane]); });
}
