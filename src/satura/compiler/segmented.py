"""Compiles and calls a program in segments, which is what a graph becomes if data decides some of its sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec import structs

from satura.compiler import recording
from satura.explain.summary import Summary
from satura.ir.dtypes import Array
from satura.ir.graph.loops import nests, typical_turns
from satura.ir.graph.nodes import Graph, Reduce, Scan, walk
from satura.ir.graph.specialise import Values
from satura.ir.sizes import hint
from satura.ir.steps import Steps
from satura.options import Options
from satura.plan.plan import Plan
from satura.runtime.binding import AnyExecutable, bind
from satura.runtime.segmented import Generator, follow


@dataclass(frozen=True)
class SegmentedExecutable:
    """An executable for each segment, with the steps between them."""

    steps: Steps
    executables: Sequence[AnyExecutable]
    summaries: Sequence[Summary]

    @property
    def plan(self) -> Steps:
        """Like a plan, the steps say which inputs a call takes and which sizes it serves."""
        return self.steps


Runnable = AnyExecutable | SegmentedExecutable


def run(
    runnable: Runnable, summary: Summary, addresses: Sequence[int], sizes: Sequence[int], generator: Generator | None
) -> tuple[list[Array], Values]:
    """The outputs of a program of either kind, and the values of its symbols, with those that data has decided."""
    if not isinstance(runnable, SegmentedExecutable):
        return recording.run(runnable, summary, addresses, sizes), sizes

    def segment(at: int, addresses: Sequence[int], sizes: Sequence[int]) -> list[Array]:
        return recording.run(runnable.executables[at], runnable.summaries[at], addresses, sizes)

    return follow(runnable.steps, segment, addresses, sizes, generator)


@dataclass(frozen=True)
class SegmentedGraph:
    """Native code for each segment, for any values of the frozen inputs."""

    steps: Steps
    plans: Sequence[Plan]
    summaries: Sequence[Summary]
    frozen: Sequence[Mapping[int, int]]  # for each segment, the whole graph's position of each of its frozen inputs

    def bind(self, frozen: Mapping[int, Array]) -> SegmentedExecutable:
        executables = [
            bind(plan, {at: frozen[x] for at, x in places.items()}, summary.device.cores)
            for plan, summary, places in zip(self.plans, self.summaries, self.frozen, strict=True)
        ]
        return SegmentedExecutable(self.steps, executables, self.summaries)

    @property
    def plan(self) -> Steps:
        return self.steps

    @cached_property
    def summary(self) -> Summary:
        return joined(self.summaries)

    def explain(self) -> str:
        return explained(self.summaries)


def compile_segments(graph: Graph, options: Options, draws: bool = False) -> SegmentedGraph:
    """Equal segments are compiled once."""
    from satura.compiler.side_by_side import compile_all  # Late, so that loading a plan imports no compiler.
    from satura.partition.segments import split

    steps, segments = split(graph, draws)
    work = {x.graph: 0 if x.is_rare else _work(x.graph) for x in sorted(segments, key=lambda x: not x.is_rare)}
    shares = {x: n / max(sum(work.values()), 1) for x, n in work.items()}
    compiled = compile_all(shares, options)
    own = [compiled[x.graph] for x in segments]
    return SegmentedGraph(steps, [x.plan for x in own], [x.summary for x in own], [x.frozen for x in segments])


def _work(graph: Graph) -> int:
    """Roughly: the terms of its folds and scans, in every turn of their loops, and the elements of its results."""
    turns = nests(order := walk(graph.outputs))
    folds = (hint(x.x.size) * typical_turns(turns.get(x, ())) for x in order if isinstance(x, Reduce | Scan))
    return sum(folds) + sum(hint(x.size) for x in graph.outputs)


def explained(summaries: Sequence[Summary]) -> str:
    if len(summaries) == 1:
        return str(summaries[0])
    return "\n\n".join(f"segment {at} of {len(summaries)}\n{x}" for at, x in enumerate(summaries, 1))


def joined(summaries: Sequence[Summary]) -> Summary:
    """One summary with the regions of all, for what shows a program as a whole."""
    whole, *others = summaries
    for other in others:
        uses, reports, loops = len(whole.uses), len(whole.reports), len(whole.loops)
        moved = (
            structs.replace(
                x,
                report=x.report + reports,
                after=tuple(n + uses for n in x.after),
                loops=tuple(n + loops for n in x.loops),
            )
            for x in other.uses
        )
        whole = structs.replace(
            whole,
            uses=(*whole.uses, *moved),
            calls=(*whole.calls, *(structs.replace(x, report=x.report + reports) for x in other.calls)),
            seconds=whole.predicted + other.predicted,
            timeline=None,
            **{name: getattr(whole, name) + getattr(other, name) for name in _ADDED},
        )
    return whole


_ADDED = ("reports", "sources", "kernels", "arena", "rewrites", "loops")
