"""CUDA source for a whole plan as one kernel. Each group is a worker, which walks its own queue of tasks.

A group has as many threads as registers allow. They form teams, each of which stands for one group of a kernel.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from satura.codegen.writer import Writer

NAME = "megakernel"
LINE = 128  # bytes that one prefetch brings
_EPOCH = 1 << 20  # A counter grows by this much in each launch, so none needs a reset.


class Routine(NamedTuple):
    """A kernel in some source, and how a worker runs it."""

    source: str
    name: str
    threads: int
    shared: int  # bytes
    teams: int


class Step(NamedTuple):
    """One call. Places are numbers in the megakernel's parameter."""

    routine: int
    groups: int
    parts: int
    places: tuple[int, ...]
    weights: int  # the place to prefetch from


class Entry(NamedTuple):
    """One task of a queue."""

    step: int
    part: int
    waits: tuple[tuple[int, int], ...]  # a worker, and how many tasks it must have done
    lines: range  # of the step's weights


def generate(
    routines: Sequence[Routine], steps: Sequence[Step], queues: Sequence[Sequence[Entry]], fixed: int, threads: int
) -> str:
    """The parameter holds the `fixed` places, the others, a counter of 64 bits for each worker, and the faults."""
    out, count = Writer(), 1 + max(place for step in steps for place in step.places)
    types = [_routine(out, routine, f"routine{number}") for number, routine in enumerate(routines)]
    _tables(out, steps, queues)
    parameter = f"const __grid_constant__ Places<{fixed}, {count - fixed + 2}> places"
    with out.braces(f'extern "C" __global__ void __launch_bounds__({threads}, 1) {NAME}({parameter})'):
        out.line("extern __shared__ __align__(16) char shared[];")
        out.line("const int worker = blockIdx.x, tid = threadIdx.x, length = queues[worker + 1] - queues[worker];")
        out.line(f"u64 *const counters = (u64 *)places.at[{count}];")
        out.line(f"unsigned *const faults = (unsigned *)places.at[{count + 1}];")
        out.line(f"const u64 own = read_count(counters, worker), epoch = own - own % {_EPOCH};")
        with out.braces("for (int done = own - epoch; done < length;)"):
            out.line("const Task task = tasks[queues[worker] + done];")
            out.line("const Step step = steps[task.step];")
            with out.braces(f"for (int line = task.lines + tid; line < task.lines_end; line += {threads})"):
                out.line(f"prefetch(places.at[step.weights], i64(line) * {LINE});")
            with out.braces(f"for (int at = task.waits + tid; at < task.waits_end; at += {threads})"):
                out.line("await_count(counters, waits[at].worker, epoch + waits[at].count);")
            out.line("barrier();")
            out.line("const int first = i64(step.groups) * task.part / step.parts;")
            out.line("const int end = i64(step.groups) * (task.part + 1) / step.parts;")
            out.line("const short *const args = arguments + step.arguments;")
            with out.braces("switch (step.routine)"):
                for number, routine in enumerate(routines):
                    _case(out, number, routine, types[number])
            out.line("barrier();")
            out.line("done++;")
            out.line(f"if (tid == 0) publish_count(counters, worker, epoch + (done < length ? done : {_EPOCH}));")
    return "\n".join([*out.lines, ""])


def _routine(out: Writer, routine: Routine, name: str) -> list[str]:
    """Write a kernel as a function of one team. Gives the types of its tensors."""
    found = re.search(rf" {routine.name}\((.*?)\) \{{\n.*?\n(.*?)^\}}", routine.source, re.DOTALL | re.MULTILINE)
    assert found
    # Another worker may have written an input during the launch, so none may be read through a cache for constants.
    parameters = found[1].replace("__restrict__ ", "")
    body = found[2].replace("blockIdx.x", "number").replace("threadIdx.x", f"threadIdx.x % {routine.threads}")
    body = re.sub(r"\bbarrier\(", f"team_barrier<{routine.threads}>(", body)
    out.lines += [f"INLINE void {name}(int number, char *shared, {parameters}) {{", body + "}", ""]
    return [parameter.rpartition("*")[0] + "*" for parameter in parameters.split(", ")[:-1]]


def _case(out: Writer, number: int, routine: Routine, types: Sequence[str]) -> None:
    tensors = "".join(f"({kind})global(places.at[args[{at}]]), " for at, kind in enumerate(types))
    teams = routine.teams
    with out.braces(f"case {number}:"):
        out.line(f"const int team = tid / {routine.threads};")
        with out.braces(f"for (int group = first + team; team < {teams} && group < end; group += {teams})"):
            out.line(f"routine{number}(group, shared + team * {routine.shared}, {tensors}faults);")
            if routine.shared:
                out.line(f"team_barrier<{routine.threads}>();")
        out.line("break;")


def _tables(out: Writer, steps: Sequence[Step], queues: Sequence[Sequence[Entry]]) -> None:
    """What a worker reads after a wait is in constant memory, which an acquire leaves in the cache."""

    def table(declaration: str, rows: Iterable[Sequence[int]]) -> None:
        out.line(f"static {declaration}[] = {{")
        out.lines += [f"  {', '.join(map(str, row))}," for row in rows]
        out.line("};")

    lists: dict[tuple[tuple[int, int], ...], int] = {}
    waits, tasks, starts = [(0, 0)], [], [0]
    for queue in queues:
        assert len(queue) < _EPOCH
        for step, part, own, lines in queue:
            if (start := lists.setdefault(own, len(waits))) == len(waits):
                waits += own
            tasks.append((step, part, start, start + len(own), lines.start, lines.stop))
        starts.append(len(tasks))
    rows, arguments = [], 0
    for routine, groups, parts, places, weights in steps:
        rows.append((routine, groups, parts, arguments, weights))
        arguments += len(places)
    out.line("struct Step { int routine, groups, parts, arguments, weights; };")
    out.line("struct Task { int step, part, waits, waits_end, lines, lines_end; };")
    out.line("struct Wait { int worker, count; };")
    table("__constant__ const Step steps", rows)
    table("__constant__ const short arguments", (step.places for step in steps))
    table("__constant__ const int queues", [starts])
    table("__device__ const Task tasks", tasks)
    table("__device__ const Wait waits", waits)
    out.line("")
