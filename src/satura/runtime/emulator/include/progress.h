// Part of the engine: vector clocks, which say what the groups of a cooperative launch know of each other's progress.
//
// A phase is what a group does between two barriers of all of its threads. A release publishes the phases before the
// present one, and those that the group knows of. What an acquire learns holds from the group's next phase on.

typedef uint32_t Stamp;  // A time, plus the lane. 0 is no access.

class Progress {
    typedef std::vector<uint32_t> Known;  // for each group, how many of its phases are known to have ended
    struct Phase {
        Stamp start;
        uint32_t group, number;
    };
    struct Release {
        uint64_t count;
        Known known;
    };
    std::vector<Phase> phases;
    std::vector<Known> known;
    Known learnt;
    std::map<const void *, std::vector<Release>> releases;

public:
    // An ordinary launch passes 0, and then no access of one group is ordered before any of another.
    void reset(size_t groups) {
        phases.clear(), releases.clear();
        known.assign(groups, Known(groups));
    }

    void begin_phase(Stamp start, bool after_barrier) {
        const uint32_t number = known[group][group] + 1;
        if (after_barrier) known[group] = learnt;
        known[group][group] = number;
        learnt = known[group];
        phases.push_back({start, group, number});
    }

    bool orders(Stamp earlier) const {
        if (phases.empty()) return false;
        const auto starts_after = [](Stamp stamp, const Phase &phase) { return stamp < phase.start; };
        const Phase &phase = std::upper_bound(phases.begin(), phases.end(), earlier, starts_after)[-1];
        return phase.number <= known[group][phase.group];
    }

    void release(const void *counter, uint64_t count) {
        releases[counter].push_back({count, known[group]});
        releases[counter].back().known[group]--;
    }

    // It learns only from the first release that ends the wait, since a real GPU might not have seen later ones.
    void acquire(const void *counter, uint64_t least) {
        const std::vector<Release> &all = releases[counter];
        const auto is_below = [](const Release &release, uint64_t count) { return release.count < count; };
        const auto first = std::lower_bound(all.begin(), all.end(), least, is_below);
        if (first == all.end()) return;  // The count is from an earlier launch.
        for (size_t i = 0; i < learnt.size(); i++) learnt[i] = std::max(learnt[i], first->known[i]);
    }
};

static Progress progress;
