"""Canonical axes: takes a region's roots, merges axes that are contiguous in memory, renames the rest and groups
them in bands. `partition` calls it so that equal regions get equal values, and `egraph` asks for the bands."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import permutations

from satura.ir.dag import rewrite
from satura.ir.index import Index, Var, const
from satura.ir.sizes import hint
from satura.ir.values import nodes
from satura.ir.values.lookups import parallel_axes
from satura.ir.values.nodes import Band, Load, Reduction, Value, walk

_LETTERS = "ijklmnpqrsuvwxyz"


def canonicalise(roots: Sequence[Value], kept: Collection[Var] = (), suffix: str = "") -> tuple[Value, ...]:
    """The same roots with as few axes as possible, and one band to each reduction.

    The axes `kept` stay as they are, and the names of the others end in `suffix`.
    """
    while pair := _mergeable(roots, kept):
        outer, inner = pair
        roots = _rename(roots, {outer: None, inner: Var(inner.name, 0, outer.length * inner.length - 1)})
    axes = [axis for axis in _axes(walk(roots)) if axis not in kept]
    names = (axis_name(n, suffix) for n in range(len(kept), len(kept) + len(axes)))
    roots = _rename(roots, {axis: Var(name, 0, axis.hi) for axis, name in zip(axes, names, strict=True)})
    groups = bands(roots)

    def split_by_band(_: Value, new: Value) -> Value:
        if isinstance(new, Reduction):
            fn, over, new = new.fn, new.band, new.x
            for band in reversed([band for band in groups if band[0] in over]):
                new = Reduction(fn, band, new)
        return new

    return tuple(rewrite(roots, split_by_band))


def axis_name(number: int, suffix: str) -> str:
    return (_LETTERS[number] if number < len(_LETTERS) else f"z{number}z") + suffix


def bands(roots: Sequence[Value]) -> list[Band]:
    """The axes of a region, grouped so that each value has all of a band or none of it."""
    values = walk(roots)
    sets = [index.vars for value in values for index in _indices(value)] + [
        set(_folded_axes(value)) for value in values
    ]
    sets += [value.axes for value in values if isinstance(value, nodes.At)]
    sets += [{axis} for value in values if isinstance(value, nodes.Predefined) for axis in value.site.reduced]
    groups: dict[tuple[bool, ...], list[Var]] = defaultdict(list)
    for axis in _axes(values):
        groups[tuple(axis in axes for axes in sets)].append(axis)
    return [tuple(sorted(group, key=lambda axis: axis.name)) for group in groups.values()]


def _indices(value: Value) -> list[Index]:
    match value:
        case Load(_, index) | nodes.Position(index) | nodes.IndexTest(index):
            return [index]
        case nodes.Lookup(Load() as load) | nodes.Write(Load() as load) | nodes.Update(_, Load() as load):
            return [load.address]
    return []


def _folded_axes(value: Value) -> tuple[Var, ...]:
    match value:
        case Reduction(_, axes) | nodes.Prefix(_, axes) | nodes.Update(_, _, axes):
            return axes
        case nodes.Predefined(site):
            return site.reduced
    return ()


def _axes(values: Sequence[Value]) -> list[Var]:
    """Every axis, from the roots inward and from the largest stride to the smallest."""
    axes: list[Var] = []
    for value in reversed(values):
        if isinstance(value, nodes.Write):
            axes += _by_stride(value.target.address)
        axes += value.over if isinstance(value, nodes.At) else ()
        axes += _in_memory_order(value) if isinstance(value, Reduction) else _folded_axes(value)
    return list(dict.fromkeys(axes))


def _in_memory_order(fold: Reduction) -> Sequence[Var]:
    """A fold's axes by their strides in its one unfrozen operand, if it has one. Frozen ones are packed to suit."""
    loads = [x for x in walk([fold.x]) if isinstance(x, Load) and not x.frozen and x.axes.issuperset(fold.band)]
    if len(loads) != 1:
        return fold.band
    return sorted(fold.band, key=lambda axis: -abs(hint(loads[0].address.stride(axis) or 0)))


def _by_stride(address: Index) -> list[Var]:
    return sorted(address.vars, key=lambda axis: (-hint(address.stride(axis) or 0), axis.name))


def _mergeable(roots: Sequence[Value], kept: Collection[Var]) -> tuple[Var, Var] | None:
    """An outer and an inner axis that are contiguous in every index, so that one axis can replace both."""
    values = walk(roots)
    indices = [index for value in values for index in _indices(value)]
    indices += [index for value in values if isinstance(value, nodes.At) for index in value.index]
    in_turn = (value for value in values if isinstance(value, nodes.Prefix | nodes.Update))
    ordered = {axis for value in in_turn for axis in _folded_axes(value) if axis not in parallel_axes(value)}

    def adjoin(outer: Var, inner: Var) -> bool:
        strides = ((index.stride(outer), index.stride(inner)) for index in indices)
        return all(small is not None and large == small * inner.length for large, small in strides)

    pairs = (pair for band in bands(roots) if ordered.isdisjoint(band) for pair in permutations(band, 2))
    return next((pair for pair in pairs if not any(axis in kept for axis in pair) and adjoin(*pair)), None)


def _rename(roots: Sequence[Value], names: dict[Var, Var | None]) -> list[Value]:
    """Replace axes by others. One that is replaced by None is dropped."""
    change = {old: new.index if new else const(0) for old, new in names.items()}

    def axes(old: Iterable[Var]) -> tuple[Var, ...]:
        return tuple(new for axis in old if (new := names.get(axis, axis)))

    def load(old: Load) -> Load:
        return old.at(old.address.substitute(change))

    def rule(_: Value, new: Value) -> Value:
        match new:
            case Load():
                return load(new)
            case nodes.Position(index, dtype):
                return nodes.Position(index.substitute(change), dtype)
            case nodes.IndexTest(index):
                return nodes.IndexTest(index.substitute(change))
            case nodes.Lookup(place, x) | nodes.Write(place, x):
                return type(new)(load(place), x)
            case nodes.At(over, indices, x):
                return nodes.At(over, tuple(index.substitute(change) for index in indices), x)
            case Reduction(fn, band) | nodes.Prefix(fn, band):
                return type(new)(fn, axes(band), *new.operands)
            case nodes.Update(fn, place, order, offset, x):
                return nodes.Update(fn, load(place), axes(order), offset, x)
        return new

    return rewrite(roots, rule)
