// Part of Metal's prelude: 8 x 8 matrices that a whole SIMD group holds. Apple does not say which lane has which
// element, so they go to and from threadgroup memory only. All lanes give the same address.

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
