// Part of vector.h: making, choosing and moving lanes.

#define DEFINE_SPLAT(T) \
    INLINE v##T splat_##T(T##_t x) { return (v##T){EACH_LANE(SAME, x)}; }
DEFINE_SPLAT(u8)
DEFINE_SPLAT(i8)
DEFINE_SPLAT(i16)
DEFINE_SPLAT(i32)
DEFINE_SPLAT(f32)

// The two registers of a vector of 64-bit lanes. All that is computed on such vectors is computed on these.
#ifdef PAIRED
#define HALVES(T)                                    \
    INLINE vh##T low_##T(v##T v) { return v.low; }   \
    INLINE vh##T high_##T(v##T v) { return v.high; } \
    INLINE v##T paired_##T(vh##T low, vh##T high) { return (v##T){low, high}; }
#else
#define HALVES(T)                                                          \
    INLINE vh##T low_##T(v##T v) { return (Wide){.T = v}.halves_##T[0]; }  \
    INLINE vh##T high_##T(v##T v) { return (Wide){.T = v}.halves_##T[1]; } \
    INLINE v##T paired_##T(vh##T low, vh##T high) { return (Wide){.halves_##T = {low, high}}.T; }
#endif
HALVES(i64)
HALVES(f64)

// In place of v[i]. It can be assigned to.
#define LANE_I64(v, i) ((int64_t *)&(v))[i]

#define DEFINE_WIDE_SPLAT(T)                                                        \
    INLINE vh##T splat_h##T(T##_t x) { return (vh##T){HALF_OF_LANES(SAME, x, 0)}; } \
    INLINE v##T splat_##T(T##_t x) { return paired_##T(splat_h##T(x), splat_h##T(x)); }
DEFINE_WIDE_SPLAT(i64)
DEFINE_WIDE_SPLAT(f64)
INLINE vbool splat_bool(int x) { return splat_i32(-(x != 0)); }

INLINE vi32 lane_i32(void) { return (vi32){EACH_LANE(COUNT_FROM, 0)}; }
INLINE vi64 lane_i64(void) {
    const vhi64 low = {HALF_OF_LANES(COUNT_FROM, 0, 0)};
    return paired_i64(low, low + LANES / 2);
}

// Between 32-bit and 64-bit lanes.
#define EVERY_OTHER(i, first) (2 * i + first)
#define INTERLEAVED(i, first) (first + i / 2 + i % 2 * LANES)
INLINE vi32 low_words(vi32 first, vi32 second) { return SHUFFLE(first, second, EVERY_OTHER, 0); }
INLINE vhi64 low_joined(vi32 low, vi32 high) { return (vhi64)SHUFFLE(low, high, INTERLEAVED, 0); }
INLINE vhi64 high_joined(vi32 low, vi32 high) { return (vhi64)SHUFFLE(low, high, INTERLEAVED, LANES / 2); }
INLINE Wide join_words(vi32 low, vi32 high) {
    return (Wide){.halves_i64 = {low_joined(low, high), high_joined(low, high)}};
}

// Both compilers make one blend of this, and on AVX-512 keep a comparison's result in a mask register.
INLINE vi32 select_i32(vbool mask, vi32 a, vi32 b) { return (a & mask) | (b & ~mask); }
INLINE vf32 select_f32(vbool mask, vf32 a, vf32 b) { return (vf32)select_i32(mask, (vi32)a, (vi32)b); }
#define WIDE_SELECT(T)                                                                                                 \
    INLINE vh##T select_h##T(vhi64 mask, vh##T a, vh##T b) { return (vh##T)(((vhi64)a & mask) | ((vhi64)b & ~mask)); } \
    INLINE v##T select_##T(vbool mask, v##T a, v##T b) {                                                               \
        return paired_##T(select_h##T(low_joined(mask, mask), low_##T(a), low_##T(b)),                                 \
                          select_h##T(high_joined(mask, mask), high_##T(a), high_##T(b)));                             \
    }
WIDE_SELECT(i64)
WIDE_SELECT(f64)
#define select_bool select_i32
#define select_u8 select_i32
#define select_i8 select_i32
#define select_i16 select_i32

INLINE int any_bool(vbool mask) {
#if ON_AVX512
    return __builtin_ia32_cvtd2mask512(mask) != 0;
#elif defined(X86)
    return X86(movmskps)((vf32)mask) != 0;
#elif ON_NEON
    return vmaxvq_u32((uint32x4_t)mask) != 0;
#else
    int any = 0;
    for (int i = 0; i < LANES; i++) any |= mask[i];
    return any != 0;
#endif
}

// Exchanges the lanes that are `distance` apart, a power of two.
#define OPPOSITE(i, distance) ((i ^ distance) % LANES)
INLINE vi32 exchange_32(vi32 v, int distance) {
    return distance == 1   ? SHUFFLE(v, v, OPPOSITE, 1)
           : distance == 2 ? SHUFFLE(v, v, OPPOSITE, 2)
           : distance == 4 ? SHUFFLE(v, v, OPPOSITE, 4)
                           : SHUFFLE(v, v, OPPOSITE, 8);
}
INLINE vi64 exchange_64(vi64 v, int distance) {
    if (distance == LANES / 2) return paired_i64(high_i64(v), low_i64(v));
    const vi32 low = (vi32)low_i64(v), high = (vi32)high_i64(v);
    return paired_i64((vhi64)exchange_32(low, 2 * distance), (vhi64)exchange_32(high, 2 * distance));
}

// The shuffles of a transpose, each a single instruction. The first two stay inside blocks of four lanes.
#define ZIP_LANES(i, upper) (i / 4 * 4 + 2 * upper + i % 4 / 2 + i % 2 * LANES)
#define ZIP_PAIRS(i, upper) (i / 4 * 4 + 2 * upper + i % 2 + i % 4 / 2 * LANES)
#define UNZIP_BLOCKS(i, odd) (i / 4 * 8 + 4 * odd + i % 4)

// Transposes every 4 x 4 block of four rows.
INLINE void transpose_fours(vf32 r[4]) {
    const vf32 a = SHUFFLE(r[0], r[1], ZIP_LANES, 0), b = SHUFFLE(r[0], r[1], ZIP_LANES, 1);
    const vf32 c = SHUFFLE(r[2], r[3], ZIP_LANES, 0), d = SHUFFLE(r[2], r[3], ZIP_LANES, 1);
    r[0] = SHUFFLE(a, c, ZIP_PAIRS, 0);
    r[1] = SHUFFLE(a, c, ZIP_PAIRS, 1);
    r[2] = SHUFFLE(b, d, ZIP_PAIRS, 0);
    r[3] = SHUFFLE(b, d, ZIP_PAIRS, 1);
}

// Transposes the blocks, then the matrix of blocks: LANES * log2(LANES) shuffles.
INLINE void transpose_f32(vf32 rows[LANES]) {
    UNROLL for (int row = 0; row < LANES; row += 4) transpose_fours(rows + row);
    UNROLL for (int distance = 4; distance < LANES; distance += distance) {
        UNROLL for (int row = 0; row < LANES; row++) {
            if (row & distance) continue;
            const vf32 a = rows[row], b = rows[row ^ distance];
            rows[row] = SHUFFLE(a, b, UNZIP_BLOCKS, 0);
            rows[row ^ distance] = SHUFFLE(a, b, UNZIP_BLOCKS, 1);
        }
    }
}
