// The interface between the engine and a library of kernels. It includes nothing, to keep the build of each library
// short. Plan files hold built libraries, so the layout of the structures must not change.

#pragma once

enum { WARP = 32, MOST_THREADS = 1024, MOST_SHARED = 256 << 10 };

// The operations that all lanes of a warp execute together.
enum class Collective {
    exit, barrier, warp_barrier, shuffle, load_rows, mma_f16, mma_bf16, load_tile, store_tile, multiply,
    team_barrier, mma_tf32, mma_u8_s8, mma_s8_u8, start_product, commit_products, await_products,
    ptx,  // The engine interprets a statement at once, and stops the thread only if that holds one of the others.
};

// One lane's operands for each collective. The engine writes results in place.
struct Shuffle {
    unsigned value;
    int mask;
};
struct Rows {  // ldmatrix
    const void *row;
    int matrices;
    bool transposed;
    unsigned pairs[4];
};
struct Fragments {  // mma.sync
    float d[4];
    unsigned a[4], b[2];
};
struct Tile {  // simdgroup_load and simdgroup_store
    const volatile void *start;
    long long row_stride;
    bool transposed;
    float elements[2];
};
struct Product {  // simdgroup_multiply_accumulate
    float sum[2], a[2], b[2];
};

// An operand of inline PTX: where an output goes, or the bits of an input.
struct Register {
    void *place;
    unsigned long long bits;
    char constraint;
    int bytes;
};
struct InlinePtx {
    const char *text;
    const Register *outputs, *inputs;
    int output_count, input_count;
};

// Checks an access of `bytes` at `offset` from a kernel's pointer, and gives the address at which to make it.
typedef void *Access(const volatile void *pointer, long long offset, int bytes, bool ok, int line);

struct Engine {
    Access *load_global, *store_global, *load_shared, *store_shared;
    void (*atomic_or)(const void *pointer, unsigned bits, int line);
    void (*copy_async)(void *to, long long skip, const void *from, long long offset, int bytes, bool ok, int line);
    void (*commit_copies)();
    void (*wait_copies)(int left);
    void (*arrive)(Collective collective, void *operand, int line);
    void (*publish)(void *counter, unsigned long long count, int line);
    unsigned long long (*await)(const void *counter, unsigned long long least, int line);
    unsigned (*group)(), (*member)();
};

struct Kernel {
    void (*run)(void *const *bindings);
    const char *bindings;  // for each, 'r' if the kernel declares it const, and else 'w'
    int most_threads;
    Engine *engine;  // the library's copy, for the engine to fill in
    char *shared;
};

template <typename To, typename From> static inline To same_bits(From from) {
    static_assert(sizeof(To) == sizeof(From), "the sizes differ");
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}

static inline float from_half(unsigned short bits) {
    const unsigned size = bits & 0x7fff, normal = ((size << 13) + (112 << 23)) | (size >= 0x7c00 ? 0x7f800000 : 0);
    const unsigned subnormal = same_bits<unsigned>(float(int(size)) * 0x1p-24f);
    return same_bits<float>((size < 0x400 ? subnormal : normal) | (bits & 0x8000u) << 16);
}

static inline unsigned short to_half(float value) {
    const float size = __builtin_fabsf(value);
    const unsigned bits = same_bits<unsigned>(size), sign = same_bits<unsigned>(value) >> 16 & 0x8000;
    if (!(size < 0x1p16f)) return sign | (size == size ? 0x7c00 : 0x7e00);
    // Beside 0.5, float32 has the spacing of float16 subnormals, so the addition does the rounding.
    if (size < 0x1p-14f) return sign | (same_bits<unsigned>(size + 0.5f) - same_bits<unsigned>(0.5f));
    return sign | (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

// TF32 is a float32 with ten bits of mantissa. Instructions ignore the other bits, and conversions round them away.
static inline float from_tf32(unsigned bits) { return same_bits<float>(bits & ~0x1fffu); }
static inline unsigned to_tf32(float value) {
    return value == value ? (same_bits<unsigned>(value) + 0x1000) & ~0x1fffu : 0x7fffe000u;
}
