// What both ways of running a plan share. launch.py fills in the structures, and puts this file, queues.h and
// driver.c together.

#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>

// Processors fetch cache lines in pairs, so words that different threads write stay this far apart.
#define APART _Alignas(128)

enum { SPINS_BEFORE_YIELD = 2000 };

typedef int (*Kernel)(void *const *args, char *scratch, int64_t task);

typedef struct {
    Kernel kernel;
    int64_t first_arg, tasks;
} Step;

typedef struct {
    int64_t base, offset;
} Arg;

// Part `part` of `parts` of a step. With no parts it only waits. It will read `fetch_bytes` of weights.
typedef struct {
    int64_t step, part, parts, worker, first_wait, wait_count, fetch_arg, fetch_offset, fetch_bytes;
} Part;

typedef struct {
    int64_t worker, done;
} Wait;

typedef struct {
    const Step *steps;
    const Arg *args;
    void **addresses;  // Room for the address of every arg.
    char *scratch;
    int64_t step_count, arg_count, scratch_stride;
    const Part *parts;  // Of a megakernel. With none, a barrier follows each step.
    const Wait *waits;
    int64_t part_count, workers;
} Plan;

static int run_tasks(const Plan *plan, const Step *step, int thread, int64_t begin, int64_t end) {
    const Kernel kernel = step->kernel;
    void *const *args = plan->addresses + step->first_arg;
    char *scratch = plan->scratch + thread * plan->scratch_stride;
    int faults = 0;
    for (int64_t task = begin; task < end; task++) faults |= kernel(args, scratch, task);
    return faults;
}

static inline void relax(int *spins) {
    if (*spins == SPINS_BEFORE_YIELD) {
        sched_yield();  // The thread that is late may be waiting for this core.
        return;
    }
    ++*spins;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}
