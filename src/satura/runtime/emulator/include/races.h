// Part of the engine: which accesses are ordered, and which race.
//
// Groups run one after another, and between two barriers so do the warps of a group. The time of an access therefore
// tells whose it was, and one stamp for the last write and one for the first read that may still race are enough.
// Whether two accesses race does not depend on the order in which they happened to run.
//
// In a cooperative launch the groups take turns, and a group's teams run one after another within each of its phases.

enum : Stamp {
    WHOLE_WARP = WARP,  // the lane of a matrix's load or store
    SEVERAL = 64,       // added when another lane of the warp has read it too
    TICK = 128,
    IN_FLIGHT = ~0u,  // the target of a copy that has not been waited for
};

enum Conflict { NOBODY, SAME_WARP, OTHER_WARP, OTHER_GROUP, COPY };

struct Clock {
    // The start times of: the group's phase, this team's share of it, the span since the team's last barrier, this
    // warp's turn, and the span since its last warp barrier. In an ordinary launch a group is one phase and one team.
    Stamp phase, team, span, turn, now;
    bool is_global;

    Conflict conflict(Stamp stamp, Stamp mine) const {
        if (stamp < phase) return stamp && is_global && !progress.orders(stamp) ? OTHER_GROUP : NOBODY;
        if (stamp < span) return stamp < team ? OTHER_WARP : NOBODY;
        if (stamp < turn) return OTHER_WARP;
        return stamp < now || stamp == mine ? NOBODY : stamp == IN_FLIGHT ? COPY : SAME_WARP;
    }
};

struct Cell {
    Stamp written, read;
};

struct Race {
    Conflict conflict;
    const char *verb;
};

// Shadow memory for a range of bytes. A cell is as large as the smallest access so far, since all are aligned.
class Shadow {
    Cell *cells = nullptr;
    int64_t bytes = 0;
    int shift = 0, grain = 0;  // grain is 1 << shift, or more than any access while there are no cells

    __attribute__((noinline)) void refine(int finer) {
        const int finer_shift = __builtin_ctz(finer);
        const int64_t count = (bytes + finer - 1) >> finer_shift;
        Cell *const split = (Cell *)calloc(count, sizeof(Cell));
        if (!split) fail("there is no memory left in which to track races");
        for (int64_t i = 0; cells && i < count; i++) split[i] = cells[i >> (shift - finer_shift)];
        free(cells);
        cells = split, shift = finer_shift, grain = finer;
    }

public:
    void reset(int64_t size) {
        free(cells);
        cells = nullptr, bytes = size, grain = 32;
    }

    struct Cells {
        Cell *first, *last;
        Cell *begin() const { return first; }
        Cell *end() const { return last; }
    };

    Cells at(int64_t offset, int size) {
        if (size < grain) refine(size);
        return {cells + (offset >> shift), cells + ((offset + size) >> shift)};
    }

    Race read(int64_t offset, int size, const Clock &clock, int lane) {
        const Stamp mine = clock.now + lane;
        for (Cell &cell : at(offset, size)) {
            if (const Conflict writer = clock.conflict(cell.written, mine)) return {writer, "wrote"};
            const Conflict reader = clock.conflict(cell.read, mine);
            if (reader <= SAME_WARP) cell.read = reader ? mine | SEVERAL : mine;
        }
        return {};
    }

    Race write(int64_t offset, int size, const Clock &clock, int lane) {
        const Stamp mine = clock.now + lane;
        for (Cell &cell : at(offset, size)) {
            if (const Conflict writer = clock.conflict(cell.written, mine)) return {writer, "wrote"};
            if (const Conflict reader = clock.conflict(cell.read, mine)) return {reader, "read"};
            cell.written = mine;
        }
        return {};
    }
};
