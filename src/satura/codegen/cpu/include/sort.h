// Sorting and selection of one line of integers: the ORDERINGS of ir/functions.py. Include it after vector.h.
//
// It is a merge sort, so no input is slower than n log n. Registers are sorted and merged by bitonic networks, which
// have no branches. Each inclusion defines the functions for the type that KEY names, i32 or i64.

#ifndef SORT_NETWORKS
#define SORT_NETWORKS

// The networks see every key as `words` lanes of 32 bits, so that one text serves both types.

// Word i of the result is word i ^ pattern. These are the patterns that the networks use.
#define CROSSED(pattern) case pattern: return SHUFFLE(v, v, OPPOSITE, pattern);
INLINE vi32 crossed(vi32 v, int pattern) {
    switch (pattern) { CROSSED(1) CROSSED(2) CROSSED(3) CROSSED(4) CROSSED(6) CROSSED(7) CROSSED(8) CROSSED(14) }
    return SHUFFLE(v, v, OPPOSITE, 15);
}

INLINE vi32 wide_less(vi32 a, vi32 b) { return (vi32)((half_i64)a < (half_i64)b); }

// Leaves the smaller key of each pair in `low`, and the larger in `high`.
INLINE void order_registers(vi32 *low, vi32 *high, int words) {
    const vi32 a = *low, b = *high;
#if HAS_BUILTIN(__builtin_elementwise_min)
    *low = __builtin_elementwise_min(a, b), *high = __builtin_elementwise_max(a, b);
#elif ON_AVX512
    *low = __builtin_ia32_pminsd512_mask(a, b, a, -1), *high = __builtin_ia32_pmaxsd512_mask(a, b, a, -1);
#elif ON_AVX2
    *low = __builtin_ia32_pminsd256(a, b), *high = __builtin_ia32_pmaxsd256(a, b);
#else
    *low = min_i32(a, b), *high = max_i32(a, b);
#endif
    if (words == 2) {
        const vi32 change = (a ^ b) & wide_less(b, a);
        *low = a ^ change, *high = b ^ change;
    }
}

// Orders the keys whose words differ by `pattern`. Its highest bit is `top`.
#define UPPER_FROM_SECOND(i, top) (i + (i & top ? LANES : 0))
#define BLENDED(top) case top: return SHUFFLE(v, other, UPPER_FROM_SECOND, top);
INLINE vi32 order_lanes(vi32 v, int pattern, int top, int words) {
    vi32 other = crossed(v, pattern);
    if (words == 2) return select_i32(wide_less(other, v) ^ ((lane_i32() & top) != 0), other, v);
    order_registers(&v, &other, 1);
    switch (top) { BLENDED(1) BLENDED(2) BLENDED(4) }
    return SHUFFLE(v, other, UPPER_FROM_SECOND, 8);
}

// Sorts each stretch of `length` words of `count` registers, given that both halves of it are sorted.
INLINE void merge_registers(vi32 *v, int count, int length, int words) {
    const int span = length / LANES;
    UNROLL for (int i = 0; i < count; i++) {
        if (span <= 1) {
            v[i] = order_lanes(v[i], length - words, length / 2, words);
        } else if (i % span < span / 2) {
            vi32 *mirror = &v[i ^ (span - 1)];
            *mirror = crossed(*mirror, LANES - words);
            order_registers(&v[i], mirror, words);
        }
    }
    UNROLL for (int bit = 4; bit >= 0; bit--) {
        const int distance = 1 << bit, apart = distance / LANES;
        if (distance > length / 4 || distance < words) continue;
        UNROLL for (int i = 0; i < count; i++) {
            if (!apart) v[i] = order_lanes(v[i], distance, distance, words);
            else if (!(i & apart)) order_registers(&v[i], &v[i + apart], words);
        }
    }
}

INLINE void sort_registers(vi32 *v, int count, int words) {
    UNROLL for (int bit = 1; bit <= 6; bit++)
        if (1 << bit > words && 1 << bit <= count * LANES) merge_registers(v, count, 1 << bit, words);
}

#define PASTED(a, b) a##b
#define JOIN(a, b) PASTED(a, b)
#define FOR_KEY(name) JOIN(name##_, KEY)
#define OUT_OF_LINE static __attribute__((noinline, unused))
#define HALF (LANES == 16 ? 2 : 4)  // registers that a merge takes from a run at a time
#define FEW_KEYS 10  // These are inserted one by one sooner than registers are padded for them.
#define FEW_RUNS 4  // A line that has no more than these is merged as it is.
#define LEAST_SAMPLED 256  // A shorter line is sorted sooner than it is narrowed down.

#endif

#define Key JOIN(KEY, _t)
#define WORDS ((int)sizeof(Key) / 4)
#define KEYS(registers) ((registers) * LANES / WORDS)
#define LARGEST ((Key)(UINT64_MAX >> (65 - 32 * WORDS)))

OUT_OF_LINE void FOR_KEY(pad)(Key *padded, int64_t room, const Key *from, int64_t n) {
    const VECTOR(Key, KEYS(1)) zeros = {0};
    for (int64_t i = 0; i < room; i += KEYS(1)) store_i32((i32_t *)(padded + i), (vi32)(zeros + LARGEST));
    if (n > 0) __builtin_memcpy(padded, from, n * sizeof(Key));
}

// Of `count` registers, only the first `n` keys touch memory. The others are the largest key, so they stay last.
INLINE void FOR_KEY(load_keys)(vi32 *v, int count, const Key *from, int64_t n) {
    Key padded[KEYS(2 * HALF)];
    if (__builtin_expect(n < KEYS(count), 0)) FOR_KEY(pad)(padded, KEYS(count), from, n), from = padded;
    UNROLL for (int i = 0; i < count; i++) v[i] = load_i32((const i32_t *)from + i * LANES);
}

INLINE void FOR_KEY(store_keys)(Key *to, int64_t n, const vi32 *v, int count) {
    Key padded[KEYS(2 * HALF)];
    Key *const whole = n < KEYS(count) ? padded : to;
    UNROLL for (int i = 0; i < count; i++) store_i32((i32_t *)whole + i * LANES, v[i]);
    if (__builtin_expect(whole == padded, 0)) __builtin_memcpy(to, padded, n * sizeof(Key));
}

// Merges the runs from[0..middle) and from[middle..n), neither of which is empty.
OUT_OF_LINE void FOR_KEY(merge)(const Key *from, int64_t middle, int64_t n, Key *to) {
    vi32 v[2 * HALF];  // The upper half holds the largest keys so far, which wait for the next step.
    FOR_KEY(load_keys)(v + HALF, HALF, from, middle);
    for (int64_t a = KEYS(HALF), b = middle, done = 0; done < n; done += KEYS(HALF)) {
        const int64_t next_a = a < middle ? a : middle - 1, next_b = b < n ? b : n - 1;
        const int64_t first = (a < middle) & ((b >= n) | (from[next_a] <= from[next_b])), mask = -first;
        const int64_t left = ((middle - a) & mask) | ((n - b) & ~mask);
        FOR_KEY(load_keys)(v, HALF, from + ((next_a & mask) | (next_b & ~mask)), left);
        a += KEYS(HALF) & mask, b += KEYS(HALF) & ~mask;
        merge_registers(v, 2 * HALF, 2 * HALF * LANES, WORDS);
        FOR_KEY(store_keys)(to + done, n - done, v, HALF);
    }
}

// Sorts `keys`, and leaves them in `other` if `moves`. Halves are finished one by one, while a cache holds them.
OUT_OF_LINE void FOR_KEY(sort_halves)(Key *keys, Key *other, int64_t n, int moves) {
    Key *const to = moves ? other : keys;
    if (n <= KEYS(2 * HALF)) {
        vi32 v[2 * HALF];
        FOR_KEY(load_keys)(v, 2 * HALF, keys, n);
        sort_registers(v, 2 * HALF, WORDS);
        FOR_KEY(store_keys)(to, n, v, 2 * HALF);
        return;
    }
    const int64_t middle = ((n - 1) / KEYS(4 * HALF) + 1) * KEYS(2 * HALF);
    FOR_KEY(sort_halves)(keys, other, middle, !moves);
    FOR_KEY(sort_halves)(keys + middle, other + middle, n - middle, !moves);
    FOR_KEY(merge)(moves ? keys : other, middle, n, to);
}

// How many of the first keys never fall, or never rise.
INLINE int64_t FOR_KEY(run_length)(const Key *keys, int64_t n, int falling) {
    int64_t i = 1;
    for (; i + KEYS(1) <= n; i += KEYS(1)) {
        const vi32 a = load_i32((const i32_t *)(keys + i - falling)), b = load_i32((const i32_t *)(keys + i - !falling));
        if (any_bool(WORDS == 1 ? a < b : wide_less(a, b))) break;
    }
    while (i < n && keys[i - falling] >= keys[i - !falling]) i++;
    return i;
}

INLINE void FOR_KEY(reverse)(Key *low, Key *high) {
    for (; high - low >= KEYS(2); low += KEYS(1), high -= KEYS(1)) {
        i32_t *const a = (i32_t *)low, *const b = (i32_t *)high - LANES;
        const vi32 held = load_i32(a);
        store_i32(a, crossed(load_i32(b), LANES - WORDS));
        store_i32(b, crossed(held, LANES - WORDS));
    }
    for (; low < --high; low++) {
        const Key held = *low;
        *low = *high, *high = held;
    }
}

// Sorts a line that is made of a few rising or falling runs, as a bitonic one is, and says whether it was.
INLINE int FOR_KEY(merge_runs)(Key *keys, Key *sorted, int64_t n) {
    int64_t ends[FEW_RUNS];
    int count = 0;
    for (int64_t at = 0; at < n; at = ends[count++]) {
        if (count == FEW_RUNS) return 0;
        const int64_t up = FOR_KEY(run_length)(keys + at, n - at, 0), down = FOR_KEY(run_length)(keys + at, n - at, 1);
        if (down > up) FOR_KEY(reverse)(keys + at, keys + at + down);
        ends[count] = at + (down > up ? down : up);
    }
    Key *from = keys, *to = sorted;
    for (int run = 1; run < count; run++) {
        FOR_KEY(merge)(from, ends[run - 1], ends[run], to);
        if (run + 1 < count) __builtin_memcpy(to + ends[run], from + ends[run], (n - ends[run]) * sizeof(Key));
        Key *const spent = from;
        from = to, to = spent;
    }
    if (from != sorted) __builtin_memcpy(sorted, from, n * sizeof(Key));
    return 1;
}

// `keys` is overwritten.
static inline void FOR_KEY(sort)(Key *keys, Key *sorted, int64_t n) {
    if (n <= FEW_KEYS && n != KEYS(2)) {
        UNROLL for (int64_t i = 0; i < n; i++) {
            Key carried = keys[i];
            UNROLL for (int64_t j = 0; j < i; j++) {
                const Key held = sorted[j];
                sorted[j] = held < carried ? held : carried, carried = held < carried ? carried : held;
            }
            sorted[i] = carried;
        }
    } else if (n <= KEYS(2)) {
        vi32 v[2];
        FOR_KEY(load_keys)(v, 2, keys, n);
        sort_registers(v, 2, WORDS);
        FOR_KEY(store_keys)(sorted, n, v, 2);
    } else if (n <= KEYS(4 * HALF) || !FOR_KEY(merge_runs)(keys, sorted, n)) {
        FOR_KEY(sort_halves)(keys, sorted, n, 1);
    }
}

// The key of a rank. As in Floyd and Rivest's selection, a sorted sample gives two bounds that it probably lies between,
// and one pass keeps the few keys that do. If that fails to halve them, all are sorted.
static inline Key FOR_KEY(key_of_rank)(Key *keys, Key *other, int64_t n, int64_t rank) {
    while (n >= LEAST_SAMPLED) {
        int64_t margin = 8;  // twice the deviation of the rank within the sample, or more
        while (margin * margin * margin * 8 <= n) margin *= 2;
        const int64_t size = margin * margin, stride = n / size, at = rank / (n / (double)size);
        // Each sample has a place of its own within its stride, so that periodic keys are sampled fairly.
        for (int64_t i = 0; i < size; i++) other[i] = keys[i * n / size + (((uint32_t)i * 0x9E3779B9u) * stride >> 32)];
        FOR_KEY(sort_halves)(other, other + size, size, 0);
        const Key low = at >= margin ? other[at - margin] : ~LARGEST;
        const Key high = at + margin < size ? other[at + margin] : LARGEST;
        int64_t below = 0, kept = 0;
        _Pragma("GCC unroll 4") for (int64_t i = 0; i < n; i++) {
            const Key key = other[kept] = keys[i];
            below += key < low;
            kept += (uint64_t)key - (uint64_t)low <= (uint64_t)high - (uint64_t)low;
        }
        if (rank < below || rank >= below + kept) break;
        if (low == high) return low;
        if (2 * kept > n) break;
        Key *const spent = keys;
        keys = other, other = spent, n = kept, rank -= below;
    }
    FOR_KEY(sort)(keys, other, n);
    return other[rank];
}

// The last of `keys` is the rank. They are overwritten.
static inline void FOR_KEY(select_rank)(Key *keys, Key *chosen, int64_t n) {
    const int64_t rank = keys[n - 1] < 0 ? 0 : keys[n - 1] > n - 2 ? n - 2 : keys[n - 1];
    const Key key = FOR_KEY(key_of_rank)(keys, chosen, n - 1, rank);
    int64_t i = 0;
    for (; i + LANES <= n; i += LANES) FOR_KEY(store)(chosen + i, FOR_KEY(splat)(key));
    for (; i < n; i++) chosen[i] = key;
}

#undef Key
#undef WORDS
#undef KEYS
#undef LARGEST
#undef KEY
