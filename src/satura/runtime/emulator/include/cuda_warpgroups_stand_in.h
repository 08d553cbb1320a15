// Stands in for the inline PTX of the prelude's cuda_warpgroups.h. The engine reads the text of each product itself.

INLINE int warpgroup_number() { return threadIdx.x / 128; }
INLINE void publish_shared() {}
INLINE u32 shared_address(const void *p) { return u32((const char *)p - shared); }

#define SUM(x) &x
#define PAIR(x) x
#define DESCRIPTOR(x) x
#define UNWRAP(...) __VA_ARGS__
#define WARPGROUP_PRODUCT(text, sums, factors)                                                   \
    do {                                                                                         \
        f32 *const each[] = {UNWRAP sums};                                                       \
        const u64 given[] = {UNWRAP factors};                                                    \
        GroupProduct operand = {text, each, given, sizeof each / sizeof *each, sizeof given / 8}; \
        engine.arrive(Collective::start_product, &operand, __LINE__);                            \
    } while (false)
#define SETTLE(...)
INLINE void begin_products() {}
ACCESSOR void commit_products(HERE) { engine.arrive(Collective::commit_products, nullptr, line); }
template <int N> ACCESSOR void await_products(HERE) {
    int left = N;
    engine.arrive(Collective::await_products, &left, line);
}

struct TensorMap {
    const void *binding;
};

ACCESSOR void tell_barrier(Collective what, Bulk operand, int line) { engine.arrive(what, &operand, line); }
INLINE void open_barriers(i64 *barriers, int count AND_HERE) {
    for (int n = 0; n < count; n++) tell_barrier(Collective::open_barrier, {barriers + n}, line);
}
INLINE void expect_bytes(i64 *barrier, int bytes AND_HERE) {
    tell_barrier(Collective::expect_bytes, {barrier, bytes}, line);
}
INLINE void commit_bulk_copies(i64 *barrier AND_HERE) { tell_barrier(Collective::commit_bulk_copies, {barrier}, line); }
INLINE void await_phase(i64 *barrier, u32 parity AND_HERE) {
    tell_barrier(Collective::test_phase, {barrier, int(parity)}, line);
}
template <typename T, typename I, int DIMS>
INLINE void copy_in_bulk(T *to, I i, const TensorMap &map, i64 *barrier, const int (&at)[DIMS] AND_HERE) {
    tell_barrier(Collective::bulk_copy, {barrier, DIMS, to + i, map.binding, at}, line);
}
