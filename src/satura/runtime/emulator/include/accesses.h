// Part of the engine: the hooks that check each access of a kernel to memory.

struct Range {
    char *start;
    int64_t bytes;
};

struct Binding : Range {
    Shadow *shadow;  // Null if nothing can write to it. Bindings that overlap have the same one.
    int64_t shadow_offset;
};

// A kernel's pointer to global memory is not an address, but a binding's number and an offset. So an access that strays
// into the next tensor of an arena is still out of range.
static const int OFFSET_BITS = 40;
static const uint64_t FIRST_HANDLE = 0xa5ull << 56, HANDLE_BIAS = 1ull << (OFFSET_BITS - 1);
static void *handle(size_t number) { return (void *)(FIRST_HANDLE + (number << OFFSET_BITS) + HANDLE_BIAS); }

static std::vector<Binding> bindings;
static Range shared;
static Shadow shared_shadow;
static Clock global_clock, shared_clock;  // Warp barriers order shared memory only, and each group has its own.
static Sectors sectors;
static bool counting;

struct Request {
    const char *verb;
    int binding;  // or -1 for shared memory
    int64_t offset;
    int bytes, line;
};

[[noreturn]] static __attribute__((cold)) void report(Request request, int lane, const char *fault, const char *why) {
    char place[32] = "shared memory";
    if (request.binding >= 0) snprintf(place, sizeof place, "binding %d", request.binding);
    fail("%s at line %d: %s %u of group %u %s %d bytes at offset %lld of %s, %s", fault, request.line,
         lane == WHOLE_WARP ? "warp" : "thread", lane == WHOLE_WARP ? member / WARP : member, group, request.verb,
         request.bytes, (long long)request.offset, place, why);
}

[[noreturn]] static __attribute__((cold)) void report_address(Request request, int lane, int64_t size) {
    if (request.offset >= 0 && request.offset <= size - request.bytes)
        report(request, lane, "misaligned access", "which is no multiple of that size");
    char why[48];
    snprintf(why, sizeof why, "which has %lld bytes", (long long)size);
    report(request, lane, "out of range", why);
}

[[noreturn]] static __attribute__((cold)) void report_race(Request request, int lane, Race race) {
    if (race.conflict == COPY)
        report(request, lane, "missing wait", "to which an asynchronous copy is still under way");
    const char *const others[] = {"", "another thread of its warp", "another warp", "another group"};
    char why[96];
    snprintf(why, sizeof why, "which %s %s%s", others[race.conflict], race.verb,
             race.conflict == OTHER_GROUP ? " in this launch" : " with no barrier between");
    report(request, lane, "race", why);
}

static inline bool fits(int64_t offset, int bytes, int64_t size) {
    return offset >= 0 && offset <= size - bytes && !(offset & (bytes - 1));
}

template <bool WRITES> static inline char *touch_shared(int64_t offset, int bytes, int lane, int line) {
    const char *const verb = WRITES ? "writes" : "reads";
    if (!fits(offset, bytes, shared.bytes)) report_address({verb, -1, offset, bytes, line}, lane, shared.bytes);
    const Race race = WRITES ? shared_shadow.write(offset, bytes, shared_clock, lane)
                             : shared_shadow.read(offset, bytes, shared_clock, lane);
    if (race.conflict) report_race({verb, -1, offset, bytes, line}, lane, race);
    return shared.start + offset;
}

static int64_t shared_offset(const volatile void *pointer) { return intptr_t(pointer) - intptr_t(shared.start); }

template <bool WRITES>
static void *access_shared(const volatile void *pointer, long long offset, int bytes, bool ok, int line) {
    return ok ? touch_shared<WRITES>(shared_offset(pointer) + offset, bytes, member % WARP, line) : nullptr;
}

static inline Request resolve(const char *verb, const volatile void *pointer, int64_t offset, int bytes, int line) {
    const uint64_t number = (uintptr_t(pointer) - FIRST_HANDLE) >> OFFSET_BITS;
    if (number >= bindings.size()) fail("out of range at line %d: the pointer is not to global memory", line);
    const Request request = {verb, int(number), offset + (intptr_t(pointer) - intptr_t(handle(number))), bytes, line};
    if (!fits(request.offset, bytes, bindings[number].bytes)) report_address(request, 0, bindings[number].bytes);
    return request;
}

template <bool WRITES>
static void *access_global(const volatile void *pointer, long long offset, int bytes, bool ok, int line) {
    const int lane = member % WARP;
    char *address = nullptr;
    if (ok) {
        const Request request = resolve(WRITES ? "writes" : "reads", pointer, offset, bytes, line);
        const Binding &binding = bindings[request.binding];
        if (binding.shadow) {
            const int64_t at = binding.shadow_offset + request.offset;
            const Race race = WRITES ? binding.shadow->write(at, bytes, global_clock, lane)
                                     : binding.shadow->read(at, bytes, global_clock, lane);
            if (race.conflict) report_race(request, lane, race);
        } else if (WRITES) {
            report(request, lane, "write to a constant", "which the kernel declares const");
        }
        address = binding.start + request.offset;
    }
    if (counting) sectors.note(line, lane, address);
    return address;
}

static void atomic_or(const void *pointer, unsigned bits, int line) {
    const Request request = resolve("updates", pointer, 0, sizeof bits, line);
    *(unsigned *)(bindings[request.binding].start + request.offset) |= bits;
}

// Asynchronous copies. The bytes move at once. No kernel can tell, since touching them before the wait is an error.

struct Copy {
    int offset, bytes;
    int64_t batch;
};
static struct {
    std::vector<Copy> under_way;
    int64_t committed;
} copies[MOST_THREADS];

static void copy_async(void *to, long long skip, const void *from, long long offset, int bytes, bool ok, int line) {
    const int64_t at = shared_offset(to) + skip;
    char *const target = touch_shared<true>(at, bytes, member % WARP, line);
    const void *const source = access_global<false>(from, offset, bytes, ok, line);
    ok ? memcpy(target, source, bytes) : memset(target, 0, bytes);
    for (Cell &cell : shared_shadow.at(at, bytes)) cell.written = IN_FLIGHT;
    copies[member].under_way.push_back({int(at), bytes, copies[member].committed});
}

static void commit_copies() { copies[member].committed++; }

// A copy counts as a write by its thread at the time of the wait, so other threads need a barrier after that.
static void wait_copies(int left) {
    std::vector<Copy> &under_way = copies[member].under_way;
    auto copy = under_way.begin();
    for (; copy != under_way.end() && copy->batch < copies[member].committed - left; ++copy)
        for (Cell &cell : shared_shadow.at(copy->offset, copy->bytes)) cell.written = shared_clock.now + member % WARP;
    under_way.erase(under_way.begin(), copy);
}
