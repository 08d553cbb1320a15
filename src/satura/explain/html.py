"""Renders a `Summary` or a `Profile` as one self-contained page. It lays out the templates' drawings."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import ceil, floor, log10
from typing import Any

import jinja2

from satura.explain.profile import Profile
from satura.explain.summary import Summary, bar_title, facts, in_seconds, kernel_titles
from satura.search.reports import Timeline, TimingHistory

_WIDTH, _HEIGHT, _MARGIN = 640, 300, 48
_ROW, _COLUMN = 30, 110  # of the graph
_LANGUAGES = {"cuda": "CUDA", "metal": "Metal", "wgsl": "WGSL"}


@dataclass(frozen=True)
class _Scale:
    """Maps values from `low` to `high` onto pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)


@dataclass(frozen=True)
class _Point:
    """A kernel on the roofline."""

    operations: float
    nbytes: float
    seconds: float
    anchor: str
    measured: bool
    name: str


def render(summary: Summary, name: str) -> str:
    return _filled(
        "explain.html",
        name=name,
        headlines=summary.headlines(),
        regions=_regions(summary),
        graph=_graph(summary),
        roofline=_roofline(*summary.nominal_roofs(summary.device), _reported_points(summary)),
        timeline=_timeline(summary.timeline) if summary.timeline and summary.timeline.wins else None,
    )


def render_profile(profile: Profile, name: str) -> str:
    links = [f"plan{x.plan}-region{x.region}" for x in profile.kernels]
    titles, rows = profile.kernel_table()
    longest = max((x.seconds for x in profile.kernels), default=0) or 1
    rooflines = []
    for hardware in profile.hardware:
        points = [
            _Point(x.operations, x.bytes, x.seconds, link, True, ", ".join(x.layers) or f"region {x.region}")
            for x, link in zip(profile.kernels, links, strict=True)
            if x.device == hardware.target and x.operations and x.bytes and x.seconds
        ]
        if points and hardware.operations_per_second and hardware.bytes_per_second:
            rooflines.append(_roofline(hardware.operations_per_second, hardware.bytes_per_second, points))
    several = len(profile.plans) > 1
    return _filled(
        "profile.html",
        name=name,
        headlines=profile.headlines(),
        titles=titles,
        kernels=[(row, link, x.seconds / longest) for row, link, x in zip(rows, links, profile.kernels, strict=True)],
        eager=profile.eager_table(),
        graph_breaks=profile.graph_breaks,
        rooflines=rooflines,
        regions=[
            region
            for number, summary in enumerate(profile.plans, 1)
            for region in _regions(summary, f"plan{number}-", f"plan {number}, " * several)
        ],
    )


def _filled(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("satura.explain"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.globals |= {"width": _WIDTH, "height": _HEIGHT, "margin": _MARGIN}
    return environment.get_template(template).render(values)


def _regions(summary: Summary, anchor: str = "", title: str = "") -> list[dict[str, Any]]:
    """`anchor` and `title` go before each region's own."""
    return [
        {
            "anchor": f"{anchor}region{number + 1}",
            "title": title + summary.title(number),
            "layers": summary.layers(number),
            "facts": facts(report),
            "kernels": zip(kernel_titles(report, summary.ahead(number)), report.kernels, strict=True),
            "language": _LANGUAGES[summary.device.gpu.dialect] if summary.device.gpu else "C",
            "source": summary.sources[number],
            "progress": _progress(report.history),
        }
        for number, report in enumerate(summary.reports)
    ]


def _graph(summary: Summary) -> dict[str, Any]:
    """The regions of a call, each one row below the last that it reads."""
    places: dict[int, tuple[int, int]] = {}
    taken: Counter[int] = Counter()
    for at, use in enumerate(summary.uses):
        if not use.once:
            row = max((places[x][1] + 1 for x in use.after if x in places), default=0)
            places[at] = taken[row], row
            taken[row] += 1
    centres = {at: (_COLUMN * column + _COLUMN, _ROW * row + _ROW // 2) for at, (column, row) in places.items()}
    slowest = max((report.predicted for report in summary.reports), default=0) or 1
    nodes = [
        (*centres[at], use.report + 1, summary.reports[use.report].predicted / slowest, ", ".join(use.layers))
        for at, use in enumerate(summary.uses)
        if at in centres
    ]
    # An edge that passes rows bows out to the left of them.
    edges = [
        (*centres[x], *centre, 0 if centre[1] - centres[x][1] == _ROW else 90)
        for at, centre in centres.items()
        for x in summary.uses[at].after
        if x in centres
    ]
    size = _COLUMN * (max(taken.values(), default=0) + 1), _ROW * len(taken)
    return {"nodes": nodes, "edges": edges, "size": size}


def _reported_points(summary: Summary) -> Iterator[_Point]:
    for number, report in enumerate(summary.reports):
        measured = report.history.seconds
        for at, kernel in enumerate(report.kernels):
            if summary.runs(number) and not kernel.once and kernel.operations and kernel.far_bytes:
                # The search times only regions, so a region's time is split among its kernels as predicted.
                seconds = kernel.predicted * (measured / report.predicted if measured else 1)
                anchor, name = f"region{number + 1}", f"region {number + 1}, kernel {at}"
                yield _Point(kernel.operations, kernel.far_bytes, seconds, anchor, bool(measured), name)


def _roofline(operations_per_second: float, bytes_per_second: float, kernels: Iterable[_Point]) -> dict[str, Any]:
    """Each kernel's operations per second against its operations per byte, on logarithmic axes."""
    peak, bandwidth, points = log10(operations_per_second), log10(bytes_per_second), []
    for kernel in kernels:
        rate = log10(kernel.operations / kernel.seconds)
        label = f"{kernel.name}: {in_seconds(kernel.seconds)}, {10 ** (rate - 9):.1f} Gop/s"
        points.append((log10(kernel.operations / kernel.nbytes), rate, kernel.anchor, kernel.measured, label))
    left, right = floor(min([-1, *(p[0] for p in points)])), ceil(max([2, peak - bandwidth, *(p[0] for p in points)]))
    low, high = floor(min([left + bandwidth, *(p[1] for p in points)])), ceil(max([peak, *(p[1] for p in points)]))
    x, y = _Scale(left, right, _MARGIN, _WIDTH - 16), _Scale(low, high, _HEIGHT - _MARGIN, 12)
    unit, prefix = (12, "T") if high > 13 else (9, "G")
    return {
        "unit": f"{prefix}op/s",
        "roof": [(x(left), y(left + bandwidth)), (x(peak - bandwidth), y(peak)), (x(right), y(peak))],
        "points": [(x(intensity), y(rate), *rest) for intensity, rate, *rest in points],
        "across": [(x(power), f"{10.0**power:g}") for power in range(left, right + 1)],
        "up": [(y(power), f"{10.0 ** (power - unit):g}") for power in range(low, high + 1)],
    }


def _timeline(timeline: Timeline) -> dict[str, Any]:
    """A row for each worker, and in it a bar for each of its first tasks."""
    shown = timeline.bars[: _ROW * (1 + max(bar.worker for bar in timeline.bars))]
    end, rows = max(bar.end for bar in shown), sorted({bar.worker for bar in shown})
    x, height = _Scale(0, end, 2 * _MARGIN, 2 * _WIDTH), max(3, min(_ROW, _HEIGHT // len(rows)))
    bars = []
    for bar in shown:
        left, top = x(bar.start), height * rows.index(bar.worker)
        bars.append((left, max(x(bar.end) - left, 1), top, bar.library + 1, bar_title(bar)))
    labels = [(height * at, f"worker {worker}") for at, worker in enumerate(rows) if at % -(-14 // height) == 0]
    caption = f"{len(shown):,} of {timeline.tasks:,} tasks, over {in_seconds(end)} as predicted."
    return {"bars": bars, "labels": labels, "row": height, "size": (2 * _WIDTH, height * len(rows)), "caption": caption}


def _progress(history: TimingHistory) -> dict[str, Any] | None:
    """The best time so far, as steps."""
    if not history.progress:
        return None
    end, times = history.progress[-1][0], [seconds for _, seconds in history.progress]
    x, y = _Scale(0, end, 2 * _MARGIN, _WIDTH - 32), _Scale(min(times) * 0.98, max(times) * 1.02, 90, 10)
    line = [(x(0), y(times[0]))]
    for spent, seconds in history.progress:
        line += [(x(spent), line[-1][1]), (x(spent), y(seconds))]
    up = [(y(seconds), in_seconds(seconds)) for seconds in {max(times), min(times)}]
    return {"line": line, "across": [(x(0), "0 s"), (x(end), f"{end:.1f} s")], "up": up}
