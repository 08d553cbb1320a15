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
STORED_AS_IS(f32)
#define STORED_WHOLE(T)                                                                             \
    typedef VECTOR(T##_t, LANES) packed_##T;                                                        \
    INLINE v##T unpack_##T(packed_##T p) { return paired_##T(((vh##T *)&p)[0], ((vh##T *)&p)[1]); } \
    INLINE packed_##T pack_##T(v##T v) {                                                            \
        const vh##T low = low_##T(v), high = high_##T(v);                                           \
        return (packed_##T){HALF_OF_LANES(ELEMENT, low, 0), HALF_OF_LANES(ELEMENT, high, 0)};       \
    }
STORED_WHOLE(i64)
STORED_WHOLE(f64)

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
// It narrows them through several shuffles, likewise.
#if ON_AVX512 && !defined(__clang__)
INLINE packed_u16 pack_u16(vi32 v) { return (packed_u16)__builtin_ia32_pmovdw512_mask(v, (packed_i16){0}, -1); }
INLINE packed_u8 pack_u8(vi32 v) { return (packed_u8)__builtin_ia32_pmovdb512_mask(v, (VECTOR(char, 16)){0}, -1); }
#elif ON_AVX2 && !defined(__clang__)
// The low bytes of each half of the register go to its front, and then the two fronts are joined.
INLINE vhi64 low_bytes(vi32 v, int first, int second, vi32 joined) {
    const vi32 picks = {first, second, 0, 0, first, second};
    return (vhi64)__builtin_ia32_permvarsi256((vi32)X86(pshufb)((VECTOR(char, 32))v, (VECTOR(char, 32))picks), joined);
}
INLINE packed_u16 pack_u16(vi32 v) {
    return (packed_u16)__builtin_ia32_si_si256((vi32)low_bytes(v, 0x05040100, 0x0d0c0908, (vi32){0, 1, 4, 5}));
}
INLINE packed_u8 pack_u8(vi32 v) { return (packed_u8)low_bytes(v, 0x0c080400, 0, (vi32){0, 4})[0]; }
#else
INLINE packed_u16 pack_u16(vi32 v) { return CONVERT(v, packed_u16); }
INLINE packed_u8 pack_u8(vi32 v) { return CONVERT(pack_u16(v), packed_u8); }
#endif
INLINE packed_i16 pack_i16(vi32 v) { return (packed_i16)pack_u16(v); }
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

// Between half a register of 32-bit lanes and a whole one of 64-bit lanes. gcc does it in pieces, unless it is told.
typedef VECTOR(int32_t, LANES / 2) vhi32;
typedef VECTOR(float, LANES / 2) vhf32;
#if ON_AVX512 && !defined(__clang__)
#define RESIZED(x86, a, V) (V) __builtin_ia32_##x86##512_mask(a, (V){0}, -1, CURRENT_ROUNDING)
#define INTEGERS_AS_DOUBLES(a) __builtin_ia32_cvtdq2pd512_mask(a, (vhf64){0}, -1)
#elif ON_AVX2 && !defined(__clang__)
#define RESIZED(x86, a, V) __builtin_ia32_##x86##256(a)
#define INTEGERS_AS_DOUBLES(a) __builtin_ia32_cvtdq2pd256(a)
#else
#define RESIZED(x86, a, V) CONVERT(a, V)
#define INTEGERS_AS_DOUBLES(a) CONVERT(a, vhf64)
#endif
#if HAS_BUILTIN(__builtin_shufflevector)
#define JOINED(T, low, high) __builtin_shufflevector(low, high, EACH_LANE(COUNT_FROM, 0))
#else
#define JOINED(T, low, high) (v##T){HALF_OF_LANES(ELEMENT, low, 0), HALF_OF_LANES(ELEMENT, high, 0)}
#endif
#define HALF_OF(T, v, n) ((vh##T *)&v)[n]
INLINE vi32 narrowed_i32(vhf64 first, vhf64 second) {
    const vhi32 low = RESIZED(cvttpd2dq, first, vhi32), high = RESIZED(cvttpd2dq, second, vhi32);
    return JOINED(i32, low, high);
}
INLINE vf32 narrowed_f32(vhf64 first, vhf64 second) {
    const vhf32 low = RESIZED(cvtpd2ps, first, vhf32), high = RESIZED(cvtpd2ps, second, vhf32);
    return JOINED(f32, low, high);
}

// Adding this to a number under 2^51 rounds it to an integer, which then stands in the low bits of the sum.
#define ROUNDER_64 0x1.8p52
INLINE vhf64 small_as_double(vhi64 a) { return (vhf64)(a + (vhi64)splat_hf64(ROUNDER_64)) - ROUNDER_64; }
INLINE vhi64 small_as_integer(vhf64 a) { return (vhi64)(a + ROUNDER_64) - (vhi64)splat_hf64(ROUNDER_64); }

#ifdef X86
// Before AVX-512 no instruction converts 64-bit integers, so each of their two words is converted by a rounder.
INLINE vhf64 as_double(vhi64 a) {
    const vhf64 high = small_as_double((vhi64)((vhu64)(a ^ INT64_MIN) >> 32) - 0x80000000LL);
    return high * 0x1p32 + small_as_double(a & 0xffffffffLL);
}
INLINE vhi64 as_integer(vhf64 a) {
    const vhf64 whole = trunc_hf64(a), high = trunc_hf64(whole * 0x1p-32);
    return (vhi64)((vhu64)small_as_integer(high) << 32) + small_as_integer(whole - high * 0x1p32);
}
#else
INLINE vhf64 as_double(vhi64 a) { return CONVERT(a, vhf64); }
INLINE vhi64 as_integer(vhf64 a) { return CONVERT(a, vhi64); }
#endif
// The bits that a double cannot hold are gathered in one that it can, so that the way to float32 rounds only once.
INLINE vhf64 as_sticky_double(vhi64 a) {
    const vhi64 is_exact = (vhi64)((vhu64)(a + (1LL << 53)) >> 54) == 0;
    return as_double(select_hi64(is_exact, a, (a | ((a & 0x7ff) + 0x7ff)) & ~0x7ffLL));
}

#define CAST(S, T, V, result) \
    INLINE V cast_##S##_##T(v##S a) { return result; }
// C leaves a float that does not fit undefined. x86 gives the lowest integer, and here so does every target.
#define FITTED(T, a, limit) select_##T(abs_##T(a) < limit, a, splat_##T(-limit))
CAST(i32, i32, vi32, a)
CAST(i32, i64, vi64, paired_i64(low_joined(a, a >> 31), high_joined(a, a >> 31)))
CAST(i32, f32, vf32, CONVERT(a, vf32))
CAST(i32, f64, vf64, paired_f64(INTEGERS_AS_DOUBLES(HALF_OF(i32, a, 0)), INTEGERS_AS_DOUBLES(HALF_OF(i32, a, 1))))
CAST(i64, i32, vi32, low_words((vi32)low_i64(a), (vi32)high_i64(a)))
CAST(i64, i64, vi64, a)
CAST(i64, f32, vf32, narrowed_f32(as_sticky_double(low_i64(a)), as_sticky_double(high_i64(a))))
CAST(i64, f64, vf64, paired_f64(as_double(low_i64(a)), as_double(high_i64(a))))
CAST(f64, i32, vi32, narrowed_i32(FITTED(hf64, low_f64(a), 0x1p31), FITTED(hf64, high_f64(a), 0x1p31)))
CAST(f64, i64, vi64,
     paired_i64(as_integer(FITTED(hf64, low_f64(a), 0x1p63)), as_integer(FITTED(hf64, high_f64(a), 0x1p63))))
CAST(f64, f32, vf32, narrowed_f32(low_f64(a), high_f64(a)))
CAST(f64, f64, vf64, a)
// gcc would take the builtins for C's conversion. nearest_f32(a) is cast_f32_i32(round_f32(a)).
#if ON_AVX512 || ON_AVX2
#define TO_INTEGERS(text, a) ({ vi32 whole; __asm__(text " %1, %0" : "=v"(whole) : "v"(a)); whole; })
CAST(f32, i32, vi32, TO_INTEGERS("vcvttps2dq", a))
INLINE vi32 nearest_f32(vf32 a) { return TO_INTEGERS("vcvtps2dq", a); }
#else
CAST(f32, i32, vi32, CONVERT(FITTED(f32, a, 0x1p31f), vi32))
INLINE vi32 nearest_f32(vf32 a) { return cast_f32_i32(round_f32(a)); }
#endif
CAST(f32, f32, vf32, a)
CAST(f32, f64, vf64, paired_f64(RESIZED(cvtps2pd, HALF_OF(f32, a, 0), vhf64), RESIZED(cvtps2pd, HALF_OF(f32, a, 1), vhf64)))
CAST(f32, i64, vi64, cast_f64_i64(cast_f32_f64(a)))

#define TO_SMALL(S)                               \
    CAST(S, bool, vbool, ne_##S(a, splat_##S(0))) \
    CAST(S, i8, vi8, wrap_i8(cast_##S##_i32(a))) CAST(S, i16, vi16, wrap_i16(cast_##S##_i32(a)))
#define TO_U8(S) CAST(S, u8, vu8, wrap_u8(cast_##S##_i32(a)))
// Through float32, as PyTorch does.
#define TO_HALVES(S) \
    CAST(S, f16, vf32, cast_f32_f16(cast_##S##_f32(a))) CAST(S, bf16, vf32, cast_f32_bf16(cast_##S##_f32(a)))
#define FROM_INTEGER(S) TO_SMALL(S) TO_U8(S) TO_HALVES(S)
#define AS_I32(S, T) CAST(S, T, v##T, cast_i32_##T(a))
#define FROM_NARROW(S) AS_I32(S, i32) AS_I32(S, i64) AS_I32(S, f32) AS_I32(S, f64) FROM_INTEGER(S)
FROM_NARROW(u8)
FROM_NARROW(i8)
FROM_NARROW(i16)
FROM_INTEGER(i32)
FROM_INTEGER(i64)
TO_SMALL(f32)
TO_U8(f32)
TO_SMALL(f64)
CAST(f64, u8, vu8, cast_i64_u8(cast_f64_i64(a)))
TO_HALVES(f64)

#define FROM_BOOL(T) CAST(bool, T, v##T, select_##T(a, splat_##T(1), splat_##T(0)))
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
