// Conversions. All go through i32 or f32, as on the CPU. A float that does not fit an integer gives the lowest one.

fn cast_f32_i32(a: f32) -> i32 { return select(bitcast<i32>(SIGN_BIT), i32(a), size_bits(a) < 0x4f000000u); }

fn cast_f32_i64(a: f32) -> i64_t {
    let parts = parts_of(a);
    let fractional = i64_t(parts.digits >> u32(clamp(-parts.exponent, 0, 31)), 0u);
    let size = shifted_left(fractional, u32(clamp(parts.exponent, 0, 63)));
    return select(i64_t(0u, SIGN_BIT), negated_if(has_sign_bit(a), size), size_bits(a) < 0x5f000000u);
}

// Converts the top 32 bits. The lowest of them is a sticky bit for all the others, so that it rounds once.
fn cast_i64_f32(a: i64_t) -> f32 {
    let shift = leading_zeros_u64(abs_i64(a)) & 63u;
    let top = shifted_left(abs_i64(a), shift);
    let size = f32(top.y | min(top.x, 1u)) * power_of_two(32 - i32(shift));
    return select(size, neg_f32(size), is_negative_i64(a));
}

fn cast_bool_bool(a: bool) -> bool { return a; }
fn cast_bool_u8(a: bool) -> i32 { return i32(a); }
fn cast_bool_i8(a: bool) -> i32 { return i32(a); }
fn cast_bool_i16(a: bool) -> i32 { return i32(a); }
fn cast_bool_i32(a: bool) -> i32 { return i32(a); }
fn cast_bool_i64(a: bool) -> i64_t { return i64_t(u32(a), 0u); }
fn cast_bool_f16(a: bool) -> f32 { return f32(a); }
fn cast_bool_bf16(a: bool) -> f32 { return f32(a); }
fn cast_bool_f32(a: bool) -> f32 { return f32(a); }

fn cast_u8_bool(a: i32) -> bool { return a != 0; }
fn cast_u8_u8(a: i32) -> i32 { return a; }
fn cast_u8_i8(a: i32) -> i32 { return wrap_i8(a); }
fn cast_u8_i16(a: i32) -> i32 { return wrap_i16(a); }
fn cast_u8_i32(a: i32) -> i32 { return a; }
fn cast_u8_i64(a: i32) -> i64_t { return i64_t(u32(a), 0u); }
fn cast_u8_f16(a: i32) -> f32 { return f32(a); }
fn cast_u8_bf16(a: i32) -> f32 { return f32(a); }
fn cast_u8_f32(a: i32) -> f32 { return f32(a); }

fn cast_i8_bool(a: i32) -> bool { return a != 0; }
fn cast_i8_u8(a: i32) -> i32 { return wrap_u8(a); }
fn cast_i8_i8(a: i32) -> i32 { return a; }
fn cast_i8_i16(a: i32) -> i32 { return wrap_i16(a); }
fn cast_i8_i32(a: i32) -> i32 { return a; }
fn cast_i8_i64(a: i32) -> i64_t { return i64_t(u32(a), u32(a >> 31u)); }
fn cast_i8_f16(a: i32) -> f32 { return f32(a); }
fn cast_i8_bf16(a: i32) -> f32 { return f32(a); }
fn cast_i8_f32(a: i32) -> f32 { return f32(a); }

fn cast_i16_bool(a: i32) -> bool { return a != 0; }
fn cast_i16_u8(a: i32) -> i32 { return wrap_u8(a); }
fn cast_i16_i8(a: i32) -> i32 { return wrap_i8(a); }
fn cast_i16_i16(a: i32) -> i32 { return a; }
fn cast_i16_i32(a: i32) -> i32 { return a; }
fn cast_i16_i64(a: i32) -> i64_t { return i64_t(u32(a), u32(a >> 31u)); }
fn cast_i16_f16(a: i32) -> f32 { return unpack_f16(pack_f16(f32(a))); }
fn cast_i16_bf16(a: i32) -> f32 { return unpack_bf16(pack_bf16(f32(a))); }
fn cast_i16_f32(a: i32) -> f32 { return f32(a); }

fn cast_i32_bool(a: i32) -> bool { return a != 0; }
fn cast_i32_u8(a: i32) -> i32 { return wrap_u8(a); }
fn cast_i32_i8(a: i32) -> i32 { return wrap_i8(a); }
fn cast_i32_i16(a: i32) -> i32 { return wrap_i16(a); }
fn cast_i32_i32(a: i32) -> i32 { return a; }
fn cast_i32_i64(a: i32) -> i64_t { return i64_t(u32(a), u32(a >> 31u)); }
fn cast_i32_f16(a: i32) -> f32 { return unpack_f16(pack_f16(f32(a))); }
fn cast_i32_bf16(a: i32) -> f32 { return unpack_bf16(pack_bf16(f32(a))); }
fn cast_i32_f32(a: i32) -> f32 { return f32(a); }

fn cast_i64_bool(a: i64_t) -> bool { return any(a != i64_t()); }
fn cast_i64_u8(a: i64_t) -> i32 { return wrap_u8(i32(a.x)); }
fn cast_i64_i8(a: i64_t) -> i32 { return wrap_i8(i32(a.x)); }
fn cast_i64_i16(a: i64_t) -> i32 { return wrap_i16(i32(a.x)); }
fn cast_i64_i32(a: i64_t) -> i32 { return i32(a.x); }
fn cast_i64_i64(a: i64_t) -> i64_t { return a; }
fn cast_i64_f16(a: i64_t) -> f32 { return unpack_f16(pack_f16(cast_i64_f32(a))); }
fn cast_i64_bf16(a: i64_t) -> f32 { return unpack_bf16(pack_bf16(cast_i64_f32(a))); }

fn cast_f32_bool(a: f32) -> bool { return !is_zero(a); }
fn cast_f32_u8(a: f32) -> i32 { return wrap_u8(cast_f32_i32(a)); }
fn cast_f32_i8(a: f32) -> i32 { return wrap_i8(cast_f32_i32(a)); }
fn cast_f32_i16(a: f32) -> i32 { return wrap_i16(cast_f32_i32(a)); }
fn cast_f32_f16(a: f32) -> f32 { return unpack_f16(pack_f16(a)); }
fn cast_f32_bf16(a: f32) -> f32 { return unpack_bf16(pack_bf16(a)); }
fn cast_f32_f32(a: f32) -> f32 { return a; }
