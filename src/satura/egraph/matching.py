"""Where the meaning of a predefined op stands among the values of a region, up to a renaming of axes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, product

from satura.errors import OpError
from satura.ir.functions import FOLDS
from satura.ir.graph.nodes import Graph
from satura.ir.index import Index, Var, flatten
from satura.ir.sizes import at_most, hint
from satura.ir.values.nodes import (
    Apply,
    CallSite,
    Literal,
    Load,
    Position,
    Predefined,
    Reduction,
    Value,
    Write,
    volume,
    walk,
)
from satura.ir.values.predefined import OpSpec
from satura.partition.naming import RepeatedWorkError, name_axes

_COMMUTATIVE = frozenset([*FOLDS, "eq", "ne", "xor"])
_MOST_ORDERS = 32  # of commuting operands, that are compared for one value
_ONLY = "a meaning is made of pointwise functions and of reductions along one axis each"

Found = dict[Value, Value]  # for each value of a pattern, the region's


@dataclass(frozen=True)
class Pattern:
    """A meaning at certain lengths. Its loads are holes."""

    root: Value
    holes: tuple[Load, ...]
    axes: Mapping[str, Var]


def pattern_of(meaning: Graph, letters: Sequence[str]) -> Pattern:
    """`letters` are those of each input, and then of the output. Raises OpError if the two do not agree."""
    try:
        root, *updates = name_axes(meaning)
    except RepeatedWorkError:
        raise OpError("its meaning reads one reduction at several positions") from None
    values = walk([root])
    if updates or not isinstance(root, Write) or not all(map(_can_match, values[:-1])):
        raise OpError(f"{_ONLY}; give it masks, positions, integer quotients and gathered values as operands")
    if not isinstance(root.x, Apply | Reduction) or root.x.axes != root.axes:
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
        case Apply(fn):
            return fn not in ("below", "nonzero")  # These raise, and an op cannot.
        case Reduction(_, band, x):
            return len(band) == 1 and band[0] in x.axes
    return isinstance(value, Load | Literal) or (isinstance(value, Position) and not value.axes)


def reduced_letters(pattern: Pattern) -> str:
    reduced = {x.band[0] for x in walk([pattern.root]) if isinstance(x, Reduction)}
    return "".join(letter for letter, axis in pattern.axes.items() if axis in reduced)


def calls(
    op: OpSpec, patterns: Callable[[tuple[int, ...]], Pattern | None], roots: Sequence[Value]
) -> list[Predefined]:
    """The values of a region that `op` can compute, each as a call of it.

    A meaning may hold the length of an axis that it reduces, as a mean does. So `patterns` gives it for the
    lengths of `op.whole`, and each way to take those from the region's reductions is tried.
    """
    values = walk(roots)
    lengths = dict.fromkeys(x.band[0].length for x in values if isinstance(x, Reduction) and len(x.band) == 1)
    choices = product(*([n for n in lengths if _is_among(n, op.lengths(letter))] for letter in op.whole))
    stored = [root.target.address for root in roots if isinstance(root, Write)]
    found: list[Predefined] = []
    for pattern in filter(None, map(patterns, choices)):
        for value in values:
            orders = islice(_matches(pattern.root, value, {}), _MOST_ORDERS)
            if ways := [call for each in orders for call in _placings(op, pattern, each)]:
                found.append(min(ways, key=lambda call: _awkwardness(call, stored)))
    # A program calls an op at all of its sites or none, and a matmul should not have to take a norm's sum of squares.
    absent = min((call.site.dims.count(None) for call in found), default=0)
    return [call for call in found if call.site.dims.count(None) == absent]


def _is_among(length: int, allowed: range | None) -> bool:
    if allowed is None:
        return True
    inside = at_most(allowed[0], length) and at_most(length, allowed[-1])
    return inside and (length - allowed[0]) % allowed.step == 0


def _matches(pattern: Value, value: Value, found: Found) -> Iterator[Found]:
    if pattern in found or pattern.dtype is not value.dtype:
        yield from [found] if found.get(pattern) is value else []
        return
    orders: Sequence[tuple[Value, ...]] = []
    match pattern, value:
        case Load(), _:
            orders = [()]
        case Apply(fn), Apply(other, operands) if fn == other:
            orders = list(dict.fromkeys([operands, operands[::-1]])) if fn in _COMMUTATIVE else [operands]
        case Reduction(fn, (axis,)), Reduction(other, (own,), x) if fn == other and axis.length == own.length:
            orders = [(x,)]
        case _ if pattern is value and not pattern.operands:
            orders = [()]
    for operands in orders:
        for inner in _all_match(pattern.operands, operands, found):
            yield inner | {pattern: value}


def _all_match(patterns: Sequence[Value], values: Sequence[Value], found: Found) -> Iterator[Found]:
    if not patterns:
        yield found
        return
    for first in _matches(patterns[0], values[0], found):
        yield from _all_match(patterns[1:], values[1:], first)


def _placings(op: OpSpec, pattern: Pattern, found: Found) -> Iterator[Predefined]:
    """Each way to give the op's letters to axes. The block loops over those that get none."""
    result, operands = found[pattern.root], tuple(found[hole] for hole in pattern.holes)
    reduced: dict[Var, set[Var | None]] = {}
    for own, value in found.items():
        if isinstance(own, Reduction) and isinstance(value, Reduction):
            reduced.setdefault(own.band[0], set()).add(value.band[0])
    if any(len(axes) > 1 for axes in reduced.values()):
        return
    free = [*sorted(result.axes.difference(*reduced.values()), key=repr), None]
    tensors = [(letters, x.axes) for (letters, _), x in zip(op.tensors, (*operands, result), strict=True)]

    def suits(letter: str, axis: Var | None) -> bool:
        """A tensor varies only along its own letters. It need not, but along its last one, or it is the result."""
        needed = [axes for letters, axes in tensors if letters.endswith(letter)]
        needed += [result.axes] if letter in tensors[-1][0] else []
        foreign = [axes for letters, axes in tensors if letter not in letters]
        return axis is None or (all(axis in axes for axes in needed) and not any(axis in axes for axes in foreign))

    covered = tuple(found[x] for x in walk([pattern.root]) if not isinstance(x, Load))
    for dims in product(*([a for a in reduced.get(pattern.axes[x], free) if suits(x, a)] for x in op.letters)):
        site, is_apart = CallSite(op, dims, covered), len(set(dims) - {None}) == len(dims) - dims.count(None)
        if is_apart and all(_can_be_handed(site, number, x) for number, x in enumerate(operands)):
            yield Predefined(site, operands)


def _can_be_handed(site: CallSite, number: int, x: Value) -> bool:
    """A buffer holds 16-bit floats only if they are packed weights."""
    stored = site.op.tensors[number][1]
    return stored is x.dtype or (isinstance(x, Load) and x.stored is stored and (x.fixed or site.takes(number, x)))


def _awkwardness(call: Predefined, stored: Sequence[Index]) -> tuple[int, int, int]:
    """The letters that get no axis, the elements that a call of the plan must rearrange, and the turns around it."""
    site, copied = call.site, 0
    for number, x in enumerate(call.operands):
        if isinstance(x, Load) and not x.frozen and not site.takes(number, x):
            copied += volume(x.axes)
    last = site.contiguous(-1)
    if last and not any(address.stride(last) == 1 for address in stored):
        copied += volume(call.axes)
    return site.dims.count(None), copied, volume(call.axes.difference(site.dims))
