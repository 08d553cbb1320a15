"""A plan with its frozen inputs bound, ready to be called."""

import ctypes
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from satura.runtime.launch import Launcher, Step
from satura.runtime.memory import OutputPool, aligned
from satura.runtime.plan import Call, Place, Plan


class Executable:
    """Binding folds and packs the frozen inputs. Calls from several threads take turns, since they share the arena."""

    def __init__(self, plan: Plan, frozen: Mapping[int, NDArray[Any]], threads: int) -> None:
        memory = {Place("constant", number): aligned(nbytes) for number, nbytes in enumerate(plan.constants)}
        memory |= {Place("input", position): array for position, array in frozen.items()}
        self._arena = aligned(plan.arena)
        # Base 0 is the null pointer, for addresses that never change. Then come those of each call.
        varying = [Place("input", x.position) for x in plan.inputs if not x.frozen]
        varying += [Place("output", position) for position in range(len(plan.outputs))]
        bases = {place: number for number, place in enumerate(varying, 1)}

        def locate(place: Place) -> tuple[int, int]:
            if place in bases:
                return bases[place], 0
            return 0, self._arena.ctypes.data + place.at if place.kind == "arena" else memory[place].ctypes.data

        def launcher(calls: Sequence[Call]) -> Launcher:
            steps = [Step(_address(x.library, x.name), tuple(map(locate, x.args)), x.tasks) for x in calls]
            return Launcher(steps, plan.scratch, threads)

        launcher([call for call in plan.calls if call.once])([0])
        calls = [call for call in plan.calls if not call.once]
        self._launcher = launcher(calls)
        self._kept = {place: memory[place] for call in calls for place in call.args if place in memory}
        self._pools = [OutputPool(shape, dtype.numpy) for shape, dtype in plan.outputs]
        self._lock = threading.Lock()

    def run(self, addresses: Sequence[int]) -> list[NDArray[Any]]:
        """New outputs, given the address of each input that is not frozen. The caller has checked those."""
        bases, outputs = [0, *addresses], []
        for pool in self._pools:
            output, address = pool.take()
            outputs.append(output)
            bases.append(address)
        with self._lock:
            self._launcher(bases)
        return outputs


@cache
def _library(path: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(path))


def _address(path: Path, name: str) -> int:
    return ctypes.cast(_library(path)[name], ctypes.c_void_p).value or 0
