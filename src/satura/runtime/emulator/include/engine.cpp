// Runs one launch of a GPU kernel on the CPU for queue.py, and stops at its first fault. Calls must not overlap.
//
// Each thread is a fiber, which runs up to a collective, such as a shuffle. When all lanes of a warp have arrived,
// the scheduler performs it. A warp goes on like this up to a barrier, and then the next one has its turn.
//
// A group of a cooperative launch that has to wait for another is dropped, and later starts again from the top. So its
// kernel must find its place again from what it has published, as a megakernel does.

#undef _FORTIFY_SOURCE  // It forbids a jump to another stack.
#ifdef __APPLE__
#define _XOPEN_SOURCE 700  // for ucontext.h
#define _DARWIN_C_SOURCE
#endif

#include <fnmatch.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "interface.h"

static unsigned group, member;  // the thread that is running
static jmp_buf failure;
static char message[512];

// Ends the launch with a message. The jump is safe because nothing on the abandoned stacks has a destructor.
[[noreturn]] static __attribute__((cold, format(printf, 1, 2))) void fail(const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    _longjmp(failure, 1);
}

#include "fibers.h"
#include "progress.h"
#include "sectors.h"
// Each of these needs the ones above.
#include "races.h"
#include "accesses.h"
#include "warps.h"
#include "warpgroups.h"
#include "ptx_parser.h"
#include "ptx.h"

struct Arrival {
    Collective collective;
    int line;
};

static const Kernel *kernel;
static std::vector<void *> handles;
static Fiber fibers[MOST_THREADS];
static bool starting;  // whether the threads of this warp have yet to run
static bool cooperative, blocked, published;
static jmp_buf scheduler;
static Arrival arrivals[MOST_THREADS];
static void *operands[MOST_THREADS];

static jmp_buf &resumption(unsigned thread) { return starting ? fibers[thread].start : fibers[thread].paused; }

static void arrive(Collective collective, void *operand, int line) {
    if (collective == Collective::ptx) return interpret(*(const InlinePtx *)operand, line);
    const unsigned self = member;
    arrivals[self] = {collective, line}, operands[self] = operand;
    switch_fiber(fibers[self].paused, self % WARP == WARP - 1 ? scheduler : resumption(++member));
}

static unsigned long long *counter_at(const void *pointer, int line) {
    if (!cooperative) fail("a wait at line %d: only in a cooperative launch are all groups sure to run", line);
    const Request request = resolve("counts in", pointer, 0, 8, line);
    return (unsigned long long *)(bindings[request.binding].start + request.offset);
}

static void publish(void *pointer, unsigned long long count, int line) {
    *counter_at(pointer, line) = count, published = true;
    progress.release(pointer, count);
}

static unsigned long long await(const void *pointer, unsigned long long least, int line) {
    const unsigned long long count = *counter_at(pointer, line);
    if ((blocked = count < least)) _longjmp(scheduler, 1);
    if (least) progress.acquire(pointer, least);
    return count;
}

static void run_thread() {
    kernel->run(handles.data());
    commit_copies();
    wait_copies(0);
    arrive(Collective::exit, nullptr, 0);
}

static void require_together(unsigned one, unsigned other) {
    if (arrivals[one].collective == arrivals[other].collective && arrivals[one].line == arrivals[other].line) return;
    const char *const names[] = {"", "barrier", "warp barrier", "shuffle", "matrix load", "matrix product",
                                 "matrix product", "matrix load", "matrix store", "matrix product", "team's barrier",
                                 "matrix product", "warpgroup's product", "commit", "wait for products"};
    char states[2][64] = {"has ended", "has ended"};
    for (int i = 0; i < 2; i++) {
        const Arrival &at = arrivals[i ? other : one];
        if (at.collective != Collective::exit)
            snprintf(states[i], sizeof *states, "waits at the %s of line %d", names[int(at.collective)], at.line);
    }
    fail("divergence in group %u: thread %u %s, but thread %u %s", group, one, states[0], other, states[1]);
}

static Stamp tick(Clock &clock) {
    if (clock.now >= IN_FLIGHT - 2 * TICK) fail("the emulator follows at most 2^25 turns of warps in one launch");
    return clock.now += TICK;
}

// Runs a warp up to its next barrier, or to its end.
static void run_warp(unsigned first, bool from_start) {
    global_clock.turn = tick(global_clock), shared_clock.turn = tick(shared_clock);
    for (starting = from_start;; starting = false) {
        switch_fiber(scheduler, resumption(member = first));
        sectors.at_collective();
        if (blocked) return;
        for (unsigned other = first + 1; other < first + WARP; other++) require_together(first, other);
        const int line = arrivals[first].line;
        switch (arrivals[first].collective) {
            case Collective::exit:
            case Collective::team_barrier:
            case Collective::barrier: return;
            case Collective::warp_barrier: tick(shared_clock); break;
            case Collective::shuffle: shuffle({operands + first}, line); break;
            case Collective::load_rows: load_rows({operands + first}, line); break;
            case Collective::mma_f16: mma<from_half>({operands + first}); break;
            case Collective::mma_bf16: mma<from_bfloat>({operands + first}); break;
            case Collective::load_tile: move_tile<false>({operands + first}, line); break;
            case Collective::store_tile: move_tile<true>({operands + first}, line); break;
            case Collective::multiply: multiply({operands + first}); break;
            case Collective::mma_u8_s8: mma_bytes<uint8_t, int8_t>({operands + first}); break;
            case Collective::mma_s8_u8: mma_bytes<int8_t, uint8_t>({operands + first}); break;
            case Collective::mma_tf32: mma_tf32({operands + first}); break;
            case Collective::start_product: start_product({operands + first}, line); break;
            case Collective::commit_products: products[first / WARP].committed++; break;
            case Collective::await_products: await_products(*(const int *)operands[first]); break;
            case Collective::ptx: break;  // It never stops a warp itself.
        }
    }
}

static void begin(Stamp Clock::*what) {
    for (Clock *clock : {&global_clock, &shared_clock}) clock->*what = clock->now + TICK;
}

// A team is some warps of a megakernel's group that have a barrier of their own. Once its first warp waits there,
// this runs the team up to the next barrier of the whole group. Gives the first thread after the team.
static unsigned run_team(unsigned first, unsigned threads, bool from_start) {
    const unsigned size = *(int *)operands[first], end = first + size;
    if (!cooperative || first % size || end > threads) fail("divergence in group %u: a team is not whole", group);
    for (unsigned warp = first + WARP; warp < end; warp += WARP)
        run_warp(warp, from_start), require_together(first, warp);
    while (arrivals[first].collective == Collective::team_barrier) {
        begin(&Clock::span);
        for (unsigned warp = first; warp < end; warp += WARP) run_warp(warp, false), require_together(first, warp);
    }
    return end;
}

// Gives false if the group is blocked, because it waits for another.
static bool run_group(unsigned threads) {
    memset(shared.start, 0xff, shared.bytes);
    blocked = false;
    for (bool from_start = true; from_start || arrivals[0].collective != Collective::exit; from_start = false) {
        if (from_start || cooperative) begin(&Clock::phase);
        if (cooperative) progress.begin_phase(global_clock.phase, !from_start);
        for (unsigned first = 0, end; first < threads; first = end) {
            if (cooperative || (from_start && !first)) begin(&Clock::team);
            if (cooperative || !first) begin(&Clock::span);
            run_warp(first, from_start);
            if (blocked) return false;
            const bool in_team = arrivals[first].collective == Collective::team_barrier;
            end = in_team ? run_team(first, threads, from_start) : first + WARP;
            require_together(0, first);
        }
    }
    end_bulk_copies();
    return true;
}

static void run_groups(unsigned groups, unsigned threads) {
    static std::vector<unsigned> waiting, next;
    next.clear();
    for (group = 0; group < groups; group++)
        if (!run_group(threads)) next.push_back(group);
    while (!next.empty()) {
        waiting.swap(next), next.clear(), published = false;
        for (const unsigned each : waiting) {
            group = each;
            if (!run_group(threads)) next.push_back(each);
        }
        if (!published && next == waiting) fail("deadlock: group %u waits for a count that never comes", next[0]);
    }
}

static std::vector<Shadow> shadows;

// Each run of overlapping bindings gets one shadow memory, if the kernel can write to any of them.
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
    for (auto &warp : products) warp.under_way.clear();
    transaction_barriers.clear(), parsed.clear();
    bind(ranges, count);
    shared = {kernel->shared, shared_bytes};
    shared_shadow.reset(shared_bytes);
    global_clock = shared_clock = {};
    global_clock.is_global = true;
    progress.reset(cooperative ? groups : 0);
    run_groups(groups, threads);
}

// Gives the fault, or null. If `transactions` is not null, they are counted into it.
extern "C" const char *satura_emulate(const Kernel *chosen, const Range *ranges, int64_t count, int64_t groups,
                                      int64_t threads, int64_t shared_bytes, int64_t resident, int64_t *transactions) {
    kernel = chosen, cooperative = resident, counting = transactions, sectors.total = 0, message[0] = 0;
    *kernel->engine = {access_global<false>, access_global<true>, access_shared<false>, access_shared<true>,
                       atomic_or, copy_async, commit_copies, wait_copies, arrive, publish, await,
                       [] { return group; }, [] { return member; }};
    if (!_setjmp(failure)) launch(ranges, count, groups, threads, shared_bytes);
    for (Shadow &shadow : shadows) shadow.reset(0);
    sectors.at_collective();
    if (transactions) *transactions = sectors.total;
    return message[0] ? message : nullptr;
}
