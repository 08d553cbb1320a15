"""Runs a GPU plan's loops from the host. The commands between their borders are recorded once, and submitted again
and again. `GpuExecutable` and the runner of CUDA streams use it."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from satura.runtime.gpu.queue import Command, Range

Submit = Callable[[], None]

_BATCH = 256  # A submission costs more than a command, so one holds as many turns as make about this many.


@dataclass(frozen=True)
class Repeated:
    """At most `count` turns of `body`, and each only if the bool at `condition` is true."""

    body: tuple["Command | Repeated", ...]
    count: int | None
    condition: Range | None


def recorded(
    commands: Sequence[Command | Repeated],
    record: Callable[[Sequence[Command]], Submit],
    holds: Callable[[Range], bool],
) -> Submit:
    """A function that submits the commands. `holds` waits for all that was submitted, and reads a condition."""
    parts: list[Submit] = []
    for is_loop, run in itertools.groupby(commands, lambda x: isinstance(x, Repeated)):
        own = list(run)
        parts += [_loop(x, record, holds) for x in own if isinstance(x, Repeated)]
        parts += [] if is_loop else [record([x for x in own if not isinstance(x, Repeated)])]

    def submit() -> None:
        for part in parts:
            part()

    return parts[0] if len(parts) == 1 else submit


def _loop(loop: Repeated, record: Callable[[Sequence[Command]], Submit], holds: Callable[[Range], bool]) -> Submit:
    is_flat = loop.condition is None and not any(isinstance(x, Repeated) for x in loop.body)
    turns = max(_BATCH // max(len(loop.body), 1), 1) if is_flat else 1
    batches, rest = (None, 0) if loop.count is None else divmod(loop.count, turns)
    batch, last = (recorded(loop.body * n, record, holds) for n in (turns * (batches != 0), rest))

    def submit() -> None:
        for _ in itertools.count() if batches is None else range(batches):
            if loop.condition and not holds(loop.condition):
                break
            batch()
        last()

    return submit
