// Part of the engine: stacks that take turns on one thread of the host.

struct Fiber {
    jmp_buf start, paused;
};

// swapcontext asks the kernel for the signal mask at each switch, so contexts serve only to reach a new stack once.
static __attribute__((noinline)) void switch_fiber(jmp_buf from, jmp_buf to) {
    if (!_setjmp(from)) _longjmp(to, 1);
}

static Fiber *newborn;
static jmp_buf parent;
static void (*fiber_body)();

static void fiber_base() {
    if (!_setjmp(newborn->start)) _longjmp(parent, 1);
    fiber_body();
}

// From now on, each jump to `start` runs `body` afresh. It must not return.
static bool create_fiber(Fiber &fiber, int number, void (*body)()) {
    const size_t guard = 1 << 20, size = 1 << 20;  // Twice what CUDA allows, and too small for a huge page.
    char *const low = (char *)mmap(nullptr, guard + size, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (low == MAP_FAILED || mprotect(low + guard, size, PROT_READ | PROT_WRITE)) return false;
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = low + guard;
    context.uc_stack.ss_size = size - number % 64 * 1088;  // Or the tops of all stacks would share a set of the cache.
    makecontext(&context, fiber_base, 0);
    newborn = &fiber, fiber_body = body;
    if (!_setjmp(parent)) setcontext(&context);
    return true;
}
