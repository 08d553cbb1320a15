// Part of the engine: counts the 32-byte sectors of global memory that each execution of a call by a warp touches.
//
// Lanes run one after another, so the n-th time that each reaches a line, since the last collective, counts as one
// execution. That holds unless a branch lets a lane skip the line in one turn of a loop and reach it in a later one.

class Sectors {
    struct Execution {
        uint32_t count, sectors[WARP];
    };
    struct Line {
        uint32_t visits[WARP];
        std::vector<Execution> executions;
    };
    std::vector<Line> lines;
    std::vector<int> reached;

public:
    int64_t total;

    // A lane that is masked off has no address.
    __attribute__((noinline)) void note(int number, int lane, const void *address) {
        if (lines.size() <= size_t(number)) lines.resize(number + 1);
        Line &line = lines[number];
        if (line.executions.empty()) reached.push_back(number);
        const uint32_t visit = line.visits[lane]++, sector = uint32_t(uintptr_t(address) / 32);
        if (visit == line.executions.size()) line.executions.emplace_back();
        if (!address) return;
        Execution &execution = line.executions[visit];
        for (int i = execution.count; i--;)
            if (execution.sectors[i] == sector) return;
        execution.sectors[execution.count++] = sector;
        total++;
    }

    void at_collective() {
        for (const int number : reached) lines[number] = {};
        reached.clear();
    }
};
