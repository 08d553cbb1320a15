// Stands in for what NVRTC declares by itself, and for the scalar inline PTX of the prelude.

#include "hooks.h"

#define __global__
#define __device__
#define __shared__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __builtin_assume(condition)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct Position {
    unsigned x;
};
#define blockIdx (Position{engine.group()})
#define threadIdx (Position{engine.member()})

#define __syncthreads() engine.arrive(Collective::barrier, nullptr, line)
#define __syncwarp() engine.arrive(Collective::warp_barrier, nullptr, line)
#define __shfl_xor_sync(lanes, value, mask) exchange_in_warp(value, mask, line)
#define atomicOr(pointer, bits) engine.atomic_or(pointer, bits, line)

#define __uint_as_float same_bits<float, unsigned>
#define __float_as_uint same_bits<unsigned, float>
#define __longlong_as_double same_bits<double, long long>
#define __double_as_longlong same_bits<long long, double>

// CUDA's functions have C's names and special cases. They are declared here because math.h is slow to parse.
#define FROM_C_1(fn) extern "C" float fn##f(float) noexcept; extern "C" double fn(double) noexcept;
#define FROM_C_2(fn) extern "C" float fn##f(float, float) noexcept; extern "C" double fn(double, double) noexcept;
FROM_C_1(fabs) FROM_C_1(rint) FROM_C_1(floor) FROM_C_1(ceil) FROM_C_1(trunc) FROM_C_1(sqrt)
FROM_C_1(exp) FROM_C_1(expm1) FROM_C_1(log) FROM_C_1(log1p) FROM_C_1(erf) FROM_C_1(erfc)
FROM_C_1(sin) FROM_C_1(cos) FROM_C_1(tan) FROM_C_1(asin) FROM_C_1(acos) FROM_C_1(atan)
FROM_C_1(sinh) FROM_C_1(cosh) FROM_C_1(tanh) FROM_C_1(asinh) FROM_C_1(acosh) FROM_C_1(atanh)
FROM_C_2(pow) FROM_C_2(atan2) FROM_C_2(copysign) FROM_C_2(fmod)
#define fmaf __builtin_fmaf
#define fma __builtin_fma

static inline float unpack_f16(unsigned short bits) { return from_half(bits); }
static inline unsigned short pack_f16(float a) { return to_half(a); }
static inline float quick_exp2(float a) { return a < -126 ? 0 : __builtin_exp2f(a); }  // It flushes subnormals.
