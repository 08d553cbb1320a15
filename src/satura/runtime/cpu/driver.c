// `satura_launch` runs a plan in one OpenMP parallel region: as a megakernel, or with a barrier after each step.

#ifdef _OPENMP

#include <string.h>

// Declared here because Apple's clang has no omp.h.
int omp_get_thread_num(void), omp_get_num_threads(void), omp_get_max_threads(void);

enum { STOP = 1, NEXT_ROUND = 2 };

// What `take` has claimed of one thread's share of a step. It counts from the whole share, so zero means that all
// is left, and thieves can start before the owner arrives.
typedef struct {
    APART _Atomic uint64_t taken;
} Share;

typedef struct {
    APART atomic_int arrived;
    atomic_int faults;
    APART atomic_uint round;  // Grows by NEXT_ROUND at each barrier, and carries STOP.
} Barrier;

// Waits for the whole team, and says whether to go on. The last to arrive decides for all: a thread that read
// the faults itself might see one of the next step, and leave the others waiting for it there.
static int wait_at(Barrier *barrier, int team) {
    const unsigned round = atomic_load_explicit(&barrier->round, memory_order_relaxed);
    unsigned next;
    if (atomic_fetch_add_explicit(&barrier->arrived, 1, memory_order_acq_rel) == team - 1) {
        atomic_store_explicit(&barrier->arrived, 0, memory_order_relaxed);
        next = round + NEXT_ROUND + (atomic_load_explicit(&barrier->faults, memory_order_relaxed) ? STOP : 0);
        atomic_store_explicit(&barrier->round, next, memory_order_release);
    } else {
        for (int spins = 0; (next = atomic_load_explicit(&barrier->round, memory_order_acquire)) == round;)
            relax(&spins);
    }
    return !(next & STOP);
}

static void run_steps(const Plan *plan, Barrier *barrier, Share (*shares)[2], int thread, int team) {
    int turn = 0;  // Steps use a thread's two shares in turns, so that the idle one can be reset safely.
    for (const Step *step = plan->steps, *last = step + plan->step_count - 1;; step++) {
        int faults = 0;
        if (step->tasks <= 1) {
            // Nothing to share, so the first thread does a whole run of such steps with no barrier inside it.
            for (;; step++) {
                if (thread == 0 && !faults) faults = run_tasks(plan, step, thread, (Span){0, step->tasks});
                if (step == last || step[1].tasks > 1) break;
            }
        } else {
            atomic_store_explicit(&shares[thread][!turn].taken, 0, memory_order_relaxed);
            for (int visited = 0; visited < team; visited++) {
                const int owner = (thread + visited) % team;
                Span span = {(step->tasks * owner + team - 1) / team, (step->tasks * (owner + 1) + team - 1) / team};
                for (const uint64_t whole = pack(span); take(&shares[owner][turn].taken, whole, visited > 0, &span);)
                    faults |= run_tasks(plan, step, thread, span);
            }
            turn = !turn;
        }
        if (faults) atomic_fetch_or_explicit(&barrier->faults, faults, memory_order_relaxed);
        if (step == last || !wait_at(barrier, team)) return;
    }
}

static int run_with_barriers(const Plan *plan, int threads) {
    Barrier barrier = {0};
    Share shares[threads][2];
    for (int thread = 0; thread < threads; thread++) atomic_init(&shares[thread][0].taken, 0);
#pragma omp parallel num_threads(threads)
    run_steps(plan, &barrier, shares, omp_get_thread_num(), omp_get_num_threads());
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
    int faults = 0;
    for (int64_t i = 0; i < plan->step_count && !faults; i++)
        faults = run_tasks(plan, &plan->steps[i], 0, (Span){0, plan->steps[i].tasks});
    return faults;
}
