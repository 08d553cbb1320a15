// Part of CUDA's prelude: asynchronous copies, and the tensor cores. All need sm_80.
//
// With g = lane / 4 and q = lane % 4, and the lower index of a pair in the low half of its register, a lane holds:
//   a0, a1, a2, a3: A[g][2q..], A[g + 8][2q..], A[g][2q + 8..], A[g + 8][2q + 8..]     of the 16 x 16 left factor
//   b0, b1:         B[2q..][g], B[2q + 8..][g]                                         of the 16 x 8 right factor
//   d0, d1, d2, d3: D[g][2q], D[g][2q + 1], D[g + 8][2q], D[g + 8][2q + 1]             of the 16 x 8 sum
// load_matrices reads N matrices of 8 x 8. Lane 8n + r points to row r of matrix n, and register n of each lane
// gets M[g][2q..], or M[2q..][g] if transposed.

#ifndef EMULATED
INLINE u32 shared_address(const void *p) { return (u32)__cvta_generic_to_shared(p); }

template <int BYTES, typename S, typename I, typename G, typename J>
INLINE void copy_async(S *to, I i, const G *from, J j, bool ok = true) {
    static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16, "cp.async moves 4, 8 or 16 bytes");
    const u32 target = shared_address(to + i), read = ok ? BYTES : 0;  // The bytes that are not read are zeros.
    const u64 source = __cvta_generic_to_global(from + j);
    if constexpr (BYTES == 16)  // Only a copy of 16 bytes can bypass L1.
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(read) : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(source), "n"(BYTES), "r"(read)
                     : "memory");
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits until at most the N latest of this thread's committed groups are under way.
template <int N> INLINE void wait_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(N) : "memory"); }

#define LOAD_MATRICES(layout)                                                                     \
    if constexpr (N == 2)                                                                         \
        asm volatile("ldmatrix.sync.aligned.m8n8.x2" layout ".shared.b16 {%0, %1}, [%2];"         \
                     : "=r"(out.at[0]), "=r"(out.at[1])                                           \
                     : "r"(row)                                                                   \
                     : "memory");                                                                 \
    else                                                                                          \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4" layout ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                     : "=r"(out.at[0]), "=r"(out.at[1]), "=r"(out.at[2]), "=r"(out.at[3])         \
                     : "r"(row)                                                                   \
                     : "memory");
template <int N, bool TRANSPOSED, typename T, typename I> INLINE Pack<unsigned, N> load_matrices(const T *p, I i) {
    static_assert(N == 2 || N == 4, "ldmatrix is used for 2 or 4 matrices");
    const u32 row = shared_address(p + i);
    Pack<unsigned, N> out;
    if constexpr (TRANSPOSED) {
        LOAD_MATRICES(".trans")
    } else {
        LOAD_MATRICES("")
    }
    return out;
}

#define TENSOR_CORE(T)                                                                                        \
    INLINE u32 pair_##T(f32 low, f32 high) {                                                                  \
        u32 out;                                                                                              \
        asm("cvt.rn." #T "x2.f32 %0, %1, %2;" : "=r"(out) : "f"(high), "f"(low));                             \
        return out;                                                                                           \
    }                                                                                                         \
    INLINE void mma_##T(f32 &d0, f32 &d1, f32 &d2, f32 &d3, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) { \
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." #T "." #T ".f32 "                               \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                        \
                     : "+f"(d0), "+f"(d1), "+f"(d2), "+f"(d3)                                                 \
                     : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));                                 \
    }
TENSOR_CORE(f16)
TENSOR_CORE(bf16)

// For TF32 the depth is 8, and a register holds one element: a0 to a3 are A[g][q], A[g + 8][q], A[g][q + 4] and
// A[g + 8][q + 4], and b0 and b1 are B[q][g] and B[q + 4][g].
INLINE u32 round_tf32(f32 a) {
    u32 out;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(out) : "f"(a));
    return out;
}
INLINE void mma_tf32(f32 &d0, f32 &d1, f32 &d2, f32 &d3, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(d0), "+f"(d1), "+f"(d2), "+f"(d3)
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
#else
#include "cuda_tiles_stand_in.h"
#endif
