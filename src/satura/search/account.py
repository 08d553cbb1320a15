"""What is told of a region's search. It imports none of the search, so that a plan file loads without that."""

from collections import Counter
from dataclasses import dataclass, field, replace

_NOISE = 0.02
_GAIN = 0.997  # A megakernel is worth the time that its schedule takes to build if it saves this much.


@dataclass(frozen=True)
class KernelAccount:
    lines: tuple[str, ...]  # its loop nest
    once: bool
    predicted: float  # seconds
    operations: float  # on single numbers
    far_bytes: float  # of the arguments and the buffers at the top that it touches
    launch: str = ""  # on a GPU: its groups, and what each needs


@dataclass(frozen=True)
class History:
    """What the clock has seen of a region."""

    timed: int = 0
    dropped: dict[str, int] = field(default_factory=dict)  # candidates, by how they failed
    # After each batch: the seconds searched so far, and the best program's time.
    progress: tuple[tuple[float, float], ...] = ()

    @property
    def seconds(self) -> float | None:
        return self.progress[-1][1] if self.progress else None

    def dropping(self, why: str) -> "History":
        return replace(self, dropped=dict(Counter(self.dropped) + Counter([why])))


@dataclass(frozen=True)
class Account:
    """A region's best program, and how it was found."""

    reads: tuple[str, ...]
    writes: tuple[str, ...]
    axes: tuple[tuple[str, int], ...]
    growth: str
    algebra: tuple[str, ...]
    loops: tuple[str, ...]
    ranked: int  # programs that the cost model priced
    kernels: tuple[KernelAccount, ...]
    history: History

    @property
    def predicted(self) -> float:
        return sum(kernel.predicted for kernel in self.kernels)


@dataclass(frozen=True)
class Bar:
    """One task of a megakernel, as predicted."""

    worker: int
    library: int
    function: str
    start: float
    end: float
    after: tuple[int, ...]  # the workers that it waits for


@dataclass(frozen=True)
class Timeline:
    """A plan as a megakernel. Each pair has the seconds of a call with barriers, and then as the megakernel."""

    tasks: int
    waits: int
    bars: tuple[Bar, ...]  # the first tasks
    predicted: tuple[float, float]
    measured: tuple[float, float] | None = None

    @property
    def wins(self) -> bool:
        """The clock overrules the model only where its verdict stands out from the noise."""
        if self.measured and abs(self.measured[1] / self.measured[0] - 1) > _NOISE:
            return self.measured[1] < self.measured[0]
        return self.predicted[1] < _GAIN * self.predicted[0]
