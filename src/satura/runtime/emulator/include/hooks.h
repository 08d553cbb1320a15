// Part of every library of kernels, in either dialect: the hooks that the prelude calls, and what the engine calls.

#pragma once

#include "interface.h"

static Engine engine;
extern "C" {
alignas(16) char shared[MOST_SHARED];
}

#define EMULATED 1
// The prelude's functions get the caller's line as a hidden last parameter. Builtins are macros, so that they see it.
#define HERE int line = __builtin_LINE()
#define AND_HERE , HERE
#define FROM_HERE , line

// Kernels have thousands of accesses, and compile much faster with a call for each.
#define ACCESSOR static __attribute__((noinline))
#define LOCATE(access, SPACE, Moved) ((Moved *)engine.access(p, i * (long long)sizeof(T), sizeof(Moved), ok, line))

static inline unsigned exchange_in_warp(unsigned value, int mask, int line) {
    Shuffle operand = {value, mask};
    engine.arrive(Collective::shuffle, &operand, line);
    return operand.value;
}

// An argument for a parameter of any pointer type.
struct Argument {
    void *address;
    template <typename T> operator T *() const { return (T *)address; }
};

#define EXPORT_KERNEL(name, bindings, most_threads, ...)                               \
    static void run_##name(void *const *binding) { name(__VA_ARGS__); }                \
    extern "C" __attribute__((visibility("default"))) const Kernel emulated_##name = { \
        run_##name, bindings, most_threads, &engine, shared};
