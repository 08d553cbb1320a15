// Transcendental functions. WGSL's own promise only an absolute error, or one that grows with the operand, and nothing
// for infinities and NaN. These need no fused multiply-add. Where the order of operations matters, they use add_f32 and
// its like, which no compiler can regroup.

const LOG2_E = 1.44269504f;
const LN2_HEAD = 0.69314575f;  // An exponent times it is exact.
const LN2_TAIL = 1.4286068e-06f;
const QUARTER_PI = 0.785398163f;

// The upper 12 digits, so that the product of two such is exact.
fn head_of(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) & 0xfffff000u); }

// expm1(head + tail - k log(2)), where that is small.
fn reduced_expm1(head: f32, tail: f32, k: f32) -> f32 {
    let r = add_f32(sub_f32(head, k * LN2_HEAD), tail - k * LN2_TAIL);
    return add_f32(r, r * r * expm1_polynomial(r));
}

// 2^shift exp(head + tail), for operands that are not NaN.
fn scaled_exp(head: f32, tail: f32, shift: i32) -> f32 {
    let x = head + tail;
    let k = round(clamp(x, -105.0, 90.0) * LOG2_E);
    let result = scaled(1.0 + reduced_expm1(head, tail, k), i32(k) + shift);
    return select(select(result, infinity(), x > 90.0), 0.0, x < -105.0);
}

fn exp_f32(x: f32) -> f32 {
    let bounded = clamp(x, -105.0, 90.0);
    let k = round(bounded * LOG2_E);
    return nan_if(is_nan(x), scaled(1.0 + reduced_expm1(bounded, 0.0, k), i32(k)));
}

fn exp_nonpositive_f32(x: f32) -> f32 { return exp_f32(x); }

// expm1(x) = 2^k expm1(r) + (2^k - 1), computed at half scale because k reaches 128.
fn expm1_f32(x: f32) -> f32 {
    let bounded = clamp(x, -20.0, 89.0);
    let k = round(bounded * LOG2_E);
    let scale = power_of_two(i32(k) - 1);
    let halved = add_f32(reduced_expm1(bounded, 0.0, k) * scale, scale - 0.5);
    return select(mul_f32(halved, 2.0), x, is_nan(x) | (size_bits(x) < 0x33000000u));
}

fn cosh_f32(x: f32) -> f32 {
    let halved = scaled_exp(min(abs_f32(x), 100.0), 0.0, -1);
    return nan_if(is_nan(x), add_f32(halved, div_f32(0.25, halved)));
}

fn sinh_f32(x: f32) -> f32 {
    let size = min(abs_f32(x), 100.0);
    let e = expm1_f32(size);
    let result = select(mul_f32(add_f32(e, div_f32(e, e + 1.0)), 0.5), scaled_exp(size, 0.0, -1), size > 10.0);
    return nan_if(is_nan(x), copysign_f32(result, x));
}

fn tanh_f32(x: f32) -> f32 {
    let size = min(abs_f32(x), 10.0);
    let e = expm1_f32(2.0 * size);
    let result = select(min(hidden(e) / add_f32(e, 2.0), 1.0), 1.0, size > 9.05);
    return nan_if(is_nan(x), copysign_f32(result, x));
}

fn small_erf(x: f32) -> f32 { return add_f32(x, x * erf_polynomial(x * x)); }

// For x from 1/4 on. The square is split, since exp would magnify its rounding.
fn large_erfc(size: f32) -> f32 {
    let x = min(size, 10.5);
    let head = head_of(x);
    let factor = erfc_polynomial((x - 2.0) / (x + 2.0)) / (x + 0.5);
    return mul_f32(scaled_exp(-mul_f32(head, head), -mul_f32(sub_f32(x, head), x + head), 0), factor);
}

fn erf_f32(x: f32) -> f32 {
    let size = abs_f32(x);
    return nan_if(is_nan(x), copysign_f32(select(1.0 - large_erfc(size), small_erf(size), size < 1.0), x));
}

fn erfc_f32(x: f32) -> f32 {
    let large = large_erfc(abs_f32(x));
    let result = select(select(large, 2.0 - large, x < 0.0), sub_f32(1.0, small_erf(x)), (x > -1.0) & (x < 0.5));
    return nan_if(is_nan(x), result);
}

// |x| = 2^k (1 + f), where 1 + f is within a factor of sqrt(2) of 1. Gives k and f, both exact.
fn near_one(x: f32) -> vec2<f32> {
    let parts = parts_of(x);
    let above = parts.digits > 0xb504f3u;
    let f = f32(i32(select(parts.digits << 1u, parts.digits, above)) - 0x1000000) * 0x1p-24f;
    return vec2(f32(parts.exponent + 23 + i32(above)), hidden(f));
}

fn log_f32(x: f32) -> f32 {
    let k = near_one(x).x;
    let f = near_one(x).y;
    let result = add_f32(k * LN2_HEAD, add_f32(f, f * f * log_polynomial(f) + k * LN2_TAIL));
    return select(nan_if(has_sign_bit(x), select(x, result, is_finite(x))), neg_f32(infinity()), is_zero(x));
}

// log(1 + x), and a first-order term for what rounding that sum lost.
fn log1p_f32(x: f32) -> f32 {
    let sum = add_f32(x, 1.0);
    let plain = log_f32(sum);
    let mended = add_f32(plain, div_f32(sub_f32(x, sub_f32(sum, 1.0)), sum));
    return select(select(plain, mended, lt_f32(abs_f32(plain), 20.0)), x, eq_f32(sum, 1.0));
}

// log(2 x) for a large x, beside which 1 is nothing.
fn log_of_twice(x: f32) -> f32 { return add_f32(log_f32(x), LN2_HEAD + LN2_TAIL); }

fn asinh_f32(x: f32) -> f32 {
    let size = abs_f32(x);
    let square = mul_f32(size, size);
    let moderate = log1p_f32(add_f32(size, div_f32(square, 1.0 + sqrt_f32(1.0 + square))));
    return copysign_f32(select(log_of_twice(size), moderate, lt_f32(size, 8192.0)), x);
}

fn acosh_f32(x: f32) -> f32 {
    let over = sub_f32(x, 1.0);
    let moderate = log1p_f32(add_f32(over, sqrt_f32(mul_f32(over, add_f32(x, 1.0)))));
    return nan_if(lt_f32(x, 1.0), select(log_of_twice(x), moderate, lt_f32(x, 8192.0)));
}

fn atanh_f32(x: f32) -> f32 {
    let size = abs_f32(x);
    let result = mul_f32(0.5, log1p_f32(div_f32(2.0 * size, sub_f32(1.0, size))));
    return nan_if(lt_f32(1.0, size), copysign_f32(result, x));
}

// log|x| to some 30 bits, as 12 digits and the rest. log(1 + f) = 2 atanh(s), where s = f / (2 + f).
fn long_log(x: f32) -> vec2<f32> {
    let k = near_one(x).x;
    let f = near_one(x).y;
    let s_head = head_of(f / (2.0 + f));
    let missed = sub_f32(sub_f32(sub_f32(f, 2.0 * s_head), s_head * head_of(f)), s_head * sub_f32(f, head_of(f)));
    let s_tail = hidden(missed) / (2.0 + f);
    let s = add_f32(s_head, s_tail);
    let z = s * s;
    let series = s * z * (2.0 / 3.0 + z * (2.0 / 5.0 + z * (2.0 / 7.0 + z * (2.0 / 9.0 + z * (2.0 / 11.0)))));
    let small = 2.0 * s_tail + k * LN2_TAIL;
    let head = head_of(k * LN2_HEAD + 2.0 * s_head + series + small);
    return vec2(head, add_f32(add_f32(add_f32(sub_f32(k * LN2_HEAD, head), 2.0 * s_head), series), small));
}

fn pow_f32(x: f32, y: f32) -> f32 {
    if is_zero(y) | eq_f32(x, 1.0) { return 1.0; }
    if either_is_nan(x, y) { return not_a_number(); }
    if y == 1.0 { return x; }
    if y == 2.0 { return mul_f32(x, x); }
    let bounded = clamp(y, -0x1p40f, 0x1p40f);  // Any greater one gives the same 0, 1 or infinity.
    let whole = trunc_f32(bounded) == bounded;
    let odd = whole & (trunc_f32(bounded * 0.5) != bounded * 0.5);
    var size = select(0.0, infinity(), is_zero(x) == has_sign_bit(y));
    if is_finite(x) & !is_zero(x) {
        let logarithm = long_log(x);
        let head = head_of(bounded);
        let tail = add_f32(sub_f32(bounded, head) * logarithm.x, bounded * logarithm.y);
        size = nan_if(has_sign_bit(x) & !whole, scaled_exp(mul_f32(head, logarithm.x), tail, 0));
    }
    return select(size, copysign_f32(size, x), odd);
}

// |x| = (4 n + quadrant) pi / 2 + rest, with |rest| at most pi / 4.
struct Angle { quadrant: u32, rest: f32 }

// Multiplies by 2 / pi in fixed point, with just the 96 digits that bear on the quadrant and the rest.
fn reduced_angle(x: f32) -> Angle {
    if !is_finite(x) { return Angle(0u, not_a_number()); }
    if abs_f32(x) <= QUARTER_PI { return Angle(0u, abs_f32(x)); }
    let parts = parts_of(x);
    let word = u32(parts.exponent + 30) >> 5u;
    let skipped = u32(parts.exponent + 30) & 31u;
    let words = vec4(TWO_OVER_PI[word], TWO_OVER_PI[word + 1u], TWO_OVER_PI[word + 2u], TWO_OVER_PI[word + 3u]);
    let low = wide_product(parts.digits, bit_window(words.z, words.w, skipped));
    let upper = i64_t(bit_window(words.y, words.z, skipped), bit_window(words.x, words.y, skipped));
    let turns = add_i64(mul_i64(i64_t(parts.digits, 0u), upper), i64_t(low.y, 0u));
    let fraction = i64_t(bit_window(turns.x, low.x, 2u), bit_window(turns.y, turns.x, 2u));  // signed, of a quadrant
    let shift = leading_zeros_u64(abs_i64(fraction)) & 63u;
    let radians = wide_product(shifted_left(abs_i64(fraction), shift).y, 0xc90fdaa2u).y;  // times 2^31 pi / 2
    let size = f32(radians) * power_of_two(-31 - i32(shift));
    return Angle((turns.y + 0x20000000u) >> 30u, hidden(select(size, -size, is_negative_i64(fraction))));
}

fn sine_in_quadrant(quadrant: u32, r: f32) -> f32 {
    let z = r * r;
    let result = select(add_f32(r, r * z * sin_polynomial(z)), 1.0 + z * cos_polynomial(z), (quadrant & 1u) == 1u);
    return select(result, neg_f32(result), (quadrant & 2u) == 2u);
}

fn negated_with(x: f32, a: f32) -> f32 { return select(a, neg_f32(a), has_sign_bit(x)); }

fn sin_f32(x: f32) -> f32 {
    let angle = reduced_angle(x);
    return negated_with(x, sine_in_quadrant(angle.quadrant, angle.rest));
}

fn cos_f32(x: f32) -> f32 {
    let angle = reduced_angle(x);
    return sine_in_quadrant(angle.quadrant + 1u, angle.rest);
}

fn tan_f32(x: f32) -> f32 {
    let angle = reduced_angle(x);
    let cosine = sine_in_quadrant(angle.quadrant + 1u, angle.rest);
    return negated_with(x, div_f32(sine_in_quadrant(angle.quadrant, angle.rest), cosine));
}

// The angle is a multiple of pi / 4, plus or minus the arc tangent of at most tan(pi / 8).
fn atan2_f32(y: f32, x: f32) -> f32 {
    let least = min(size_bits(x), size_bits(y));
    let most = max(size_bits(x), size_bits(y));
    let slope = select(div_f32(bitcast<f32>(least), bitcast<f32>(most)), f32(most != 0u), least == most);
    let steep = slope > 0.41421356;
    let t = hidden(select(slope, (slope - 1.0) / (slope + 1.0), steep));
    var angle = vec2(f32(steep), add_f32(t, t * (t * t) * atan_polynomial(t * t)));
    angle = select(angle, vec2(2.0, 0.0) - angle, size_bits(y) > size_bits(x));
    angle = select(angle, vec2(4.0, 0.0) - angle, has_sign_bit(x));
    let size = add_f32(angle.x * QUARTER_PI, angle.y - angle.x * 2.1855694e-08f);  // QUARTER_PI is that much too high.
    return nan_if(either_is_nan(x, y), copysign_f32(size, y));
}

fn other_leg(x: f32) -> f32 { return nan_if(lt_f32(1.0, abs_f32(x)), sqrt_f32(sub_f32(1.0, x) * add_f32(1.0, x))); }
fn atan_f32(x: f32) -> f32 { return atan2_f32(x, 1.0); }
fn asin_f32(x: f32) -> f32 { return atan2_f32(x, other_leg(x)); }
fn acos_f32(x: f32) -> f32 { return atan2_f32(other_leg(x), x); }
