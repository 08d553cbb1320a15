// The float functions whose results are exact or rounded once, and the 16-bit formats.
//
// WGSL lets a compiler assume that no value is NaN or infinite, and regroup arithmetic. Mesa turns x * 0 into 0 and
// (a + b) - b into a. So operands pass through an exclusive or with zeros that it cannot see, which the runtime binds,
// and NaN is told by its bits. A device may still flush subnormals to zero in arithmetic.

@group(1) @binding(0) var<uniform> unseen_zeros: vec4<u32>;

const SIGN_BIT = 0x80000000u;
const INFINITY_BITS = 0x7f800000u;

fn from_bits_f32(bits: u32) -> f32 { return bitcast<f32>(bits ^ unseen_zeros.x); }
fn reinterpret_f32(a: f32) -> i32 { return bitcast<i32>(a); }
fn reinterpret_i32(a: i32) -> f32 { return from_bits_f32(bitcast<u32>(a)); }
fn hidden(a: f32) -> f32 { return from_bits_f32(bitcast<u32>(a)); }
// The compiler cannot tell that this equals hidden(a), so it cannot simplify a - a or a / a.
fn hidden_apart(a: f32) -> f32 { return bitcast<f32>(bitcast<u32>(a) ^ unseen_zeros.y); }

fn infinity() -> f32 { return from_bits_f32(INFINITY_BITS); }
fn not_a_number() -> f32 { return from_bits_f32(0x7fc00000u); }
fn size_bits(a: f32) -> u32 { return bitcast<u32>(a) & (~SIGN_BIT ^ unseen_zeros.x); }
fn has_sign_bit(a: f32) -> bool { return bitcast<u32>(a) >= SIGN_BIT; }
fn is_zero(a: f32) -> bool { return size_bits(a) == 0u; }
fn is_finite(a: f32) -> bool { return size_bits(a) < INFINITY_BITS; }
fn is_nan(a: f32) -> bool { return size_bits(a) > INFINITY_BITS; }
fn either_is_nan(a: f32, b: f32) -> bool { return max(size_bits(a), size_bits(b)) > INFINITY_BITS; }
fn nan_if(condition: bool, a: f32) -> f32 { return select(a, not_a_number(), condition); }
// For k from -126 to 127.
fn power_of_two(k: i32) -> f32 { return bitcast<f32>(u32(k + 127) << 23u); }

fn select_f32(condition: bool, a: f32, b: f32) -> f32 { return select(b, a, condition); }
fn lt_f32(a: f32, b: f32) -> bool { return (hidden(a) < hidden(b)) & !either_is_nan(a, b); }
fn le_f32(a: f32, b: f32) -> bool { return (hidden(a) <= hidden(b)) & !either_is_nan(a, b); }
fn eq_f32(a: f32, b: f32) -> bool { return (hidden(a) == hidden(b)) & !either_is_nan(a, b); }
fn ne_f32(a: f32, b: f32) -> bool { return !eq_f32(a, b); }
fn max_f32(a: f32, b: f32) -> f32 { return nan_if(either_is_nan(a, b), max(a, b)); }
fn min_f32(a: f32, b: f32) -> f32 { return nan_if(either_is_nan(a, b), min(a, b)); }

fn neg_f32(a: f32) -> f32 { return bitcast<f32>(bitcast<u32>(a) ^ SIGN_BIT); }
fn abs_f32(a: f32) -> f32 { return bitcast<f32>(size_bits(a)); }
fn copysign_f32(a: f32, b: f32) -> f32 { return bitcast<f32>(size_bits(a) | (bitcast<u32>(b) & SIGN_BIT)); }

fn add_f32(a: f32, b: f32) -> f32 { return hidden(a) + hidden_apart(b); }
fn sub_f32(a: f32, b: f32) -> f32 { return hidden(a) - hidden_apart(b); }
fn mul_f32(a: f32, b: f32) -> f32 { return hidden(a) * hidden_apart(b); }
// The step of a sum of products, which may be regrouped, and may round once or twice.
fn fma_f32(a: f32, b: f32, c: f32) -> f32 { return fma(a, b, c); }
fn sqrt_f32(a: f32) -> f32 { return sqrt(hidden(a)); }
fn recip_f32(a: f32) -> f32 { return div_f32(1.0, a); }

// A GPU multiplies by the reciprocal, which for a huge divisor would be flushed to zero.
fn div_f32(a: f32, b: f32) -> f32 {
    let huge = size_bits(b) > 0x7e800000u;
    return hidden(select(a, a * 0.25, huge)) / hidden_apart(select(b, b * 0.25, huge));
}

// From 2^23 on, a float is an integer already.
fn made_whole(a: f32, whole: f32) -> f32 { return select(a, copysign_f32(whole, a), size_bits(a) < 0x4b000000u); }
fn floor_f32(a: f32) -> f32 { return made_whole(a, floor(a)); }
fn ceil_f32(a: f32) -> f32 { return made_whole(a, ceil(a)); }
fn trunc_f32(a: f32) -> f32 { return made_whole(a, trunc(a)); }
fn round_f32(a: f32) -> f32 { return made_whole(a, round(a)); }

// The size of a finite float other than 0, as digits * 2^exponent, with the highest of 24 digits set.
struct FloatParts { digits: u32, exponent: i32 }

fn parts_of(a: f32) -> FloatParts {
    let field = size_bits(a) >> 23u;
    let digits = (size_bits(a) & 0x7fffffu) | (min(field, 1u) << 23u);
    let shift = countLeadingZeros(digits) - 8u;
    return FloatParts(digits << shift, i32(max(field, 1u)) - 150 - i32(shift));
}

// a * 2^k, for k from -252 to 254.
fn scaled(a: f32, k: i32) -> f32 { return hidden(hidden(a) * power_of_two(k >> 1u)) * power_of_two(k - (k >> 1u)); }

// a * b mod m, for numbers below 2^24.
fn product_modulo(a: u32, b: u32, m: u32) -> u32 {
    let high = a * (b >> 16u) % m;
    let middle = ((high << 8u) % m + a * ((b >> 8u) & 0xffu) % m) % m;
    return ((middle << 8u) % m + a * (b & 0xffu) % m) % m;
}

fn square_and_double(power: u32, bit: u32, m: u32) -> u32 { return (product_modulo(power, power, m) << (bit & 1u)) % m; }

// Exact, on the digits. Like every function of the prelude it has no loop: some adapters ration their turns.
fn fmod_f32(a: f32, b: f32) -> f32 {
    if !is_finite(a) | is_nan(b) | is_zero(b) { return not_a_number(); }
    if size_bits(a) < size_bits(b) { return a; }
    let x = parts_of(a);
    let y = parts_of(b);
    let gap = u32(x.exponent - y.exponent);
    var power = (1u << (gap >> 4u)) % y.digits;
    power = square_and_double(power, gap >> 3u, y.digits);
    power = square_and_double(power, gap >> 2u, y.digits);
    power = square_and_double(power, gap >> 1u, y.digits);
    power = square_and_double(power, gap, y.digits);
    return copysign_f32(scaled(f32(product_modulo(x.digits, power, y.digits)), y.exponent), a);
}

fn rounded_up_f32(rest: f32, b: f32) -> bool { return !is_zero(rest) & (has_sign_bit(rest) != has_sign_bit(b)); }

fn mod_f32(a: f32, b: f32) -> f32 {
    let rest = fmod_f32(a, b);
    return select(rest, add_f32(rest, b), rounded_up_f32(rest, b));
}

// Through the exact remainder, since a / b can round up to a whole number: 1 // 0.1 is 9.
fn floordiv_f32(a: f32, b: f32) -> f32 {
    let quotient = div_f32(a, b);
    let rest = fmod_f32(a, b);
    let near = sub_f32(div_f32(sub_f32(a, rest), b), f32(rounded_up_f32(rest, b)));
    let below = floor_f32(near);
    let whole = add_f32(below, f32(lt_f32(0.5, sub_f32(near, below))));
    return select(select(whole, copysign_f32(0.0, quotient), is_zero(near)), quotient, is_zero(b));
}

// On the bits, since WGSL's own conversions may round either way and lose subnormals, infinities and NaN.

fn shifted_to_nearest(bits: u32, shift: u32) -> u32 {
    return (bits + (1u << (shift - 1u)) - 1u + ((bits >> shift) & 1u)) >> shift;
}

fn unpack_bf16(bits: u32) -> f32 { return bitcast<f32>(bits << 16u); }
fn pack_bf16(a: f32) -> u32 { return select(shifted_to_nearest(bitcast<u32>(a), 16u), 0x7fc0u, is_nan(a)); }
