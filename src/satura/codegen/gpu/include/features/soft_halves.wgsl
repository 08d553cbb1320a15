// Part of WGSL's prelude: conversions of float16 from integer arithmetic, which are exact on every adapter.

const F16_REBIAS = (127u - 15u) << 23u;

fn unpack_f16(bits: u32) -> f32 {
    let size = bits & 0x7fffu;
    let normal = ((size << 13u) + F16_REBIAS) | select(0u, INFINITY_BITS, size >= 0x7c00u);
    let subnormal = bitcast<u32>(f32(size) * 0x1p-24f);
    return bitcast<f32>(select(normal, subnormal, size < 0x400u) | ((bits << 16u) & SIGN_BIT));
}

fn pack_f16(a: f32) -> u32 {
    let size = min(size_bits(a), 0x47800000u);  // 2^16, which comes out as infinity
    let normal = shifted_to_nearest(size - F16_REBIAS, 13u);
    let subnormal = shifted_to_nearest((size & 0x7fffffu) | 0x800000u, clamp(126u - (size >> 23u), 1u, 25u));
    let number = select(normal, subnormal, size < 0x38800000u);
    return select(number, 0x7e00u, is_nan(a)) | ((bitcast<u32>(a) >> 16u) & 0x8000u);
}
