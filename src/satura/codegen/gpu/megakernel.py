"""Prints a plan's kernels and task queues as one CUDA kernel, for plan/gpu_megakernel.py. Each group is a worker
that walks its own queue. Its threads form teams, and a team does the work of one group of an ordinary kernel.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from satura.codegen.gpu.cpp import Cuda
from satura.codegen.gpu.dialect import LaunchShape, Pointer
from satura.codegen.gpu.kernels import emit_kernels
from satura.codegen.source import DeviceFunction
from satura.codegen.writer import Writer
from satura.ir.tiles.gpu.program import GpuProgram

NAME = "megakernel"
LINE = 128  # bytes that one prefetch brings
_EPOCH = 1 << 20  # A counter grows by this much in each launch, so none needs a reset.


class Routine(NamedTuple):
    """A kernel, and how a worker runs it."""

    library: int
    name: str
    function: DeviceFunction
    threads: int  # in a team
    shared: int  # bytes for each team
    teams: int


class Step(NamedTuple):
    """One call of the plan. Its places are indices into the megakernel's table of pointers."""

    routine: int
    groups: int
    parts: int
    places: tuple[int, ...]


class Entry(NamedTuple):
    """One task of a queue."""

    step: int
    part: int
    waits: tuple[tuple[int, int], ...]  # a worker, and how many tasks it must have done
    weights: int  # the place that it prefetches from, which the next task reads
    lines: range  # the cache lines there


class _Team(Cuda):
    """Prints each kernel as a device function, in which one team does the work of the group `number`."""

    launches_alone = False

    def __init__(self, threads: int) -> None:
        super().__init__()
        self.threads, self.functions = threads, dict[str, DeviceFunction]()

    def barrier(self) -> None:
        self.line(f"team_barrier<{self.threads}>();")

    @contextmanager
    def kernel(self, name: str, pointers: Sequence[Pointer], shape: LaunchShape) -> Iterator[None]:
        self.lines = []
        with self.braces():
            self.line(f"const {self._int} task = number, tid = threadIdx.x % {self.threads};")
            self._aliases(pointers)
            yield
        # Another worker may write an input during the launch. So none is `__restrict__`, which allows stale reads.
        tensors = [(f"{'const ' * (not x.written)}{x.stored.value}_t *", x.name) for x in pointers if x.offset is None]
        self.functions[name] = DeviceFunction(tuple(tensors), "\n".join(self.lines))


def device_functions(program: GpuProgram) -> dict[str, DeviceFunction]:
    """Each kernel of a program, by its name, as a megakernel can call it."""
    if program.uses_warpgroups or any(schedule.symbols for schedule in program.schedules):
        return {}
    out = _Team(program.config.threads)
    emit_kernels(out, program)
    return out.functions


def generate(
    routines: Sequence[Routine], steps: Sequence[Step], queues: Sequence[Sequence[Entry]], fixed: int, threads: int
) -> str:
    """The kernel's parameter points to the `fixed` places, the written ones, the workers' counters and the faults."""
    out, count = Writer(), 1 + max(place for step in steps for place in step.places)
    for number, function in enumerate(routine.function for routine in routines):
        tensors = "".join(f"{kind}{name}, " for kind, name in function.parameters)
        out.line(f"INLINE void routine{number}(int number, char *shared, {tensors}unsigned *faults) {function.body}\n")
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
                out.line(f"prefetch(places.at[task.weights], i64(line) * {LINE});")
            with out.braces(f"for (int at = task.waits + tid; at < task.waits_end; at += {threads})"):
                out.line("await_count(counters, waits[at].worker, epoch + waits[at].count);")
            out.line("barrier();")
            out.line("const int first = i64(step.groups) * task.part / step.parts;")
            out.line("const int end = i64(step.groups) * (task.part + 1) / step.parts;")
            out.line("const short *const args = arguments + step.arguments;")
            with out.braces("switch (step.routine)"):
                for number, routine in enumerate(routines):
                    _case(out, number, routine)
            out.line("barrier();")
            out.line("done++;")
            out.line(f"if (tid == 0) publish_count(counters, worker, epoch + (done < length ? done : {_EPOCH}));")
    return "\n".join([*out.lines, ""])


def _case(out: Writer, number: int, routine: Routine) -> None:
    parameters, teams = routine.function.parameters, routine.teams
    tensors = "".join(f"({kind})global(places.at[args[{at}]]), " for at, (kind, _) in enumerate(parameters))
    with out.braces(f"case {number}:"):
        out.line(f"const int team = tid / {routine.threads};")
        with out.braces(f"for (int group = first + team; team < {teams} && group < end; group += {teams})"):
            out.line(f"routine{number}(group, shared + team * {routine.shared}, {tensors}faults);")
            if routine.shared:
                out.line(f"team_barrier<{routine.threads}>();")
        out.line("break;")


def _tables(out: Writer, steps: Sequence[Step], queues: Sequence[Sequence[Entry]]) -> None:
    """The tables that a worker reads after a wait are in constant memory, whose cache an acquire does not flush."""

    def table(declaration: str, rows: Iterable[Sequence[int]]) -> None:
        out.line(f"static {declaration}[] = {{")
        out.lines += [f"  {', '.join(map(str, row))}," for row in rows]
        out.line("};")

    lists: dict[tuple[tuple[int, int], ...], int] = {}
    waits, tasks, starts = [(0, 0)], [], [0]
    for queue in queues:
        assert len(queue) < _EPOCH
        for step, part, own, weights, lines in queue:
            if (start := lists.setdefault(own, len(waits))) == len(waits):
                waits += own
            tasks.append((step, part, start, start + len(own), weights, lines.start, lines.stop))
        starts.append(len(tasks))
    rows, arguments = [], 0
    for routine, groups, parts, places in steps:
        rows.append((routine, groups, parts, arguments))
        arguments += len(places)
    out.line("struct Step { int routine, groups, parts, arguments; };")
    out.line("struct Task { int step, part, waits, waits_end, weights, lines, lines_end; };")
    out.line("struct Wait { int worker, count; };")
    table("__constant__ const Step steps", rows)
    table("__constant__ const short arguments", (step.places for step in steps))
    table("__constant__ const int queues", [starts])
    table("__device__ const Task tasks", tasks)
    table("__device__ const Wait waits", waits)
    out.line("")
