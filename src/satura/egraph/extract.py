"""Extraction: a walk down the tile classes that takes, at each, the node which the choices prefer."""

from dataclasses import dataclass, field, replace
from math import prod

from satura.egraph.choices import INLINE, NEAR, Choices, Tiles, all_places, tile
from satura.egraph.forms import partial_fold
from satura.egraph.saturate import ClassId
from satura.egraph.space import RULES, Alternatives, SearchSpace
from satura.ir.index import Var
from satura.ir.tiles.nests import Buffer, Level, Nest, extent, shared_depth
from satura.ir.tiles.terms import Compute, FinalMaxLoop, FoldLoop, HornerLoop, Loop, Term, Tile
from satura.ir.values.nodes import (
    Band,
    FinalMax,
    Horner,
    Load,
    PartialFold,
    Predefined,
    Prefix,
    Reduction,
    RunningMax,
    Update,
    Value,
    Write,
    expands_weights,
    with_known_range,
)

_MAX_FOLD_TURNS = 4096  # A longer chain of partial sums would lose accuracy.
_STREAM_TILE = 64


class DeadEndError(Exception):
    """The choices lead to a class with no node to go on by."""


class _SecondSiteError(Exception):
    """A sum would be computed in two places. The two might round differently, and a maximum of one is not safe to
    subtract from the other."""

    def __init__(self, value: Value, depth: int) -> None:
        self.value, self.depth = value, depth


@dataclass(frozen=True)
class _At:
    """A nest, in the e-graph and with its sizes."""

    id: ClassId
    nest: Nest
    grid: int = 0  # How many of its outer loops a GPU's groups share. A buffer between them would keep them from it.


@dataclass
class _Registers:
    """The expression of one block, as it is put together."""

    owner: Value
    folds: bool  # whether a fold may still be inlined
    made: dict[Value, Value] = field(default_factory=dict)


def extract(space: SearchSpace, choices: Choices) -> Term:
    limits: dict[Value, int] = {}
    while True:
        try:
            return _Extraction(space, choices, limits).term()
        except _SecondSiteError as error:
            if limits.get(error.value, NEAR) <= error.depth:
                raise DeadEndError from None
            limits[error.value] = error.depth


class _Extraction:
    def __init__(self, space: SearchSpace, choices: Choices, limits: dict[Value, int]) -> None:
        self.space, self.choices, self.limits = space, choices, limits
        self.places = all_places(choices)
        self.stores: dict[Buffer, Tile] = {}
        self.sites: dict[Value, tuple[Nest, Value]] = {}
        self.contiguous: dict[Buffer, tuple[Var, ...]] = {}  # the innermost axis that a predefined op needs
        self.kinds: dict[str, None] = {}

    def term(self) -> Term:
        top, loops = _At(self.space.top, ()), self.choices.loops.get(None, ())
        roots = tuple((root, self.make(top, root, loops)) for root in self.choices.form.roots)
        return Term(roots, self.stores, tuple(rule for kind, rule in RULES.items() if kind in self.kinds))

    def ways(self, name: str, at: _At, value: Value) -> Alternatives:
        return self.space.ways(name, at.id, value, self.choices.form)

    def take(self, ways: Alternatives, kind: str, band: Band | None = None) -> ClassId:
        if (kind, band) not in ways:
            raise DeadEndError
        self.kinds[kind] = None
        return ways[kind, band]

    def make(self, at: _At, value: Value, loops: tuple[Tiles, ...], outermost: bool = False) -> Tile:
        """A node of `(Make nest value)`: the next of `loops` that the class offers, or else the computation."""
        outermost |= not at.nest and self.choices.config is not None
        at = replace(at, grid=len(at.nest)) if outermost else at
        ways = self.ways("Make", at, value)
        for number, (band, sizes) in enumerate(loops):
            rest = loops[number + 1 :]
            if all(size >= extent(at.nest, axis) for axis, size in zip(band, sizes, strict=True)):
                continue
            if ("Loop", band) in ways:
                inner = self.enter(at, ways, "Loop", band, sizes)
                return Loop(inner.nest[-1], self.make(inner, value, rest, outermost))
            if ("FoldLoop", band) in ways and isinstance(value, Reduction | PartialFold):
                inner = self.enter(at, ways, "FoldLoop", band, sizes)
                return FoldLoop(
                    inner.nest[-1], value.fn, self.make(inner, partial_fold(value), rest, outermost and not at.nest)
                )
        if isinstance(value, Horner | FinalMax):
            ((_, sizes),) = self.choices.loops.get(value.running) or (tile(value.band, _STREAM_TILE),)
            inner = self.enter(at, ways, f"{type(value).__name__}Loop", value.band, sizes)
            running = self.hold(inner, value.running, NEAR)
            if isinstance(value, FinalMax):
                return FinalMaxLoop(inner.nest[-1], running)
            part = partial_fold(value)
            return HornerLoop(inner.nest[-1], running, self.make(inner, part, self.choices.loops.get(part, ())))
        return Compute(self.compute(at, value, _Registers(value, not isinstance(value, Update))))

    def enter(self, at: _At, ways: Alternatives, kind: str, band: Band, sizes: tuple[int, ...]) -> _At:
        lengths = [extent(at.nest, axis) for axis in band]
        tiles = [min(size, length) for size, length in zip(sizes, lengths, strict=True)]
        for axis in reversed(range(len(band))) if kind != "Loop" else ():
            while _turns(lengths, tiles) > _MAX_FOLD_TURNS and tiles[axis] < lengths[axis]:
                tiles[axis] = min(2 * tiles[axis], lengths[axis])
        level = Level(band, tuple(tiles), kind in ("HornerLoop", "FinalMaxLoop"))
        return _At(self.take(ways, kind, band), (*at.nest, level), at.grid)

    def compute(self, at: _At, value: Value, registers: _Registers) -> Value:
        """The node of `(Make nest value)` that opens no loop."""
        ways = self.ways("Make", at, value)
        self.take(ways, next((kind for kind, band in ways if band is None), ""))
        if isinstance(value, Predefined):
            return Predefined(value.site, tuple(self.hand(at, value, number) for number in range(len(value.operands))))
        if isinstance(value, Write) and isinstance(value.x, Predefined) and self.writes_through(at, value, value.x):
            self.claim(value.x, at.nest, value)
            return Write(value.target, self.compute(at, value.x, registers))
        if isinstance(value, Reduction | PartialFold | Prefix | RunningMax):
            registers = _Registers(registers.owner, folds=False)
        operands = tuple(self.use(at, x, registers) for x in value.operands)
        return (partial_fold(value) if isinstance(value, Reduction) else with_known_range(value)).with_operands(
            operands
        )

    def use(self, at: _At, value: Value, registers: _Registers) -> Value:
        """A node of `(Use nest value)`."""
        if value not in registers.made:
            ways, place = self.ways("Use", at, value), self.places[value]
            if place == INLINE and ("Inline", None) in ways and self.fits(at, value, registers):
                self.take(ways, "Inline")
                self.claim(value, at.nest, registers.owner)
                registers.made[value] = self.compute(at, value, registers)
            else:
                self.take(ways, "Read")
                registers.made[value] = self.hold(at, value, NEAR if place == INLINE else place)
        return registers.made[value]

    def hand(self, at: _At, call: Predefined, number: int) -> Value:
        """An operand of a predefined op: a tensor where it lies, or else a buffer."""
        value, ways = call.operands[number], self.ways("Use", at, call.operands[number])
        place = self.places[value]
        if place == INLINE and isinstance(value, Load) and call.site.takes(number, value):
            self.take(ways, "Inline")
            return value
        self.take(ways, "Read")
        buffer = self.hold(
            at, value, place if place != INLINE else 0 if value.fixed and not expands_weights(value) else NEAR
        )
        self.lay_out(buffer, call, number)
        return buffer

    def writes_through(self, at: _At, root: Write, call: Predefined) -> bool:
        """Whether a predefined op can put its result straight in an output."""
        plain = self.places[call] in (INLINE, NEAR) and call not in self.limits and not self.choices.loops.get(call)
        suits = root.axes == call.axes and call.site.takes(-1, root.target)
        return plain and suits and ("Call", None) in self.ways("Make", at, call)

    def lay_out(self, buffer: Buffer, call: Predefined, number: int) -> None:
        """A buffer has one type and one layout, which two ops may not agree on."""
        last = call.site.order(number, buffer)[-1:]
        if buffer.stored is not call.site.op.tensors[number][1] or self.contiguous.setdefault(buffer, last) != last:
            raise DeadEndError

    def fits(self, at: _At, value: Value, registers: _Registers) -> bool:
        """Whether a value can stay in registers. A fold can if the block does no more than finish its results."""
        if isinstance(value, Reduction):
            plain = registers.folds and value not in self.limits and not self.choices.loops.get(value)
            return plain and value.axes == registers.owner.axes and ("Fold", None) in self.ways("Make", at, value)
        return not isinstance(value, Prefix | RunningMax | Horner | FinalMax | Predefined)

    def hold(self, at: _At, value: Value, place: int) -> Buffer:
        """The nodes of `(Held nest value)`: slices, as far out as the place asks or the value must go, and a store."""
        depth = min(place, self.limits.get(value, NEAR))
        while ("Slice", None) in (ways := self.ways("Held", at, value)):
            idle = place == NEAR and len(at.nest) > at.grid and value.axes.isdisjoint(at.nest[-1].band)
            if not idle and len(at.nest) <= depth and self.can_make(at, value):
                break
            at = _At(self.take(ways, "Slice"), at.nest[:-1], at.grid)
        self.take(ways, "Store")
        buffer = Buffer(at.nest, value, "")
        if buffer not in self.stores:
            self.claim(value, at.nest, value)
            if isinstance(value, Predefined):
                self.lay_out(buffer, value, -1)
            own = () if isinstance(value, RunningMax) else self.choices.loops.get(value, ())
            self.stores[buffer] = self.make(at, value, own)
        return buffer

    def can_make(self, at: _At, value: Value) -> bool:
        return any(kind != "Loop" for kind, _ in self.ways("Make", at, value))

    def claim(self, value: Value, nest: Nest, owner: Value) -> None:
        if isinstance(value, Reduction | Horner | Predefined):
            first = self.sites.setdefault(value, (nest, owner))
            if first != (nest, owner):
                raise _SecondSiteError(value, shared_depth(first[0], nest))


def _turns(lengths: list[int], tiles: list[int]) -> int:
    return prod(-(-length // size) for length, size in zip(lengths, tiles, strict=True))
