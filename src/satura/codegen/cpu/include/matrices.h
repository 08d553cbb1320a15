// Sums of dot products in AMX's matrix registers. One has up to 32 rows and 32 columns, and lies in four registers.
// The other four hold a step's factors, which are `depth` words deep. Strides count words.
// Where the processor or the system has no such registers, vectors give the same sums, so a saved plan runs anywhere.

#pragma once

enum { SIDE = 16, SUMS = 2 * SIDE };

#if defined(__AMX_INT8__) && defined(__AMX_BF16__) && defined(__linux__)

static int has_matrices;

// Linux wants to be asked before a process uses them: arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
__attribute__((constructor)) static void ask_for_matrices(void) {
    long error;
    __asm__ volatile("syscall" : "=a"(error) : "a"(158), "D"(0x1023), "S"(18) : "rcx", "r11", "memory");
    has_matrices = !error;
}

#define ON_MATRICES(...) __asm__ volatile(__VA_ARGS__ : "memory")

#else
enum { has_matrices = 0 };
#define ON_MATRICES(...) (void)0
#endif

#define LOAD_MATRIX(n, p, stride) ON_MATRICES("tileloadd (%0,%1,4), %%tmm" #n ::"r"(p), "r"((int64_t)(stride)))
#define STORE_MATRIX(n, p) ON_MATRICES("tilestored %%tmm" #n ", (%0,%1,4)" ::"r"(p), "r"((int64_t)SUMS))
#define CLEAR_MATRIX(n) ON_MATRICES("tilezero %%tmm" #n ::)
#define MULTIPLY(text, sum, a, b) ON_MATRICES(text " %%tmm" #b ", %%tmm" #a ", %%tmm" #sum ::)

// Registers 0 to 3 are the sums, 4 and 5 the left factors, and 6 and 7 the right ones. One that is not needed gets the
// shape of its neighbour.
CALLED void shape_matrices(int rows, int columns, int depth) {
    struct {
        uint8_t palette, reserved[15];
        uint16_t bytes[16];
        uint8_t rows[16];
    } shapes = {1};
    for (int half = 0; half < 2; half++) {
        const int high = rows <= SIDE ? rows : half ? rows - SIDE : SIDE;
        const int wide = columns <= SIDE ? columns : half ? columns - SIDE : SIDE;
        shapes.rows[2 * half] = shapes.rows[2 * half + 1] = shapes.rows[4 + half] = high;
        shapes.bytes[half] = shapes.bytes[2 + half] = shapes.bytes[6 + half] = 4 * wide;
        shapes.rows[6 + half] = depth, shapes.bytes[4 + half] = 4 * depth;
    }
    ON_MATRICES("ldtilecfg %0" ::"m"(shapes));
}

// `shape` belongs to the task. It says which shapes the registers have, since to set them takes 300 cycles.
INLINE void begin_matrices(int *shape, void *sums, int rows, int columns, int depth) {
    if (RARELY(!has_matrices)) return (void)__builtin_memset(sums, 0, 4 * SUMS * SUMS);
    const int wanted = rows << 16 | columns << 8 | depth;
    if (*shape != wanted) shape_matrices(rows, columns, depth), *shape = wanted;
    CLEAR_MATRIX(0);
    CLEAR_MATRIX(1);
    CLEAR_MATRIX(2);
    CLEAR_MATRIX(3);
}

#define ADD_MATRICES(name, T, text, by_vectors)                                                                       \
    CALLED void add_rows_##name(T##_t *sums, const T##_t *left, int64_t down, const T##_t *right, int64_t deeper,     \
                                int rows, int columns, int depth) {                                                   \
        for (int row = 0; row < rows; row++)                                                                          \
            for (int first = 0; first < columns; first += LANES) {                                                    \
                const int used = columns - first < LANES ? columns - first : LANES;                                   \
                v##T sum = load_##T(sums + SUMS * row + first);                                                       \
                for (int at = 0; at < depth; at++) {                                                                  \
                    const v##T a = load_splat_##T(left + down * row + at);                                            \
                    const v##T b = load_part_##T(right + deeper * at + first, used);                                  \
                    sum = by_vectors;                                                                                 \
                }                                                                                                     \
                store_##T(sums + SUMS * row + first, sum);                                                            \
            }                                                                                                         \
    }                                                                                                                 \
    INLINE void add_matrices_##name(T##_t *sums, const T##_t *left, int64_t down, const T##_t *right, int64_t deeper, \
                                    int rows, int columns, int depth) {                                               \
        if (RARELY(!has_matrices)) return add_rows_##name(sums, left, down, right, deeper, rows, columns, depth);     \
        LOAD_MATRIX(4, left, down);                                                                                   \
        LOAD_MATRIX(6, right, deeper);                                                                                \
        MULTIPLY(text, 0, 4, 6);                                                                                      \
        if (columns > SIDE) {                                                                                         \
            LOAD_MATRIX(7, right + SIDE, deeper);                                                                     \
            MULTIPLY(text, 1, 4, 7);                                                                                  \
        }                                                                                                             \
        if (rows <= SIDE) return;                                                                                     \
        LOAD_MATRIX(5, left + SIDE * down, down);                                                                     \
        MULTIPLY(text, 2, 5, 6);                                                                                      \
        if (columns > SIDE) MULTIPLY(text, 3, 5, 7);                                                                  \
    }
ADD_MATRICES(dot_u8_i8, i32, "tdpbusd", add_dot_u8_i8_i32(a, b, sum))
ADD_MATRICES(swapped_dot_u8_i8, i32, "tdpbsud", add_dot_u8_i8_i32(b, a, sum))
ADD_MATRICES(dot_bf16, f32, "tdpbf16ps", add_dot_bf16_f32(a, b, sum))
#define add_matrices_swapped_dot_bf16 add_matrices_dot_bf16

INLINE void end_matrices(void *sums, int rows, int columns) {
    if (RARELY(!has_matrices)) return;
    int32_t *const words = sums;
    STORE_MATRIX(0, words);
    if (columns > SIDE) STORE_MATRIX(1, words + SIDE);
    if (rows > SIDE) STORE_MATRIX(2, words + SIDE * SUMS);
    if (rows > SIDE && columns > SIDE) STORE_MATRIX(3, words + SIDE * SUMS + SIDE);
}

// Registers in use are saved with each switch of threads, and keep a core from its deep sleep.
INLINE void release_matrices(int shape) {
    if (shape) ON_MATRICES("tilerelease" ::);
}
