// Part of WGSL's prelude, in place of soft_halves.wgsl. WGSL leaves the rounding, the subnormals and the overflow of
// these open, so they are used only on an adapter that has been seen to convert as IEEE 754 does.

fn unpack_f16(bits: u32) -> f32 { return unpack2x16float(bits).x; }
fn pack_f16(a: f32) -> u32 { return pack2x16float(vec2(a, 0.0)); }
