// Part of CUDA's prelude: how kernels follow each other. The groups of a megakernel tell of their progress by counters.

// Every tensor of a plan. The first FIXED are never written.
template <int FIXED, int WRITTEN> struct Places {
    char *at[FIXED + WRITTEN];
};

// A pointer from a table could be to any memory, which would make each access slower.
INLINE char *global(char *p) {
    __builtin_assume(__isGlobal(p));
    return p;
}
#define GLOBAL_ADDRESS(p) IN("l", __cvta_generic_to_global(p))

// A barrier for a team of THREADS consecutive threads. Hardware barrier 0 is the group's, and teams use the other 15.
template <int THREADS> ACCESSOR void team_barrier(HERE) {
    if constexpr (THREADS == 32)
        PTX("bar.warp.sync 0xffffffff;", (), ());
    else
        PTX("bar.sync %0, %1;", (), (IN("r", 1 + threadIdx.x / THREADS), IN("n", THREADS)));
}

// A barrier before the release and one after the acquire carry the order to the other threads of both groups.
ACCESSOR void publish_count(u64 *counters, int i, u64 count AND_HERE) {
    PTX("st.release.gpu.global.u64 [%0], %1;", (), (GLOBAL_ADDRESS(counters + i), IN("l", count)));
}
ACCESSOR u64 read_count(const u64 *counters, int i AND_HERE) {
    u64 out;
    PTX("ld.acquire.gpu.global.u64 %0, [%1];", (OUT("=l", out)), (GLOBAL_ADDRESS(counters + i)));
    return out;
}
ACCESSOR void await_count(const u64 *counters, int i, u64 least AND_HERE) {
    SPIN_UNTIL(read_count(counters, i FROM_HERE) >= least, counters + i, least);
}

ACCESSOR void prefetch(const char *p, i64 i AND_HERE) {
    ORDERED_PTX("prefetch.global.L2 [%0];", (), (GLOBAL_ADDRESS(p + i)));
}

// From sm_90 on, a kernel may start early. Once the kernel before it has ended, it lets the next one start in turn.
ACCESSOR void await_earlier_kernel(HERE) {
#if __CUDA_ARCH__ >= 900
    PTX("griddepcontrol.wait; griddepcontrol.launch_dependents;", (), ());
#endif
}

// Asks L2 for a group's share of the first `bytes` of a tensor. Only the first groups start early, so they share it all.
INLINE void prefetch_share(const void *p, int bytes, i64 group, i64 groups AND_HERE) {
#if __CUDA_ARCH__ >= 900
    const int share = (bytes / int(groups < 128 ? groups : 128) + 1024) / 1024 * 1024;
    const i64 first = group * share;
    const int own = bytes - first < share ? bytes - first : share;
    if (first < bytes)
        ORDERED_PTX("cp.async.bulk.prefetch.L2.global [%0], %1;", (), (GLOBAL_ADDRESS((const char *)p + first), IN("r", own)));
#endif
}
