// Part of CUDA's prelude: how kernels follow each other. The groups of a megakernel tell of their progress by counters.

// Every tensor of a plan. The first FIXED are never written.
template <int FIXED, int WRITTEN> struct Places {
    char *at[FIXED + WRITTEN];
};

#ifndef EMULATED
// A pointer from a table could be to any memory, which would make each access slower.
INLINE char *global(char *p) {
    __builtin_assume(__isGlobal(p));
    return p;
}

// A barrier for a team of THREADS consecutive threads. Hardware barrier 0 is the group's, and teams use the other 15.
template <int THREADS> INLINE void team_barrier() {
    if constexpr (THREADS == 32)
        __syncwarp();
    else
        asm volatile("bar.sync %0, %1;" ::"r"(1 + threadIdx.x / THREADS), "n"(THREADS) : "memory");
}

// A barrier before the release and one after the acquire carry the order to the other threads of both groups.
INLINE void publish_count(u64 *counters, int i, u64 count) {
    asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(__cvta_generic_to_global(counters + i)), "l"(count)
                 : "memory");
}
INLINE u64 read_count(const u64 *counters, int i) {
    u64 out;
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(out) : "l"(__cvta_generic_to_global(counters + i))
                 : "memory");
    return out;
}
INLINE void await_count(const u64 *counters, int i, u64 least) {
    while (read_count(counters, i) < least) {}
}

INLINE void prefetch(const char *p, i64 i) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(p + i)));
}

// From sm_90 on, a kernel may start early. Once the kernel before it has ended, it lets the next one start in turn.
INLINE void await_earlier_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
INLINE void prefetch_bytes(const char *p, i64 i, int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(p + i)), "r"(bytes));
#endif
}
#else
#include "cuda_queues_stand_in.h"
#endif

// Asks L2 for a group's share of the first BYTES of a tensor. Only the first groups start early, so they share it all.
template <int BYTES, int GROUPS> INLINE void prefetch_share(const void *p, i64 group) {
    const int share = (BYTES / (GROUPS < 128 ? GROUPS : 128) + 1023) / 1024 * 1024;
    const i64 first = group * share;
    if (first < BYTES) prefetch_bytes((const char *)p, first, BYTES - first < share ? BYTES - first : share);
}
