// The start of CUDA's prelude: what the parts that it shares with Metal's are built on. NVRTC needs no header for it.
// It must be compiled with --fmad=false, and without fast math.

#pragma nv_diag_suppress 177  // Most of these functions go unused.

#define INLINE static __device__ __forceinline__
#define GLOBAL
#define SHARED
#define HAS_F64 1

// The emulator has its own of these, to learn the line of each call and to interpret the PTX.
#ifndef EMULATED
#define HERE
#define AND_HERE
#define FROM_HERE
#define ACCESSOR INLINE
#define IN(constraint, x) constraint(x)
#define OUT(constraint, x) constraint(x)
#define PTX(text, outputs, inputs) asm volatile(text : UNWRAP outputs : UNWRAP inputs : "memory")
#define ORDERED_PTX(text, outputs, inputs) asm volatile(text : UNWRAP outputs : UNWRAP inputs)
#define PURE_PTX(text, outputs, inputs) asm(text : UNWRAP outputs : UNWRAP inputs)
#define SPIN_UNTIL(condition, counter, least) while (!(condition)) {}
#define SETTLE(...) asm volatile("" : __VA_ARGS__::"memory")
#endif
#define UNWRAP(...) __VA_ARGS__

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

#define INSTRUCTION_1(Result, name, A, opcode, to, from)             \
    ACCESSOR Result name(A a) {                                      \
        Result out;                                                  \
        PURE_PTX(opcode " %0, %1;", (OUT(to, out)), (IN(from, a)));  \
        return out;                                                  \
    }
#define INSTRUCTION_2(Result, name, opcode, to, first, second)                              \
    ACCESSOR Result name(f32 a, f32 b) {                                                    \
        Result out;                                                                         \
        PURE_PTX(opcode " %0, %1, %2;", (OUT(to, out)), (IN("f", first), IN("f", second))); \
        return out;                                                                         \
    }
INSTRUCTION_1(f32, unpack_f16, unsigned short, "cvt.f32.f16", "=f", "h")
INSTRUCTION_1(unsigned short, pack_f16, f32, "cvt.rn.f16.f32", "=h", "f")
INSTRUCTION_1(f32, quick_exp2, f32, "ex2.approx.ftz.f32", "=f", "f")
// It is off by up to two ulp, and needs no branch. Only quotients that are rounded to 16 bits use it.
INSTRUCTION_2(f32, quick_div_f32, "div.full.f32", "=f", a, b)

#if __CUDA_ARCH__ >= 800
#define HAS_EXTREMES_AND_BF16 1
INSTRUCTION_2(f32, max_f32, "max.NaN.f32", "=f", a, b)
INSTRUCTION_2(f32, min_f32, "min.NaN.f32", "=f", a, b)
INSTRUCTION_1(unsigned short, pack_bf16, f32, "cvt.rn.bf16.f32", "=h", "f")
INSTRUCTION_2(u32, pair_bf16, "cvt.rn.bf16x2.f32", "=r", b, a)
// As the upper half of a pair, it needs no shift.
INLINE f32 round_to_bf16(f32 a) { return from_bits_f32(pair_bf16(0.0f, a)); }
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
