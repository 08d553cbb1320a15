// Part of WGSL's prelude on an adapter with subgroups: the value that lane `lane ^ mask` holds.

fn shuffle_xor_f32(a: f32, mask: u32) -> f32 { return subgroupShuffleXor(a, mask); }
fn shuffle_xor_i32(a: i32, mask: u32) -> i32 { return subgroupShuffleXor(a, mask); }
fn shuffle_xor_i64(a: i64_t, mask: u32) -> i64_t { return subgroupShuffleXor(a, mask); }
fn shuffle_xor_bool(a: bool, mask: u32) -> bool { return shuffle_xor_i32(i32(a), mask) != 0; }
fn shuffle_xor_u8(a: i32, mask: u32) -> i32 { return shuffle_xor_i32(a, mask); }
fn shuffle_xor_i8(a: i32, mask: u32) -> i32 { return shuffle_xor_i32(a, mask); }
fn shuffle_xor_i16(a: i32, mask: u32) -> i32 { return shuffle_xor_i32(a, mask); }
