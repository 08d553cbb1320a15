// Part of vector.h: the dot products of targets/dots.py. add_dot_T(a, b, sum) adds, in each lane, the products of the
// members of a's word and b's. Without the instruction they are still right, so that a saved plan runs anywhere.

// Compilers disagree on the builtins' names and types.
#define BY_INSTRUCTION(text, registers) \
    __asm__(text " %2, %1, %0" : "+" registers(sum) : registers(a), registers(b)); \
    return sum

#define SIGNED_MEMBER(word, n, bits) ((vi32)((vu32)word << (32 - bits - bits * n)) >> (32 - bits))
#define UNSIGNED_BYTE(word, n, bits) (word >> 8 * n & 255)
#define BY_MEMBER(left, bits)                                                                                    \
    UNROLL for (int n = 0; n < 32 / bits; n++) sum = add_i32(sum, left(a, n, bits) * SIGNED_MEMBER(b, n, bits)); \
    return sum

INLINE vi32 add_dot_u8_i8_i32(vi32 a, vi32 b, vi32 sum) {
#if ON_AVX512 && defined(__AVX512VNNI__)
    BY_INSTRUCTION("vpdpbusd", "v");
#elif ON_AVX2 && defined(__AVXVNNI__)
    BY_INSTRUCTION("%{vex%} vpdpbusd", "x");
#else
    BY_MEMBER(UNSIGNED_BYTE, 8);
#endif
}

// Each pair of products saturates at 16 bits.
INLINE vi32 add_dot_u8_i7_i32(vi32 a, vi32 b, vi32 sum) {
#if (ON_AVX512 && defined(__AVX512BW__)) || ON_AVX2
    vi32 products;
    __asm__("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
            : "+v"(sum), "=&v"(products)
            : "v"(a), "v"(b), "v"(splat_i32(0x10001)));
#else
    UNROLL for (int n = 0; n < 4; n += 2) {
        const vi32 first = UNSIGNED_BYTE(a, n, 8) * SIGNED_MEMBER(b, n, 8);
        const vi32 pair = first + UNSIGNED_BYTE(a, (n + 1), 8) * SIGNED_MEMBER(b, (n + 1), 8);
        sum = add_i32(sum, min_i32(max_i32(pair, splat_i32(INT16_MIN)), splat_i32(INT16_MAX)));
    }
#endif
    return sum;
}

INLINE vi32 add_dot_i8_i32(vi32 a, vi32 b, vi32 sum) {
#if ON_NEON && defined(__ARM_FEATURE_DOTPROD)
    return (vi32)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b);
#else
    BY_MEMBER(SIGNED_MEMBER, 8);
#endif
}

INLINE vi32 add_dot_i16_i32(vi32 a, vi32 b, vi32 sum) {
#if ON_AVX512 && defined(__AVX512VNNI__)
    BY_INSTRUCTION("vpdpwssd", "v");
#elif ON_AVX2 && defined(__AVXVNNI__)
    BY_INSTRUCTION("%{vex%} vpdpwssd", "x");
#elif (ON_AVX512 && defined(__AVX512BW__)) || ON_AVX2
    // As one statement, or gcc computes all products of a register tile first, and runs out of registers.
    vi32 products;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
    return sum;
#else
    BY_MEMBER(SIGNED_MEMBER, 16);
#endif
}

// The instruction takes subnormal numbers for zero.
INLINE vf32 add_dot_bf16_f32(vf32 a, vf32 b, vf32 sum) {
#if ON_AVX512 && defined(__AVX512BF16__)
    BY_INSTRUCTION("vdpbf16ps", "v");
#else
    sum = fma_f32((vf32)((vu32)a & 0xffff0000), (vf32)((vu32)b & 0xffff0000), sum);
    return fma_f32((vf32)((vu32)a << 16), (vf32)((vu32)b << 16), sum);
#endif
}

#define DOT(name, T) \
    INLINE v##T name##_##T(v##T a, v##T b) { return add_##name##_##T(a, b, (v##T){0}); }
DOT(dot_u8_i8, i32)
DOT(dot_u8_i7, i32)
DOT(dot_i8, i32)
DOT(dot_i16, i32)
DOT(dot_bf16, f32)
INLINE vf32 pair_bf16_f32(vf32 a, vf32 b) { return (vf32)((vu32)cast_f32_bf16(a) >> 16 | (vu32)cast_f32_bf16(b)); }
INLINE vi32 pair_i16_i32(vi32 a, vi32 b) { return (vi32)((vu32)b << 16) | (a & 0xffff); }
INLINE vi16 pair_i8_i16(vi16 a, vi16 b) { return wrap_i16((vi32)((vu32)b << 8) | (a & 0xff)); }
