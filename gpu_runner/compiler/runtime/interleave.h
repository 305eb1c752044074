// Stores whose neighbouring elements come from different vectors.

template <int First, class V, int... L> INLINE V alternating(V a, V b, std::integer_sequence<int, L...>) {
    return shuffled<(First + L / 2 + L % 2 * W)...>(a, b);
}

// to[lane * K + k] = phases[k][lane], for no more than `room` elements.
template <class T, class V, int K> INLINE void interleave(T* to, const V (&phases)[K], int lanes, int64_t room = INT64_MAX) {
    const int count = at_most<int64_t>(lanes * K, room);
    if constexpr (K == 2) {
        constexpr auto all = std::make_integer_sequence<int, W>{};
        store(to, alternating<0>(phases[0], phases[1], all), at_most(count, W));
        if (count > W) store(to + W, alternating<W / 2>(phases[0], phases[1], all), count - W);
    } else {
        for (int k = 0; k < K; ++k) store(to + k, phases[k], (count - k + K - 1) / K, K);
    }
}
