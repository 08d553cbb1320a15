"""Lowers an extracted term to kernels: orders the work in each nest, and fuses sibling loops.
`search/backends.py` calls it for a CPU, and `schedule/gpu/lower.py` builds on it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import inf, nan

import numpy as np

from satura.ir.functions import identity
from satura.ir.tiles.nests import SHARE, SHARES, Buffer, Level, Nest, iteration_axis, trip_count
from satura.ir.tiles.program import Block, For, Kernel, MemoryRef, Statement
from satura.ir.tiles.terms import Compute, FinalMaxLoop, FoldLoop, HornerLoop, Loop, Term, Tile
from satura.ir.values.nodes import Lookup, PartialFold, RunningMax, Update, Value, Write, apply, literal, walk
from satura.schedule.masks import skip_conditions

_MOST_SHARES = 256  # A fold of more iterations is not split among cores.


@dataclass(frozen=True, eq=False)
class _Job:
    """Make `tile`, which is a tile of `value`, and put it in `target` or fold it in by `fn`."""

    tile: Tile
    target: MemoryRef
    value: Value
    fn: str | None = None
    decay: Buffer | None = None  # What is in `target` is multiplied by this first.


def lower(term: Term, many_threads: bool = False) -> tuple[Kernel, ...]:
    """The kernels of a term in dependency order. With `many_threads`, one block combines a split fold's results."""
    lowering = _Lowering(term, many_threads)
    jobs = [_Job(tile, root.target, root) for root, tile in term.roots if isinstance(root, Write | Update)]
    # An update changes what the write before it has filled.
    groups = [[job for job in jobs if isinstance(job.value, kind)] for kind in (Write, Update)]
    done: set[Buffer] = set()
    return tuple(step for group in groups for step in lowering.steps((), group, done))


class _Lowering:
    def __init__(self, term: Term, many_threads: bool) -> None:
        self.stores, self.many_threads = term.stores, many_threads
        self.needed_by: dict[tuple[Buffer, int], list[Buffer]] = {}

    def needs(self, tile: Tile, depth: int) -> list[Buffer]:
        """The buffers at nesting depth `depth` that `tile` reads, directly or through buffers that lie deeper."""
        found: list[Buffer] = []
        for buffer in _reads(tile):
            if len(buffer.nest) == depth:
                found.append(buffer)
            elif len(buffer.nest) > depth:
                if (buffer, depth) not in self.needed_by:
                    self.needed_by[buffer, depth] = list(dict.fromkeys(self.needs(self.stores[buffer], depth)))
                found += self.needed_by[buffer, depth]
        return found

    def steps(self, nest: Nest, jobs: Sequence[_Job], done: set[Buffer]) -> list[Kernel]:
        """The steps that do `jobs`, after filling the buffers that they need. At the top, each step is a kernel."""
        waits: dict[_Job, list[Buffer]] = {}
        seen = set(done)

        def add(job: _Job) -> None:
            needs = self.needs(job.tile, len(nest))
            for buffer in needs:
                if buffer not in seen:
                    seen.add(buffer)
                    add(_Job(self.stores[buffer], buffer, buffer.value))
            waits[job] = needs

        for job in jobs:
            add(job)
        result: list[Kernel] = []
        while waits:
            ready = [job for job, needs in waits.items() if done.issuperset(needs)]
            group = _next_group(ready, [job for job in waits if job not in ready])
            if isinstance(group[0].tile, Compute):
                made = [self.compute(nest, group[0])]
            else:
                made = self.split(group) if not nest and _can_split(group) else [self.loop(nest, group)]
            result += [Kernel(tuple(body), _is_once(group[0])) for body in made]
            for job in group:
                del waits[job]
                if isinstance(job.target, Buffer):
                    done.add(job.target)
        return result

    def compute(self, nest: Nest, job: _Job) -> list[Statement]:
        assert isinstance(job.tile, Compute)
        target, expression = job.target, job.tile.expression
        match expression:
            case Write(_, x):
                expression = x
            case Update(fn, place, order, offset, x):
                slot = Lookup(place, offset)
                return [Block(nest, slot, order, x if fn == "set" else apply(fn, slot, x))]
            case RunningMax(band, x):
                assert isinstance(target, Buffer)
                peak, decay = _state(target)
                finite = apply("max", peak, _lowest(target))
                return [
                    _block(nest, peak, apply("max", peak, PartialFold("max", band, x))),
                    _block(nest, decay, apply("exp", apply("sub", target, finite))),
                    _block(nest, target, finite),
                ]
        if job.fn:
            expression = apply(job.fn, apply("mul", target, job.decay) if job.decay else target, expression)
        return [_block(nest, target, expression)]

    def split(self, group: Sequence[_Job]) -> list[list[Statement]]:
        """Split top-level fold loops: one kernel makes partial results in parallel, and the next combines them."""
        level = _level(group[0].tile)
        apart, together, at_once = [], [], []
        for job in group:
            assert isinstance(job.tile, FoldLoop)
            share, shares = (Buffer((level,), job.value, role) for role in (SHARE, SHARES))
            apart.append(_Job(Loop(level, job.tile.body), share, job.value))
            together.append(_Job(FoldLoop(level, job.tile.fn, Compute(share)), job.target, share))
            at_once.append(
                _Job(Compute(PartialFold(job.tile.fn, (iteration_axis(share.nest),), shares)), job.target, share)
            )
        after = [self.compute((), job) for job in at_once] if self.many_threads else [self.loop((), together)]
        return [self.loop((), apart), *after]

    def loop(self, nest: Nest, group: Sequence[_Job]) -> list[Statement]:
        """One fused loop for jobs of the same level, with what initialises and finishes their results."""
        before: list[Statement] = []
        after: list[Statement] = []
        inside: list[_Job] = []
        carried: dict[Buffer, None] = {}
        for job in group:
            target, dtype = job.target, job.target.dtype
            match job.tile:
                case Loop(_, body):
                    inside.append(_Job(body, target, job.value, job.fn, job.decay))
                case FoldLoop(_, fn, body):
                    if job.fn is None:
                        before.append(_block(nest, target, literal(identity(fn, dtype), dtype)))
                    inside.append(_Job(body, target, job.value, fn))
                case HornerLoop(_, running, body):
                    carried[running] = None
                    peak, decay = _state(running)
                    before.append(_block(nest, target, literal(0, dtype)))
                    inside.append(_Job(body, target, job.value, "add", decay))
                    # If the maximum is -inf, the program as written subtracts -inf from -inf and gives NaN.
                    empty = apply("eq", peak, literal(-inf, dtype))
                    after.append(_block(nest, target, apply("select", empty, literal(nan, dtype), target)))
                case FinalMaxLoop(_, running):
                    carried[running] = None
                    after.append(_block(nest, target, _state(running)[0]))
        for running in carried:
            before.append(_block(nest, _state(running)[0], literal(-inf, running.dtype)))
            before.append(_block(nest, running, _lowest(running)))
        inner = (*nest, _level(group[0].tile))
        done: set[Buffer] = set()
        steps = self.steps(inner, [_Job(self.stores[x], x, x.value) for x in carried], done)
        steps += self.steps(inner, inside, done)
        statements = tuple(statement for step in steps for statement in step.body)
        independent = all(isinstance(job.tile, Loop) for job in group)
        folds = not any(isinstance(job.tile, Loop) for job in group)
        tests = skip_conditions(tuple(job.value for job in group), inner[-1].band) if folds else ()
        return [*before, For(inner, statements, independent, tests), *after]


def _next_group(ready: Sequence[_Job], waiting: Sequence[_Job]) -> list[_Job]:
    """A ready block, or else the ready loops of one level to fuse. A level that no waiting job shares goes first."""
    if single := next((job for job in ready if isinstance(job.tile, Compute)), None):
        return [single]
    later = {_level(job.tile) for job in waiting if not isinstance(job.tile, Compute)}
    first = min(ready, key=lambda job: _level(job.tile) in later)
    return [job for job in ready if _level(job.tile) is _level(first.tile) and _is_once(job) == _is_once(first)]


def _can_split(group: Sequence[_Job]) -> bool:
    folds = all(isinstance(job.tile, FoldLoop) for job in group)
    return folds and not _is_once(group[0]) and trip_count((_level(group[0].tile),)) <= _MOST_SHARES


def _is_once(job: _Job) -> bool:
    return isinstance(job.target, Buffer) and job.target.fixed


def _level(tile: Tile) -> Level:
    assert isinstance(tile, Loop | FoldLoop | HornerLoop | FinalMaxLoop)
    return tile.level


@lru_cache(maxsize=1 << 12)
def _reads(tile: Tile) -> list[Buffer]:
    match tile:
        case Compute(expression):
            return [value for value in walk([expression]) if isinstance(value, Buffer) and value.role != SHARE]
        case Loop(_, body) | FoldLoop(_, _, body):
            return _reads(body)
        case HornerLoop(_, running, body):
            return [running, *_reads(body)]
    assert isinstance(tile, FinalMaxLoop)
    return [tile.running]


def _block(nest: Nest, target: MemoryRef, expression: Value) -> Block:
    return Block(nest, target, tuple(sorted(target.axes, key=lambda axis: axis.name)), expression)


def _state(running: Buffer) -> tuple[Buffer, Buffer]:
    """A running maximum's companions: the maximum that may still be -inf, and the factor that rescales the sum."""
    return Buffer(running.nest, running.value, "peak"), Buffer(running.nest, running.value, "decay")


def _lowest(value: Value) -> Value:
    return literal(np.finfo(value.dtype.numpy).min, value.dtype)
