// What a library of kernels has in either dialect: the prelude's hooks, and the ends that the engine holds.

#pragma once

#include "interface.h"

static Engine engine;
extern "C" {
alignas(16) char shared[MOST_SHARED];
}

#define EMULATED 1
// A hidden last parameter of the prelude's functions. The stand-ins for builtins are macros, so that they see it.
#define HERE int line = __builtin_LINE()
#define AND_HERE , HERE
#define FROM_HERE , line

// Kernels have thousands of accesses, and compile much faster with a call for each.
#define ACCESSOR static __attribute__((noinline))
#define LOCATE(access, SPACE, Moved) ((Moved *)engine.access(p, i * (long long)sizeof(T), sizeof(Moved), ok, line))

static inline unsigned exchange_in_warp(unsigned value, int mask, int line) {
    Shuffle part = {value, mask};
    engine.meet(Meeting::shuffle, &part, line);
    return part.value;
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
