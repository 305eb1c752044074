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

// The same in pairs of terms, which takes one more instruction and half as many steps that wait for one another.
template <class... Higher> INLINE vf paired(vf x, float lowest, float next, Higher... higher) {
    const vf pair = vfma(x, splat(next), splat(lowest));
    if constexpr (sizeof...(higher) == 0) return pair;
    else return vfma(paired(x, higher...), x * x, pair);
}

template <class V> INLINE V vabs(V v) {
    if constexpr (std::is_same_v<V, vf>) return (vf)((vi)v & 0x7fffffff);
    else return v < 0 ? -v : v;
}

INLINE vf vcopysign(vf size, vf sign) { return (vf)((vi)vabs(size) | ((vi)sign & INT32_MIN)); }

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

// Rounds to a whole number. x86 numbers the modes: to the nearest, down, up, and towards zero.
template <int Mode> INLINE vf whole(vf v) {
#if defined(__AVX512F__)
    return _mm512_roundscale_ps(v, Mode | _MM_FROUND_NO_EXC);
#elif defined(__AVX2__)
    return _mm256_round_ps(v, Mode | _MM_FROUND_NO_EXC);
#else
    const vf nearest = vabs(v) < 0x1p23f ? vcopysign(vabs(v) + 0x1p23f - 0x1p23f, v) : v;
    if constexpr (Mode == 0) return nearest;
    else if constexpr (Mode == 1) return nearest > v ? nearest - 1.0f : nearest;
    else if constexpr (Mode == 2) return vcopysign(nearest < v ? nearest + 1.0f : nearest, v);
    else return vcopysign(whole<1>(vabs(v)), v);
#endif
}

INLINE vf vrint(vf v) { return whole<0>(v); }

INLINE vf vfloor(vf v) { return whole<1>(v); }

INLINE vf vceil(vf v) { return whole<2>(v); }

INLINE vf vtrunc(vf v) { return whole<3>(v); }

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

// m / (m + 2) with m = exp(2 |x|) - 1, which cancels at neither end. The polynomial is exp_slope, at twice r.
INLINE vf vtanh(vf x) {
    const vf a = at_most(vabs(x), splat(10.0f)), shifted = vfma(a, splat(2.88539008f), splat(0x1.8p23f + 127));
    const vf r = vfma(shifted - (0x1.8p23f + 127), splat(-0.346573590f), a), power = (vf)((vec<uint32_t>)shifted << 23);
    const vf m = vfma(power * r, paired(r, 2.0f, 1.99999993f, 1.33332348f, 0.666675206f, 0.267729221f, 0.0888481152f), power - 1.0f);
    return vcopysign(m / (m + 2.0f), x);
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
// The tail's relative error is 3.4e-6 up to |x| = 2.5, and 1e-5 up to 6.
INLINE vf vndtr(vf x) {
    const vf a = at_most(vabs(x), splat(6.5f));
    const vf e = paired(a, -1.0f, -1.15120147f, -0.458599203f, -0.0538102142f, 0.00842763098f, -0.000908727921f,
                        5.87108838e-05f, -1.68677943e-06f);
    const vf shifted = e + (0x1.8p23f + 127);
    const vf tail = exp2_near(e - (shifted - (0x1.8p23f + 127)), 1.0f) * (vf)((vi)((vec<uint32_t>)shifted << 23) & (a < 6.5f));
    return (vi)x < 0 ? tail : 1.0f - tail;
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
