// The plan that launch.py fills in, and the work stealing that both launch modes use. launch.py joins this file,
// queues.h and driver.c. Plan files hold old builds of the driver, so a structure may only grow at its end.

#include <sched.h>
#include <stdatomic.h>
#include <stddef.h>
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

// An entry of a worker's queue: slice `part` of the `parts` into which a step's tasks are cut. If `parts` is 0, it
// only waits. While it waits, it prefetches `fetch_bytes` of the next weights that its worker will read. Their arg is
// counted from the step's first, and may be that of a later step.
typedef struct {
    int64_t step, part, parts, worker, first_wait, wait_count, fetch_arg, fetch_offset, fetch_bytes;
} Part;

// More about a Part: the fewest tasks that are worth claiming, and the weights to prefetch while it runs, which are
// those of a later part. Their arg is counted from the plan's first.
typedef struct {
    int64_t grain, fetch_arg, fetch_offset, fetch_bytes;
} Pace;

typedef struct {
    int64_t worker, done;  // The wait ends when that worker has finished this many parts.
} Wait;

// At most `count` turns of the steps from `first` up to `end`. Unless `condition` is negative, it is the number of an
// arg whose first byte says before each turn whether to go on.
typedef struct {
    int64_t first, end, count, condition;
} Loop;

typedef struct {
    const Step *steps;
    const Arg *args;
    void **addresses;  // Room for the address of every arg.
    char *scratch;
    int64_t step_count, arg_count, scratch_stride;
    const Part *parts;  // A megakernel's queues. If there are none, a barrier follows each step.
    const Wait *waits;
    int64_t part_count, workers;
    const Loop *loops;  // in the order of their starts, and each before those inside it. A megakernel has none.
    int64_t loop_count;
    const Pace *paces;  // one for each part that does more than wait
} Plan;

// The tasks from `begin` up to `end` of one step.
typedef struct {
    int64_t begin, end;
} Span;

// A span as one word, which can be changed atomically. launch.py sees to it that a step has fewer than 2^32 tasks.
static inline uint64_t pack(Span span) { return (uint64_t)span.end << 32 | span.begin; }

// Claims an eighth of the tasks that are left, or `grain` if that is more. Says if there was any.
// The owner takes from the front and thieves from the back, which keeps the owner's streams through memory whole.
// The tasks that are left are the packed span `*word + origin`.
static inline int take(_Atomic uint64_t *word, uint64_t origin, int stealing, int64_t grain, Span *taken) {
    uint64_t seen = atomic_load_explicit(word, memory_order_relaxed), next;
    do {
        const int64_t front = (uint32_t)(seen + origin), back = (seen + origin) >> 32, left = back - front;
        if (!left) return 0;
        const int64_t count = left < grain ? left : left < 8 * grain ? grain : (left + 7) / 8;
        *taken = stealing ? (Span){back - count, back} : (Span){front, front + count};
        next = stealing ? seen - ((uint64_t)count << 32) : seen + count;
    } while (!atomic_compare_exchange_weak_explicit(word, &seen, next, memory_order_acquire, memory_order_relaxed));
    return 1;
}

static int run_tasks(const Plan *plan, const Step *step, int thread, Span span) {
    const Kernel kernel = step->kernel;
    void *const *args = plan->addresses + step->first_arg;
    char *scratch = plan->scratch + thread * plan->scratch_stride;
    int faults = 0;
    for (int64_t task = span.begin; task < span.end; task++) faults |= kernel(args, scratch, task);
    return faults;
}

// The first loop that starts at step `at` or later, of those from `loop` on. Says whether it starts just there.
static inline int find_loop(const Plan *plan, const Loop **loop, int64_t at) {
    while (*loop < plan->loops + plan->loop_count && (*loop)->first < at) ++*loop;
    return *loop < plan->loops + plan->loop_count && (*loop)->first == at;
}

static inline const char *condition_of(const Plan *plan, const Loop *loop) {
    return loop->condition < 0 ? NULL : plan->addresses[loop->condition];
}

// Runs `loop` on this thread alone, or the whole plan if that is null. Gives the faults of the first step with any.
static int run_alone(const Plan *plan, const Loop *loop) {
    const Loop whole = {0, plan->step_count, 1, -1}, *const own = loop ? loop : &whole;
    const char *const condition = condition_of(plan, own);
    int faults = 0;
    for (int64_t turn = 0; turn < own->count && !faults && (!condition || *condition); turn++) {
        const Loop *inner = loop ? loop + 1 : plan->loops;
        for (int64_t at = own->first; at < own->end && !faults;) {
            if (find_loop(plan, &inner, at)) {
                faults = run_alone(plan, inner);
                at = inner->end;
            } else {
                faults = run_tasks(plan, &plan->steps[at], 0, (Span){0, plan->steps[at].tasks});
                at++;
            }
        }
    }
    return faults;
}

// One turn of a spin wait.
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
