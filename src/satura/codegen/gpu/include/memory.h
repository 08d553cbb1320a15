// Part of the preludes of CUDA and Metal: every load and store goes through these, so the emulator can check it.
// `i` counts elements. If not `ok`, nothing is accessed and a load gives zeros.

// N elements that move in one instruction.
template <typename T, int N> struct alignas(sizeof(T) * N) Pack {
    static_assert(sizeof(T) * N <= 16, "no instruction moves more than 16 bytes");
    T at[N];
};

#ifndef EMULATED
// The address of p[i], as a pointer to `Moved`: one element, or a Pack.
#define LOCATE(access, SPACE, Moved) ((SPACE Moved *)(p + i))
#endif

#define ACCESSORS(space, SPACE)                                                                      \
    template <typename T, typename I>                                                                \
    ACCESSOR T load_##space(SPACE const T *p, I i, bool ok = true AND_HERE) {                        \
        const auto place = LOCATE(load_##space, SPACE, const T);                                     \
        T out = T(0);                                                                                \
        if (ok) out = *place;                                                                        \
        return out;                                                                                  \
    }                                                                                                \
    template <typename T, typename I, typename V>                                                    \
    ACCESSOR void store_##space(SPACE T *p, I i, V value, bool ok = true AND_HERE) {                 \
        const auto place = LOCATE(store_##space, SPACE, T);                                          \
        if (ok) *place = T(value);                                                                   \
    }                                                                                                \
    template <int N, typename T, typename I>                                                         \
    ACCESSOR Pack<T, N> load_##space##_pack(SPACE const T *p, I i, bool ok = true AND_HERE) {        \
        typedef Pack<T, N> Moved;                                                                    \
        const auto place = LOCATE(load_##space, SPACE, const Moved);                                 \
        Moved out = {};                                                                              \
        if (ok) out = *place;                                                                        \
        return out;                                                                                  \
    }                                                                                                \
    template <int N, typename T, typename I>                                                         \
    ACCESSOR void store_##space##_pack(SPACE T *p, I i, Pack<T, N> value, bool ok = true AND_HERE) { \
        typedef Pack<T, N> Moved;                                                                    \
        const auto place = LOCATE(store_##space, SPACE, Moved);                                      \
        if (ok) *place = value;                                                                      \
    }
ACCESSORS(global, GLOBAL)
ACCESSORS(shared, SHARED)
