// Part of the engine: stacks that take turns on one thread of the host.

struct Fiber {
    jmp_buf start, paused;
};

// swapcontext makes a system call at each switch, so we use a context only to enter a new stack for the first time.
static __attribute__((noinline)) void switch_fiber(jmp_buf from, jmp_buf to) {
    if (!_setjmp(from)) _longjmp(to, 1);
}

static Fiber *new_fiber;
static jmp_buf parent;
static void (*fiber_body)();

static void fiber_base() {
    if (!_setjmp(new_fiber->start)) _longjmp(parent, 1);
    fiber_body();
}

// From now on, each jump to `start` runs `body` afresh. `body` must not return.
static bool create_fiber(Fiber &fiber, int number, void (*body)()) {
    const size_t guard = 1 << 20, size = 1 << 20;  // The stack is twice what CUDA allows, yet less than a huge page.
    char *const low = (char *)mmap(nullptr, guard + size, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (low == MAP_FAILED || mprotect(low + guard, size, PROT_READ | PROT_WRITE)) return false;
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = low + guard;
    context.uc_stack.ss_size = size - number % 64 * 1088;  // This spreads the stacks' tops over the cache's sets.
    makecontext(&context, fiber_base, 0);
    new_fiber = &fiber, fiber_body = body;
    if (!_setjmp(parent)) setcontext(&context);
    return true;
}
