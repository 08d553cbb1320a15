// Runs one launch of a GPU kernel on the CPU, and stops at its first fault. Calls must not overlap.
//
// Each thread is a fiber, which runs until it must meet others. When all lanes of a warp have arrived, the scheduler
// does what they met for. A warp goes on like this up to a barrier, and then the next one has its turn.

#undef _FORTIFY_SOURCE  // It forbids a jump to another stack.
#ifdef __APPLE__
#define _XOPEN_SOURCE 700  // for ucontext.h
#define _DARWIN_C_SOURCE
#endif

#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <vector>

#include "interface.h"

static unsigned group, member;  // the thread that is running
static jmp_buf failure;
static char message[512];

// Nothing on the stacks that it abandons has a destructor.
[[noreturn]] static __attribute__((cold, format(printf, 1, 2))) void fail(const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    _longjmp(failure, 1);
}

#include "fibers.h"
#include "races.h"
#include "sectors.h"
// These two need the ones above.
#include "accesses.h"
#include "warps.h"

struct Arrival {
    Meeting meeting;
    int line;
};

static const Kernel *kernel;
static std::vector<void *> handles;
static Fiber fibers[MOST_THREADS];
static bool starting;  // whether the threads of this warp have yet to run
static jmp_buf scheduler;
static Arrival arrivals[MOST_THREADS];
static void *parts[MOST_THREADS];

static jmp_buf &resumption(unsigned thread) { return starting ? fibers[thread].start : fibers[thread].paused; }

static void meet(Meeting meeting, void *part, int line) {
    const unsigned self = member;
    arrivals[self] = {meeting, line}, parts[self] = part;
    switch_fiber(fibers[self].paused, self % WARP == WARP - 1 ? scheduler : resumption(++member));
}

static void run_thread() {
    kernel->run(handles.data());
    commit_copies();
    wait_copies(0);
    meet(Meeting::exit, nullptr, 0);
}

static void require_together(unsigned one, unsigned other) {
    if (arrivals[one].meeting == arrivals[other].meeting && arrivals[one].line == arrivals[other].line) return;
    const char *const names[] = {"", "barrier", "warp barrier", "shuffle", "matrix load", "matrix product",
                                 "matrix product", "matrix load", "matrix store", "matrix product"};
    char states[2][64] = {"has ended", "has ended"};
    for (int i = 0; i < 2; i++) {
        const Arrival &at = arrivals[i ? other : one];
        if (at.meeting != Meeting::exit)
            snprintf(states[i], sizeof *states, "waits at the %s of line %d", names[int(at.meeting)], at.line);
    }
    fail("divergence in group %u: thread %u %s, but thread %u %s", group, one, states[0], other, states[1]);
}

static Stamp tick(Clock &clock) {
    if (clock.now >= IN_FLIGHT - 2 * TICK) fail("the emulator follows at most 2^25 turns of warps in one launch");
    return clock.now += TICK;
}

// Up to its next barrier, or its end.
static void run_warp(unsigned first, bool from_start) {
    global_clock.turn = tick(global_clock), shared_clock.turn = tick(shared_clock);
    for (starting = from_start;; starting = false) {
        switch_fiber(scheduler, resumption(member = first));
        sectors.lanes_met();
        for (unsigned other = first + 1; other < first + WARP; other++) require_together(first, other);
        const int line = arrivals[first].line;
        switch (arrivals[first].meeting) {
            case Meeting::exit:
            case Meeting::barrier: return;
            case Meeting::warp_barrier: tick(shared_clock); break;
            case Meeting::shuffle: shuffle({parts + first}, line); break;
            case Meeting::load_rows: load_rows({parts + first}, line); break;
            case Meeting::mma_f16: mma<from_half>({parts + first}); break;
            case Meeting::mma_bf16: mma<from_bfloat>({parts + first}); break;
            case Meeting::load_tile: move_tile<false>({parts + first}, line); break;
            case Meeting::store_tile: move_tile<true>({parts + first}, line); break;
            case Meeting::multiply: multiply({parts + first}); break;
        }
    }
}

static void run_group(unsigned threads) {
    memset(shared.start, 0xff, shared.bytes);
    global_clock.group = global_clock.now + TICK;
    for (bool from_start = true; from_start || arrivals[0].meeting != Meeting::exit; from_start = false) {
        global_clock.span = global_clock.now + TICK, shared_clock.span = shared_clock.now + TICK;
        for (unsigned first = 0; first < threads; first += WARP) {
            run_warp(first, from_start);
            require_together(0, first);
        }
    }
}

static std::vector<Shadow> shadows;

// Each stretch of overlapping bindings gets a shadow, if the kernel can write to any of them.
static void bind(const Range *ranges, size_t count) {
    bindings.assign(count, {}), handles.resize(count), shadows.assign(count, {});
    for (size_t i = 0; i < count; i++) (Range &)bindings[i] = ranges[i], handles[i] = handle(i);
    for (size_t i = 0; i < count; i++) {
        if (kernel->bindings[i] != 'w' || bindings[i].shadow) continue;
        char *low = ranges[i].start, *high = low + ranges[i].bytes;
        for (bool grew = true; grew;) {
            grew = false;
            for (Binding &other : bindings) {
                char *const end = other.start + other.bytes;
                if (other.shadow || other.start >= high || end <= low) continue;
                other.shadow = &shadows[i], grew = true;
                low = other.start < low ? other.start : low, high = end > high ? end : high;
            }
        }
        shadows[i].reset(high - low);
        for (Binding &other : bindings)
            if (other.shadow == &shadows[i]) other.shadow_offset = other.start - low;
    }
}

static void launch(const Range *ranges, int64_t count, int64_t groups, int64_t threads, int64_t shared_bytes) {
    const long long declared = strlen(kernel->bindings);
    if (count != declared) fail("it has %lld bindings, and was given %lld", declared, (long long)count);
    if (threads < WARP || threads > kernel->most_threads || threads % WARP)
        fail("a group must be whole warps, and at most %d threads, not %lld", kernel->most_threads, (long long)threads);
    if (shared_bytes < 0 || shared_bytes > MOST_SHARED)
        fail("a group has at most %d bytes of shared memory, not %lld", MOST_SHARED, (long long)shared_bytes);
    if (groups < 0 || groups > INT32_MAX) fail("a launch has fewer than 2^31 groups, not %lld", (long long)groups);
    static int created;
    for (; created < threads; created++)
        if (!create_fiber(fibers[created], created, run_thread)) fail("there is no memory left for its stacks");
    for (int thread = 0; thread < threads; thread++) copies[thread].under_way.clear();
    bind(ranges, count);
    shared = {kernel->shared, shared_bytes};
    shared_shadow.reset(shared_bytes);
    global_clock = shared_clock = {};
    for (group = 0; group < groups; group++) run_group(threads);
}

// Gives the fault, or null. If `transactions` is not null, they are counted into it.
extern "C" const char *satura_emulate(const Kernel *chosen, const Range *ranges, int64_t count, int64_t groups,
                                      int64_t threads, int64_t shared_bytes, int64_t *transactions) {
    kernel = chosen, counting = transactions, sectors.total = 0, message[0] = 0;
    *kernel->engine = {access_global<false>, access_global<true>, access_shared<false>, access_shared<true>,
                       atomic_or, copy_async, commit_copies, wait_copies, meet,
                       [] { return group; }, [] { return member; }};
    if (!_setjmp(failure)) launch(ranges, count, groups, threads, shared_bytes);
    for (Shadow &shadow : shadows) shadow.reset(0);
    sectors.lanes_met();
    if (transactions) *transactions = sectors.total;
    return message[0] ? message : nullptr;
}
