"""What is told of a region's search. It imports none of the search, so that a plan file loads without that."""

from collections import Counter
from dataclasses import dataclass, field, replace

_NOISE = 0.02
_REWRITE_GAIN = 0.975  # The model is no surer of other regions than this.
_GAIN = 0.997  # A megakernel is worth the time that its schedule takes to build if it saves this much.


@dataclass(frozen=True)
class KernelReport:
    lines: tuple[str, ...]  # its loop nest
    once: bool
    predicted: float  # seconds
    operations: float  # on single numbers
    far_bytes: float  # of the arguments and the buffers at the top that it touches
    launch: str = ""  # on a GPU: its groups, and what each needs


@dataclass(frozen=True)
class TimingHistory:
    """What the clock has seen of a region."""

    timed: int = 0
    dropped: dict[str, int] = field(default_factory=dict)  # candidates, by how they failed
    # After each batch: the seconds searched so far, and the best program's time.
    progress: tuple[tuple[float, float], ...] = ()

    @property
    def seconds(self) -> float | None:
        return self.progress[-1][1] if self.progress else None

    def dropping(self, why: str) -> "TimingHistory":
        return replace(self, dropped=dict(Counter(self.dropped) + Counter([why])))


@dataclass(frozen=True)
class RegionReport:
    """A region's best program, and how it was found."""

    reads: tuple[str, ...]
    writes: tuple[str, ...]
    axes: tuple[tuple[str, int], ...]
    growth: str
    algebra: tuple[str, ...]
    loops: tuple[str, ...]
    ranked: int  # programs that the cost model priced
    kernels: tuple[KernelReport, ...]
    history: TimingHistory

    @property
    def predicted(self) -> float:
        return sum(kernel.predicted for kernel in self.kernels)


@dataclass(frozen=True)
class TaskSpan:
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
    bars: tuple[TaskSpan, ...]  # the first tasks
    predicted: tuple[float, float]
    measured: tuple[float, float] | None = None

    @property
    def wins(self) -> bool:
        return _wins(self.predicted, self.measured, _GAIN)


@dataclass(frozen=True)
class RewriteReport:
    """A change to a graph. Before and after it, the regions that it changes are predicted, and the whole is timed."""

    rules: tuple[str, ...]
    places: int
    lossy: bool
    predicted: tuple[float, float]
    measured: tuple[float, float] | None

    @property
    def wins(self) -> bool:
        return _wins(self.predicted, self.measured, _REWRITE_GAIN)


def _wins(predicted: tuple[float, float], measured: tuple[float, float] | None, gain: float) -> bool:
    """Whether the second is the faster. The clock overrules the model only where it stands out from the noise."""
    if measured and abs(measured[1] / measured[0] - 1) > _NOISE:
        return measured[1] < measured[0]
    return predicted[1] < gain * predicted[0]
