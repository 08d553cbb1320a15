// `satura_launch` runs a plan in one OpenMP parallel region: as a megakernel, or with a barrier after each step.

#ifdef _OPENMP

#include <string.h>

// Declared here because Apple's clang has no omp.h.
int omp_get_thread_num(void), omp_get_num_threads(void), omp_get_max_threads(void);

enum { STOP = 1, HOLDS = 2, NEXT_ROUND = 4 };

// What `take` has claimed of one thread's share of a step. It counts from the whole share, so zero means that all
// is left, and thieves can start before the owner arrives.
typedef struct {
    APART _Atomic uint64_t taken;
} Share;

typedef struct {
    APART atomic_int arrived;
    atomic_int faults;
    APART atomic_uint round;  // Grows by NEXT_ROUND at each barrier, and carries STOP and HOLDS.
} Barrier;

// What has run since the last barrier: nothing, only steps of the first thread alone, or a step that was shared.
typedef enum { NOTHING, ALONE, SHARED } Work;

// One thread on its way through the plan. All take the same way, and differ only in which tasks they run.
typedef struct {
    const Plan *plan;
    Barrier *barrier;
    Share (*shares)[2];  // Steps use a thread's two shares in turns, so that the idle one can be reset safely.
    int thread, team, share, faults, stopped;
    Work unsettled;
} Walker;

// Waits for the whole team, and says whether `condition` holds. The last to arrive reads that and the faults for all:
// a thread that read them itself might see those of a later step, and leave the others waiting for it there.
static int wait_for_team(Walker *self, const char *condition) {
    Barrier *barrier = self->barrier;
    if (self->faults) atomic_fetch_or_explicit(&barrier->faults, self->faults, memory_order_relaxed);
    const unsigned round = atomic_load_explicit(&barrier->round, memory_order_relaxed);
    unsigned next;
    if (atomic_fetch_add_explicit(&barrier->arrived, 1, memory_order_acq_rel) == self->team - 1) {
        atomic_store_explicit(&barrier->arrived, 0, memory_order_relaxed);
        const int faults = atomic_load_explicit(&barrier->faults, memory_order_relaxed);
        next = (round & ~HOLDS) + NEXT_ROUND + (faults ? STOP : condition && *condition ? HOLDS : 0);
        atomic_store_explicit(&barrier->round, next, memory_order_release);
    } else {
        for (int spins = 0; (next = atomic_load_explicit(&barrier->round, memory_order_acquire)) == round;)
            relax(&spins);
    }
    self->unsettled = NOTHING;
    self->stopped = next & STOP;
    return next & HOLDS;
}

// Says whether this thread takes part in the next work. The first thread needs no barrier between its own steps.
static int begin(Walker *self, Work work) {
    if (self->unsettled == SHARED || (self->unsettled == ALONE && work == SHARED)) wait_for_team(self, NULL);
    self->unsettled = work;
    return !self->stopped && (work == SHARED || (self->thread == 0 && !self->faults));
}

static void share_step(Walker *self, const Step *step) {
    const int thread = self->thread, team = self->team;
    atomic_store_explicit(&self->shares[thread][!self->share].taken, 0, memory_order_relaxed);
    for (int visited = 0; visited < team; visited++) {
        const int owner = (thread + visited) % team;
        Span span = {(step->tasks * owner + team - 1) / team, (step->tasks * (owner + 1) + team - 1) / team};
        for (const uint64_t whole = pack(span); take(&self->shares[owner][self->share].taken, whole, visited > 0, 1, &span);)
            self->faults |= run_tasks(self->plan, step, thread, span);
    }
    self->share = !self->share;
}

static int has_shared_step(const Plan *plan, const Loop *loop) {
    for (int64_t at = loop->first; at < loop->end; at++)
        if (plan->steps[at].tasks > 1) return 1;
    return 0;
}

// Runs the steps from `at` up to `end`. The loops among them are found from `inner` on.
static void run_steps(Walker *self, int64_t at, int64_t end, const Loop *inner) {
    const Plan *plan = self->plan;
    while (at < end && !self->stopped) {
        if (!find_loop(plan, &inner, at)) {
            const Step *step = &plan->steps[at++];
            if (!begin(self, step->tasks > 1 ? SHARED : ALONE)) continue;
            if (step->tasks > 1) share_step(self, step);
            else self->faults = run_tasks(plan, step, 0, (Span){0, step->tasks});
            continue;
        }
        if (has_shared_step(plan, inner)) {
            const char *const condition = condition_of(plan, inner);
            for (int64_t turn = 0; turn < inner->count && !self->stopped; turn++) {
                if (condition && !wait_for_team(self, condition)) break;
                run_steps(self, inner->first, inner->end, inner + 1);
            }
        } else if (begin(self, ALONE)) {
            self->faults = run_alone(plan, inner);
        }
        at = inner->end;
    }
}

static int run_with_barriers(const Plan *plan, int threads) {
    Barrier barrier = {0};
    Share shares[threads][2];
    for (int thread = 0; thread < threads; thread++) atomic_init(&shares[thread][0].taken, 0);
#pragma omp parallel num_threads(threads)
    {
        Walker self = {plan, &barrier, shares, omp_get_thread_num(), omp_get_num_threads()};
        run_steps(&self, 0, plan->step_count, plan->loops);
        if (self.faults) atomic_fetch_or_explicit(&barrier.faults, self.faults, memory_order_relaxed);
    }
    return atomic_load(&barrier.faults);
}

static int run_megakernel(const Plan *plan, int threads) {
    Worker workers[plan->workers];
    memset(workers, 0, sizeof workers);
    Team team = {plan, workers, 0};
#pragma omp parallel num_threads(threads)
    run_queues(&team, omp_get_thread_num(), omp_get_num_threads());
    return atomic_load(&team.faults);
}

#endif

// Gives the faults of the first step that had any.
int satura_launch(const Plan *plan, char *const *bases, int threads) {
    for (int64_t i = 0; i < plan->arg_count; i++) plan->addresses[i] = bases[plan->args[i].base] + plan->args[i].offset;
#ifdef _OPENMP
    if (threads > omp_get_max_threads()) threads = omp_get_max_threads();
    if (threads > 1) return plan->part_count ? run_megakernel(plan, threads) : run_with_barriers(plan, threads);
#endif
    return run_alone(plan, NULL);
}
