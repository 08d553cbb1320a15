// Part of CUDA's prelude: a warpgroup's matrix instructions, and the bulk copies that feed them. All need sm_90a.

// Where element `at` of an array of panels lies, if a row of a panel has ROW bytes.
template <int ROW, int ITEM> INLINE int swizzled(int at) { return at ^ (at >> 3 & (ROW - 16) / ITEM & -16 / ITEM); }

// The shuffle tells the compiler that the number is the same all over a warp, so descriptors stay in uniform registers.
INLINE int warpgroup_number(HERE) { return __shfl_sync(0xffffffffu, threadIdx.x / 128, 0); }
ACCESSOR void publish_shared(HERE) { PTX("fence.proxy.async.shared::cta;", (), ()); }

#define DESCRIPTOR(x) IN("l", x)
#define WARPGROUP_PRODUCT(text, sums, factors) \
    do {                                       \
        const int line = __LINE__;             \
        PTX(text, sums, factors);              \
    } while (false)
ACCESSOR void begin_products(HERE) { PTX("wgmma.fence.sync.aligned;", (), ()); }
ACCESSOR void commit_products(HERE) { PTX("wgmma.commit_group.sync.aligned;", (), ()); }
// Waits until at most the N latest of the committed batches are under way.
template <int N> ACCESSOR void await_products(HERE) { PTX("wgmma.wait_group.sync.aligned %0;", (), (IN("n", N))); }

// Waits for those that a loop has left under way. The assembler would move reads of their sums above a plain wait, and
// then either give wrong answers or let no products overlap. It moves nothing above a loop, and this one runs once.
ACCESSOR void await_last_products(HERE) {
    PTX("{ .reg .pred ended; .reg .u32 now; again: wgmma.wait_group.sync.aligned 0; mov.u32 now, %clock;"
        "setp.ne.u32 ended, now, 0; @!ended bra.uni again; }", (), ());
}

struct alignas(64) TensorMap {
    u64 opaque[16];
};

ACCESSOR void prefetch_map(const TensorMap &map AND_HERE) { ORDERED_PTX("prefetch.tensormap [%0];", (), (IN("l", &map))); }

// A barrier's phase ends when one thread has committed, and all the bytes that it expects have arrived.
#define SHARED_ADDRESS(p) IN("r", shared_address(p))
ACCESSOR void open_barriers(i64 *barriers, int count AND_HERE) {
    for (int n = 0; n < count; n++) PTX("mbarrier.init.shared::cta.b64 [%0], 1;", (), (SHARED_ADDRESS(barriers + n)));
}
ACCESSOR void expect_bytes(i64 *barrier, int bytes AND_HERE) {
    PTX("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;", (), (SHARED_ADDRESS(barrier), IN("r", bytes)));
}
ACCESSOR void commit_bulk_copies(i64 *barrier AND_HERE) {
    PTX("mbarrier.arrive.shared::cta.b64 _, [%0];", (), (SHARED_ADDRESS(barrier)));
}
// The loop is in PTX. Around one in C++, the assembler no longer lets products overlap.
ACCESSOR void await_phase(i64 *barrier, u32 parity AND_HERE) {
    PTX("{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra.uni again; }",
        (), (SHARED_ADDRESS(barrier), IN("r", parity)));
}

#define AT(n) IN("r", x[n])
#define BULK_COPY(dims, positions, ...)                                                          \
    if constexpr (DIMS == dims)                                                                  \
        PTX("cp.async.bulk.tensor." #dims "d.shared::cluster.global.mbarrier::complete_tx::bytes " \
            "[%0], [%1, {" positions "}], [%2];",                                                \
            (), (SHARED_ADDRESS(to + i), IN("l", &map), SHARED_ADDRESS(barrier), __VA_ARGS__));
template <typename T, typename I, int DIMS>
ACCESSOR void copy_in_bulk(T *to, I i, const TensorMap &map, i64 *barrier, const int (&x)[DIMS] AND_HERE) {
    BULK_COPY(2, "%3, %4", AT(0), AT(1))
    BULK_COPY(3, "%3, %4, %5", AT(0), AT(1), AT(2))
    BULK_COPY(4, "%3, %4, %5, %6", AT(0), AT(1), AT(2), AT(3))
    BULK_COPY(5, "%3, %4, %5, %6, %7", AT(0), AT(1), AT(2), AT(3), AT(4))
}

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
