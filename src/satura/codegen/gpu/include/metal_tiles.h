// Part of Metal's prelude: 8 x 8 matrices that a whole SIMD group holds, two elements to a lane.

// The sums stay in their lanes from one product to the next. Factors of either type are added up in float32.
#define SIMD_PRODUCT(T, R)                                                           \
    INLINE R factor_##T(f32 a) { return R(a); }                                      \
    INLINE void mma_##T(thread f32 &d0, thread f32 &d1, R a0, R a1, R b0, R b1 AND_HERE) { \
        simdgroup_matrix<R, 8, 8> a, b;                                              \
        simdgroup_float8x8 d;                                                        \
        a.thread_elements()[0] = a0, a.thread_elements()[1] = a1;                    \
        b.thread_elements()[0] = b0, b.thread_elements()[1] = b1;                    \
        d.thread_elements()[0] = d0, d.thread_elements()[1] = d1;                    \
        simdgroup_multiply_accumulate(d, a, b, d);                                   \
        d0 = d.thread_elements()[0], d1 = d.thread_elements()[1];                    \
    }
SIMD_PRODUCT(f32, float)
SIMD_PRODUCT(f16, half)

// The rest serves plans that earlier releases saved, whose matrices pass through threadgroup memory.

struct Matrix {
    simdgroup_float8x8 elements;
};

INLINE Matrix zero_matrix() {
    Matrix out;
    out.elements = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
    return out;
}

// Element [r][c] is p[i + r * row_stride + c], or p[i + c * row_stride + r] if transposed.
INLINE Matrix load_matrix(threadgroup const f32_t *p, int i, int row_stride, bool transposed AND_HERE) {
    Matrix out;
    simdgroup_load(out.elements, p + i, ulong(row_stride), ulong2(0, 0), transposed);
    return out;
}

INLINE void store_matrix(threadgroup f32_t *p, int i, int row_stride, Matrix m AND_HERE) {
    simdgroup_store(m.elements, p + i, ulong(row_stride), ulong2(0, 0), false);
}

INLINE void multiply_matrices(thread Matrix &sum, Matrix a, Matrix b AND_HERE) {
    simdgroup_multiply_accumulate(sum.elements, a.elements, b.elements, sum.elements);
}
