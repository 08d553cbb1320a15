"""Times each kernel of a GPU plan on its own, for `recording`. A second executable runs them, so that the user's keeps
its memory as it is, and so that a megakernel's parts can be told apart."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from satura.ir.sizes import evaluate
from satura.plan.plan import Place, Plan
from satura.runtime.gpu.devices import open_queue
from satura.runtime.gpu.executable import GpuExecutable
from satura.runtime.gpu.queue import Bytes, Command, Copy, Dispatch, Queue, Range
from satura.runtime.gpu.timing import Stopwatch


def gpu_kernel_times(
    plan: Plan, memory: Mapping[Place, Any], sizes: Sequence[int], addresses: Sequence[int]
) -> list[float]:
    """The seconds of each kernel of a call. `addresses` are those of the inputs on the host, which it only reads.

    A kernel in a loop is timed in one turn. That counts for all turns, unless data decides how many there are.
    """
    queue = open_queue(plan.target)
    tap = _Tap(queue)
    executable = GpuExecutable(replace(plan, megakernel=False, loops=()), memory, tap)
    with suppress(*(IndexError, ZeroDivisionError) if plan.loops else ()):  # The program might not take that turn.
        executable.run([0 if at in plan.updated else x for at, x in zip(plan.inputs, addresses, strict=True)], sizes)
    # They are timed in order, so that each reads what the earlier ones wrote. All share one evicting copy.
    watches, times = [], []
    for commands in _by_kernel(tap.commands):
        watches.append(Stopwatch(queue, commands))
        times.append(watches[-1].seconds())
    seconds = [times.pop(0) if call.tasks else 0.0 for call in plan.calls if not call.once]
    for loop in (x for x in plan.loops if x.condition is None):
        seconds[loop.first : loop.end] = (x * evaluate(loop.count or 1, sizes) for x in seconds[loop.first : loop.end])
    return seconds


class _Tap:
    """A queue that passes everything on, and keeps the last commands that were recorded."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self.commands = queue, list[Command]()

    def allocate(self, nbytes: int) -> Any:
        return self._queue.allocate(nbytes)

    def upload(self, target: Range, data: Bytes) -> None:
        self._queue.upload(target, data)

    def download(self, source: Range, data: Bytes) -> None:
        self._queue.download(source, data)

    def record(self, commands: Sequence[Command]) -> Callable[[], None]:
        self.commands = list(commands)
        return self._queue.record(commands)


def _by_kernel(commands: Sequence[Command]) -> list[list[Command]]:
    """Each dispatch, with the copies into the bundle that come before it and those out of it that come after."""
    bundle = next((x.target.buffer for x in commands if isinstance(x, Copy)), None)
    groups: list[list[Command]] = [[]]
    for command in commands:
        is_copy_out = isinstance(command, Copy) and command.source.buffer is bundle
        groups[-2 if is_copy_out else -1].append(command)
        if isinstance(command, Dispatch):
            groups.append([])
    return groups[:-1]
