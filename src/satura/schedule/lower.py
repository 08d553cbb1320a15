"""Lowers an extracted term to kernels: orders the work in each nest, and fuses sibling loops.
`search/backends.py` calls it for a CPU, and `schedule/gpu/lower.py` builds on it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from satura.ir.dag import rewrite
from satura.ir.functions import identity
from satura.ir.tiles.nests import EARLIER, SHARE, SHARES, Buffer, Level, Nest, Window, iteration_axis, trip_count
from satura.ir.tiles.program import Block, For, Kernel, MemoryRef, Statement
from satura.ir.tiles.terms import CarryLoop, Compute, FoldLoop, Loop, MergeLoop, StreamLoop, Term, Tile
from satura.ir.values.nodes import (
    Final,
    IndexTest,
    Lookup,
    PartialFold,
    Prefix,
    Rebased,
    Running,
    Update,
    Value,
    Write,
    apply,
    literal,
    walk,
)
from satura.schedule.masks import skip_conditions
from satura.schedule.states import law_of

MOST_SHARES = 256  # A fold of more iterations is not split among cores.


@dataclass(frozen=True, eq=False)
class _Job:
    """Make `tile`, which is a tile of `value`, and put it in `target` or fold it in by `fn`."""

    tile: Tile
    target: MemoryRef
    value: Value
    fn: str | None = None
    running: Buffer | None = None  # What is in `target` is first rebased to this leader.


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
            if buffer not in self.stores:
                continue  # It is a part of a split fold, which `split` has put in order.
            if (own := 0 if buffer.role == SHARE else len(buffer.nest)) == depth:
                found.append(buffer)
            elif own > depth:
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
                made = self.split(group) if not nest and _splits(group) else [self.loop(nest, group)]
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
            case Running(band):
                assert isinstance(target, Buffer)
                (law, folds), slots = law_of(expression), _slots(target)
                kept = {name: _part(target, f"last_{name}") for name in law.remembered}
                steps: list[tuple[Buffer, Value]] = [(kept[name], slots[name]) for name in kept]
                steps += [(slots[x], apply(fn, slots[x], PartialFold(fn, band, y))) for x, (fn, y) in folds.items()]
                new = law.reference(slots)
                steps += [(_part(target, "change"), law.change(target, kept, new)), (target, new)]
                return [_block(nest, *step) for step in steps]
        if job.fn:
            earlier: Value = target
            if job.running:
                earlier = law_of(job.running.value)[0].rebased(target, _part(job.running, "change"), job.running)
            expression = apply(job.fn, earlier, expression)
        return [_block(nest, target, expression)]

    def split(self, group: Sequence[_Job]) -> list[list[Statement]]:
        """Split top-level folds: one kernel makes each iteration's share in parallel, and later ones combine them."""
        level = _level(group[0].tile)
        apart: list[_Job] = []
        folds: dict[MemoryRef, tuple[str, Value]] = {}
        rebased: dict[MemoryRef, tuple[str, Value]] = {}
        last: list[list[Statement]] = []
        for job in group:
            assert isinstance(job.tile, FoldLoop | MergeLoop | CarryLoop)
            share = Buffer((level,), job.value, SHARE)
            if isinstance(job.tile, FoldLoop):
                folds[job.target] = job.tile.fn, share
            elif isinstance(job.tile, CarryLoop):
                assert isinstance(job.value, Buffer)
                share = Buffer((level,), job.value.value, SHARE)
                last.append(self.carries(level, job.tile.fn, share, job.value))
            else:
                assert isinstance(job.value, Final | Rebased)
                (law, own), whole = law_of(job.value.running), _slots(Buffer((), job.value.running, ""))
                parts = {name: Buffer((level,), slot, SHARE) for name, slot in whole.items()}
                folds |= {whole[name]: (fn, parts[name]) for name, (fn, _) in own.items()}
                if isinstance(job.value, Rebased):
                    change = law.change(law.reference(parts), parts, new := law.reference(whole))
                    rebased[job.target] = job.value.fn, law.finished(law.rebased(share, change, new), whole)
                else:
                    last.append([_block((), job.target, next(iter(whole.values())))])
            apart.append(_Job(Loop(level, job.tile.body), share, share.value))
        return [self.loop((), apart), *self.combined(level, folds), *self.combined(level, rebased), *last]

    def combined(self, level: Level, folds: Mapping[MemoryRef, tuple[str, Value]]) -> list[list[Statement]]:
        """The kernels that give each target the fold of an expression over all shares."""
        if not self.many_threads:
            jobs = [_Job(FoldLoop(level, fn, Compute(x)), target, x) for target, (fn, x) in folds.items()]
            return [self.loop((), jobs)] if jobs else []
        turn = (iteration_axis((level,)),)
        return [[_block((), target, PartialFold(fn, turn, _all_shares(x)))] for target, (fn, x) in folds.items()]

    def carries(self, level: Level, fn: str, totals: Buffer, carry: Buffer) -> list[Statement]:
        """The kernel that gives each share of `carry` the fold of the totals before it."""
        nest, nothing = (level,), _neutral(fn, carry)
        if self.many_threads:
            turn = iteration_axis(nest)
            earlier = apply("select", IndexTest(turn.index - 1), Buffer(nest, totals.value, EARLIER), nothing)
            return [_block((), Buffer(nest, carry, SHARES), Prefix(fn, (turn,), earlier))]
        step = _block(nest, Buffer(nest, carry, SHARE), carry), _block(nest, carry, apply(fn, carry, totals))
        return [_block((), carry, nothing), For(nest, step, False)]

    def loop(self, nest: Nest, group: Sequence[_Job]) -> list[Statement]:
        """One fused loop for jobs of the same level, with what initialises and finishes their results."""
        before: list[Statement] = []
        after: list[Statement] = []
        inside: list[_Job] = []
        carried: dict[Buffer, None] = {}
        inner = (*nest, _level(group[0].tile))
        # A stream inside a loop over its own band covers one share, which is finished only when the shares are merged.
        is_share = any(level.band == inner[-1].band for level in nest)
        for job in group:
            target = job.target
            match job.tile:
                case Loop(_, body):
                    inside.append(_Job(body, target, job.value, job.fn, job.running))
                case FoldLoop(_, fn, body):
                    if job.fn is None:
                        before.append(_block(nest, target, _neutral(fn, target)))
                    inside.append(_Job(body, target, job.value, fn))
                case StreamLoop(_, running, None):
                    carried[running] = None
                    after.append(_block(nest, target, next(iter(_slots(running).values()))))
                case StreamLoop(_, running, Tile() as body):
                    assert isinstance(job.value, Rebased)
                    carried[running] = None
                    before.append(_block(nest, target, _neutral(job.value.fn, target)))
                    inside.append(_Job(body, target, job.value, job.value.fn, running))
                    result = law_of(running.value)[0].finished(target, _slots(running))
                    after += [] if is_share or result is target else [_block(nest, target, result)]
        for running in carried:
            (law, folds), slots = law_of(running.value), _slots(running)
            empty = {name: _neutral(fn, running) for name, (fn, _) in folds.items()}
            before += [_block(nest, slots[name], empty[name]) for name in slots]
            before.append(_block(nest, running, law.reference(empty)))
            for name, whole in _slots(Buffer((), running.value, "")).items() if is_share else ():
                after.append(_block(nest, Buffer(nest[:1], whole, SHARE), slots[name]))
        done: set[Buffer] = set()
        steps = self.steps(inner, [_Job(self.stores[x], x, x.value) for x in carried], done)
        steps += self.steps(inner, inside, done)
        statements = tuple(statement for step in steps for statement in step.body)
        independent = not inner[-1].rolling and all(isinstance(job.tile, Loop) for job in group)
        only_folds = all((job.fn and not job.running) or not isinstance(job.tile, Loop) for job in group)
        tests = skip_conditions(tuple(job.value for job in group), inner[-1].band) if only_folds else ()
        return [*before, For(inner, statements, independent, tests), *after]


def _next_group(ready: Sequence[_Job], waiting: Sequence[_Job]) -> list[_Job]:
    """A ready block, or else the ready loops of one level to fuse. A level that no waiting job shares goes first."""
    if single := next((job for job in ready if isinstance(job.tile, Compute)), None):
        return [single]
    later = {_level(job.tile) for job in waiting if not isinstance(job.tile, Compute)}
    first = min(ready, key=lambda job: _level(job.tile) in later)
    return [job for job in ready if _level(job.tile) is _level(first.tile) and _kind(job) == _kind(first)]


def _kind(job: _Job) -> tuple[bool, bool]:
    """Jobs that differ in this cannot share a loop."""
    return _is_once(job), isinstance(job.tile, MergeLoop | CarryLoop)


def _splits(group: Sequence[_Job]) -> bool:
    if isinstance(group[0].tile, MergeLoop | CarryLoop):
        return True
    folds = all(isinstance(job.tile, FoldLoop) for job in group)
    return folds and not _is_once(group[0]) and trip_count((_level(group[0].tile),)) <= MOST_SHARES


def _is_once(job: _Job) -> bool:
    return isinstance(job.target, Buffer) and job.target.fixed


def _level(tile: Tile) -> Level:
    assert isinstance(tile, Loop | FoldLoop | StreamLoop | MergeLoop | CarryLoop)
    return tile.level


@lru_cache(maxsize=1 << 12)
def _reads(tile: Tile) -> list[Buffer]:
    match tile:
        case Compute(expression):
            read = (x.buffer if isinstance(x, Window) else x for x in walk([expression]))
            return [x for x in read if isinstance(x, Buffer)]
        case StreamLoop(_, running, body):
            return [running, *(_reads(body) if body else ())]
    assert isinstance(tile, Loop | FoldLoop | MergeLoop | CarryLoop)
    return _reads(tile.body)


def _block(nest: Nest, target: MemoryRef, expression: Value) -> Block:
    return Block(nest, target, tuple(sorted(target.axes, key=lambda axis: axis.name)), expression)


def _neutral(fn: str, like: Value) -> Value:
    return literal(identity(fn, like.dtype), like.dtype)


def _part(running: Buffer, name: str) -> Buffer:
    return Buffer(running.nest, running.value, name)


def _slots(running: Buffer) -> dict[str, Buffer]:
    return {name: _part(running, name) for name in law_of(running.value)[1]}


def _all_shares(expression: Value) -> Value:
    """An expression of one iteration's shares, with the iteration as an axis."""
    shares = (x for x in walk([expression]) if isinstance(x, Buffer) and x.role == SHARE)
    return rewrite([expression], done=dict[Value, Value]((x, Buffer(x.nest, x.value, SHARES)) for x in shares))[0]
