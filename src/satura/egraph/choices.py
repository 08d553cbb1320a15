"""What a search varies: the preferences by which a term is extracted, and the parameters outside the e-graph."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from satura.egraph.forms import Form
from satura.ir.index import Var
from satura.ir.tiles.gpu.program import LEAST_REUSE, LaunchConfig
from satura.ir.tiles.nests import tile_sizes
from satura.ir.tiles.terms import Pins
from satura.ir.values.nodes import (
    Apply,
    Band,
    Load,
    Lookup,
    Reduction,
    Update,
    Value,
    Write,
    expands_weights,
    is_contraction,
    volume,
    walk,
)

Tiles = tuple[Band, tuple[int, ...]]  # a loop to open, with a tile size for each axis of its band
INLINE = -1  # A place: in the registers of each user. The others are depths, and 0 is the top.
NEAR = 99  # A place: in a buffer, just outside the innermost loops that the value does not depend on.
_FEW_USES = 4


@dataclass(frozen=True, eq=False)
class Choices:
    """Anything left out gets a default. A preference for a node that the e-graph lacks is passed over."""

    form: Form
    # The loops that make a value, outermost first. The roots share those under None, so that theirs merge.
    loops: Mapping[Value | None, tuple[Tiles, ...]] = field(default_factory=dict)
    places: Mapping[Value, int] = field(default_factory=dict)
    lanes: Mapping[Band, Var] = field(default_factory=dict)  # the vector axis of contractions over a band
    pins: Pins = field(default_factory=dict)
    config: LaunchConfig | None = None  # on a GPU


def tile(band: Band, positions: int) -> Tiles:
    return band, tile_sizes(band, positions)


def from_memory(form: Form) -> list[Value]:
    """The values that cost more to make again than to keep: those that are not of positions and numbers alone."""
    found: dict[Value, None] = {}
    for value in walk(form.roots):
        if isinstance(value, Load | Lookup | Reduction) or any(x in found for x in value.operands):
            found[value] = None
    return list(found)


@lru_cache(maxsize=256)
def default_places(form: Form, lanes: frozenset[tuple[Band, Var]], on_gpu: bool) -> dict[Value, int]:
    """Inline a value unless that repeats work. Pack or stage what a contraction reads many times."""
    values, computed = walk(form.roots), set(from_memory(form))
    places: dict[Value, int] = {}
    # For each value, the stored values and folds whose loops it would be inlined in.
    homes: dict[Value, set[Value]] = {value: set() for value in values}
    for value in reversed(values):
        near = 0 if value.fixed and not expands_weights(value) else NEAR
        if isinstance(value, Write | Update):
            own: set[Value] = {value}
        elif isinstance(value, Load) and on_gpu:
            places[value] = NEAR if any(_is_staged(value, home) for home in homes[value]) else INLINE
            continue
        elif isinstance(value, Load):
            places[value] = near if any(_is_packed(value, home, dict(lanes)) for home in homes[value]) else INLINE
            continue
        elif isinstance(value, Apply | Lookup) or not value.operands:
            shared = len(homes[value]) > 1 or any(_span(home) != value.axes for home in homes[value])
            if value.fixed and expands_weights(
                value
            ):  # Unpacked weights are far larger than what a few rows can share.
                shared = sum(volume(_span(home) - value.axes) for home in homes[value]) > _FEW_USES
            places[value] = near if shared and value in computed else INLINE
            own = homes[value] if places[value] == INLINE else {value}
        else:
            places[value] = INLINE if isinstance(value, Reduction) and len(homes[value]) == 1 else near
            own = {value}
        for x in value.operands:
            homes[x] |= own
    return places


def _span(home: Value) -> frozenset[Var]:
    return home.axes.union(getattr(home, "band", ()))


def _is_staged(load: Load, home: Value) -> bool:
    stepped = not load.axes.isdisjoint(getattr(home, "band", ()))
    return is_contraction(home) and stepped and volume(_span(home) - load.axes) >= LEAST_REUSE


def _is_packed(load: Load, home: Value, lanes: dict[Band, Var]) -> bool:
    if load.frozen and not is_contraction(home) and len(load.axes) > 1 and load.axes == _span(home):
        # It meets a contraction's results, as the scales of grouped weights do, and should lie as they do.
        return any(axis in load.axes and load.address.stride(axis) != 1 for axis in lanes.values())
    axis = lanes.get(getattr(home, "band", ()))
    if axis is None or not is_contraction(home) or axis not in load.axes:
        return False
    reuse = volume(_span(home) - load.axes)
    if load.address.stride(axis) != 1:
        return load.frozen or reuse > 1
    return axis in home.axes and (load.frozen or reuse >= 32)


def all_places(choices: Choices) -> dict[Value, int]:
    usual = default_places(choices.form, frozenset(choices.lanes.items()), choices.config is not None)
    return usual | dict(choices.places)


def simplifications(choices: Choices) -> list[Callable[[Choices], Choices]]:
    """Edits that each take back one preference."""

    def without(field: str, key: Value | None) -> Callable[[Choices], Choices]:
        def edit(old: Choices) -> Choices:
            changes: Any = {field: {other: x for other, x in getattr(old, field).items() if other is not key}}
            return replace(old, **changes)

        return edit

    def fewer_loops(owner: Value | None, dropped: Tiles) -> Callable[[Choices], Choices]:
        return lambda old: replace(old, loops={**old.loops, owner: tuple(x for x in old.loops[owner] if x != dropped)})

    edits = [without(field, key) for field in ("pins", "places") for key in getattr(choices, field)]
    return edits + [fewer_loops(owner, loop) for owner, loops in choices.loops.items() for loop in loops]
