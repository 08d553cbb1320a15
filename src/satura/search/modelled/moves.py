"""Random choices for one form, and random steps from some choices to a neighbour. `ModelledSearch` climbs by these."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random

from satura.egraph.choices import INLINE, NEAR, Choices, Tiles, default_places, from_memory, tile
from satura.egraph.forms import Form
from satura.egraph.saturate import Limits
from satura.ir.dag import postorder
from satura.ir.index import Var
from satura.ir.tiles.gpu.program import GpuProgram
from satura.ir.tiles.program import CpuProgram
from satura.ir.values.bands import bands
from satura.ir.values.halos import rollable
from satura.ir.values.lookups import parallel_axes
from satura.ir.values.nodes import (
    At,
    Band,
    Final,
    Load,
    Prefix,
    Rebased,
    Reduction,
    Running,
    Update,
    Value,
    Write,
    is_contraction,
    volume,
    walk,
)
from satura.schedule.order import pin_key
from satura.targets.device import Device

_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096, 16384, 65536)
_ROLL_STEPS = (1, 1, 2, 3, 4, 6)
_FOLD_SIZES = (64, 128, 256, 384)
_STREAM_SIZES = (256, 1024, 2048, 4096)  # with no product in the loop


def has_few_results(fold: Running | Prefix) -> bool:
    """Whether the cores may lack work unless it is split."""
    return volume(fold.axes.difference(fold.band)) <= Limits.few_results * volume(fold.band)


class Moves:
    """The moves for a CPU. A loop's *owner* is the value that it is opened for, or None for the region's results."""

    sizes: tuple[int, ...] = _SIZES
    folding: tuple[float, ...] = (0, 0, 0.5, 1)  # chances that a seed gives a contraction a loop along its fold

    def __init__(self, form: Form, device: Device, random: Random) -> None:
        self.form, self.device, self.random = form, device, random
        self.values = walk(form.roots)
        self.bands = bands(form.roots)
        self.contractions = [x for x in self.values if isinstance(x, Reduction | Rebased) and is_contraction(x)]
        self.movable = [x for x in from_memory(form) if not isinstance(x, At | Running | Write | Update)]
        self.root_axes = frozenset[Var]().union(*map(parallel_axes, form.roots))
        self.rollable = [] if device.gpu else sorted(rollable(form.roots), key=lambda axis: axis.name)
        self.scanned = {x.band for x in self.values if isinstance(x, Prefix)}

    def plainest(self) -> Choices:
        return Choices(self.form)

    def seed(self) -> Choices:
        """A plausible program: one vector axis wherever it fits, all in one kernel or cut around contractions."""
        random = self.random
        favourite = random.choice([axis for fold in self.contractions for axis in self.lane_axes(fold)] or [None])
        lanes = {}
        for fold in self.contractions:
            axes = self.lane_axes(fold)
            lanes[fold.band] = favourite if favourite and favourite in axes else random.choice(axes)
        defaults = default_places(self.form, frozenset(lanes.items()), self.device.gpu is not None)
        cut_chance = random.choice((0, 0, 0.5, 1))
        places = {x: 0 for x in self.kernel_boundaries(defaults) if random.random() < cut_chance}
        loops: dict[Value | None, tuple[Tiles, ...]] = {None: self._root_loops()}
        folding = random.choice(self.folding)
        for value in self.values:
            if isinstance(value, Running):
                splits = has_few_results(value) and random.random() < 0.6
                around = self.around_shares(value, self._size(volume(value.band))) if splits else ()
                loops[value] = (*around, self._stream_loop(value.band))
            elif not value.fixed:
                loops[value] = self._outer_loops(value) if value in places else ()
                if isinstance(value, Reduction) and value in self.contractions and random.random() < folding:
                    loops[value] += (self._fold_loop(value.band),)
            if isinstance(value, Reduction) and volume(value.band) > volume(value.axes) and random.random() < 0.15:
                places[value], loops[value] = 0, (tile(value.band, self._size(volume(value.band))),)
        choices = Choices(self.form, loops, places, lanes)
        return self._change_roll(choices) if self.rollable else choices

    def neighbour(self, choices: Choices, program: CpuProgram | GpuProgram, pins: bool = False) -> Choices:
        """One or more random moves. With `pins`, more of them override the cost model's choice of register tile."""
        moves: list[Callable[[Choices], Choices]] = [self._remove_loop, self._reorder_loops, self._redraw_outer_loops]
        moves += [self._resize_tile] * 4 + [self._add_loop, self._move_value] * 2
        moves += [self._change_lanes] * bool(self.contractions) + [self._change_roll] * bool(self.rollable)
        moves += [lambda choices: self._pin(choices, program)] * (4 if pins else 1)
        choices = self.random.choice(moves)(choices)
        return self.neighbour(choices, program, pins) if self.random.random() < 0.3 else choices

    def kernel_boundaries(self, defaults: dict[Value, int], among: Sequence[Value] | None = None) -> list[Value]:
        """The stored values on either side of a contraction, where one kernel could end and the next begin."""

        def sources(value: Value) -> list[Value]:
            inlined = postorder([value], lambda x: x.operands if x is value or defaults[x] == INLINE else ())
            return inlined[:-1]

        stored = [x for x in self.movable if defaults[x] == NEAR and not isinstance(x, Rebased | Final)]
        folds = self.contractions if among is None else among
        before = {x for fold in folds for x in sources(fold)}
        after = {x for x in stored if any(y in folds and defaults[y] == INLINE for y in sources(x))}
        return [x for x in stored if x in before or x in after or x in folds]

    def lane_axes(self, fold: Reduction | Rebased) -> list[Var]:
        """The axes that a contraction could be vectorised along. Those of its results are listed twice, as likelier."""
        own = [band for band in self.bands if band[0] in fold.axes]
        axes = [axis for band in own for axis in {band[-1], max(band, key=lambda axis: axis.size)}]
        wide = [axis for axis in axes if 2 * axis.size > self.device.lanes]
        return [*sorted(wide, key=repr) * 2, fold.band[-1]]

    def around_shares(self, running: Running, positions: int) -> tuple[Tiles, ...]:
        """The loops of a split state: over shares of these positions, and then over what shares no factor."""
        factors = [x for fold in self.contractions for x in fold.x.operands]
        batch = [band for band in self.bands if all(band[0] in x.axes for x in (running, *factors))]
        return tile(running.band, positions), *(tile(band, 1) for band in batch)

    def _root_loops(self) -> tuple[Tiles, ...]:
        """A loop along a scan is of use only as the outermost, where it splits the scan."""
        loops = tuple(loop for loop in self._outer_loops(None) if loop[0] not in self.scanned)
        if len(self.scanned) == 1 and self.random.random() < 0.4:
            return *(tile(band, self._size(volume(band))) for band in self.scanned), *loops
        return loops

    def _stream_loop(self, band: Band) -> Tiles:
        return self._fold_loop(band) if self.contractions else tile(band, self.random.choice(_STREAM_SIZES))

    def _fold_loop(self, band: Band) -> Tiles:
        return tile(band, self.random.choice(_FOLD_SIZES))

    def _size(self, length: int) -> int:
        """A tile size: a round number, or what gives each core the same number of tiles."""
        if self.random.random() < 0.6:
            return self.random.choice([size for size in _SIZES if size < length] or [1])
        unit = self.random.choice((1, 6, self.device.lanes, 2 * self.device.lanes, 6 * self.device.lanes))
        tiles = self.device.cores * self.random.choice((1, 1, 2, 4, 8))
        return -(-length // (tiles * unit)) * unit

    def _outer_loops(self, owner: Value | None) -> tuple[Tiles, ...]:
        """Batch axes one position at a time, and then tiles of one or two of the others."""
        random = self.random
        own = [band for band in self.bands if band[0] in (owner.axes if owner else self.root_axes)]
        folds = [x for x in (walk([owner]) if owner else self.values) if isinstance(x, Reduction | Rebased)]
        factors = [x for fold in folds if fold in self.contractions for x in fold.x.operands]
        batch = [band for band in own if factors and all(band[0] in x.axes for x in factors)]
        others = [band for band in own if band not in batch]
        # Where a fold is shared along a band, opening that band first would repeat the fold.
        others.sort(key=lambda band: random.random() - 0.5 * all(band[0] in x.axes for x in folds))
        chosen = others[: random.choice((0, 1, 1, 1, 1, 2, 2) if batch else (1, 1, 2))]
        return (*(tile(band, 1) for band in batch), *(tile(band, self._size(volume(band))) for band in chosen))

    def _with_loops(self, choices: Choices, owner: Value | None, loops: Sequence[Tiles]) -> Choices:
        return replace(choices, loops={**choices.loops, owner: tuple(loops)})

    def _pick_loops(self, choices: Choices) -> tuple[Value | None, list[Tiles]]:
        owners = [owner for owner, loops in choices.loops.items() if loops]
        owner = self.random.choice([*owners, None])
        return owner, list(choices.loops.get(owner, ()))

    def _resize_tile(self, choices: Choices) -> Choices:
        owner, loops = self._pick_loops(choices)
        if not loops:
            return choices
        at = self.random.randrange(len(loops))
        band, sizes = loops[at]
        if len(band) > 1 and self.random.random() < 0.4:
            loops[at] = tile(band, self._size(volume(band)))
        else:
            axis = self.random.randrange(len(band))
            near = sorted(self.sizes, key=lambda size: max(size / sizes[axis], sizes[axis] / size))[1:5]
            size = self.random.choice(near) if self.random.random() < 0.6 else self._size(band[axis].size)
            loops[at] = (band, (*sizes[:axis], size, *sizes[axis + 1 :]))
        return self._with_loops(choices, owner, loops)

    def _bands_of(self, owner: Value | None) -> list[Band]:
        axes = self.root_axes if owner is None else owner.axes.union(owner.band if isinstance(owner, Reduction) else ())
        return [band for band in self.bands if band[0] in axes]

    def _add_loop(self, choices: Choices) -> Choices:
        folds = [x for x in self.values if isinstance(x, Reduction)]
        kernels = [x for x, place in choices.places.items() if place == 0 and not x.fixed]
        owner = self.random.choice([None, *folds, *kernels])
        if not (own := self._bands_of(owner)):
            return choices
        band, loops = self.random.choice(own), list(choices.loops.get(owner, ()))
        loops.insert(self.random.randint(0, len(loops)), tile(band, self._size(volume(band))))
        return self._with_loops(choices, owner, loops)

    def _remove_loop(self, choices: Choices) -> Choices:
        owner, loops = self._pick_loops(choices)
        if loops:
            del loops[self.random.randrange(len(loops))]
        return self._with_loops(choices, owner, loops)

    def _reorder_loops(self, choices: Choices) -> Choices:
        owner, loops = self._pick_loops(choices)
        self.random.shuffle(loops)
        return self._with_loops(choices, owner, loops)

    def _redraw_outer_loops(self, choices: Choices) -> Choices:
        return self._with_loops(choices, None, self._root_loops())

    def _move_value(self, choices: Choices) -> Choices:
        if not self.movable:
            return choices
        value = self.random.choice(self.movable)
        place = self.random.choice((INLINE, INLINE, NEAR, NEAR, 0, 0, 1, 2, 3))
        moved = replace(choices, places={**choices.places, value: place})
        # A kernel of its own needs loops of its own to share among the cores.
        return self._with_loops(moved, value, self._outer_loops(value) if place == 0 and not value.fixed else ())

    def _change_lanes(self, choices: Choices) -> Choices:
        """Another vector axis for a contraction. Loads go back to their default places, to be packed to suit it."""
        fold = self.random.choice(self.contractions)
        lanes = {**choices.lanes, fold.band: self.random.choice(self.lane_axes(fold))}
        places = {x: at for x, at in choices.places.items() if not isinstance(x, Load)}
        return replace(choices, lanes=lanes, places=places)

    def _change_roll(self, choices: Choices) -> Choices:
        axis = choices.roll[0] if choices.roll and self.random.random() < 0.7 else self.random.choice(self.rollable)
        step = self.random.choice((0, *_ROLL_STEPS))
        return replace(choices, roll=(axis, step) if step else None)

    def _pin(self, choices: Choices, program: CpuProgram | GpuProgram) -> Choices:
        """Another register tile for a block, most often for one that folds."""
        every = list(program.tilings)
        block = self.random.choices(every, [10 if block.folds else 1 for block in every])[0]
        axis = self.random.choice([None, None, *block.axes, *block.fold_axes])
        return replace(choices, pins={**choices.pins, pin_key(block): (axis, self.random.choice((0, 1, 1, 2, 3)))})
