// Part of CUDA's prelude: what a megakernel needs. Its groups tell each other of their progress through counters.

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
#else
#include "cuda_queues_stand_in.h"
#endif
