"""Choices as plain data. Values go by their place in their form, and axes by name."""

from collections.abc import Iterable
from dataclasses import dataclass

from satura.egraph.choices import Choices
from satura.egraph.forms import Form
from satura.ir.tiles.gpu.program import LaunchConfig
from satura.ir.values.bands import bands
from satura.ir.values.nodes import Value, Write, band_name, walk

_ROOTS = -1


@dataclass(frozen=True)
class SavedChoices:
    rules: tuple[str, ...]
    size: int  # values in the form
    loops: dict[int, tuple[tuple[str, tuple[int, ...]], ...]]
    places: dict[int, int]
    lanes: dict[str, str]
    pins: dict[int, tuple[str | None, int]]
    config: LaunchConfig | None


def _keys(form: Form) -> list[Value]:
    return [*walk(form.roots), *(root.target for root in form.roots if isinstance(root, Write))]


def save_choices(choices: Choices) -> SavedChoices:
    keys = _keys(choices.form)
    number: dict[Value | None, int] = {None: _ROOTS} | {value: at for at, value in enumerate(keys)}
    return SavedChoices(
        choices.form.rules,
        len(keys),
        {number[x]: tuple((band_name(band), sizes) for band, sizes in loops) for x, loops in choices.loops.items()},
        {number[x]: place for x, place in choices.places.items()},
        {band_name(band): axis.name for band, axis in choices.lanes.items()},
        {number[x]: (axis.name if axis else None, skip) for x, (axis, skip) in choices.pins.items() if x in number},
        choices.config,
    )


def restore_choices(saved_choices: SavedChoices, forms: Iterable[Form], roots: tuple[Value, ...]) -> Choices | None:
    """The choices behind a recipe, if its form is among `forms`. `roots` is the region as written."""
    form = next((x for x in forms if x.rules == saved_choices.rules and len(_keys(x)) == saved_choices.size), None)
    if form is None:
        return None
    keys, groups = _keys(form), {band_name(band): band for band in bands(roots)}
    axes = {axis.name: axis for band in groups.values() for axis in band}
    return Choices(
        form,
        {
            None if at == _ROOTS else keys[at]: tuple((groups[band], sizes) for band, sizes in loops)
            for at, loops in saved_choices.loops.items()
        },
        {keys[at]: place for at, place in saved_choices.places.items()},
        {groups[band]: axes[axis] for band, axis in saved_choices.lanes.items()},
        {keys[at]: (axes[axis] if axis else None, skip) for at, (axis, skip) in saved_choices.pins.items()},
        saved_choices.config,
    )
