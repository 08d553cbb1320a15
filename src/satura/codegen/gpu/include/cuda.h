// The start of CUDA's prelude: what the parts that it shares with Metal's are built on. NVRTC needs no header for it.
// It must be compiled with --fmad=false, and without fast math.

#pragma nv_diag_suppress 177  // Most of these functions go unused.

#define INLINE static __device__ __forceinline__
#define GLOBAL
#define SHARED
#define HAS_F64 1

// The emulator uses these to learn the line of each call, and stands in for the inline PTX.
#ifndef EMULATED
#define HERE
#define AND_HERE
#define FROM_HERE
#endif

typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

INLINE f32 from_bits_f32(u32 bits) { return __uint_as_float(bits); }
INLINE f64 from_bits_f64(u64 bits) { return __longlong_as_double((i64)bits); }
INLINE u32 to_bits_f32(f32 a) { return __float_as_uint(a); }
INLINE u64 to_bits_f64(f64 a) { return (u64)__double_as_longlong(a); }
INLINE i64 reinterpret_f64(f64 a) { return __double_as_longlong(a); }
INLINE f64 reinterpret_i64(i64 a) { return __longlong_as_double(a); }

#ifndef EMULATED
INLINE f32 unpack_f16(unsigned short bits) {
    f32 out;
    asm("cvt.f32.f16 %0, %1;" : "=f"(out) : "h"(bits));
    return out;
}
INLINE unsigned short pack_f16(f32 a) {
    unsigned short out;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out) : "f"(a));
    return out;
}
INLINE f32 quick_exp2(f32 a) {
    f32 out;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(out) : "f"(a));
    return out;
}
#endif

#if __CUDA_ARCH__ >= 800
#define HAS_EXTREMES_AND_BF16 1
INLINE f32 max_f32(f32 a, f32 b) {
    f32 out;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(out) : "f"(a), "f"(b));
    return out;
}
INLINE f32 min_f32(f32 a, f32 b) {
    f32 out;
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(out) : "f"(a), "f"(b));
    return out;
}
INLINE unsigned short pack_bf16(f32 a) {
    unsigned short out;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(out) : "f"(a));
    return out;
}
#endif

#define LIBRARY_1(name, fn)                           \
    INLINE f32 name##_f32(f32 a) { return fn##f(a); } \
    INLINE f64 name##_f64(f64 a) { return fn(a); }
#define LIBRARY(fn) LIBRARY_1(fn, fn)
#define LIBRARY_2(fn)                                         \
    INLINE f32 fn##_f32(f32 a, f32 b) { return fn##f(a, b); } \
    INLINE f64 fn##_f64(f64 a, f64 b) { return fn(a, b); }
LIBRARY_1(abs, fabs) LIBRARY_1(round, rint) LIBRARY(floor) LIBRARY(ceil) LIBRARY(trunc) LIBRARY(sqrt)
LIBRARY(exp) LIBRARY(expm1) LIBRARY(log) LIBRARY(log1p) LIBRARY(erf) LIBRARY(erfc)
LIBRARY(sin) LIBRARY(cos) LIBRARY(tan) LIBRARY(asin) LIBRARY(acos) LIBRARY(atan)
LIBRARY(sinh) LIBRARY(cosh) LIBRARY(tanh) LIBRARY(asinh) LIBRARY(acosh) LIBRARY(atanh)
LIBRARY_2(pow) LIBRARY_2(atan2) LIBRARY_2(copysign) LIBRARY_2(fmod)
INLINE f32 fma_f32(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
INLINE f64 fma_f64(f64 a, f64 b, f64 c) { return fma(a, b, c); }

// Two instructions. Rounding the product costs about |a| ulp, which is under one ulp of a sum that holds exp(0).
INLINE f32 exp_nonpositive_f32(f32 a) { return quick_exp2(a * 1.44269504f); }

INLINE void barrier(HERE) { __syncthreads(); }
INLINE void warp_barrier(HERE) { __syncwarp(); }
INLINE u32 shuffle_xor_bits(u32 bits, int mask AND_HERE) { return __shfl_xor_sync(0xffffffffu, bits, mask); }
INLINE void raise_fault(unsigned *faults, unsigned bits AND_HERE) { atomicOr(faults, bits); }
