"""While `satura.profile` makes a call, every way in tells the `current` recorder what it runs."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from satura.compiler.gpu_kernel_times import gpu_kernel_times
from satura.explain.summary import Summary
from satura.ir.dtypes import Array
from satura.plan.plan import Plan
from satura.runtime.binding import AnyExecutable
from satura.runtime.cpu import kernel_times

T = TypeVar("T")


@dataclass(frozen=True)
class PlanRun:
    summary: Summary
    plan: Plan
    sizes: tuple[int, ...]  # the value of each symbol
    seconds: Sequence[float]  # of each kernel
    names: Mapping[str, str]  # for a layer's name in the summary, its name in this run if that differs


@dataclass(frozen=True)
class EagerRun:
    """Something that PyTorch ran."""

    op: str
    layer: str
    why: str
    seconds: float


class Recorder:
    def __init__(self) -> None:
        self.runs: list[PlanRun | EagerRun] = []
        self.under_dynamo = False
        self.graph_breaks: list[str] = []
        self._known: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """For what is slow to find, and the same in every call."""
        if key not in self._known:
            self._known[key] = make()
        known: T = self._known[key]
        return known

    def note_dynamo(self, graph_break: str) -> None:
        self.under_dynamo = True
        if graph_break and graph_break not in self.graph_breaks:
            self.graph_breaks.append(graph_break)

    def watch(
        self,
        call: Callable[[], T],
        summary: Summary,
        plan: Plan,
        sizes: Sequence[int],
        on_gpu: Callable[[], list[float]],
        names: Mapping[str, str] | None = None,
    ) -> T:
        """Make a call of `plan`. On a CPU that times its kernels. On a GPU, `on_gpu` does, the first time."""
        seconds = self.once(id(summary), lambda: (summary, on_gpu()))[1] if summary.device.gpu else []
        token = kernel_times.wanted.set(None if summary.device.gpu else seconds)
        try:
            result = call()
        finally:
            kernel_times.wanted.reset(token)
        self.runs.append(PlanRun(summary, plan, tuple(sizes), seconds, names or {}))
        return result


current: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def run(executable: AnyExecutable, summary: Summary, addresses: Sequence[int], sizes: Sequence[int]) -> list[Array]:
    """`executable.run`, in a way that a profile can see."""
    if (recorder := current.get()) is None:
        return executable.run(addresses, sizes)
    plan, call = executable.plan, partial(executable.run, addresses, sizes)
    return recorder.watch(
        call, summary, plan, sizes, partial(gpu_kernel_times, plan, executable.memory, sizes, addresses)
    )
