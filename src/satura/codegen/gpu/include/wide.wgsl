// 64-bit integers, on two words with the low one first. Functions named u64 take them as unsigned.

alias i64_t = vec2<u32>;

fn make_i64(low: u32, high: u32) -> i64_t { return i64_t(low, high); }
fn is_negative_i64(a: i64_t) -> bool { return a.y >= SIGN_BIT; }
fn negated_if(condition: bool, a: i64_t) -> i64_t { return select(a, neg_i64(a), condition); }
fn lt_u64(a: i64_t, b: i64_t) -> bool { return select(a.y < b.y, a.x < b.x, a.y == b.y); }
fn leading_zeros_u64(a: i64_t) -> u32 { return select(countLeadingZeros(a.y), 32u + countLeadingZeros(a.x), a.y == 0u); }

fn select_i64(condition: bool, a: i64_t, b: i64_t) -> i64_t { return select(b, a, condition); }
fn lt_i64(a: i64_t, b: i64_t) -> bool { return lt_u64(a ^ i64_t(0u, SIGN_BIT), b ^ i64_t(0u, SIGN_BIT)); }
fn le_i64(a: i64_t, b: i64_t) -> bool { return !lt_i64(b, a); }
fn eq_i64(a: i64_t, b: i64_t) -> bool { return all(a == b); }
fn ne_i64(a: i64_t, b: i64_t) -> bool { return any(a != b); }
fn max_i64(a: i64_t, b: i64_t) -> i64_t { return select(a, b, lt_i64(a, b)); }
fn min_i64(a: i64_t, b: i64_t) -> i64_t { return select(a, b, lt_i64(b, a)); }

fn not_i64(a: i64_t) -> i64_t { return ~a; }
fn and_i64(a: i64_t, b: i64_t) -> i64_t { return a & b; }
fn or_i64(a: i64_t, b: i64_t) -> i64_t { return a | b; }
fn xor_i64(a: i64_t, b: i64_t) -> i64_t { return a ^ b; }

fn add_i64(a: i64_t, b: i64_t) -> i64_t { return a + b + i64_t(0u, u32(a.x + b.x < a.x)); }
fn sub_i64(a: i64_t, b: i64_t) -> i64_t { return a - b - i64_t(0u, u32(a.x < b.x)); }
fn neg_i64(a: i64_t) -> i64_t { return sub_i64(i64_t(), a); }
fn abs_i64(a: i64_t) -> i64_t { return negated_if(is_negative_i64(a), a); }
fn mul_i64(a: i64_t, b: i64_t) -> i64_t { return wide_product(a.x, b.x) + i64_t(0u, a.x * b.y + a.y * b.x); }

fn wide_product(a: u32, b: u32) -> i64_t {
    let first = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
    let second = (a & 0xffffu) * (b >> 16u) + (first & 0xffffu);
    return i64_t(a * b, (a >> 16u) * (b >> 16u) + (first >> 16u) + (second >> 16u));
}

// The 32 bits that start `skipped` bits, from 0 to 31, below the top of two words.
fn bit_window(high: u32, low: u32, skipped: u32) -> u32 { return (high << skipped) | ((low >> 1u) >> (31u - skipped)); }

// Counts from 0 to 63. A shift to the right brings in the bits of `fill`.
fn shifted_left(a: i64_t, count: u32) -> i64_t {
    let part = count & 31u;
    return select(i64_t(a.x << part, bit_window(a.y, a.x, part)), i64_t(0u, a.x << part), count >= 32u);
}

fn shifted_right(a: i64_t, count: u32, fill: u32) -> i64_t {
    let part = count & 31u;
    let low = (a.x >> part) | ((a.y << 1u) << (31u - part));
    let high = (a.y >> part) | ((fill << 1u) << (31u - part));
    return select(i64_t(low, high), i64_t(high, fill), count >= 32u);
}

fn is_shift_i64(b: i64_t) -> bool { return (b.y == 0u) & (b.x < 64u); }
fn shl_i64(a: i64_t, b: i64_t) -> i64_t { return select(i64_t(), shifted_left(a, b.x & 63u), is_shift_i64(b)); }
fn shr_i64(a: i64_t, b: i64_t) -> i64_t {
    return shifted_right(a, select(63u, b.x, is_shift_i64(b)), u32(i32(a.y) >> 31u));
}

// Long division in base 2^16: the next digit of the quotient, and what remains. The divisor's top bit is set, so the
// guess from its upper half is at most 2 too high.
fn next_digit(rest: u32, digit: u32, divisor: u32) -> vec2<u32> {
    let dividend = i64_t((rest << 16u) | digit, rest >> 16u);
    var guess = min(rest / (divisor >> 16u), 0xffffu);
    guess -= u32(lt_u64(dividend, wide_product(guess, divisor)));
    guess -= u32(lt_u64(dividend, wide_product(guess, divisor)));
    return vec2(guess, dividend.x - guess * divisor);
}

// For a quotient that fits a word.
fn narrow_quotient(a: i64_t, b: u32) -> u32 {
    let shift = countLeadingZeros(b) & 31u;
    let dividend = shifted_left(a, shift);
    let high = next_digit(dividend.y, dividend.x >> 16u, b << shift);
    return (high.x << 16u) | next_digit(high.y, dividend.x & 0xffffu, b << shift).x;
}

fn quotient_u64(a: i64_t, b: i64_t) -> i64_t {
    if (a.y | b.y) == 0u { return i64_t(a.x / b.x, 0u); }
    if b.y == 0u { return i64_t(narrow_quotient(i64_t(a.x, a.y % b.x), b.x), a.y / b.x); }
    // From the divisor's top 32 bits comes the quotient or one more, so this guess is right or one too low.
    let shift = countLeadingZeros(b.y);
    let above = narrow_quotient(shifted_right(a, 1u, 0u), bit_window(b.y, b.x, shift)) >> (31u - shift);
    let guess = i64_t(max(above, 1u) - 1u, 0u);
    return guess + i64_t(u32(!lt_u64(sub_i64(a, mul_i64(guess, b)), b)), 0u);
}

fn truncdiv_i64(a: i64_t, b: i64_t) -> i64_t {
    return negated_if(is_negative_i64(a ^ b), quotient_u64(abs_i64(a), abs_i64(b)));
}

fn fmod_i64(a: i64_t, b: i64_t) -> i64_t { return sub_i64(a, mul_i64(truncdiv_i64(a, b), b)); }
fn rounded_up_i64(rest: i64_t, b: i64_t) -> bool { return any(rest != i64_t()) & is_negative_i64(rest ^ b); }

fn floordiv_i64(a: i64_t, b: i64_t) -> i64_t {
    let quotient = truncdiv_i64(a, b);
    return sub_i64(quotient, i64_t(u32(rounded_up_i64(sub_i64(a, mul_i64(quotient, b)), b)), 0u));
}

fn mod_i64(a: i64_t, b: i64_t) -> i64_t {
    let rest = fmod_i64(a, b);
    return select(rest, add_i64(rest, b), rounded_up_i64(rest, b));
}
