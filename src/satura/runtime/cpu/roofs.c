// The probes of roofs.py, which defines LANES, CHAINS and STEPS, and lists the readers. The vectors must be as wide as
// the machine's registers. The compiler would keep a wider one on the stack, and the probe would time that.

#include "vector.h"

int multiply(void *const *args, char *scratch, int64_t task) {
    vf32 x = load_f32(args[0]), sums[CHAINS];
    UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = splat_f32(i);
    for (int step = 0; step < STEPS; step++)
        UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = fma_f32(x, x, sums[i]);
    UNROLL for (int i = 0; i < CHAINS; i++) store_f32((float *)scratch + i * LANES, sums[i]);
    return 0;
}

// A task reads its piece of the block in several streams, two cache lines of each at a time.
#define READER(streams, ahead) \
int read_##streams##_##ahead(void *const *args, char *scratch, int64_t task) { \
    const int64_t piece = ((int64_t *)args[1])[0] / 4, passes = ((int64_t *)args[1])[1], length = piece / streams; \
    const float *own = (float *)args[0] + task * piece; \
    vi32 seen[4] = {0}; \
    for (int64_t pass = 0; pass < passes; pass++) \
        for (int64_t at = 0; at < length; at += 32) \
            UNROLL for (int s = 0; s < streams; s++) \
                UNROLL for (int i = 0; i < 32; i += LANES) { \
                    const float *x = own + s * length + at + i; \
                    if (ahead && i % 16 == 0) __builtin_prefetch(x + ahead / 4, 0, 2); \
                    seen[(s * 32 + i) / LANES % 4] |= (vi32)load_f32(x); \
                } \
    store_f32((float *)args[2] + task * LANES, (vf32)(seen[0] | seen[1] | seen[2] | seen[3])); \
    return 0; \
}
