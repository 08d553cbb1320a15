// The start of Metal's prelude: what the parts that it shares with CUDA's are built on.
// It must be compiled with fast math off.

#include <metal_stdlib>
using namespace metal;

#pragma METAL fp contract(off)

#define INLINE static inline
#define GLOBAL device
#define SHARED threadgroup

// The emulator uses these to learn the line of each call.
#ifndef EMULATED
#define HERE
#define AND_HERE
#define FROM_HERE
#endif

typedef int i32;
typedef uint u32;
typedef long i64;
typedef ulong u64;
typedef float f32;

INLINE f32 from_bits_f32(u32 bits) { return as_type<f32>(bits); }
INLINE u32 to_bits_f32(f32 a) { return as_type<u32>(a); }
INLINE f32 unpack_f16(ushort bits) { return f32(as_type<half>(bits)); }
INLINE ushort pack_f16(f32 a) { return as_type<ushort>(half(a)); }

INLINE void barrier(HERE) { threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device); }
INLINE void warp_barrier(HERE) { simdgroup_barrier(mem_flags::mem_threadgroup); }
INLINE u32 shuffle_xor_bits(u32 bits, int mask AND_HERE) { return simd_shuffle_xor(bits, ushort(mask)); }
INLINE void raise_fault(device atomic_uint *faults, uint bits AND_HERE) {
    atomic_fetch_or_explicit(faults, bits, memory_order_relaxed);
}
