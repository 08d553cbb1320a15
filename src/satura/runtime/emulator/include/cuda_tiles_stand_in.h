// Stands in for the inline PTX of the prelude's cuda_tiles.h.

template <int BYTES, typename S, typename I, typename G, typename J>
ACCESSOR void copy_async(S *to, I i, const G *from, J j, bool ok = true AND_HERE) {
    static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16, "cp.async moves 4, 8 or 16 bytes");
    engine.copy_async(to, i * i64(sizeof(S)), from, j * i64(sizeof(G)), BYTES, ok, line);
}
INLINE void commit_copies() { engine.commit_copies(); }
template <int N> INLINE void wait_copies() { engine.wait_copies(N); }

template <int N, bool TRANSPOSED, typename T, typename I>
ACCESSOR Pack<unsigned, N> load_matrices(const T *p, I i AND_HERE) {
    static_assert(N == 2 || N == 4, "ldmatrix is used for 2 or 4 matrices");
    Rows operand = {p + i, N, TRANSPOSED, {}};
    engine.arrive(Collective::load_rows, &operand, line);
    Pack<unsigned, N> out;
    __builtin_memcpy(&out, operand.pairs, sizeof out);
    return out;
}

#define TENSOR_CORE(T)                                                                           \
    INLINE u32 pair_##T(f32 low, f32 high) { return pack_##T(low) | u32(pack_##T(high)) << 16; } \
    ACCESSOR void mma_##T(f32 &d0, f32 &d1, f32 &d2, f32 &d3, u32 a0, u32 a1, u32 a2, u32 a3,    \
                          u32 b0, u32 b1 AND_HERE) {                                             \
        Fragments operand = {{d0, d1, d2, d3}, {a0, a1, a2, a3}, {b0, b1}};                      \
        engine.arrive(Collective::mma_##T, &operand, line);                                      \
        d0 = operand.d[0], d1 = operand.d[1], d2 = operand.d[2], d3 = operand.d[3];              \
    }
TENSOR_CORE(f16)
TENSOR_CORE(bf16)

INLINE u32 round_tf32(f32 a) { return to_tf32(a); }
ACCESSOR void mma_tf32(f32 &d0, f32 &d1, f32 &d2, f32 &d3, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1 AND_HERE) {
    Fragments operand = {{d0, d1, d2, d3}, {a0, a1, a2, a3}, {b0, b1}};
    engine.arrive(Collective::mma_tf32, &operand, line);
    d0 = operand.d[0], d1 = operand.d[1], d2 = operand.d[2], d3 = operand.d[3];
}
