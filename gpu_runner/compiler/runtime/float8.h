// The 8-bit float formats. It follows simd.h, and its blocks are chosen in the same way.

// A format with this many bits of mantissa. `Largest` is the magnitude that an overflow gives, and `Nan` that of a NaN.
template <int Mantissa, int Largest, int Nan> struct Float8 {
    using Raw = uint8_t;
    static constexpr int SHIFT = 23 - Mantissa, REBIAS = 128 - (64 >> Mantissa);
    static INLINE vf subnormal_base() { return (vf)splat((REBIAS + SHIFT + 1) << 23); }  // Its last place is the format's.
    static INLINE vf decode(vi raw) {
        const vi size = raw & 127;
        const vf subnormal = (vf)((vi)subnormal_base() + size) - subnormal_base();
        vi wide = size < 1 << Mantissa ? (vi)subnormal : (size << SHIFT) + (REBIAS << 23);
        if constexpr (Mantissa == 2) wide = size == Largest ? splat(0x7f800000) : wide;
        return (vf)((size > Largest ? splat(0x7fc00000) : wide) | (raw & 128) << 24);
    }
    static INLINE vi encode(vf v) {  // Ties go to even.
        const vi size = (vi)v & 0x7fffffff;
        const vi normal = (size - (REBIAS << 23) + (1 << (SHIFT - 1)) - 1 + (size >> SHIFT & 1)) >> SHIFT;
        const vi subnormal = (vi)((vf)size + subnormal_base()) - (vi)subnormal_base();
        const vi raw = size < (REBIAS + 1) << 23 ? subnormal : normal < Largest ? normal : splat(Largest);
        return (v == v ? raw : splat(Nan)) | ((vi)v >> 24 & 128);
    }
    static INLINE vf widen(vec<Raw> raw) { return decode(convert<vi>(convert<vec<int16_t>>(raw))); }
    static INLINE vec<Raw> narrow(vf v) { return convert<vec<Raw>>(convert<vec<int16_t>>(encode(v))); }
    static INLINE vf round(vf v) { return decode(encode(v)); }
};
enum class e4m3 : uint8_t {};
enum class e5m2 : uint8_t {};
template <> struct Format<e4m3> : Float8<3, 0x7e, 0x7f> {};
template <> struct Format<e5m2> : Float8<2, 0x7c, 0x7f> {};
