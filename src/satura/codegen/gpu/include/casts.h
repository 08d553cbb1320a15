// Part of the preludes of CUDA and Metal: conversions. T_t is an element as memory holds it, and pack_T and unpack_T
// convert between that and a register.

typedef unsigned char bool_t, u8_t;
typedef signed char i8_t;
typedef short i16_t;
typedef i32 i32_t;
typedef i64 i64_t;
typedef unsigned short f16_t, bf16_t;
typedef f32 f32_t;

#define STORED(T, R)                              \
    INLINE R unpack_##T(T##_t a) { return R(a); } \
    INLINE T##_t pack_##T(R a) { return T##_t(a); }
STORED(bool, bool)
STORED(u8, i32)
STORED(i8, i32)
STORED(i16, i32)
STORED(i32, i32)
STORED(i64, i64)
STORED(f32, f32)

// bfloat16 is the upper half of a float32. Rounding could carry a NaN into an infinity, so it gets a fixed one.
INLINE i32 reinterpret_f32(f32 a) { return i32(to_bits_f32(a)); }
INLINE f32 reinterpret_i32(i32 a) { return from_bits_f32(u32(a)); }
INLINE f32 unpack_bf16(bf16_t a) { return from_bits_f32(u32(a) << 16); }
#ifndef HAS_EXTREMES_AND_BF16
INLINE bf16_t pack_bf16(f32 a) {
    const u32 bits = to_bits_f32(a);
    return bf16_t(a == a ? (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16 : 0x7fc0u);
}
INLINE f32 round_to_bf16(f32 a) { return unpack_bf16(pack_bf16(a)); }
#endif

#ifdef HAS_F64
typedef f64 f64_t;
STORED(f64, f64)
#define TO_F64(S, R) CAST(S, R, f64, f64, f64(a))
#else
#define TO_F64(S, R)
#endif

#define CAST(S, R, T, TO, result) \
    INLINE TO cast_##S##_##T(R a) { return result; }
// The other casts, built on those to i32 and i64. The 16-bit floats go through float32, as PyTorch does.
#define OTHER_CASTS(S, R, low_byte)                           \
    CAST(S, R, bool, bool, a != R(0))                         \
    CAST(S, R, u8, i32, i32(cast_##S##_##low_byte(a) & 0xff)) \
    CAST(S, R, i8, i32, wrap_i8(cast_##S##_i32(a)))           \
    CAST(S, R, i16, i32, wrap_i16(cast_##S##_i32(a)))         \
    CAST(S, R, f16, f32, unpack_f16(pack_f16(f32(a))))        \
    CAST(S, R, bf16, f32, round_to_bf16(f32(a)))              \
    CAST(S, R, f32, f32, f32(a))                              \
    TO_F64(S, R)
#define FROM_INTEGER(S, R) CAST(S, R, i32, i32, i32(a)) CAST(S, R, i64, i64, i64(a)) OTHER_CASTS(S, R, i32)
// A float that does not fit gives the lowest integer, as on the CPU.
#define TRUNCATED(S, T, limit) CAST(S, S, T, T, T(abs_##S(a) < S(limit) ? a : S(-limit)))
#define FROM_FLOAT(S, low_byte) \
    TRUNCATED(S, i32, 2147483648.0f) TRUNCATED(S, i64, 9223372036854775808.0f) OTHER_CASTS(S, S, low_byte)
FROM_INTEGER(bool, bool)
FROM_INTEGER(u8, i32)
FROM_INTEGER(i8, i32)
FROM_INTEGER(i16, i32)
FROM_INTEGER(i32, i32)
FROM_INTEGER(i64, i64)
FROM_FLOAT(f32, i32)
#ifdef HAS_F64
FROM_FLOAT(f64, i64)
#endif
