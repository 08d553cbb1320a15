// Part of vector.h: loads and stores. None needs alignment, and none touches an element beyond its first n lanes.
// n is a constant, so that the tests on it fold away, except on a symbolic axis.
// Lanes that are not loaded are zero.

#define UNLIKELY(condition) __builtin_expect(condition, 0)

#define STRIDED(i, p) (i < n ? p[i * stride] : 0)
#define GATHERED(i, p) (i < n ? p[at[i]] : 0)
#define BACKWARDS(i, last) (last - i)
#define ALTERNATE(i, half) (2 * i + (i >= half))  // From two vectors, of which the second starts one element early.

// Lane i of the result is lane from[i] of v.
INLINE vi32 permute_i32(vi32 v, vi32 from) {
#ifndef __clang__
    return __builtin_shuffle(v, from);
#elif ON_AVX512
    return __builtin_ia32_permvarsi512(v, from);
#elif ON_AVX2
    return __builtin_ia32_permvarsi256(v, from);
#else
    return BY_LANE(i32, v[from[i] & (LANES - 1)]);
#endif
}

// A whole vector at a stride of -1 or 2 comes from plain loads, which stay between its first and last elements.
#define HAS_STRIDE(k) (__builtin_constant_p(stride) && __builtin_constant_p(n) && n == LANES && stride == k)
INLINE vi32 reversed_i32(vi32 v) { return SHUFFLE(v, v, BACKWARDS, LANES - 1); }
INLINE vi32 alternate_i32(vi32 a, vi32 b) { return SHUFFLE(a, b, ALTERNATE, LANES / 2); }

// Gathers go lane by lane. The instructions for them are no faster on AMD, and slower on Intel's patched cores.
#define ACCESS(T, V)                                                                                  \
    INLINE V load_##T(const T##_t *p) {                                                               \
        typedef packed_##T Unaligned __attribute__((aligned(1), may_alias));                          \
        return unpack_##T(*(const Unaligned *)p);                                                     \
    }                                                                                                 \
    INLINE void store_##T(T##_t *p, V v) {                                                            \
        typedef packed_##T Unaligned __attribute__((aligned(1), may_alias));                          \
        *(Unaligned *)p = pack_##T(v);                                                                \
    }                                                                                                 \
    INLINE V load_each_##T(const T##_t *p, int64_t stride, int n) {                                   \
        if (HAS_STRIDE(-1)) return (V)reversed_i32((vi32)load_##T(p + 1 - LANES));                    \
        if (HAS_STRIDE(2)) return (V)alternate_i32((vi32)load_##T(p), (vi32)load_##T(p + LANES - 1)); \
        return unpack_##T((packed_##T){EACH_LANE(STRIDED, p)});                                       \
    }                                                                                                 \
    INLINE V load_listed_##T(const T##_t *p, const int64_t *at, int n) {                              \
        return unpack_##T((packed_##T){EACH_LANE(GATHERED, p)});                                      \
    }                                                                                                 \
    INLINE V load_gathered_##T(const T##_t *p, int64_t by, vi32 at, int n) {                          \
        return unpack_##T((packed_##T){EACH_LANE(GATHERED, (p + by))});                               \
    }                                                                                                 \
    INLINE void store_each_##T(T##_t *p, int64_t stride, V v, int n) {                                \
        const packed_##T packed = pack_##T(v);                                                        \
        UNROLL for (int i = 0; i < n; i++) p[i * stride] = packed[i];                                 \
    }
// If n is only known at run time, each lane is a branch. As many copies of those would double the C compiler's time.
#define KNOWN(n) __builtin_constant_p(n)
#define CALLED static __attribute__((noinline, unused))
#define STRIDES(T, V)                                                                                        \
    CALLED V load_some_##T(const T##_t *p, int64_t stride, int n) { return load_each_##T(p, stride, n); }    \
    CALLED void store_some_##T(T##_t *p, int64_t stride, V v, int n) { store_each_##T(p, stride, v, n); }    \
    INLINE V load_strided_##T(const T##_t *p, int64_t stride, int n) {                                       \
        return KNOWN(n) ? load_each_##T(p, stride, n) : load_some_##T(p, stride, n);                         \
    }                                                                                                        \
    INLINE void store_strided_##T(T##_t *p, int64_t stride, V v, int n) {                                    \
        KNOWN(n) ? store_each_##T(p, stride, v, n) : store_some_##T(p, stride, v, n);                        \
    }
#define PARTS_BY_LANE(T, V)                                                             \
    STRIDES(T, V)                                                                       \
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
STRIDES(f32, vf32)

// By halves, or gcc goes through the stack.
#define WIDE_ACCESS(T)                                                                                             \
    typedef vh##T Unaligned_##T __attribute__((aligned(1), may_alias));                                            \
    INLINE v##T load_##T(const T##_t *p) { return paired_##T(((Unaligned_##T *)p)[0], ((Unaligned_##T *)p)[1]); }  \
    INLINE void store_##T(T##_t *p, v##T v) {                                                                      \
        ((Unaligned_##T *)p)[0] = low_##T(v), ((Unaligned_##T *)p)[1] = high_##T(v);                               \
    }                                                                                                              \
    INLINE v##T load_each_##T(const T##_t *p, int64_t stride, int n) {                                             \
        return paired_##T((vh##T){HALF_OF_LANES(STRIDED, p, 0)}, (vh##T){HALF_OF_LANES(STRIDED, p, LANES / 2)});   \
    }                                                                                                              \
    INLINE void store_each_##T(T##_t *p, int64_t stride, v##T v, int n) {                                          \
        const vh##T v_low = low_##T(v), v_high = high_##T(v);                                                      \
        UNROLL for (int i = 0; i < n; i++) p[i * stride] = (i < LANES / 2 ? v_low : v_high)[i % (LANES / 2)];      \
    }                                                                                                              \
    INLINE v##T load_listed_##T(const T##_t *p, const int64_t *at, int n) {                                        \
        return paired_##T((vh##T){HALF_OF_LANES(GATHERED, p, 0)}, (vh##T){HALF_OF_LANES(GATHERED, p, LANES / 2)}); \
    }                                                                                                              \
    INLINE v##T load_gathered_##T(const T##_t *start, int64_t by, vi32 at, int n) {                                \
        const T##_t *p = start + by;                                                                               \
        return paired_##T((vh##T){HALF_OF_LANES(GATHERED, p, 0)}, (vh##T){HALF_OF_LANES(GATHERED, p, LANES / 2)}); \
    }                                                                                                              \
    PARTS_BY_LANE(T, v##T)
WIDE_ACCESS(i64)
WIDE_ACCESS(f64)

// Stores past the caches, where the address is aligned for that. x86 does not keep them in order with other stores,
// so a task that has any ends with END_OF_STREAMS.
#if ON_AVX512 || ON_AVX2
INLINE void stream_f32(f32_t *p, vf32 v) {
    if ((uintptr_t)p % sizeof v) store_f32(p, v);
    else __asm__ volatile("vmovntps %1, %0" : "=m"(*(vf32 *)p) : "v"(v));
}
#define END_OF_STREAMS __asm__ volatile("sfence" ::: "memory")
#else
#define stream_f32 store_f32
#define END_OF_STREAMS
#endif
INLINE void stream_i32(i32_t *p, vi32 v) { stream_f32((f32_t *)p, (vf32)v); }

// A gather from a tensor of `size` elements. Where its lanes lie within a vector of the first, a load and a shuffle.
#define LOAD_NEARBY(T, V)                                                                      \
    INLINE V load_nearby_##T(const T##_t *p, int64_t size, int64_t by, vi32 at, int n) {       \
        const vi32 from = (at - at[0]) & lt_i32(lane_i32(), splat_i32(n));                     \
        if (UNLIKELY(any_bool(ne_i32(from & -LANES, (vi32){0})) || by + at[0] > size - LANES)) \
            return load_gathered_##T(p, by, at, n);                                            \
        return (V)permute_i32((vi32)load_##T(p + by + at[0]), from);                           \
    }
LOAD_NEARBY(bool, vbool)
LOAD_NEARBY(u8, vu8)
LOAD_NEARBY(i8, vi8)
LOAD_NEARBY(i16, vi16)
LOAD_NEARBY(i32, vi32)
LOAD_NEARBY(f16, vf32)
LOAD_NEARBY(bf16, vf32)
LOAD_NEARBY(f32, vf32)

#define LOAD_SPLAT(T)                                                    \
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
    if (!KNOWN(n) || n > 1) return __builtin_ia32_loadups512_mask(p, (vf32){0}, (1 << n) - 1);
#elif defined(X86) && defined(__AVX__)
    if (!KNOWN(n) || n > 1) return X86(maskloadps)((const vf32 *)p, lt_i32(lane_i32(), splat_i32(n)));
#endif
    return load_strided_f32(p, 1, n);
}

// In pieces of 4, 2 and 1, because the masked store of AVX2 is very slow on AMD.
INLINE void store_pieces_f32(float *p, vf32 v, int n) {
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
CALLED void store_some_pieces_f32(float *p, vf32 v, int n) { store_pieces_f32(p, v, n); }

INLINE void store_part_f32(float *p, vf32 v, int n) {
#if ON_AVX512
    if (!KNOWN(n) || n > 1) {
        __builtin_ia32_storeups512_mask(p, v, (1 << n) - 1);
        return;
    }
#endif
    KNOWN(n) ? store_pieces_f32(p, v, n) : store_some_pieces_f32(p, v, n);
}

// Stores two to four rows side by side: lane i of each goes to p + i * stride, after that of the row before.
INLINE void store_across_f32(float *p, int64_t stride, const vf32 rows[4], int height, int n) {
    typedef VECTOR(float, 4) Aligned;
    typedef Aligned Four __attribute__((aligned(1), may_alias));
    typedef double Two __attribute__((aligned(1), may_alias));
    union {
        vf32 whole[4];
        Aligned fours[4][LANES / 4];
    } r = {{rows[0], rows[1], rows[2], rows[3]}};
    transpose_fours(r.whole);
    UNROLL for (int i = 0; i < n; i++) {
        const Aligned piece = r.fours[i % 4][i / 4];
        if (height == 4) *(Four *)(p + i * stride) = piece;
        else *(Two *)(p + i * stride) = ((VECTOR(double, 2))piece)[0];
        if (height == 3) p[i * stride + 2] = piece[2];
    }
}

// Copies LANES runs of LANES elements out of a tensor of `size`, with zeros for those that lie outside it.
COLD void copy_square(void *to, const void *tensor, int itemsize, int64_t size, int64_t first, int64_t stride) {
    __builtin_memset(to, 0, LANES * LANES * itemsize);
    for (int64_t run = 0; run < LANES; run++, first += stride) {
        const int64_t begin = first < 0 ? 0 : first, end = first + LANES < size ? first + LANES : size;
        char *const own = (char *)to + (run * LANES + begin - first) * itemsize;
        if (begin < end) __builtin_memcpy(own, (const char *)tensor + begin * itemsize, (end - begin) * itemsize);
    }
}
