// A megakernel: each worker runs the parts in its queue in order, and waits only for the parts that it depends on.
// A thread that waits steals from the worker that it waits for. When there is nothing to steal, it prefetches weights.
// Each part also starts by prefetching the head of the next weights in its queue.

enum { LINE = 64, LINES_PER_SPIN = 8, LINES_PER_PART = 8 };

typedef struct {
    APART _Atomic int64_t done;   // how many parts it has finished
    APART _Atomic uint64_t left;  // the packed span of its current part that nobody has taken
    const Step *step;             // A thief may read it only while it holds tasks, which keeps the owner in this part.
    _Atomic int64_t grain;        // of that step. A thief may see an earlier one's, which only changes what it takes.
    _Atomic int64_t stolen;       // how many of its tasks other threads have finished, in all parts so far
} Worker;

typedef struct {
    const Plan *plan;
    Worker *workers;  // all zero at the start
    APART atomic_int faults;
} Team;

// How far a thread has come with prefetching, which may go on over several parts.
typedef struct {
    const char *weights;
    int64_t done;
} Fetch;

// Prefetches a few more lines, and says whether any were left.
static inline int fetch_more(Fetch *fetch, const Plan *plan, int64_t arg, int64_t offset, int64_t bytes, int lines) {
    if (!bytes) return 0;
    const char *weights = (const char *)plan->addresses[arg] + offset;
    if (weights != fetch->weights) *fetch = (Fetch){weights, 0};
    if (fetch->done >= bytes) return 0;
    for (int line = 0; line < lines; line++, fetch->done += LINE) __builtin_prefetch(weights + fetch->done, 0, 2);
    return 1;
}

// Gives the number of tasks that it ran.
static int64_t run_span(Team *team, const Step *step, int thread, Span span) {
    const int faults = run_tasks(team->plan, step, thread, span);
    if (faults) atomic_fetch_or_explicit(&team->faults, faults, memory_order_relaxed);
    return span.end - span.begin;
}

static void await(Team *team, const Part *part, int thread, Fetch *fetch) {
    const Plan *plan = team->plan;
    const int64_t arg = plan->steps[part->step].first_arg + part->fetch_arg;
    Span span;
    for (const Wait *wait = plan->waits + part->first_wait, *end = wait + part->wait_count; wait < end; wait++) {
        Worker *other = &team->workers[wait->worker];
        for (int spins = 0; atomic_load_explicit(&other->done, memory_order_acquire) < wait->done;) {
            if (take(&other->left, 0, 1, atomic_load_explicit(&other->grain, memory_order_relaxed), &span)) {
                const int64_t count = run_span(team, other->step, thread, span);
                atomic_fetch_add_explicit(&other->stolen, count, memory_order_release);
                spins = 0;
            } else if (!fetch_more(fetch, plan, arg, part->fetch_offset, part->fetch_bytes, LINES_PER_SPIN)) {
                relax(&spins);
            }
        }
    }
}

static void run_part(Team *team, const Part *part, int thread, Fetch *fetch) {
    const Plan *plan = team->plan;
    const Step *step = &plan->steps[part->step];
    const Pace *pace = &plan->paces[part - plan->parts];
    Span span = {step->tasks * part->part / part->parts, step->tasks * (part->part + 1) / part->parts};
    fetch_more(fetch, plan, pace->fetch_arg, pace->fetch_offset, pace->fetch_bytes, LINES_PER_PART);
    if (span.end - span.begin < 2 * pace->grain) {
        run_span(team, step, thread, span);
        return;
    }
    Worker *worker = &team->workers[part->worker];
    // The part is finished when `stolen` has risen by the number of its tasks that this thread did not run.
    int64_t goal = atomic_load_explicit(&worker->stolen, memory_order_relaxed) + span.end - span.begin;
    worker->step = step;
    atomic_store_explicit(&worker->grain, pace->grain, memory_order_relaxed);
    // A thief that sees this store also sees all that this thread has waited for.
    atomic_store_explicit(&worker->left, pack(span), memory_order_release);
    while (take(&worker->left, 0, 0, pace->grain, &span)) goal -= run_span(team, step, thread, span);
    for (int spins = 0; atomic_load_explicit(&worker->stolen, memory_order_acquire) < goal;)
        if (!fetch_more(fetch, plan, pace->fetch_arg, pace->fetch_offset, pace->fetch_bytes, LINES_PER_SPIN))
            relax(&spins);
}

// With fewer threads than workers, a thread runs the queues of several, merged in the order of the table.
static inline void run_queues(Team *team, int thread, int threads) {
    const Plan *plan = team->plan;
    Fetch fetch = {0};
    for (const Part *part = plan->parts, *end = part + plan->part_count; part < end; part++) {
        if ((uint32_t)part->worker % (uint32_t)threads != (uint32_t)thread) continue;
        await(team, part, thread, &fetch);
        // After a fault the counts still rise, so that nobody is left waiting.
        if (part->parts && !atomic_load_explicit(&team->faults, memory_order_relaxed))
            run_part(team, part, thread, &fetch);
        _Atomic int64_t *done = &team->workers[part->worker].done;
        atomic_store_explicit(done, atomic_load_explicit(done, memory_order_relaxed) + 1, memory_order_release);
    }
}
