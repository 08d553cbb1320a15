// Stands in for the inline PTX of the prelude's cuda_queues.h.

INLINE char *global(char *p) { return p; }

template <int THREADS> ACCESSOR void team_barrier(HERE) {
    int threads = THREADS;
    engine.arrive(Collective::team_barrier, &threads, line);
}

INLINE void publish_count(u64 *counters, int i, u64 count AND_HERE) { engine.publish(counters + i, count, line); }
INLINE u64 read_count(const u64 *counters, int i AND_HERE) { return engine.await(counters + i, 0, line); }
INLINE void await_count(const u64 *counters, int i, u64 least AND_HERE) { engine.await(counters + i, least, line); }

INLINE void prefetch(const char *p, i64 i AND_HERE) { engine.load_global(p, i, 1, true, line); }

INLINE void await_earlier_kernel() {}
INLINE void prefetch_bytes(const char *p, i64 i, int bytes AND_HERE) {
    engine.load_global(p, i, 16, true, line), engine.load_global(p, i + bytes - 16, 16, true, line);
}
