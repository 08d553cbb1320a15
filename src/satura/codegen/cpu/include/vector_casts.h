// Part of vector.h: conversions. packed_T is LANES elements as memory holds them; pack_T and unpack_T convert
// between that and a register.

#define CONVERT __builtin_convertvector

typedef VECTOR(uint8_t, LANES) packed_u8;
typedef VECTOR(int8_t, LANES) packed_i8;
typedef VECTOR(int16_t, LANES) packed_i16;
typedef VECTOR(uint16_t, LANES) packed_u16;
typedef packed_u8 packed_bool;
typedef packed_u16 packed_f16, packed_bf16;

#define STORED_AS_IS(T)                          \
    typedef v##T packed_##T;                     \
    INLINE v##T unpack_##T(v##T v) { return v; } \
    INLINE v##T pack_##T(v##T v) { return v; }
STORED_AS_IS(i32)
STORED_AS_IS(i64)
STORED_AS_IS(f32)
STORED_AS_IS(f64)

// gcc widens bytes one lane at a time, and shorts in pieces, unless it is told the instruction.
#if ON_AVX512 && !defined(__clang__)
#define WIDEN_BYTES(x86, p) __builtin_ia32_##x86##512_mask((VECTOR(char, 16))p, (vi32){0}, -1)
#define WIDEN_SHORTS(x86, p) __builtin_ia32_##x86##512_mask((packed_i16)p, (vi32){0}, -1)
#elif ON_AVX2 && !defined(__clang__)
#define WIDEN_BYTES(x86, p) __builtin_ia32_##x86##256((VECTOR(char, 16))(VECTOR(int64_t, 2)){(int64_t)p})
#define WIDEN_SHORTS(x86, p) __builtin_ia32_##x86##256((packed_i16)p)
#else
#define WIDEN_BYTES(x86, p) CONVERT(CONVERT(p, packed_i16), vi32)
#define WIDEN_SHORTS(x86, p) CONVERT(p, vi32)
#endif
INLINE vi32 unpack_u8(packed_u8 p) { return WIDEN_BYTES(pmovzxbd, p); }
INLINE vi32 unpack_i8(packed_i8 p) { return WIDEN_BYTES(pmovsxbd, p); }
INLINE vi32 unpack_u16(packed_u16 p) { return WIDEN_SHORTS(pmovzxwd, p); }
INLINE vi32 unpack_i16(packed_i16 p) { return WIDEN_SHORTS(pmovsxwd, p); }
INLINE packed_u16 pack_u16(vi32 v) { return CONVERT(v, packed_u16); }
INLINE packed_i16 pack_i16(vi32 v) { return (packed_i16)pack_u16(v); }
INLINE packed_u8 pack_u8(vi32 v) { return CONVERT(pack_u16(v), packed_u8); }
INLINE packed_i8 pack_i8(vi32 v) { return (packed_i8)pack_u8(v); }
INLINE vbool unpack_bool(packed_bool p) { return lt_i32((vi32){0}, unpack_u8(p)); }
INLINE packed_bool pack_bool(vbool v) { return pack_u8(v & 1); }

// bfloat16 is the upper half of a float32. Rounding could carry a NaN into an infinity, so it gets a fixed one.
INLINE vf32 cast_f32_bf16(vf32 v) {
    const vu32 bits = (vu32)v, rounded = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
    return select_f32(eq_f32(v, v), (vf32)rounded, (vf32)splat_i32(0x7fc00000));
}
INLINE vf32 unpack_bf16(packed_bf16 p) { return (vf32)((vu32)unpack_u16(p) << 16); }
INLINE packed_bf16 pack_bf16(vf32 v) { return pack_u16((vi32)((vu32)cast_f32_bf16(v) >> 16)); }

// Two bfloat16 numbers in the bits of each lane. The processor's products take subnormal numbers for zero.
#if ON_AVX512 && defined(__AVX512BF16__)
INLINE vf32 add_dot_bf16_f32(vf32 a, vf32 b, vf32 sum) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // Compilers disagree on the builtin's types.
    return sum;
}
#else
INLINE vf32 add_dot_bf16_f32(vf32 a, vf32 b, vf32 sum) {
    sum = fma_f32((vf32)((vu32)a & 0xffff0000), (vf32)((vu32)b & 0xffff0000), sum);
    return fma_f32((vf32)((vu32)a << 16), (vf32)((vu32)b << 16), sum);
}
#endif
INLINE vf32 dot_bf16_f32(vf32 a, vf32 b) { return add_dot_bf16_f32(a, b, (vf32){0}); }
INLINE vf32 pair_bf16_f32(vf32 a, vf32 b) { return (vf32)((vu32)cast_f32_bf16(a) >> 16 | (vu32)cast_f32_bf16(b)); }

#if ON_AVX512
INLINE vf32 unpack_f16(packed_f16 p) {
    return __builtin_ia32_vcvtph2ps512_mask((packed_i16)p, (vf32){0}, -1, CURRENT_ROUNDING);
}
INLINE packed_f16 pack_f16(vf32 v) { return (packed_f16)__builtin_ia32_vcvtps2ph512_mask(v, 0, (packed_i16){0}, -1); }
#elif ON_AVX2 && defined(__F16C__) && HAS_BUILTIN(__builtin_ia32_vcvtph2ps256)
INLINE vf32 unpack_f16(packed_f16 p) { return __builtin_ia32_vcvtph2ps256((packed_i16)p); }
INLINE packed_f16 pack_f16(vf32 v) { return (packed_f16)__builtin_ia32_vcvtps2ph256(v, 0); }
#elif ON_NEON
INLINE vf32 unpack_f16(packed_f16 p) { return (vf32)vcvt_f32_f16((float16x4_t)p); }
INLINE packed_f16 pack_f16(vf32 v) { return (packed_f16)vcvt_f16_f32((float32x4_t)v); }
#else
#define F16_REBIAS ((127 - 15) << 23)
INLINE vf32 unpack_f16(packed_f16 p) {
    const vi32 bits = unpack_u16(p), size = bits & 0x7fff;
    const vi32 normal = ((size << 13) + F16_REBIAS) | (lt_i32(splat_i32(0x7bff), size) & 0x7f800000);
    const vf32 value = select_f32(lt_i32(size, splat_i32(0x400)), CONVERT(size, vf32) * 0x1p-24f, (vf32)normal);
    return copysign_f32(value, (vf32)((vu32)bits << 16));
}
INLINE packed_f16 pack_f16(vf32 v) {
    const vf32 size = at_most_f32(abs_f32(v), splat_f32(0x1p16f));  // The bound comes out as infinity.
    const vi32 bits = (vi32)size, normal = (bits - F16_REBIAS + 0xfff + (bits >> 13 & 1)) >> 13;
    // Beside 0.5, float32 has the spacing of float16 subnormals, so the addition does the rounding.
    const vi32 subnormal = (vi32)(size + 0.5f) - (vi32)splat_f32(0.5f);
    const vi32 number = select_i32(lt_f32(size, splat_f32(0x1p-14f)), subnormal, normal);
    return pack_u16(select_i32(eq_f32(v, v), number, splat_i32(0x7e00)) | ((vi32)v >> 16 & 0x8000));
}
#endif
INLINE vf32 cast_f32_f16(vf32 v) { return unpack_f16(pack_f16(v)); }

INLINE vi32 reinterpret_f32(vf32 a) { return (vi32)a; }
INLINE vf32 reinterpret_i32(vi32 a) { return (vf32)a; }
INLINE vi64 reinterpret_f64(vf64 a) { return (vi64)a; }
INLINE vf64 reinterpret_i64(vi64 a) { return (vf64)a; }

#define CAST(S, T, V, result) \
    INLINE V cast_##S##_##T(v##S a) { return result; }
#define CONVERTED(S, T) CAST(S, T, v##T, CONVERT(a, v##T))
// C leaves a float that does not fit undefined. x86 gives the lowest integer, and here so does every target.
#define TRUNCATED(S, T, limit) \
    CAST(S, T, v##T, CONVERT(select_##S(lt_##S(abs_##S(a), splat_##S(limit)), a, splat_##S(-limit)), v##T))
#define TO_BOOL(S) CAST(S, bool, vbool, ne_##S(a, (v##S){0}))
#define TO_NARROW(S) \
    CAST(S, i8, vi8, wrap_i8(cast_##S##_i32(a))) CAST(S, i16, vi16, wrap_i16(cast_##S##_i32(a)))
#define TO_U8(S) CAST(S, u8, vu8, wrap_u8(cast_##S##_i32(a)))
// Through float32, as PyTorch does.
#define TO_HALVES(S) \
    CAST(S, f16, vf32, cast_f32_f16(cast_##S##_f32(a))) CAST(S, bf16, vf32, cast_f32_bf16(cast_##S##_f32(a)))
#define FROM_INTEGER(S)                                                     \
    CONVERTED(S, i32) CONVERTED(S, i64) CONVERTED(S, f32) CONVERTED(S, f64) \
    TO_BOOL(S) TO_U8(S) TO_NARROW(S) TO_HALVES(S)
#define FROM_FLOAT(S)                                                                       \
    TRUNCATED(S, i32, 0x1p31) TRUNCATED(S, i64, 0x1p63) CONVERTED(S, f32) CONVERTED(S, f64) \
    TO_BOOL(S) TO_NARROW(S)
FROM_INTEGER(u8)
FROM_INTEGER(i8)
FROM_INTEGER(i16)
FROM_INTEGER(i32)
FROM_INTEGER(i64)
FROM_FLOAT(f32)
TO_U8(f32)
FROM_FLOAT(f64)
CAST(f64, u8, vu8, cast_i64_u8(cast_f64_i64(a)))
TO_HALVES(f64)

#define FROM_BOOL(T) CAST(bool, T, v##T, select_##T(a, splat_##T(1), (v##T){0}))
CAST(bool, bool, vbool, a)
FROM_BOOL(u8)
FROM_BOOL(i8)
FROM_BOOL(i16)
FROM_BOOL(i32)
FROM_BOOL(i64)
FROM_BOOL(f32)
FROM_BOOL(f64)
#define cast_bool_f16 cast_bool_f32
#define cast_bool_bf16 cast_bool_f32
