// Part of CUDA's prelude: a warpgroup's matrix instructions, and the bulk copies that feed them. All need sm_90a.

// Where element `at` of an array of panels lies, if a row of a panel has ROW bytes.
template <int ROW, int ITEM> INLINE int swizzled(int at) { return at ^ (at >> 3 & (ROW - 16) / ITEM & -16 / ITEM); }

#ifndef EMULATED
// The shuffle tells the compiler that the number is the same all over a warp, so descriptors stay in uniform registers.
INLINE int warpgroup_number() { return __shfl_sync(0xffffffffu, threadIdx.x / 128, 0); }
INLINE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

#define SUM(x) "+f"(x)
#define PAIR(x) "r"(x)
#define DESCRIPTOR(x) "l"(x)
#define UNWRAP(...) __VA_ARGS__
#define WARPGROUP_PRODUCT(text, sums, factors) asm volatile(text : UNWRAP sums : UNWRAP factors : "memory")
#define SETTLE(...) asm volatile("" : __VA_ARGS__::"memory")
INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Waits until at most the N latest of the committed batches are under way.
template <int N> INLINE void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(N) : "memory"); }

struct alignas(64) TensorMap {
    u64 opaque[16];
};

// A barrier's phase ends when one thread has committed, and all the bytes that it expects have arrived.
INLINE void open_barriers(i64 *barriers, int count) {
    for (int n = 0; n < count; n++)
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(barriers + n)) : "memory");
}
INLINE void expect_bytes(i64 *barrier, int bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
                 : "memory");
}
INLINE void commit_bulk_copies(i64 *barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}
INLINE void await_phase(i64 *barrier, u32 parity) {
    asm volatile("{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
                 "@!ended bra.uni again; }" ::"r"(shared_address(barrier)), "r"(parity)
                 : "memory");
}

#define BULK_COPY(dims, positions, ...)                                                                       \
    if constexpr (DIMS == dims)                                                                               \
        asm volatile("cp.async.bulk.tensor." #dims "d.shared::cluster.global.mbarrier::complete_tx::bytes "   \
                     "[%0], [%1, {" positions "}], [%2];" ::"r"(shared_address(to + i)),                      \
                     "l"(&map), "r"(shared_address(barrier)), __VA_ARGS__                                     \
                     : "memory");
template <typename T, typename I, int DIMS>
INLINE void copy_in_bulk(T *to, I i, const TensorMap &map, i64 *barrier, const int (&x)[DIMS]) {
    BULK_COPY(2, "%3, %4", "r"(x[0]), "r"(x[1]))
    BULK_COPY(3, "%3, %4, %5", "r"(x[0]), "r"(x[1]), "r"(x[2]))
    BULK_COPY(4, "%3, %4, %5, %6", "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]))
    BULK_COPY(5, "%3, %4, %5, %6, %7", "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(x[4]))
}
#else
#include "cuda_warpgroups_stand_in.h"
#endif

// Bit n of `phases` is the parity of the phase of barrier n that this thread waits for next.
INLINE void wait_bulk_copies(i64 *barriers, int n, unsigned &phases AND_HERE) {
    await_phase(barriers + n, phases >> n & 1 FROM_HERE);
    phases ^= 1u << n;
}

// A matrix in swizzled panels that lie PANEL bytes apart. Its groups of eight rows follow each other.
template <int ROW, int PANEL, typename T, typename I> INLINE u64 describe_matrix(const T *p, I i) {
    const u64 mode = ROW == 128 ? 1 : ROW == 64 ? 2 : 3;
    const u32 low = ((shared_address(p) & 0x3ffff) >> 4) + u32(i) / (16 / sizeof(T)) + ((PANEL >> 4 & 0x3fff) << 16);
    return mode << 62 | u64(8 * ROW >> 4) << 32 | low;
}
