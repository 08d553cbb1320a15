"""`Choices`, which the modelled search varies and `extract` follows, and the defaults for what they leave out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from satura.egraph.forms import Form
from satura.ir.index import Var
from satura.ir.tiles.gpu.program import LEAST_REUSE, LaunchConfig
from satura.ir.tiles.nests import tile_sizes
from satura.ir.tiles.terms import Pins
from satura.ir.values import nodes as ir
from satura.ir.values.halos import Follower, stages_of
from satura.ir.values.lookups import index_arithmetic, inlined_offsets
from satura.ir.values.nodes import Band, Load, Value, expands_weights, is_contraction, volume, walk

Tiles = tuple[Band, tuple[int, ...]]  # a loop to open, with a tile size for each axis of its band
Roll = tuple[Var, int]  # the axis and the step of a rolling loop
# A value's place is the loop depth of its buffer, where 0 is outside all loops, or else one of these two.
INLINE = -1  # It is recomputed in the registers of each user.
NEAR = 99  # Its buffer is just outside the innermost loops that it does not depend on.
_FEW_USES = 4


@dataclass(frozen=True, eq=False)
class Choices:
    """One point of the search. What is left out gets a default, and what the e-graph lacks is ignored."""

    form: Form
    # The loops that make a value, outermost first. All roots use those under None, so that their loops fuse.
    loops: Mapping[Value | None, tuple[Tiles, ...]] = field(default_factory=dict)
    places: Mapping[Value, int] = field(default_factory=dict)
    lanes: Mapping[Band, Var] = field(default_factory=dict)  # the vector axis of contractions over a band
    pins: Pins = field(default_factory=dict)
    config: LaunchConfig | None = None  # on a GPU
    streams: bool = False  # whether a CPU stores large results past its caches
    roll: Roll | None = None  # inside the loops of the roots


def tile(band: Band, positions: int) -> Tiles:
    """A loop over `band` whose tiles hold about `positions` elements."""
    return band, tile_sizes(band, positions)


def from_memory(form: Form) -> list[Value]:
    """The values that depend on a load, a reduction or an offset. The others are cheaper to recompute than store."""
    found: dict[Value, None] = {}
    offsets = index_arithmetic(values := walk(form.roots))
    for value in values:
        is_source = isinstance(value, Load | ir.Lookup | ir.Reduction | ir.Prefix) or value in offsets
        if is_source or any(x in found for x in value.operands):
            found[value] = None
    return list(found)


def buffer_place(value: Value) -> int:
    """The default place of a value's buffer. A constant goes outside all loops, so that it is computed only once."""
    return 0 if value.fixed and not expands_weights(value) else NEAR


@lru_cache(maxsize=256)
def default_places(form: Form, lanes: frozenset[tuple[Band, Var]], on_gpu: bool) -> dict[Value, int]:
    """Inline a value unless that repeats work. Pack or stage what a contraction reads many times."""
    values, computed = walk(form.roots), set(from_memory(form))
    computed -= inlined_offsets(values)
    stages = stages_of(form.roots)
    places: dict[Value, int] = {}
    products: dict[Value, Band] = {}  # the band of the contractions that are inlined in each value
    # For each value, the stored values and folds whose loops it would be inlined in.
    consumers: dict[Value, set[Value]] = {value: set() for value in values}
    for value in reversed(values):
        users, own = consumers[value], {value}
        if value in stages:
            places[value] = buffer_place(value)
        elif isinstance(value, ir.At):
            places[value] = INLINE
        elif isinstance(value, Load) and on_gpu:
            places[value] = NEAR if any(_is_staged(value, user) for user in users) else INLINE
        elif isinstance(value, Load):
            is_packed = any(_is_packed(value, user, dict(lanes)) for user in users)
            places[value] = buffer_place(value) if is_packed else INLINE
        elif isinstance(value, ir.Apply | ir.Lookup) or not value.operands:
            shared = len(users) > 1 or any(_span(user) != value.axes for user in users)
            if isinstance(value, ir.Lookup) and not on_gpu:
                shared &= not all(_is_read_in_place(value, user, dict(lanes)) for user in users)
            if value.fixed and expands_weights(value):  # A buffer of dequantised weights only pays with much reuse.
                shared = sum(volume(_span(user) - value.axes) for user in users) > _FEW_USES
            places[value] = buffer_place(value) if shared and value in computed else INLINE
            own = users if places[value] == INLINE else own
        elif not isinstance(value, ir.Write | ir.Update):
            is_inline = isinstance(value, ir.Reduction | ir.Prefix) and len(users) == 1
            if is_inline and not on_gpu and isinstance(value, ir.Reduction) and is_contraction(value):
                # The sums of one product would sit in registers that the next one needs.
                is_inline = products.setdefault(next(iter(users)), value.band) == value.band
            places[value] = INLINE if is_inline else buffer_place(value)
        for x in value.operands:
            consumers[x] |= own
    return places


def _span(user: Value) -> frozenset[Var]:
    """The axes that its loops run over, which include those that it folds."""
    return user.axes.union(getattr(user, "band", ()))


def _is_staged(load: Load, user: Value) -> bool:
    """Whether a GPU should copy an operand of a contraction to shared memory."""
    stepped = not load.axes.isdisjoint(getattr(user, "band", ()))
    return is_contraction(user) and stepped and volume(_span(user) - load.axes) >= LEAST_REUSE


def _is_packed(load: Load, user: Value, lanes: dict[Band, Var]) -> bool:
    """Whether a CPU should copy a load to a buffer that is contiguous along the vector axis."""
    if load.frozen and not is_contraction(user) and len(load.axes) > 1 and load.axes == _span(user):
        # It multiplies a contraction's results, as the scales of quantised weights do, so it needs their layout.
        return any(axis in load.axes and load.address.stride(axis) != 1 for axis in lanes.values())
    if load.may_stray and is_contraction(user) and any(isinstance(axis, Follower) for axis in load.axes):
        return True  # Its bounds are then checked once for each element.
    axis = lanes.get(getattr(user, "band", ()))
    if axis is None or not is_contraction(user) or axis not in load.axes:
        return False
    reuse = volume(_span(user) - load.axes)
    if load.address.stride(axis) != 1:
        return load.frozen or reuse > 1
    return axis in user.axes and (load.frozen or reuse >= 32)


def _is_read_in_place(lookup: ir.Lookup, user: Value, lanes: dict[Band, Var]) -> bool:
    """Whether a contraction on a CPU finds vectors or scalars at an offset that neither lanes nor steps change."""
    band = getattr(user, "band", ())
    if (axis := lanes.get(band)) is None or not lookup.offset.axes.isdisjoint((axis, *band)):
        return False
    return lookup.base.address.stride(axis) in (0, 1)


def all_places(choices: Choices) -> dict[Value, int]:
    """The place of every value: the chosen one, or else the default."""
    usual = default_places(choices.form, frozenset(choices.lanes.items()), choices.config is not None)
    return usual | dict(choices.places)


def simplifications(choices: Choices) -> list[Callable[[Choices], Choices]]:
    """Edits that each undo one choice, so that the search can drop those that gain nothing."""

    def without(field: str, key: Value | None) -> Callable[[Choices], Choices]:
        def edit(old: Choices) -> Choices:
            changes: Any = {field: {other: x for other, x in getattr(old, field).items() if other is not key}}
            return replace(old, **changes)

        return edit

    def fewer_loops(owner: Value | None, dropped: Tiles) -> Callable[[Choices], Choices]:
        return lambda old: replace(old, loops={**old.loops, owner: tuple(x for x in old.loops[owner] if x != dropped)})

    edits = [without(field, key) for field in ("pins", "places") for key in getattr(choices, field)]
    return edits + [fewer_loops(owner, loop) for owner, loops in choices.loops.items() for loop in loops]
