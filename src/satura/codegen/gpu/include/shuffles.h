// Part of the preludes of CUDA and Metal: the value that lane `lane ^ mask` holds. All 32 lanes must take part.

#define SHUFFLE(T, R, result) \
    INLINE R shuffle_xor_##T(R a, int mask AND_HERE) { return result; }
#define SWAPPED(bits) shuffle_xor_bits(u32(bits), mask FROM_HERE)
SHUFFLE(bool, bool, SWAPPED(a) != 0)
SHUFFLE(u8, i32, i32(SWAPPED(a)))
SHUFFLE(i8, i32, i32(SWAPPED(a)))
SHUFFLE(i16, i32, i32(SWAPPED(a)))
SHUFFLE(i32, i32, i32(SWAPPED(a)))
SHUFFLE(i64, i64, i64(u64(SWAPPED(u64(a) >> 32)) << 32 | u64(SWAPPED(a))))
SHUFFLE(f32, f32, from_bits_f32(SWAPPED(to_bits_f32(a))))
#ifdef HAS_F64
SHUFFLE(f64, f64, from_bits_f64(u64(shuffle_xor_i64(i64(to_bits_f64(a)), mask FROM_HERE))))
#endif
