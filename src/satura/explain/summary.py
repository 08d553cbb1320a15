"""`compiler.pipeline` sums up the search's outcomes in a `Summary`, whose `str` is the text of `explain()`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from satura.explain.attribution import KernelCall, kernel_calls, layers_of
from satura.ir.graph.loops import typical_turns
from satura.ir.graph.nodes import Graph, Node
from satura.ir.sizes import Size, hint
from satura.partition.regions import Region
from satura.plan.plan import Plan
from satura.plan.sharing import held_in
from satura.search.reports import PrecisionReport, RegionReport, RewriteReport, TaskSpan, Timeline
from satura.targets.device import Device

if TYPE_CHECKING:
    from satura.search.outcome import Outcome

_SHOWN, _COLUMNS = 40, 50  # tasks in the text's timeline, and its width


class RegionUse(Struct, frozen=True, rename={"report": "account"}):
    """One region of the graph."""

    report: int  # its position in `Summary.reports`
    after: tuple[int, ...]  # the uses whose results it reads
    once: bool
    layers: tuple[str, ...] = ()  # the user's names for what it computes
    loops: tuple[int, ...] = ()  # the positions in `Summary.loops` of those that repeat it, outermost first


class LoopUse(Struct, frozen=True):
    """One loop of the graph."""

    count: Size | None  # the most turns
    conditional: bool  # whether data may end it

    def __str__(self) -> str:
        if self.conditional:
            return "one turn if a condition holds" if self.count == 1 else "turns while a condition holds"
        return f"{self.count} turns"


class Summary(Struct, frozen=True, rename={"reports": "accounts"}):
    """All that `explain()` knows of a compiled graph. Plan files store it, under the keys that `rename` gives."""

    device: Device
    uses: tuple[RegionUse, ...]
    reports: tuple[RegionReport, ...]  # for each distinct region
    sources: tuple[str, ...]  # the generated code of each distinct region
    kernels: int  # in a call
    arena: int
    lossy: tuple[str, ...]  # the rules that a tolerance admitted
    error: float | None  # the relative error that those rules make on the example inputs
    timeline: Timeline | None = None  # A bar's `library` is a position in `reports`.
    seconds: float | None = None  # for a call, as predicted
    rewrites: tuple[RewriteReport, ...] = ()
    calls: tuple[KernelCall, ...] = ()  # the kernels of a call, in order
    loops: tuple[LoopUse, ...] = ()
    precisions: tuple[PrecisionReport, ...] = ()

    def runs(self, report: int) -> int:
        return sum(use.report == report and not use.once for use in self.uses)

    @property
    def predicted(self) -> float:
        return self.seconds or sum(self.reports[use.report].predicted for use in self.uses if not use.once)

    def headlines(self) -> list[str]:
        device, caches = self.device, " / ".join(map(in_bytes, self.device.caches))
        regions = f"{counted(len(self.uses), 'region')}, {len(self.reports)} distinct"
        traits = f"{device.cores} cores, {device.lanes} lanes, {device.registers} registers, caches {caches}"
        if gpu := device.gpu:
            traits = f"{device.cores} multiprocessors, {in_bytes(gpu.group_shared)} shared by a group, in {gpu.dialect}"
        lines = [
            f"{device.name}: {traits}",
            f"{regions}; {counted(self.kernels, 'kernel')} in a call",
            f"arena {in_bytes(self.arena)}; predicted {in_seconds(self.predicted)}",
        ]
        for number, loop in enumerate(self.loops):
            own = [use for use in self.uses if number in use.loops]
            outer = "".join(f", in loop {x + 1}" for use in own[:1] for x in use.loops[: use.loops.index(number)][-1:])
            body = ", ".join(dict.fromkeys(str(use.report + 1) for use in own if use.loops[-1] == number))
            lines.append(f"loop {number + 1}{outer}: {loop}" + f"; regions {body}" * bool(body))
        for x in self.rewrites:
            lines.append(f"rewritten by {', '.join(x.rules)} in {counted(x.places, 'place')}")
            for how, pair in (("its regions are predicted at", x.predicted), ("the graph is measured at", x.measured)):
                lines += [f"  {how} {in_seconds(pair[1])}, from {in_seconds(pair[0])}"] if pair else []
        if self.timeline:
            lines += _launch_lines(self.timeline)
        if self.error is not None:
            lines.append(f"lossy forms: {', '.join(self.lossy)}; relative error {self.error:.1e} on the example inputs")
        return lines

    def nominal_roofs(self, device: Device) -> tuple[float, float]:
        """The operations and the bytes from main memory in a second that a device's description gives."""
        hertz = device.gigahertz * 1e9 * device.cores
        if not (gpu := device.gpu):
            return hertz * device.lanes * 4, hertz / sum(device.rates.per_byte)
        # The roof is that of matrix instructions only if some kernel has them.
        matrices = any("matrices" in line for x in self.reports for kernel in x.kernels for line in kernel.lines)
        return hertz * (gpu.matrix_rate if matrices else gpu.issue_rate * device.lanes) * 2, gpu.bandwidth

    def title(self, number: int) -> str:
        runs = f"{counted(self.runs(number), 'time')} in a call" if self.runs(number) else "once, on constants"
        loops = dict.fromkeys(str(x + 1) for use in self.uses if use.report == number for x in use.loops[-1:])
        if loops:
            runs = f"in {counted(self.runs(number), 'place')}, with each turn of loop {', '.join(loops)}"
        return f"region {number + 1} (runs {runs})"

    def ahead(self, number: int) -> set[int]:
        """The kernels of a region that prepare for all turns of its loop."""
        return {x.kernel for x in self.calls if x.report == number and self.reports[number].kernels[x.kernel].once}

    def layers(self, number: int) -> list[str]:
        """A line of names for each use of a region."""
        return [", ".join(use.layers) for use in self.uses if use.report == number and use.layers]

    def __str__(self) -> str:
        lines = self.headlines()
        lines += map(_precision_line, self.precisions)
        if self.timeline and self.timeline.wins:
            lines += ["", *_timeline_lines(self.timeline)]
        for number, report in enumerate(self.reports):
            lines += ["", self.title(number)]
            lines += (f"  {'' if at else 'layers:':9} {names}" for at, names in enumerate(self.layers(number)))
            lines += (f"  {name + ':':9} {fact}" for name, fact in facts(report))
            for title, kernel in zip(kernel_titles(report, self.ahead(number)), report.kernels, strict=True):
                lines += [f"  {title}", *(f"    {line}" for line in kernel.lines)]
        return "\n".join(lines)


def summarise(
    device: Device,
    plan: Plan,
    regions: Sequence[Region],
    outcomes: Mapping[Graph, "Outcome"],
    error: float | None,
    timeline: Timeline | None,
    rewrites: Sequence[RewriteReport],
    precisions: Sequence[PrecisionReport] = (),
) -> Summary:
    from satura.egraph.saturate import lossy_rules  # Late, so that loading a plan does not import egglog.

    # The plan leaves out the region that copies a state if that state is updated in place.
    called = {call.region for call in plan.calls}
    layers = next((region.layers for region in regions if region.layers), {})  # Such a region has none of its own.
    kept = {at: replace(x, layers=layers) for at, x in enumerate(regions) if at in called}
    regions = list(kept.values())
    numbers = {body: number for number, body in enumerate(dict.fromkeys(region.body for region in regions))}
    loops = {loop: at for at, loop in enumerate(dict.fromkeys(x for region in regions for x in region.loops))}
    producers: dict[Node, int] = {}  # A loop's state has several in turn.
    uses = []
    for at, region in enumerate(regions):
        after = tuple(sorted({producers[x] for x in map(held_in, region.inputs) if x in producers}))
        around = tuple(loops[x] for x in region.loops)
        uses.append(RegionUse(numbers[region.body], after, region.fixed, layers_of(region), around))
        producers |= dict.fromkeys(region.outputs, at)
    reports = tuple(outcomes[body].report for body in numbers)
    sources = tuple(outcomes[body].binary.source.text for body in numbers)
    lossy = sorted({rule for x in reports for rule in x.algebra} & lossy_rules()) if error is not None else []
    lossy += dict.fromkeys(rule for x in rewrites for rule in x.lossy_rules)
    kernels = sum(not call.once for call in plan.calls)
    seconds = None
    if timeline:
        bars = (replace(x, library=sources.index(plan.libraries[x.library].source)) for x in timeline.bars)
        timeline, seconds = replace(timeline, bars=tuple(bars)), timeline.predicted[timeline.wins]
    arena = plan.arena + sum(max(map(hint, slot)) for slot in plan.slots)
    calls = tuple(_calls(plan, kept, outcomes, numbers))
    if loops:
        seconds = sum(reports[x.report].kernels[x.kernel].predicted * turns for x, turns in calls)
    plain = device, tuple(uses), reports, sources, kernels, arena, tuple(lossy), error, timeline, seconds
    repeated = tuple(LoopUse(x.count, x.condition is not None) for x in loops)
    return Summary(*plain, tuple(rewrites), tuple(x for x, _ in calls), repeated, tuple(precisions))


def _calls(
    plan: Plan, regions: Mapping[int, Region], outcomes: Mapping[Graph, "Outcome"], numbers: Mapping[Graph, int]
) -> Iterator[tuple[KernelCall, int]]:
    """The kernels of a call, each with the turns that it is expected to run."""
    described: dict[tuple[int, str], KernelCall] = {}
    for at, region in regions.items():
        source = outcomes[region.body].binary.source
        own = zip(source.functions, kernel_calls(region, source, numbers[region.body]), strict=True)
        described |= {(at, function.name): call for function, call in own}
    for at, call in enumerate(call for call in plan.calls if not call.once):
        loops = [x for x in plan.loops if x.first <= at < x.end]
        turns = None if any(x.condition for x in loops) else prod(x.count or 0 for x in loops)
        yield structs.replace(described[call.region, call.name], turns=turns), typical_turns(loops)


def _precision_line(x: PrecisionReport) -> str:
    share = f", its share among {x.among} like it" if x.among > 1 else ""
    return f"  {', '.join(x.layers) or 'a product'}: {x.rule.removesuffix('-products')}, error {x.error:.1e}{share}"


def _launch_lines(timeline: Timeline) -> Iterator[str]:
    if timeline.wins:
        yield f"one launch: a megakernel of {counted(timeline.tasks, 'task')}, with {counted(timeline.waits, 'wait')}"
    else:
        yield "one launch, with a barrier after each kernel"
    for how, pair in (("predicted", timeline.predicted), ("measured", timeline.measured)):
        if pair:
            yield f"  {how} {in_seconds(pair[1])} as a megakernel, and {in_seconds(pair[0])} with barriers"


def _timeline_lines(timeline: Timeline) -> Iterator[str]:
    bars = timeline.bars[:_SHOWN]
    end = max(bar.end for bar in bars)
    yield f"timeline of {len(bars)} of {timeline.tasks:,} tasks, over {in_seconds(end)} as predicted"
    for bar in sorted(bars, key=lambda bar: (bar.worker, bar.start)):
        first = min(int(bar.start / end * _COLUMNS), _COLUMNS - 1)
        drawn = " " * first + "#" * max(1, round(bar.end / end * _COLUMNS) - first)
        yield f"  worker {bar.worker:<2} |{drawn:{_COLUMNS}}| {bar_title(bar)}"


def bar_title(bar: TaskSpan) -> str:
    others = f"worker {bar.after[0]}" if len(bar.after) == 1 else f"{len(bar.after)} workers"
    title = f"region {bar.library + 1} {bar.function.replace('kernel', 'kernel ')}"
    return f"{title}, after {others}" if bar.after else title


def facts(report: RegionReport) -> list[tuple[str, str]]:
    """The labelled lines under a region's title."""
    history = report.history
    dropped = "".join(f", {count} {why}" for why, count in history.dropped.items())
    measured = "not measured" if history.seconds is None else f"measured {in_seconds(history.seconds)}"
    return [
        ("reads", ", ".join(report.reads) or "nothing"),
        ("writes", ", ".join(report.writes)),
        ("axes", ", ".join(f"{name} < {size}" for name, size in report.axes) or "none"),
        ("e-graph", report.growth),
        ("algebra", ", ".join(report.algebra) or "as written"),
        ("loops", ", ".join(report.loops)),
        ("search", f"{counted(report.ranked, 'candidate')} ranked, {history.timed} timed{dropped}"),
        ("time", f"predicted {in_seconds(report.predicted)}, {measured}"),
    ]


def kernel_titles(report: RegionReport, ahead: Collection[int] = ()) -> Iterator[str]:
    for at, kernel in enumerate(report.kernels):
        when = "once, when weights are bound" if kernel.once else f"predicted {in_seconds(kernel.predicted)}"
        when = "once, before its loop" if at in ahead else when
        yield f"kernel {at} ({'; '.join(filter(None, (when, kernel.launch)))})"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def in_seconds(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def in_bytes(size: int) -> str:
    return f"{size / 2**20:.3g} MiB" if size >= 1000 << 10 else f"{size / 2**10:.3g} KiB"
