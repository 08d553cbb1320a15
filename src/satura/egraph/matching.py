"""Matches predefined ops. An op's meaning becomes a `Pattern`, and a region's roots give the calls that fit it, up
to a renaming of axes. `compiler.predefined` calls it, and the calls go into the e-graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, product

from satura.errors import OpError
from satura.ir.functions import FOLDS
from satura.ir.graph.nodes import Graph
from satura.ir.index import Index, Var, flatten
from satura.ir.sizes import at_most, hint
from satura.ir.values import nodes as ir
from satura.ir.values.nodes import Load, Predefined, Value, volume, walk
from satura.ir.values.predefined import OpSpec
from satura.partition.naming import RepeatedWorkError, name_axes

_COMMUTATIVE = frozenset([*FOLDS, "eq", "ne", "xor"])
_MOST_ORDERS = 32  # How many orders of commuting operands are tried for one value.
_ONLY = "a meaning is made of pointwise functions and of reductions along one axis each"

Match = dict[Value, Value]  # from each value of a pattern to the region's


@dataclass(frozen=True)
class Pattern:
    """An op's meaning as values, for one choice of axis lengths. Its loads are holes, which match any value."""

    root: Value
    holes: tuple[Load, ...]
    axes: Mapping[str, Var]


def pattern_of(meaning: Graph, letters: Sequence[str]) -> Pattern:
    """The pattern of a meaning. `letters` name the axes of its inputs and output; OpError says if they do not fit."""
    try:
        root, *updates = name_axes(meaning)
    except RepeatedWorkError:
        raise OpError("its meaning reads one reduction at several positions") from None
    values = walk([root])
    if updates or not isinstance(root, ir.Write) or not all(map(_can_match, values[:-1])):
        raise OpError(f"{_ONLY}; give it masks, positions, integer quotients and gathered values as operands")
    if not isinstance(root.x, ir.Apply | ir.Reduction) or root.x.axes != root.axes:
        raise OpError("its meaning has to compute something, which varies along each axis of the result")
    holes = sorted((x for x in values if isinstance(x, Load)), key=lambda load: load.slot)
    if [x.slot for x in holes] != list(range(len(meaning.inputs))):
        raise OpError("its meaning has to read each operand, and in one way only: pass it twice to read it in two")
    axes: dict[str, Var] = {}
    for load, own, tensor in zip((*holes, root.target), letters, (*meaning.inputs, *meaning.outputs), strict=True):
        order = sorted(load.axes, key=lambda axis: -hint(load.address.stride(axis) or 0))
        dense = tuple(axis.length for axis in order) == tensor.shape
        dense = dense and load.address is flatten([axis.index for axis in order], tensor.shape)
        if not dense or any(axes.setdefault(x, axis) is not axis for x, axis in zip(own, order, strict=True)):
            raise OpError(
                f"its meaning does not walk {own!r} as those axes: it slices, reshapes or pairs them otherwise, "
                "or it treats two of them alike, which should then be one letter"
            )
    if len(set(axes.values())) < len(axes) or not all(x.axes <= set(axes.values()) for x in values):
        raise OpError("its meaning and its signature have different axes")
    return Pattern(root.x, tuple(holes), axes)


def _can_match(value: Value) -> bool:
    match value:
        case ir.Apply(fn):
            return fn not in ("below", "nonzero")  # These raise, and an op cannot.
        case ir.Reduction(_, band, x):
            return len(band) == 1 and band[0] in x.axes
    return isinstance(value, Load | ir.Literal) or (isinstance(value, ir.Position) and not value.axes)


def reduced_letters(pattern: Pattern) -> str:
    reduced = {x.band[0] for x in walk([pattern.root]) if isinstance(x, ir.Reduction)}
    return "".join(letter for letter, axis in pattern.axes.items() if axis in reduced)


def calls(
    op: OpSpec, patterns: Callable[[tuple[int, ...]], Pattern | None], roots: Sequence[Value]
) -> list[Predefined]:
    """The values of a region that `op` can compute, each as a call of it.

    A meaning may hold the length of an axis that it reduces, as a mean does. So `patterns` gives it for the
    lengths of `op.reduced`, and each way to take those from the region's reductions is tried.
    """
    values = walk(roots)
    lengths = dict.fromkeys(x.band[0].length for x in values if isinstance(x, ir.Reduction) and len(x.band) == 1)
    choices = product(*([n for n in lengths if _is_among(n, op.lengths(letter))] for letter in op.reduced))
    stored = [root.target.address for root in roots if isinstance(root, ir.Write)]
    found: list[Predefined] = []
    for pattern in filter(None, map(patterns, choices)):
        for value in values:
            orders = islice(_matches(pattern.root, value, {}), _MOST_ORDERS)
            if ways := [call for each in orders for call in _axis_assignments(op, pattern, each)]:
                found.append(min(ways, key=lambda call: _overhead(call, stored)))
    # A form calls an op at all of its sites or none. So only the sites that use most of its axes count: otherwise a
    # matmul op would also have to compute a norm's sum of squares.
    absent = min((call.site.dims.count(None) for call in found), default=0)
    return [call for call in found if call.site.dims.count(None) == absent]


def _is_among(length: int, allowed: range | None) -> bool:
    if allowed is None:
        return True
    inside = at_most(allowed[0], length) and at_most(length, allowed[-1])
    return inside and (length - allowed[0]) % allowed.step == 0


def _matches(pattern: Value, value: Value, found: Match) -> Iterator[Match]:
    if pattern in found or pattern.dtype is not value.dtype:
        yield from [found] if found.get(pattern) is value else []
        return
    orders: Sequence[tuple[Value, ...]] = []
    match pattern, value:
        case Load(), _:
            orders = [()]
        case ir.Apply(fn), ir.Apply(other, operands) if fn == other:
            orders = list(dict.fromkeys([operands, operands[::-1]])) if fn in _COMMUTATIVE else [operands]
        case ir.Reduction(fn, (axis,)), ir.Reduction(other, (own,), x) if fn == other and axis.length == own.length:
            orders = [(x,)]
        case _ if pattern is value and not pattern.operands:
            orders = [()]
    for operands in orders:
        for inner in _all_match(pattern.operands, operands, found):
            yield inner | {pattern: value}


def _all_match(patterns: Sequence[Value], values: Sequence[Value], found: Match) -> Iterator[Match]:
    if not patterns:
        yield found
        return
    for first in _matches(patterns[0], values[0], found):
        yield from _all_match(patterns[1:], values[1:], first)


def _axis_assignments(op: OpSpec, pattern: Pattern, found: Match) -> Iterator[Predefined]:
    """Each way to assign axes of the region to the op's letters. The block loops over the remaining axes."""
    result, operands = found[pattern.root], tuple(found[hole] for hole in pattern.holes)
    reduced: dict[Var, set[Var | None]] = {}
    for own, value in found.items():
        if isinstance(own, ir.Reduction) and isinstance(value, ir.Reduction):
            reduced.setdefault(own.band[0], set()).add(value.band[0])
    if any(len(axes) > 1 for axes in reduced.values()):
        return
    free = [*sorted(result.axes.difference(*reduced.values()), key=repr), None]
    tensors = [(letters, x.axes) for (letters, _), x in zip(op.tensors, (*operands, result), strict=True)]

    def suits(letter: str, axis: Var | None) -> bool:
        """No tensor without the letter may vary along the axis. The result must, as must one that ends in it."""
        needed = [axes for letters, axes in tensors if letters.endswith(letter)]
        needed += [result.axes] if letter in tensors[-1][0] else []
        foreign = [axes for letters, axes in tensors if letter not in letters]
        return axis is None or (all(axis in axes for axes in needed) and not any(axis in axes for axes in foreign))

    covered = tuple(found[x] for x in walk([pattern.root]) if not isinstance(x, Load))
    for dims in product(*([a for a in reduced.get(pattern.axes[x], free) if suits(x, a)] for x in op.letters)):
        site, is_apart = ir.CallSite(op, dims, covered), len(set(dims) - {None}) == len(dims) - dims.count(None)
        if is_apart and all(_can_be_passed(site, number, x) for number, x in enumerate(operands)):
            yield Predefined(site, operands)


def _can_be_passed(site: ir.CallSite, number: int, x: Value) -> bool:
    """A buffer holds 16-bit floats only if they are packed weights."""
    stored = site.op.tensors[number][1]
    return stored is x.dtype or (isinstance(x, Load) and x.stored is stored and (x.fixed or site.takes(number, x)))


def _overhead(call: Predefined, stored: Sequence[Index]) -> tuple[int, int, int]:
    """A sort key: the letters without an axis, the elements copied at run time, and the number of calls."""
    site, copied = call.site, 0
    for number, x in enumerate(call.operands):
        if isinstance(x, Load) and not x.frozen and not site.takes(number, x):
            copied += volume(x.axes)
    last = site.contiguous(-1)
    if last and not any(address.stride(last) == 1 for address in stored):
        copied += volume(call.axes)
    return site.dims.count(None), copied, volume(call.axes.difference(site.dims))
