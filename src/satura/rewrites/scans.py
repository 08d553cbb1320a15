"""The rule `scan-in-order`, which finds the tree that `associative_scan` builds in PyTorch and JAX, and proposes one
scan in its place. The match is a proof by induction over the tree's levels, on elements at symbolic positions, so it
does not depend on how a framework slices and interleaves."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import permutations
from typing import NamedTuple

from satura.composite import pointwise as pw
from satura.composite import views
from satura.ir.graph.nodes import Binary, Iota, LinearScan, Node, Scan, Select, Shape, View, dims
from satura.ir.index import Index, Var, const, vars_in
from satura.ir.sizes import hint, symbols_in
from satura.rewrites.elements import Element, is_zero, settled
from satura.rewrites.proposal import GATHER_WORK, MatchContext, Proposal

_PASSES = 4  # that a tree makes over memory, about
_SHORTEST = 8
_FOLDS = ("add", "mul", "max", "min")

Line = Callable[[Index], Element]  # the element at each position along the scan


class _Steps(NamedTuple):
    """How each element follows from the one before it."""

    fn: str  # a fold, or "linear"
    lines: tuple[Line, ...]  # the terms, and the factors of a linear one

    def lead(self, before: Element, at: Index, after: Element) -> bool:
        return (self.fn, tuple(settled(x(at)) for x in self.lines)) in _ways(before, after)


def scan_in_order(context: MatchContext) -> Iterator[Proposal]:
    inside: set[Node] = set()  # Each level of a tree is a scan too.
    for node in reversed(context.order):
        if node in inside or node in context.fixed or node.dtype is not node.dtype.widened:
            continue
        for whole, dim in _interleavings(node):
            if not symbols_in(whole.shape[dim]) and (scan := _scan(whole, dim, inside)):
                work = _PASSES * GATHER_WORK * hint(node.size)
                yield Proposal(("scan-in-order",), {node: views.reshape(scan, node.shape)}, node.shape, work)


def _interleavings(node: Node) -> Iterator[tuple[Node, int]]:
    """The node in a shape where two tensors may take turns along a dim, and that dim."""
    match node:
        case Select(Binary("lt", Iota(shape, dim))) if dim and shape[dim] == 2:
            yield views.reshape(node, (*shape[: dim - 1], 2 * shape[dim - 1], *shape[dim + 1 :])), dim - 1
        case Binary("add", View(valid=valid), View()):
            spread = vars_in(test for test in valid if not test.is_affine)
            yield from ((node, dim) for dim, axis in enumerate(dims(node.shape)) if axis in spread)


def _scan(whole: Node, dim: int, inside: set[Node]) -> Node | None:
    """`whole` as a scan along `dim`, if it is one. Then `inside` gains the levels of its tree."""

    def line(at: Index) -> Element:
        return settled((whole, (*here[:dim], at, *here[dim + 1 :])))

    here, levels = views.positions(whole.shape), list[Node]()
    # To interleave an odd number of elements, PyTorch adds a zero.
    length = whole.shape[dim] - is_zero(line(const(whole.shape[dim] - 1)))
    if length < _SHORTEST or not (steps := _steps(line, length)) or not _holds(line, length, steps, levels):
        return None
    inside.update(levels)
    shape = views.resized(whole.shape, dim, length)
    along, starts = views.positions(shape)[dim], pw.lt(Iota(shape, dim), 1)
    terms, *factors = (_tensor(x(along), shape) for x in steps.lines)
    if settled(steps.lines[0](const(0))) != line(const(0)):
        terms = pw.where(starts, _tensor(line(const(0)), shape), terms)
    # A linear scan starts from zero, which an infinite first factor would turn into NaN.
    scan = LinearScan("linear", terms, dim, pw.where(starts, 0, *factors)) if factors else Scan(steps.fn, terms, dim)
    return views.pad(scan, [(0, size - own) for size, own in zip(whole.shape, shape, strict=True)])


def _tensor(element: Element, shape: Shape) -> Node:
    """The element at each position of `shape`. At the first one it may not exist."""
    node, at = element
    return views.view(
        node, shape, at, [x for own, size in zip(at, node.shape, strict=True) for x in (own, size - 1 - own)]
    )


def _holds(line: Line, length: int, steps: _Steps, levels: list[Node]) -> bool:
    """Whether every element but the first follows from the one before it by `steps`.

    The second and the even ones must say so. The odd ones must be a scan of their own, by two steps at a time.
    """

    def odd(at: Index) -> Element:
        return line(2 * at + 1)

    levels.append(line(Var("any", 0, length - 1).index)[0])
    if not all(steps.lead(line(at - 1), at, line(at)) for at in (const(1), _even(length))):
        return False
    if (pairs := length // 2) == 1:
        return True
    if not (double := _steps(odd, pairs)) or double.fn != steps.fn:
        return False
    at = Var("pair", 1, pairs - 1).index
    (term, *factors), (both_terms, *both_factors) = steps.lines, (settled(x(at)) for x in double.lines)
    return (
        steps.lead(settled(term(2 * at)), 2 * at + 1, both_terms)
        and all(
            settled(x(2 * at + 1)) in _beside(settled(x(2 * at)), both, "mul")
            for x, both in zip(factors, both_factors, strict=True)
        )
        and _holds(odd, pairs, double, levels)
    )


def _even(length: int) -> Index:
    """Any even position but the first. A line of two elements has none, and its second stands in."""
    return 2 * Var("even", 1, (length - 1) // 2).index if length > 2 else const(1)


def _steps(line: Line, length: int) -> _Steps | None:
    """The steps that a line's even elements suggest."""
    at = _even(length)
    found = next(_ways(line(at - 1), line(at)), None)
    return found and _Steps(found[0], tuple(partial(_moved, x, at) for x in found[1]))


def _moved(element: Element, origin: Index, at: Index) -> Element:
    """A guess at what stands at `at`, given the element at `origin`. It may lie outside its tensor."""
    node, place = element
    if not origin.vars:
        return node, tuple(at if x is origin else x for x in place)
    [even] = origin.vars
    return node, tuple(x.substitute({even: const(0)}) + at * ((x.stride(even) or 0) // 2) for x in place)


def _ways(before: Element, after: Element) -> Iterator[tuple[str, tuple[Element, ...]]]:
    """Each function that leads from one element to another, with its term and any factor."""
    for fn in _FOLDS:
        yield from ((fn, (term,)) for term in _beside(before, after, fn))
    for scaled, term in _sides(after, "add") if after[0].dtype.is_float else ():
        yield from (("linear", (term, factor)) for factor in _beside(before, scaled, "mul"))


def _beside(operand: Element, result: Element, fn: str) -> list[Element]:
    return [other for own, other in _sides(result, fn) if own == operand]


def _sides(element: Element, fn: str) -> Iterable[tuple[Element, Element]]:
    """Its operands in both orders, if it is this function of two."""
    node, at = element
    is_it = isinstance(node, Binary) and node.fn == fn
    return permutations((settled((x, at)) for x in node.operands), 2) if is_it else ()
