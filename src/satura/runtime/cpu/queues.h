// A megakernel: each worker runs its parts in order, and waits only for the parts whose memory it needs.
// A thread that waits helps the worker that it waits for, and when there is nothing to take it prefetches weights.

enum { MOST_UNITS = 0xffff, LINE = 64, LINES_PER_SPIN = 4 };

typedef struct {
    APART _Atomic int64_t done;  // parts
    // The part in hand, from bit 32 on, and the units of it that nobody has taken: up to bits 16.., from bits 0...
    APART _Atomic uint64_t open;
    _Atomic int64_t helped;  // units of that part which other threads have finished
} Worker;

typedef struct {
    const Plan *plan;
    Worker *workers;  // all zero at the start
    APART atomic_int faults;
} Team;

static int64_t first_task(const Plan *plan, const Part *part, int64_t number) {
    return plan->steps[part->step].tasks * number / part->parts;
}

static void run_range(Team *team, const Part *part, int thread, int64_t begin, int64_t end) {
    const int faults = run_tasks(team->plan, &team->plan->steps[part->step], thread, begin, end);
    if (faults) atomic_fetch_or_explicit(&team->faults, faults, memory_order_relaxed);
}

// Takes an eighth of what is left of a worker's part and runs it. Gives the number of units, which may be none.
// The owner takes from the front and helpers from the back, which keeps the owner's streams through memory whole.
static int64_t take(Team *team, Worker *worker, int thread, int helping) {
    uint64_t open = atomic_load_explicit(&worker->open, memory_order_relaxed);
    int64_t front, back, count;
    do {
        front = open & MOST_UNITS, back = open >> 16 & MOST_UNITS, count = (back - front + 7) / 8;
        if (!count) return 0;
    } while (!atomic_compare_exchange_weak_explicit(&worker->open, &open, helping ? open - (count << 16) : open + count,
                                                    memory_order_acquire, memory_order_relaxed));
    const Part *part = &team->plan->parts[open >> 32];
    const int64_t begin = first_task(team->plan, part, part->part);
    const int64_t tasks = first_task(team->plan, part, part->part + 1) - begin;
    const int64_t units = tasks < MOST_UNITS ? tasks : MOST_UNITS, first = helping ? back - count : front;
    run_range(team, part, thread, begin + tasks * first / units, begin + tasks * (first + count) / units);
    if (helping) atomic_fetch_add_explicit(&worker->helped, count, memory_order_release);
    return count;
}

static void await(Team *team, const Part *part, int thread) {
    const Plan *plan = team->plan;
    int64_t fetched = 0;
    for (const Wait *wait = plan->waits + part->first_wait, *end = wait + part->wait_count; wait < end; wait++) {
        Worker *other = &team->workers[wait->worker];
        for (int spins = 0; atomic_load_explicit(&other->done, memory_order_acquire) < wait->done;) {
            if (take(team, other, thread, 1)) {
                spins = 0;
            } else if (fetched < part->fetch_bytes) {
                const char *weights = plan->addresses[plan->steps[part->step].first_arg + part->fetch_arg];
                for (int line = 0; line < LINES_PER_SPIN; line++, fetched += LINE)
                    __builtin_prefetch(weights + part->fetch_offset + fetched, 0, 2);
            } else {
                relax(&spins);
            }
        }
    }
}

static void run_part(Team *team, const Part *part, int thread) {
    const int64_t begin = first_task(team->plan, part, part->part), end = first_task(team->plan, part, part->part + 1);
    if (end - begin < 2) {
        run_range(team, part, thread, begin, end);
        return;
    }
    Worker *worker = &team->workers[part->worker];
    int64_t left = end - begin < MOST_UNITS ? end - begin : MOST_UNITS;
    atomic_store_explicit(&worker->helped, 0, memory_order_relaxed);
    // A helper that sees this also sees all that this thread has waited for.
    atomic_store_explicit(&worker->open, (uint64_t)(part - team->plan->parts) << 32 | left << 16, memory_order_release);
    for (int64_t count; (count = take(team, worker, thread, 0));) left -= count;
    for (int spins = 0; atomic_load_explicit(&worker->helped, memory_order_acquire) < left;) relax(&spins);
}

// With fewer threads than workers, a thread runs the parts of several in their common order.
static inline void run_queues(Team *team, int thread, int threads) {
    const Plan *plan = team->plan;
    for (const Part *part = plan->parts, *end = part + plan->part_count; part < end; part++) {
        if ((uint32_t)part->worker % (uint32_t)threads != (uint32_t)thread) continue;
        await(team, part, thread);
        // After a fault the counts still rise, so that nobody is left waiting.
        if (part->parts && !atomic_load_explicit(&team->faults, memory_order_relaxed)) run_part(team, part, thread);
        _Atomic int64_t *done = &team->workers[part->worker].done;
        atomic_store_explicit(done, atomic_load_explicit(done, memory_order_relaxed) + 1, memory_order_release);
    }
}
