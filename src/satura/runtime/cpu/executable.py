"""Binds a CPU plan to its frozen inputs, and runs it on the addresses of the others. `binding` and `plan_files`
make executables, and every compiled program calls one."""

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from satura.ir.dtypes import Array
from satura.ir.sizes import hint
from satura.plan.plan import Call, Place, Plan
from satura.runtime.cpu import kernel_times
from satura.runtime.cpu.launch import Launcher, Loop, Step
from satura.runtime.cpu.queues import Schedules
from satura.runtime.cpu.sizing import Sizing
from satura.runtime.locks import Lock
from satura.runtime.memory import OutputPool, aligned
from satura.runtime.toolchain import load


def bind(
    plan: Plan,
    frozen: Mapping[int, Array],
    threads: int,
    drivers: tuple[bytes, ...] = (),
    twin: "CpuExecutable | None" = None,
) -> "CpuExecutable":
    """Compute the plan's constants from the frozen inputs, which are given by position.

    A `twin` is the same plan with other weights. The two take turns in its arena, scratch and outputs.
    """
    memory = {Place("constant", number): aligned(nbytes) for number, nbytes in enumerate(plan.constants)}
    memory |= {Place("input", position): array for position, array in frozen.items()}
    once = tuple(call for call in plan.calls if call.once)
    CpuExecutable(Plan((), (), plan.libraries, once, (), plan.arena, plan.scratch), memory, threads, drivers).run([])
    each_call = tuple(call for call in plan.calls if not call.once)
    return CpuExecutable(replace(plan, calls=each_call), memory, threads, drivers, twin)


class CpuExecutable:
    """A plan with the memory that it reads. Calls from several threads take turns, since they share the arena."""

    def __init__(
        self,
        plan: Plan,
        memory: Mapping[Place, Array],
        threads: int,
        drivers: tuple[bytes, ...] = (),
        twin: "CpuExecutable | None" = None,
    ) -> None:
        self.plan = plan
        self.memory = {place: memory[place] for call in plan.calls for place in call.args if place in memory}
        self._arena: Array = twin._arena if twin else aligned(plan.arena)
        # An argument is a base address plus an offset. Each call supplies a base for each place that may move.
        # All other places have base 0, the null pointer, and their whole address as the offset.
        varying = [Place("input", position) for position in plan.inputs]
        varying += [Place("output", position) for position in range(len(plan.outputs))]
        varying += [Place("sizes", 0), *(Place("slot", number) for number in range(len(plan.slots)))]
        bases = {place: number for number, place in enumerate(varying, 1)}

        def locate(place: Place) -> tuple[int, int]:
            if place in bases:
                return bases[place], 0
            return 0, self._arena.ctypes.data + place.at if place.kind == "arena" else memory[place].ctypes.data

        self.steps = [Step(_address(plan, x), tuple(map(locate, x.args)), hint(x.tasks)) for x in plan.calls]
        schedules = Schedules(plan, set(self.memory), threads) if plan.megakernel and threads > 1 else None
        loops = [
            Loop(x.first, x.end, x.count and hint(x.count), x.condition and locate(x.condition)) for x in plan.loops
        ]
        self.launcher = Launcher(
            self.steps, plan.scratch, threads, drivers, schedules.general if schedules else None, loops
        )
        self._sizing = Sizing(plan, schedules) if plan.symbols else None
        self._pools: list[OutputPool] = (
            [] if plan.symbols else [OutputPool(shape, dtype.numpy) for shape, dtype in plan.outputs]
        )
        self._lock: Lock = Lock()
        if twin:
            self._pools, self._lock = twin._pools, twin._lock
            self.launcher.use_scratch_of(twin.launcher)

    def run(self, addresses: Sequence[int], sizes: Sequence[int] = ()) -> list[Array]:
        """New outputs, given the address of each input that is not frozen, and the value of each symbol by number.

        The caller has checked the inputs, and that none which is updated overlaps another.
        """
        if sizing := self._sizing:
            with self._lock.current:
                sizing.resize(sizes, self.launcher)
                taken = sizing.outputs()
                self._launch([0, *addresses, *(address for _, address in taken), *sizing.bases])
            return [output for output, _ in taken]
        bases, outputs = [0, *addresses], []
        for pool in self._pools:
            output, address = pool.take()
            outputs.append(output)
            bases.append(address)
        with self._lock.current:
            self._launch(bases)
        return outputs

    def run_into(self, addresses: Iterable[int], outputs: Iterable[int], sizes: Sequence[int] = ()) -> None:
        """Like `run`, for a caller that has its own memory for the outputs, at these addresses."""
        with self._lock.current:
            if self._sizing:
                self._sizing.resize(sizes, self.launcher)
                self._launch([0, *addresses, *outputs, *self._sizing.bases])
            else:
                self._launch([0, *addresses, *outputs])

    def _launch(self, bases: Sequence[int]) -> None:
        if (times := kernel_times.wanted.get()) is None:
            self.launcher(bases)
        else:
            times[:] = kernel_times.launch(self.launcher, bases)


def _address(plan: Plan, call: Call) -> int:
    return ctypes.cast(load(plan.libraries[call.library].code)[call.name], ctypes.c_void_p).value or 0
