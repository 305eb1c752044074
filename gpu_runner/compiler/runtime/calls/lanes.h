// Work across the lanes of a vector, which hand-written code would otherwise do with one processor's intrinsics.

// Reduces the lanes by `Sum`, `Max` or `Min`.
template <class Op, class V> INLINE auto across(V v) {
    Running<Op, std::decay_t<decltype(v[0])>, 1> lanes(0);
    lanes.part[0] = v;
    return lanes.result();
}

// One bit for each lane of a mask, with lane 0 lowest.
INLINE unsigned lane_bits(vi mask) {
#if defined(__AVX512F__)
    return _mm512_movepi32_mask((__m512i)mask);
#elif defined(__AVX2__)
    return _mm256_movemask_ps((__m256)mask);
#else
    return across<Sum>(mask & (splat(1) << iota()));
#endif
}

// v[places[lane] % W] in each lane.
template <class V> INLINE V permute(V v, vi places) {
#if defined(__clang__)
    return each<V>([&](int lane) { return v[places[lane] & (W - 1)]; });
#else
    return __builtin_shuffle(v, places);
#endif
}
