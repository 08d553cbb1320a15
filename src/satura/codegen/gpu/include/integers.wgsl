// bool, and the integers of up to 32 bits.

fn select_bool(condition: bool, a: bool, b: bool) -> bool { return select(b, a, condition); }
fn not_bool(a: bool) -> bool { return !a; }
fn eq_bool(a: bool, b: bool) -> bool { return a == b; }
fn ne_bool(a: bool, b: bool) -> bool { return a != b; }
fn and_bool(a: bool, b: bool) -> bool { return a & b; }
fn or_bool(a: bool, b: bool) -> bool { return a | b; }
fn xor_bool(a: bool, b: bool) -> bool { return a != b; }

fn select_i32(condition: bool, a: i32, b: i32) -> i32 { return select(b, a, condition); }
fn lt_i32(a: i32, b: i32) -> bool { return a < b; }
fn le_i32(a: i32, b: i32) -> bool { return a <= b; }
fn eq_i32(a: i32, b: i32) -> bool { return a == b; }
fn ne_i32(a: i32, b: i32) -> bool { return a != b; }
fn max_i32(a: i32, b: i32) -> i32 { return max(a, b); }
fn min_i32(a: i32, b: i32) -> i32 { return min(a, b); }
fn not_i32(a: i32) -> i32 { return ~a; }
fn and_i32(a: i32, b: i32) -> i32 { return a & b; }
fn or_i32(a: i32, b: i32) -> i32 { return a | b; }
fn xor_i32(a: i32, b: i32) -> i32 { return a ^ b; }
fn neg_i32(a: i32) -> i32 { return -a; }
fn abs_i32(a: i32) -> i32 { return abs(a); }
fn add_i32(a: i32, b: i32) -> i32 { return a + b; }
fn sub_i32(a: i32, b: i32) -> i32 { return a - b; }
fn mul_i32(a: i32, b: i32) -> i32 { return a * b; }
fn shl_i32(a: i32, b: i32) -> i32 { return select(0, a << (u32(b) & 31u), u32(b) < 32u); }
fn shr_i32(a: i32, b: i32) -> i32 { return a >> min(u32(b), 31u); }

// WGSL defines the lowest integer over -1 as itself. Vulkan leaves % of a negative number undefined.
fn truncdiv_i32(a: i32, b: i32) -> i32 { return a / b; }
fn fmod_i32(a: i32, b: i32) -> i32 { return a - a / b * b; }
fn rounded_up_i32(rest: i32, b: i32) -> bool { return (rest != 0) & ((rest ^ b) < 0); }
fn floordiv_i32(a: i32, b: i32) -> i32 { return a / b - i32(rounded_up_i32(fmod_i32(a, b), b)); }
fn mod_i32(a: i32, b: i32) -> i32 { return a - floordiv_i32(a, b) * b; }

// Narrow integers compute in 32 bits, then wrap the results that can leave their range.

fn wrap_u8(a: i32) -> i32 { return a & 0xff; }
fn select_u8(condition: bool, a: i32, b: i32) -> i32 { return select(b, a, condition); }
fn lt_u8(a: i32, b: i32) -> bool { return a < b; }
fn le_u8(a: i32, b: i32) -> bool { return a <= b; }
fn eq_u8(a: i32, b: i32) -> bool { return a == b; }
fn ne_u8(a: i32, b: i32) -> bool { return a != b; }
fn max_u8(a: i32, b: i32) -> i32 { return max(a, b); }
fn min_u8(a: i32, b: i32) -> i32 { return min(a, b); }
fn not_u8(a: i32) -> i32 { return wrap_u8(~a); }
fn and_u8(a: i32, b: i32) -> i32 { return a & b; }
fn or_u8(a: i32, b: i32) -> i32 { return a | b; }
fn xor_u8(a: i32, b: i32) -> i32 { return a ^ b; }
fn neg_u8(a: i32) -> i32 { return wrap_u8(-a); }
fn abs_u8(a: i32) -> i32 { return wrap_u8(abs(a)); }
fn add_u8(a: i32, b: i32) -> i32 { return wrap_u8(a + b); }
fn sub_u8(a: i32, b: i32) -> i32 { return wrap_u8(a - b); }
fn mul_u8(a: i32, b: i32) -> i32 { return wrap_u8(a * b); }
fn shl_u8(a: i32, b: i32) -> i32 { return wrap_u8(shl_i32(a, b)); }
fn shr_u8(a: i32, b: i32) -> i32 { return shr_i32(a, b); }
fn truncdiv_u8(a: i32, b: i32) -> i32 { return wrap_u8(truncdiv_i32(a, b)); }
fn fmod_u8(a: i32, b: i32) -> i32 { return fmod_i32(a, b); }
fn floordiv_u8(a: i32, b: i32) -> i32 { return wrap_u8(floordiv_i32(a, b)); }
fn mod_u8(a: i32, b: i32) -> i32 { return mod_i32(a, b); }

fn wrap_i8(a: i32) -> i32 { return extractBits(a, 0u, 8u); }
fn select_i8(condition: bool, a: i32, b: i32) -> i32 { return select(b, a, condition); }
fn lt_i8(a: i32, b: i32) -> bool { return a < b; }
fn le_i8(a: i32, b: i32) -> bool { return a <= b; }
fn eq_i8(a: i32, b: i32) -> bool { return a == b; }
fn ne_i8(a: i32, b: i32) -> bool { return a != b; }
fn max_i8(a: i32, b: i32) -> i32 { return max(a, b); }
fn min_i8(a: i32, b: i32) -> i32 { return min(a, b); }
fn not_i8(a: i32) -> i32 { return wrap_i8(~a); }
fn and_i8(a: i32, b: i32) -> i32 { return a & b; }
fn or_i8(a: i32, b: i32) -> i32 { return a | b; }
fn xor_i8(a: i32, b: i32) -> i32 { return a ^ b; }
fn neg_i8(a: i32) -> i32 { return wrap_i8(-a); }
fn abs_i8(a: i32) -> i32 { return wrap_i8(abs(a)); }
fn add_i8(a: i32, b: i32) -> i32 { return wrap_i8(a + b); }
fn sub_i8(a: i32, b: i32) -> i32 { return wrap_i8(a - b); }
fn mul_i8(a: i32, b: i32) -> i32 { return wrap_i8(a * b); }
fn shl_i8(a: i32, b: i32) -> i32 { return wrap_i8(shl_i32(a, b)); }
fn shr_i8(a: i32, b: i32) -> i32 { return shr_i32(a, b); }
fn truncdiv_i8(a: i32, b: i32) -> i32 { return wrap_i8(truncdiv_i32(a, b)); }
fn fmod_i8(a: i32, b: i32) -> i32 { return fmod_i32(a, b); }
fn floordiv_i8(a: i32, b: i32) -> i32 { return wrap_i8(floordiv_i32(a, b)); }
fn mod_i8(a: i32, b: i32) -> i32 { return mod_i32(a, b); }

fn wrap_i16(a: i32) -> i32 { return extractBits(a, 0u, 16u); }
fn select_i16(condition: bool, a: i32, b: i32) -> i32 { return select(b, a, condition); }
fn lt_i16(a: i32, b: i32) -> bool { return a < b; }
fn le_i16(a: i32, b: i32) -> bool { return a <= b; }
fn eq_i16(a: i32, b: i32) -> bool { return a == b; }
fn ne_i16(a: i32, b: i32) -> bool { return a != b; }
fn max_i16(a: i32, b: i32) -> i32 { return max(a, b); }
fn min_i16(a: i32, b: i32) -> i32 { return min(a, b); }
fn not_i16(a: i32) -> i32 { return wrap_i16(~a); }
fn and_i16(a: i32, b: i32) -> i32 { return a & b; }
fn or_i16(a: i32, b: i32) -> i32 { return a | b; }
fn xor_i16(a: i32, b: i32) -> i32 { return a ^ b; }
fn neg_i16(a: i32) -> i32 { return wrap_i16(-a); }
fn abs_i16(a: i32) -> i32 { return wrap_i16(abs(a)); }
fn add_i16(a: i32, b: i32) -> i32 { return wrap_i16(a + b); }
fn sub_i16(a: i32, b: i32) -> i32 { return wrap_i16(a - b); }
fn mul_i16(a: i32, b: i32) -> i32 { return wrap_i16(a * b); }
fn shl_i16(a: i32, b: i32) -> i32 { return wrap_i16(shl_i32(a, b)); }
fn shr_i16(a: i32, b: i32) -> i32 { return shr_i32(a, b); }
fn truncdiv_i16(a: i32, b: i32) -> i32 { return wrap_i16(truncdiv_i32(a, b)); }
fn fmod_i16(a: i32, b: i32) -> i32 { return fmod_i32(a, b); }
fn floordiv_i16(a: i32, b: i32) -> i32 { return wrap_i16(floordiv_i32(a, b)); }
fn mod_i16(a: i32, b: i32) -> i32 { return mod_i32(a, b); }

// Symbolic sizes. A kernel is given the values of those symbols that it mentions, four to an element.

@group(1) @binding(1) var<uniform> symbol_values: array<vec4<i32>, 16>;
fn floor_div(a: i32, b: i32) -> i32 { return floordiv_i32(a, b); }
fn floor_mod(a: i32, b: i32) -> i32 { return mod_i32(a, b); }
