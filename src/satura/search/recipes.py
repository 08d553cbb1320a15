"""Choices as plain data. Values go by their place in their form, and axes by name."""

from collections.abc import Iterable
from dataclasses import dataclass

from satura.rewrite.bands import bands
from satura.rewrite.forms import Form
from satura.rewrite.values import Value, Write, band_name, walk
from satura.schedule.gpu.program import Crew
from satura.search.choices import Choices

_ROOTS = -1


@dataclass(frozen=True)
class Recipe:
    rules: tuple[str, ...]
    size: int  # values in the form
    loops: dict[int, tuple[tuple[str, tuple[int, ...]], ...]]
    places: dict[int, int]
    lanes: dict[str, str]
    pins: dict[int, tuple[str | None, int]]
    crew: Crew | None


def _keys(form: Form) -> list[Value]:
    return [*walk(form.roots), *(root.target for root in form.roots if isinstance(root, Write))]


def recipe_of(choices: Choices) -> Recipe:
    keys = _keys(choices.form)
    number: dict[Value | None, int] = {None: _ROOTS} | {value: at for at, value in enumerate(keys)}
    return Recipe(
        choices.form.rules,
        len(keys),
        {number[x]: tuple((band_name(band), sizes) for band, sizes in loops) for x, loops in choices.loops.items()},
        {number[x]: place for x, place in choices.places.items()},
        {band_name(band): axis.name for band, axis in choices.lanes.items()},
        {number[x]: (axis.name if axis else None, skip) for x, (axis, skip) in choices.pins.items() if x in number},
        choices.crew,
    )


def choices_of(recipe: Recipe, forms: Iterable[Form], roots: tuple[Value, ...]) -> Choices | None:
    """The choices behind a recipe, if its form is among `forms`. `roots` is the region as written."""
    form = next((x for x in forms if x.rules == recipe.rules and len(_keys(x)) == recipe.size), None)
    if form is None:
        return None
    keys, groups = _keys(form), {band_name(band): band for band in bands(roots)}
    axes = {axis.name: axis for band in groups.values() for axis in band}
    return Choices(
        form,
        {
            None if at == _ROOTS else keys[at]: tuple((groups[band], sizes) for band, sizes in loops)
            for at, loops in recipe.loops.items()
        },
        {keys[at]: place for at, place in recipe.places.items()},
        {groups[band]: axes[axis] for band, axis in recipe.lanes.items()},
        {keys[at]: (axes[axis] if axis else None, skip) for at, (axis, skip) in recipe.pins.items()},
        recipe.crew,
    )
