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

INLINE vf vsin(vf x) { return each<vf>([&](int lane) { return __builtin_sinf(x[lane]); }); }

INLINE vf vcos(vf x) { return each<vf>([&](int lane) { return __builtin_cosf(x[lane]); }); }

INLINE vf vpow(vf x, vf y) { return each<vf>([&](int lane) { return __builtin_powf(x[lane], y[lane]); }); }

INLINE vf vfmod(vf x, vf y) { return each<vf>([&](int lane) { return __builtin_fmodf(x[lane], y[lane]); }); }
