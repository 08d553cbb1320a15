"""What the search records for `explain()` and plan files. It imports none of the search, so a plan loads quickly."""

from collections import Counter
from dataclasses import dataclass, field, replace

_NOISE = 0.02  # Measured times that are closer than this decide nothing.
LEAST_GAIN = 0.975  # A proposal must be predicted under this share, as the model errs between regions.
_MEGAKERNEL_GAIN = 0.997  # Under this share, a megakernel is worth the time that its schedule takes to build.


@dataclass(frozen=True)
class KernelReport:
    lines: tuple[str, ...]  # its loop nest
    once: bool
    predicted: float  # seconds
    operations: float  # scalar ones
    far_bytes: float  # that it touches in arguments and in buffers between kernels
    launch: str = ""  # on a GPU: its groups, and what each needs


@dataclass(frozen=True)
class TimingHistory:
    """What the measured search has done on a region."""

    timed: int = 0
    dropped: dict[str, int] = field(default_factory=dict)  # candidates, by how they failed
    # After each batch: the seconds searched so far, and the best program's time.
    progress: tuple[tuple[float, float], ...] = ()

    @property
    def seconds(self) -> float | None:
        return self.progress[-1][1] if self.progress else None

    @property
    def searched(self) -> float:
        return self.progress[-1][0] if self.progress else 0.0

    def dropping(self, why: str) -> "TimingHistory":
        return replace(self, dropped=dict(Counter(self.dropped) + Counter([why])))


@dataclass(frozen=True)
class RegionReport:
    """A region's best program, and how it was found."""

    reads: tuple[str, ...]
    writes: tuple[str, ...]
    axes: tuple[tuple[str, int], ...]
    growth: str  # the size of the e-graph, and why it stopped growing
    algebra: tuple[str, ...]  # the rules behind the form
    loops: tuple[str, ...]  # the rules behind the loops
    ranked: int  # candidates that the cost model priced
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
        return is_faster(self.predicted, self.measured, _MEGAKERNEL_GAIN)

    @property
    def is_open(self) -> bool:
        """Whether the two are far enough apart for a race to tell."""
        return abs(self.predicted[1] / self.predicted[0] - 1) > _NOISE / 2


@dataclass(frozen=True)
class RewriteReport:
    """A proposal, with seconds before and after: predicted for the regions that it changes, measured for the graph."""

    rules: tuple[str, ...]
    places: int
    lossy: bool
    predicted: tuple[float, float]
    measured: tuple[float, float] | None
    lossy_rules: tuple[str, ...] = ()  # The others only led to these.


@dataclass(frozen=True)
class PrecisionReport:
    """The lossy form of one product."""

    layers: tuple[str, ...]
    rule: str
    error: float  # that it alone brings into the graph's results, on the examples
    among: int  # It is an even share of what so many products were measured to bring together.


def is_faster(predicted: tuple[float, float], measured: tuple[float, float] | None, gain: float) -> bool:
    """Whether the second is the faster. A measurement overrules the model only if it stands out from the noise."""
    if measured and is_clear(measured):
        return measured[1] < measured[0]
    return predicted[1] < gain * predicted[0]


def is_clear(measured: tuple[float, float]) -> bool:
    return abs(measured[1] / measured[0] - 1) > _NOISE
