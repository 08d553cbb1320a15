"""Extraction: takes a search space and choices, and returns a `Term` for the scheduler. It walks down the tile
classes of `rules/loops.egg`, and takes at each the node that the choices prefer. The search calls it."""

from dataclasses import dataclass, field, replace
from math import prod

from satura.egraph.choices import INLINE, NEAR, Choices, Tiles, all_places, buffer_place, tile
from satura.egraph.forms import partial_fold
from satura.egraph.saturate import ClassId
from satura.egraph.space import RULES, Alternatives, SearchSpace
from satura.ir.functions import ORDERINGS
from satura.ir.index import Var
from satura.ir.sizes import at_most
from satura.ir.tiles.nests import SHARE, Buffer, Level, Nest, Window, extent, rolled_axes, shared_depth
from satura.ir.tiles.terms import CarryLoop, Compute, FoldLoop, Loop, MergeLoop, StreamLoop, Term, Tile
from satura.ir.values import nodes as ir
from satura.ir.values.exponentials import cheaper_exponentials
from satura.ir.values.halos import leaders
from satura.ir.values.nodes import Band, Value

_MAX_FOLD_TURNS = 4096  # A longer chain of partial sums would lose accuracy.
_STREAM_TILE, _FILL_TILE = 64, 4096


class DeadEndError(Exception):
    """The e-graph has no term for these choices."""


class _SecondSiteError(Exception):
    """A sum would be computed in two places. They might round differently, and then the maximum of one is not safe to
    subtract from the other."""

    def __init__(self, value: Value, depth: int) -> None:
        self.value, self.depth = value, depth


@dataclass(frozen=True)
class _At:
    """A loop nest, as a class of the e-graph and with its tile sizes."""

    id: ClassId
    nest: Nest
    grid: int = 0  # How many outer loops form a GPU's grid. A buffer between them would take the inner ones out of it.


@dataclass
class _Registers:
    """The expression of one block, as it is put together."""

    owner: Value
    folds: bool  # whether a fold may still be inlined
    made: dict[Value, Value] = field(default_factory=dict)
    has_fold: bool = False  # A scan needs a block with no other fold.


def extract(space: SearchSpace, choices: Choices) -> Term:
    """The term for `choices`. A sum that lands in two nests is moved out to the loops that they share."""
    max_depths: dict[Value, int] = {}
    while True:
        try:
            return _Extraction(space, choices, max_depths).term()
        except _SecondSiteError as error:
            if max_depths.get(error.value, NEAR) <= error.depth:
                raise DeadEndError from None
            max_depths[error.value] = error.depth


class _Extraction:
    def __init__(self, space: SearchSpace, choices: Choices, max_depths: dict[Value, int]) -> None:
        self.space, self.choices, self.max_depths = space, choices, max_depths
        self.places = all_places(choices)
        self.exponentials = cheaper_exponentials(choices.form.roots, on_cpu=choices.config is None)
        self.stores: dict[Buffer, Tile] = {}
        self.sites: dict[Value, tuple[Nest, Value]] = {}
        self.contiguous: dict[Buffer, tuple[Var, ...]] = {}  # the innermost axis that a predefined op needs
        self.kinds: dict[str, None] = {}

    def term(self) -> Term:
        top, loops = _At(self.space.top, ()), self.choices.loops.get(None, ())
        roots = tuple((root, self.make(top, root, loops)) for root in self.choices.form.roots)
        roots += tuple((root, _filling(root)) for root in self.space.fills)
        return Term(roots, self.stores, tuple(rule for kind, rule in RULES.items() if kind in self.kinds))

    def ways(self, name: str, at: _At, value: Value) -> Alternatives:
        return self.space.ways(name, at.id, value, self.choices.form)

    def take(self, ways: Alternatives, kind: str, band: Band | None = None) -> ClassId:
        """Record that a node is used, and return the nest that it leads to."""
        if (kind, band) not in ways:
            raise DeadEndError
        self.kinds[kind] = None
        return ways[kind, band]

    def make(self, at: _At, value: Value, loops: tuple[Tiles, ...], outermost: bool = False) -> Tile:
        """A node of `(Make nest value)`: the next of `loops` that the class offers, or else the computation."""
        outermost |= not at.nest and self.choices.config is not None
        at = replace(at, grid=len(at.nest)) if outermost else at
        ways = self.ways("Make", at, value)
        if isinstance(value, ir.Rebased | ir.Final) and not at.nest and (split := self.split_of(value)):
            inner = self.enter(at, ways, "MergeLoop", *split[0])
            return MergeLoop(inner.nest[-1], self.make(inner, ir.Share(value), split[1:], outermost))
        for number, (band, sizes) in enumerate(loops):
            rest = loops[number + 1 :]
            if all(size >= extent(at.nest, axis) for axis, size in zip(band, sizes, strict=True)):
                continue
            if ("Loop", band) in ways:
                inner = self.enter(at, ways, "Loop", band, sizes)
                return Loop(inner.nest[-1], self.make(inner, value, rest, outermost))
            if ("FoldLoop", band) in ways and isinstance(value, ir.Reduction | ir.PartialFold):
                inner = self.enter(at, ways, "FoldLoop", band, sizes)
                body = self.make(inner, partial_fold(value), rest, outermost and not at.nest)
                return FoldLoop(inner.nest[-1], value.fn, body)
        if isinstance(value, ir.Write) and (level := self.rolling_level(at, value)):
            return Loop(level, self.make(replace(at, nest=(*at.nest, level)), value, ()))
        if isinstance(member := value.whole if isinstance(value, ir.Share) else value, ir.Rebased | ir.Final):
            return self.stream(at, ways, member)
        return Compute(self.compute(at, value, _Registers(value, not isinstance(value, ir.Update))))

    def rolling_level(self, at: _At, root: Value) -> Level | None:
        """It takes a tile in steps, so to the e-graph it is a part of the loop that has made that tile."""
        if not self.choices.roll:
            return None
        axis, step = self.choices.roll
        is_open = axis in root.axes and any(axis in level.band for level in at.nest)
        return Level((axis,), (step,), False, True) if is_open and step < extent(at.nest, axis) else None

    def split_of(self, member: ir.Rebased | ir.Final) -> tuple[Tiles, ...]:
        """The loops around the stream of a state that is split, that over its shares first. Its members all get the
        same ones, so that their loops fuse. They are the leader's, if it has two along its own band."""
        loops = self.choices.loops.get(member.running, ())
        own = [loop for loop in loops if loop[0] == member.band]
        if len(own) < 2 or all(size >= axis.size for axis, size in zip(*own[0], strict=True)):
            return ()
        is_offered = ("MergeLoop", member.band) in self.ways("Make", _At(self.space.top, ()), member)
        return (own[0], *(loop for loop in loops if loop[0][0] in member.running.axes)) if is_offered else ()

    def stream(self, at: _At, ways: Alternatives, member: ir.Rebased | ir.Final) -> Tile:
        own = [loop for loop in self.choices.loops.get(member.running, ()) if loop[0] == member.band]
        kind = "FinalLoop" if isinstance(member, ir.Final) else "StreamLoop"
        inner = self.enter(at, ways, kind, *(own or [tile(member.band, _STREAM_TILE)])[-1])
        running = self.hold(inner, member.running, NEAR)
        if isinstance(member, ir.Final):
            return StreamLoop(inner.nest[-1], running, None)
        part = partial_fold(member)
        return StreamLoop(inner.nest[-1], running, self.make(inner, part, self.choices.loops.get(part, ())))

    def enter(self, at: _At, ways: Alternatives, kind: str, band: Band, sizes: tuple[int, ...]) -> _At:
        """Open a loop. The tiles of a fold are enlarged until it has few enough turns to stay accurate."""
        lengths = [extent(at.nest, axis) for axis in band]
        tiles = [min(size, length) for size, length in zip(sizes, lengths, strict=True)]
        for axis in reversed(range(len(band))) if kind != "Loop" else ():
            while _turns(lengths, tiles) > _MAX_FOLD_TURNS and tiles[axis] < lengths[axis]:
                tiles[axis] = min(2 * tiles[axis], lengths[axis])
        if rolled_axes(at.nest, band):
            raise DeadEndError
        level = Level(band, tuple(tiles), kind in ("StreamLoop", "FinalLoop"), False)
        return _At(self.take(ways, kind, band), (*at.nest, level), at.grid)

    def compute(self, at: _At, value: Value, registers: _Registers) -> Value:
        """The node of `(Make nest value)` that opens no loop."""
        ways = self.ways("Make", at, value)
        if isinstance(value, ir.At):
            return self.window(at, ways, value)
        self.take(ways, next((kind for kind, band in ways if band is None), ""))
        if isinstance(value, ir.Predefined):
            return ir.Predefined(
                value.site, tuple(self.call_operand(at, value, number) for number in range(len(value.operands)))
            )
        if (
            isinstance(value, ir.Write)
            and isinstance(value.x, ir.Predefined)
            and self.writes_through(at, value, value.x)
        ):
            self.claim(value.x, at.nest, value)
            return ir.Write(value.target, self.compute(at, value.x, registers))
        if isinstance(value, ir.Reduction | ir.PartialFold | ir.Prefix | ir.Running):
            registers = _Registers(registers.owner, folds=False)
        operands = tuple(self.use(at, x, registers) for x in value.operands)
        if value in self.exponentials:
            return ir.Apply(self.exponentials[value], operands)
        op = partial_fold(value) if isinstance(value, ir.Reduction) else value
        if isinstance(value, ir.Prefix) and ("Resume", None) in ways:
            return ir.apply(value.fn, self.carry_into(at, value), op.with_operands(operands))
        return op.with_operands(operands)

    def window(self, at: _At, ways: Alternatives, read: ir.At) -> Window:
        place = self.places[read.x]
        is_whole = ("Under", None) not in ways or place == 0
        buffer = self.hold(_At(self.space.top, ()) if is_whole else at, read.x, NEAR if place == INLINE else place)
        rolls = bool(rolled_axes(buffer.nest, buffer.axes))
        if rolls and not buffer.nest[-1].rolling:  # A loop further in would write over the halo.
            raise DeadEndError
        self.take(ways, "Through" if is_whole else "Behind" if rolls else "Under")
        return Window(buffer, read.over, read.index)

    def carry_into(self, at: _At, scan: ir.Prefix) -> Buffer:
        """What a split scan has folded before the current share. The shares' totals are made in loops like its own."""
        level, total = at.nest[0], partial_fold(scan)
        carry = Buffer((level,), Buffer((), total, "before"), SHARE)
        if carry not in self.stores:
            share = _At(self.space.outermost(level.band), (level,))
            loops = tuple((x.band, x.sizes) for x in at.nest[1:])
            self.stores[carry] = CarryLoop(level, scan.fn, self.make(share, total, loops, bool(self.choices.config)))
        return carry

    def use(self, at: _At, value: Value, registers: _Registers) -> Value:
        """A node of `(Use nest value)`."""
        if value not in registers.made:
            ways, place = self.ways("Use", at, value), self.places[value]
            if place == INLINE and ("Inline", None) in ways and self.fits(at, value, registers):
                self.take(ways, "Inline")
                self.claim(value, at.nest, registers.owner)
                registers.has_fold |= isinstance(value, ir.Reduction | ir.Prefix)
                registers.folds &= not isinstance(value, ir.Prefix)
                registers.made[value] = self.compute(at, value, registers)
            else:
                self.take(ways, "Read")
                registers.made[value] = self.hold(at, value, NEAR if place == INLINE else place)
        return registers.made[value]

    def call_operand(self, at: _At, call: ir.Predefined, number: int) -> Value:
        """An operand of a predefined op: the tensor in place if the op can read it so, or else a buffer."""
        value, ways = call.operands[number], self.ways("Use", at, call.operands[number])
        place = self.places[value]
        if place == INLINE and isinstance(value, ir.Load) and call.site.takes(number, value):
            self.take(ways, "Inline")
            return value
        self.take(ways, "Read")
        buffer = self.hold(at, value, buffer_place(value) if place == INLINE else place)
        self.lay_out(buffer, call, number)
        return buffer

    def writes_through(self, at: _At, root: ir.Write, call: ir.Predefined) -> bool:
        """Whether a predefined op can put its result straight in an output."""
        plain = self.places[call] in (INLINE, NEAR) and call not in self.max_depths and not self.choices.loops.get(call)
        suits = root.axes == call.axes and call.site.takes(-1, root.target)
        return plain and suits and ("Call", None) in self.ways("Make", at, call)

    def lay_out(self, buffer: Buffer, call: ir.Predefined, number: int) -> None:
        """Fix a buffer's layout for a predefined op. Two ops that disagree on it, or on its type, are a dead end."""
        last = call.site.order(number, buffer)[-1:]
        if buffer.stored is not call.site.op.tensors[number][1] or self.contiguous.setdefault(buffer, last) != last:
            raise DeadEndError

    def fits(self, at: _At, value: Value, registers: _Registers) -> bool:
        """Whether a value can stay in registers. A fold can if it has the axes of the block's result."""
        if isinstance(value, ir.Reduction | ir.Prefix):
            plain = registers.folds and value not in self.max_depths and not self.choices.loops.get(value)
            if isinstance(value, ir.Prefix) and (registers.has_fold or value.fn in ORDERINGS):
                return False
            return plain and value.axes == registers.owner.axes and self.can_compute(at, value)
        return not isinstance(value, ir.Running | ir.Rebased | ir.Final | ir.Predefined)

    def can_compute(self, at: _At, value: Value) -> bool:
        return any(band is None for _, band in self.ways("Make", at, value))

    def hold(self, at: _At, value: Value, place: int) -> Buffer:
        """A buffer for `(Held nest value)`. It moves out loop by loop, to `place` or until it can be computed."""
        depth = min(place, self.max_depths.get(value, NEAR))
        depth = 0 if isinstance(value, ir.Rebased | ir.Final) and self.split_of(value) else depth
        while ("Slice", None) in (ways := self.ways("Held", at, value)):
            idle = place == NEAR and len(at.nest) > at.grid and leaders(value.axes).isdisjoint(at.nest[-1].band)
            if not idle and len(at.nest) <= depth and self.can_make(at, value):
                break
            at = _At(at.id if at.nest[-1].rolling else self.take(ways, "Slice"), at.nest[:-1], at.grid)
        self.take(ways, "Store")
        if len(rolled_axes(at.nest, value.axes)) > 1:  # What is new in such a tile is no box.
            raise DeadEndError
        buffer = Buffer(at.nest, value, "")
        if buffer not in self.stores:
            self.claim(value, at.nest, value)
            if isinstance(value, ir.Predefined):
                self.lay_out(buffer, value, -1)
            own = () if isinstance(value, ir.Running) else self.choices.loops.get(value, ())
            self.stores[buffer] = self.make(at, value, own)
        return buffer

    def can_make(self, at: _At, value: Value) -> bool:
        return any(kind != "Loop" for kind, _ in self.ways("Make", at, value))

    def claim(self, value: Value, nest: Nest, owner: Value) -> None:
        """Record where a sum is computed, and raise if that is a second place."""
        if isinstance(value, ir.Reduction | ir.Prefix | ir.Rebased | ir.Predefined):
            first = self.sites.setdefault(value, (nest, owner))
            if first != (nest, owner):
                raise _SecondSiteError(value, shared_depth(first[0], nest))


def _filling(root: ir.Fill) -> Tile:
    band = tuple(sorted(root.axes, key=lambda axis: axis.name))
    if at_most(prod(axis.length for axis in band), _FILL_TILE):
        return Compute(root)
    return Loop(Level(*tile(band, _FILL_TILE), False, False), Compute(root))


def _turns(lengths: list[int], tiles: list[int]) -> int:
    return prod(-(-length // size) for length, size in zip(lengths, tiles, strict=True))
