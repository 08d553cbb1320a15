"""Choices as plain data for the memo, so that a search can be resumed. Values are numbered, and axes named."""

from collections.abc import Iterable, Mapping
from math import gcd

from msgspec import Struct, structs

from satura.egraph.choices import Choices
from satura.egraph.forms import Form
from satura.ir.tiles.gpu.program import LaunchConfig
from satura.ir.values.bands import bands
from satura.ir.values.nodes import Value, Write, band_name, walk

_ROUND = 48  # A tile that is scaled stays a multiple of those factors of this that it had.
_ROOTS = -1  # the owner of the loops around a region's results


class SavedChoices(Struct, frozen=True, rename={"config": "crew"}):
    rules: tuple[str, ...]
    size: int  # values in the form
    loops: dict[int, tuple[tuple[str, tuple[int, ...]], ...]]
    places: dict[int, int]
    lanes: dict[str, str]
    pins: dict[int, tuple[str | None, int]]
    config: LaunchConfig | None
    streams: bool = False
    roll: tuple[str, int] | None = None


def _values(form: Form) -> list[Value]:
    return [*walk(form.roots), *(root.target for root in form.roots if isinstance(root, Write))]


def save_choices(choices: Choices) -> SavedChoices:
    values = _values(choices.form)
    number: dict[Value | None, int] = {None: _ROOTS} | {value: at for at, value in enumerate(values)}
    return SavedChoices(
        choices.form.rules,
        len(values),
        {number[x]: tuple((band_name(band), sizes) for band, sizes in loops) for x, loops in choices.loops.items()},
        {number[x]: place for x, place in choices.places.items()},
        {band_name(band): axis.name for band, axis in choices.lanes.items()},
        {number[x]: (axis.name if axis else None, skip) for x, (axis, skip) in choices.pins.items() if x in number},
        choices.config,
        choices.streams,
        choices.roll and (choices.roll[0].name, choices.roll[1]),
    )


def restore_choices(saved: SavedChoices, forms: Iterable[Form], roots: tuple[Value, ...]) -> Choices | None:
    """None if the saved form is not among `forms`. `roots` is the region as written."""
    form = next((x for x in forms if x.rules == saved.rules and len(_values(x)) == saved.size), None)
    if form is None:
        return None
    values, groups = _values(form), {band_name(band): band for band in bands(roots)}
    axes = {axis.name: axis for band in groups.values() for axis in band}
    owners = {_ROOTS: None} | dict(enumerate(values))
    try:
        return Choices(
            form,
            {owners[at]: tuple((groups[band], sizes) for band, sizes in loops) for at, loops in saved.loops.items()},
            {values[at]: place for at, place in saved.places.items()},
            {groups[band]: axes[axis] for band, axis in saved.lanes.items()},
            {values[at]: (axes[axis] if axis else None, skip) for at, (axis, skip) in saved.pins.items()},
            saved.config,
            saved.streams,
            saved.roll and (axes[saved.roll[0]], saved.roll[1]),
        )
    except LookupError:  # The version that saved them named the axes differently.
        return None


def resized(saved: SavedChoices, old: Mapping[str, int], new: Mapping[str, int]) -> list[SavedChoices]:
    """Choices for axes of the sizes `old`, carried to the sizes `new`: with the same tiles, and with as many tiles."""

    def same_size(size: int, axis: str) -> int:
        return new[axis] if size >= old[axis] else min(size, new[axis])

    def same_count(size: int, axis: str) -> int:
        if not 1 < size < old[axis]:
            return same_size(size, axis)
        unit = gcd(size, _ROUND)
        return min(-(-size * new[axis] // (old[axis] * unit)) * unit, new[axis])

    found = []
    for change in (same_size, same_count):
        loops = {
            owner: tuple((band, tuple(map(change, sizes, band.split(",")))) for band, sizes in own)
            for owner, own in saved.loops.items()
        }
        found.append(structs.replace(saved, loops=loops))
    return found[:1] if found[0] == found[1] else found
