// Part of CUDA's prelude: asynchronous copies, and the tensor cores. All need sm_80.
//
// With g = lane / 4 and q = lane % 4, and the lower index of a pair in the low half of its register, a lane holds:
//   a0, a1, a2, a3: A[g][2q..], A[g + 8][2q..], A[g][2q + 8..], A[g + 8][2q + 8..]     of the 16 x 16 left factor
//   b0, b1:         B[2q..][g], B[2q + 8..][g]                                         of the 16 x 8 right factor
//   d0, d1, d2, d3: D[g][2q], D[g][2q + 1], D[g + 8][2q], D[g + 8][2q + 1]             of the 16 x 8 sum
// load_matrices reads N matrices of 8 x 8. Lane 8n + r points to row r of matrix n, and register n of each lane
// gets M[g][2q..], or M[2q..][g] if transposed.

INLINE u32 shared_address(const void *p) { return (u32)__cvta_generic_to_shared(p); }

template <int BYTES, typename S, typename I, typename G, typename J>
ACCESSOR void copy_async(S *to, I i, const G *from, J j, bool ok = true AND_HERE) {
    static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16, "cp.async moves 4, 8 or 16 bytes");
    const u32 target = shared_address(to + i), read = ok ? BYTES : 0;  // The bytes that are not read are zeros.
    const u64 source = __cvta_generic_to_global(from + j);
#define COPY_ASYNC(cache)                                          \
    PTX("cp.async." cache ".shared.global [%0], [%1], %2, %3;", (), \
        (IN("r", target), IN("l", source), IN("n", BYTES), IN("r", read)))
    if constexpr (BYTES == 16)  // Only a copy of 16 bytes can bypass L1.
        COPY_ASYNC("cg");
    else
        COPY_ASYNC("ca");
}
ACCESSOR void commit_copies(HERE) { PTX("cp.async.commit_group;", (), ()); }
// Waits until at most the N latest of this thread's committed groups are under way.
template <int N> ACCESSOR void wait_copies(HERE) { PTX("cp.async.wait_group %0;", (), (IN("n", N))); }

#define ROW(n) OUT("=r", out.at[n])
#define LOAD_MATRICES(layout)                                                                            \
    if constexpr (N == 2)                                                                                \
        PTX("ldmatrix.sync.aligned.m8n8.x2" layout ".shared.b16 {%0, %1}, [%2];", (ROW(0), ROW(1)),      \
            (IN("r", row)));                                                                             \
    else                                                                                                 \
        PTX("ldmatrix.sync.aligned.m8n8.x4" layout ".shared.b16 {%0, %1, %2, %3}, [%4];",                \
            (ROW(0), ROW(1), ROW(2), ROW(3)), (IN("r", row)));
template <int N, bool TRANSPOSED, typename T, typename I>
ACCESSOR Pack<unsigned, N> load_matrices(const T *p, I i AND_HERE) {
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
#undef ROW

#define SUM(x) OUT("+f", x)
#define PAIR(x) IN("r", x)
#define TENSOR_CORE(T, shape)                                                                                   \
    ACCESSOR void mma_##T(f32 &d0, f32 &d1, f32 &d2, f32 &d3, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0,           \
                          u32 b1 AND_HERE) {                                                                    \
        ORDERED_PTX("mma.sync.aligned." shape ".row.col.f32." #T "." #T ".f32 "                                 \
                    "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};",                          \
                    (SUM(d0), SUM(d1), SUM(d2), SUM(d3)),                                                       \
                    (PAIR(a0), PAIR(a1), PAIR(a2), PAIR(a3), PAIR(b0), PAIR(b1)));                              \
    }
TENSOR_CORE(f16, "m16n8k16")
TENSOR_CORE(bf16, "m16n8k16")
INSTRUCTION_2(u32, pair_f16, "cvt.rn.f16x2.f32", "=r", b, a)

// For TF32 the depth is 8, and a register holds one element: a0 to a3 are A[g][q], A[g + 8][q], A[g][q + 4] and
// A[g + 8][q + 4], and b0 and b1 are B[q][g] and B[q + 4][g].
TENSOR_CORE(tf32, "m16n8k8")
INSTRUCTION_1(u32, factor_tf32, f32, "cvt.rna.tf32.f32", "=r", "f")

// Bytes go four to a word, and words lie as TF32's numbers do. The first factor's are unsigned. Sums wrap around.
#define BYTE_CORE(name, types)                                                                                  \
    ACCESSOR void name(i32 &d0, i32 &d1, i32 &d2, i32 &d3, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0,              \
                       u32 b1 AND_HERE) {                                                                       \
        ORDERED_PTX("mma.sync.aligned.m16n8k32.row.col.s32." types ".s32 "                                      \
                    "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};",                          \
                    (OUT("+r", d0), OUT("+r", d1), OUT("+r", d2), OUT("+r", d3)),                               \
                    (PAIR(a0), PAIR(a1), PAIR(a2), PAIR(a3), PAIR(b0), PAIR(b1)));                              \
    }
BYTE_CORE(mma_u8i8, "u8.s8")
BYTE_CORE(mma_swapped_u8i8, "s8.u8")
INLINE u32 factor_u8i8(i32 word) { return word; }
ACCESSOR i32 add_dot_u8_i8_i32(i32 a, i32 b, i32 sum) {
    PURE_PTX("dp4a.u32.s32 %0, %1, %2, %0;", (OUT("+r", sum)), (IN("r", a), IN("r", b)));
    return sum;
}
INLINE i32 dot_u8_i8_i32(i32 a, i32 b) { return add_dot_u8_i8_i32(a, b, 0); }
INLINE i32 pair_i8_i16(i32 a, i32 b) { return wrap_i16((u32)b << 8 | (a & 0xff)); }
INLINE i32 pair_i16_i32(i32 a, i32 b) { return (u32)b << 16 | (a & 0xffff); }
