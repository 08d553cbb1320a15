// Part of vector.h: loads and stores. None needs alignment, and none touches an element beyond its first n lanes.
// n is a constant, so that the tests on it fold away, except on a symbolic axis.
// Lanes that are not loaded are zero.

#define STRIDED(i, p) (i < n ? p[i * stride] : 0)

#define ACCESS(T, V)                                                         \
    INLINE V load_##T(const T##_t *p) {                                      \
        typedef packed_##T Unaligned __attribute__((aligned(1), may_alias)); \
        return unpack_##T(*(const Unaligned *)p);                            \
    }                                                                        \
    INLINE void store_##T(T##_t *p, V v) {                                   \
        typedef packed_##T Unaligned __attribute__((aligned(1), may_alias)); \
        *(Unaligned *)p = pack_##T(v);                                       \
    }                                                                        \
    INLINE V load_strided_##T(const T##_t *p, int64_t stride, int n) {       \
        return unpack_##T((packed_##T){EACH_LANE(STRIDED, p)});              \
    }                                                                        \
    INLINE void store_strided_##T(T##_t *p, int64_t stride, V v, int n) {    \
        const packed_##T packed = pack_##T(v);                               \
        UNROLL for (int i = 0; i < n; i++) p[i * stride] = packed[i];        \
    }
#define PARTS_BY_LANE(T, V)                                                             \
    INLINE V load_part_##T(const T##_t *p, int n) { return load_strided_##T(p, 1, n); } \
    INLINE void store_part_##T(T##_t *p, V v, int n) { store_strided_##T(p, 1, v, n); }
#define ACCESS_AND_PARTS(T, V) ACCESS(T, V) PARTS_BY_LANE(T, V)
ACCESS_AND_PARTS(bool, vbool)
ACCESS_AND_PARTS(u8, vu8)
ACCESS_AND_PARTS(i8, vi8)
ACCESS_AND_PARTS(i16, vi16)
ACCESS_AND_PARTS(i32, vi32)
ACCESS_AND_PARTS(f16, vf32)
ACCESS_AND_PARTS(bf16, vf32)
ACCESS(f32, vf32)

// By halves, or gcc goes through the stack.
#define WIDE_ACCESS(T)                                                                                            \
    typedef vh##T Unaligned_##T __attribute__((aligned(1), may_alias));                                           \
    INLINE v##T load_##T(const T##_t *p) { return paired_##T(((Unaligned_##T *)p)[0], ((Unaligned_##T *)p)[1]); } \
    INLINE void store_##T(T##_t *p, v##T v) {                                                                     \
        ((Unaligned_##T *)p)[0] = low_##T(v), ((Unaligned_##T *)p)[1] = high_##T(v);                              \
    }                                                                                                             \
    INLINE v##T load_strided_##T(const T##_t *p, int64_t stride, int n) {                                         \
        return paired_##T((vh##T){HALF_OF_LANES(STRIDED, p, 0)}, (vh##T){HALF_OF_LANES(STRIDED, p, LANES / 2)});  \
    }                                                                                                             \
    INLINE void store_strided_##T(T##_t *p, int64_t stride, v##T v, int n) {                                      \
        const vh##T v_low = low_##T(v), v_high = high_##T(v);                                                     \
        UNROLL for (int i = 0; i < n; i++) p[i * stride] = (i < LANES / 2 ? v_low : v_high)[i % (LANES / 2)];     \
    }                                                                                                             \
    PARTS_BY_LANE(T, v##T)
WIDE_ACCESS(i64)
WIDE_ACCESS(f64)

#define LOAD_SPLAT(T) \
    INLINE v##T load_splat_##T(const T##_t *p) { return splat_##T(*p); }
LOAD_SPLAT(bool)
LOAD_SPLAT(u8)
LOAD_SPLAT(i8)
LOAD_SPLAT(i16)
LOAD_SPLAT(i32)
LOAD_SPLAT(i64)
LOAD_SPLAT(f32)
LOAD_SPLAT(f64)
INLINE vf32 load_splat_f16(const f16_t *p) { return unpack_f16((packed_f16){0} + *p); }
INLINE vf32 load_splat_bf16(const bf16_t *p) { return (vf32)((vu32)splat_i32(*p) << 16); }

INLINE vf32 load_part_f32(const float *p, int n) {
#if ON_AVX512
    if (n > 1) return __builtin_ia32_loadups512_mask(p, (vf32){0}, (1 << n) - 1);
#elif defined(X86) && defined(__AVX__)
    if (n > 1) return X86(maskloadps)((const vf32 *)p, lt_i32(lane_i32(), splat_i32(n)));
#endif
    return load_strided_f32(p, 1, n);
}

INLINE void store_part_f32(float *p, vf32 v, int n) {
#if ON_AVX512
    if (n > 1) {
        __builtin_ia32_storeups512_mask(p, v, (1 << n) - 1);
        return;
    }
#endif
    // In pieces of 4, 2 and 1, because the masked store of AVX2 is very slow on AMD.
    typedef VECTOR(float, 4) Aligned;
    typedef Aligned Four __attribute__((aligned(1), may_alias));
    typedef double Two __attribute__((aligned(1), may_alias));
    const union {
        vf32 whole;
        Aligned fours[LANES / 4];
    } lanes = {v};
    UNROLL for (int i = 0; i < n / 4; i++) *(Four *)(p + 4 * i) = lanes.fours[i];
    if (n & 2) *(Two *)(p + (n & -4)) = ((VECTOR(double, 2))lanes.fours[n / 4])[0];
    if (n & 1) p[n - 1] = lanes.fours[n / 4][n & 2];
}
