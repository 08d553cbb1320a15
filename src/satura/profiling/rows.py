"""Turns the runs of several recorded calls into the rows of a profile: one for each kernel, and for each eager op."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from satura.compiler.recording import EagerRun, PlanRun
from satura.explain.attribution import KernelCall
from satura.explain.profile import EagerTime, Hardware, KernelTime
from satura.explain.summary import Summary
from satura.ir.sizes import evaluate, hint
from satura.profiling.roofline import Roofline

Runs = Sequence[PlanRun | EagerRun]  # those of one call


@dataclass(frozen=True)
class _Launch:
    """One run of one kernel. What is known only at the sizes that it was tuned for may be None."""

    summary: Summary
    position: int  # among its plan's kernels
    call: KernelCall
    layers: tuple[str, ...]
    seconds: float
    predicted: float | None
    work: tuple[float, float] | None  # its operations and bytes
    turns: int  # It stands for this many runs in loops, or for 1 if data decides how many there are.


R = TypeVar("R", _Launch, EagerRun)


def eager_rows(calls: Sequence[Runs]) -> list[EagerTime]:
    runs = [[run for run in call if isinstance(run, EagerRun)] for call in calls]
    groups = _grouped(runs, lambda run: (run.op, run.layer, run.why))
    return [EagerTime(x[0].op, x[0].layer, x[0].why, len(x), seconds) for x, seconds in groups]


def kernel_rows(calls: Sequence[Runs]) -> tuple[list[KernelTime], list[Hardware], list[Summary]]:
    """The kernels in the order of the call, and the devices and the plans that they refer to."""
    launches = [[x for run in call if isinstance(run, PlanRun) for x in _launches(run)] for call in calls]
    plans = {id(x.summary): x.summary for x in launches[-1]}
    numbers, rooflines = {key: number for number, key in enumerate(plans, 1)}, dict[str, Roofline]()
    largest = max((x.work[1] for x in launches[-1] if x.work), default=0)
    rows = []
    for group, seconds in _grouped(launches, lambda x: (id(x.summary), x.position, x.layers)):
        first, target = group[0], group[0].summary.device.target
        roofline = rooflines[target] = rooflines.get(target) or Roofline(first.summary, largest)
        least = _total(x.work and roofline.least_seconds(*x.work) for x in group)
        rows.append(
            KernelTime(
                layers=first.layers,
                plan=numbers[id(first.summary)],
                region=first.call.report + 1,
                kernel=first.call.kernel,
                device=target,
                calls=sum(x.turns for x in group),
                seconds=seconds,
                predicted_seconds=_total(x.predicted for x in group),
                operations=_total(x.work and x.work[0] for x in group),
                bytes=_total(x.work and x.work[1] for x in group),
                roofline_share=least / seconds if least is not None and seconds else None,
            )
        )
    return rows, [x.hardware for x in rooflines.values()], list(plans.values())


def _grouped(calls: Sequence[Sequence[R]], key: Callable[[R], Hashable]) -> list[tuple[list[R], float]]:
    """The last call's runs by their key, each group with the median over all calls of its total time."""
    totals: dict[Hashable, list[float]] = defaultdict(list)
    groups: dict[Hashable, list[R]] = {}
    for call in calls:
        groups = defaultdict(list)
        for run in call:
            groups[key(run)].append(run)
        for name, group in groups.items():
            totals[name].append(sum(run.seconds for run in group))
    return [(group, statistics.median(totals[name])) for name, group in groups.items()]


def _total(values: Iterable[float | None]) -> float | None:
    given = list(values)
    return None if None in given else sum(filter(None, given))


def _launches(run: PlanRun) -> Iterable[_Launch]:
    summary, sizes = run.summary, run.sizes
    as_tuned = all(sizes[symbol.number] == symbol.hint for symbol in run.plan.symbols)
    for position, (call, seconds) in enumerate(zip(summary.calls or _unnamed(run), run.seconds, strict=True)):
        report = summary.reports[call.report].kernels[call.kernel]
        predicted: float | None = report.predicted
        work: tuple[float, float] | None = report.operations, report.far_bytes
        if not as_tuned and not summary.calls:
            predicted = work = None
        elif not as_tuned and call.work:
            growth = evaluate(call.work, sizes) / hint(call.work)
            # An argument that is read only in part, as a table is, does not count whole, so bytes are not scaled.
            nbytes = max(report.far_bytes + evaluate(call.nbytes, sizes) - hint(call.nbytes), 0)
            predicted, work = None, (report.operations * growth, nbytes or report.far_bytes * growth)
        layers = tuple(dict.fromkeys(run.names.get(name, name) for name in call.layers))
        turns = evaluate(call.turns or 1, sizes)
        predicted = predicted * turns if predicted is not None and call.turns else None
        work = (work[0] * turns, work[1] * turns) if work and call.turns else None
        yield _Launch(summary, position, call, layers, seconds, predicted, work, turns)


def _unnamed(run: PlanRun) -> list[KernelCall]:
    """The kernels of a plan whose file is older than `Summary.calls`."""
    sources, plan = run.summary.sources, run.plan
    calls = [call for call in plan.calls if not call.once]
    return [
        KernelCall(sources.index(plan.libraries[x.library].source), int(x.name.removeprefix("kernel"))) for x in calls
    ]
