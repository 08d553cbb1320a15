"""The gradient of a view, for `gradient`: each element of the source gets the sum over the places that read it. If
the index can be inverted, that is a view and a sum, which fuse with their neighbours. Otherwise it is a scatter."""

from collections.abc import Sequence

from satura.composite import indexing, reductions, views
from satura.composite import pointwise as pw
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Iota, Node, Shape, View, constant, dims, substituted
from satura.ir.index import Index, Var, const, flatten


def transposed(view: View, g: Node) -> Node:
    """The gradient of `view.x`, given the gradient `g` of the view."""
    source = view.x
    if view.valid:
        shown = views.view(constant(True, DType.bool, source.shape), view.shape, view.index, view.valid, False)
        g = pw.where(shown, g, 0)
    g, index = _without_broadcasts(*_without_divisions(g, view.index))
    if all(position.is_affine for position in index):
        return _solved(g, index, source.shape)
    address = flatten(index, source.shape)
    if address.is_affine and not view.valid:
        return views.reshape(_solved(g, [address], (source.size,)), source.shape)
    flat = Iota((source.size,), 0)
    places = views.view(flat, g.shape, [address], [address, source.size - 1 - address])
    return views.reshape(indexing.scatter(constant(0, g.dtype, flat.shape), "add", (places,), g), source.shape)


def _without_divisions(g: Node, index: Sequence[Index]) -> tuple[Node, Sequence[Index]]:
    """Split each dim of `g` that the index divides evenly."""
    while cut := next((found for position in index if (found := _even_cut(position))), None):
        dim, inner = dims(g.shape).index(cut[0]), cut[1]
        shape = (*g.shape[:dim], g.shape[dim] // inner, inner, *g.shape[dim + 1 :])
        here = views.positions(shape)
        index = substituted(index, g.shape, [*here[:dim], here[dim] * inner + here[dim + 1], *here[dim + 2 :]])
        g = views.reshape(g, shape)
    return g, index


def _even_cut(index: Index, by: int = 1) -> tuple[Var, int] | None:
    for atom, step in index.terms:
        if not isinstance(atom, Var):
            if found := _even_cut(atom.x, atom.by):
                return found
        elif by % step == 0 and 1 < (inner := by // abs(step)) < atom.size and atom.size % inner == 0:
            return atom, inner
    return None


def _without_broadcasts(g: Node, index: Sequence[Index]) -> tuple[Node, Sequence[Index]]:
    """Sum over the dims of `g` that the index does not depend on."""
    used = [any(var in position.vars for position in index) for var in dims(g.shape)]
    summed = reductions.fold(g, "add", tuple(dim for dim, is_used in enumerate(used) if not is_used))
    here = iter(views.positions(summed.shape))
    return summed, substituted(index, g.shape, [next(here) if is_used else const(0) for is_used in used])


def _solved(g: Node, index: Sequence[Index], shape: Shape) -> Node:
    """The transpose for an affine index. The position inside a window cannot be solved for, so it is summed over."""
    seen: set[Var] = set()
    digits: list[dict[Var, int]] = []
    for position in index:
        digits.append(_digits({var: position.stride(var) or 0 for var in dims(g.shape) if var in position.vars - seen}))
        seen |= position.vars
    summed = [var for var in dims(g.shape) if not any(var in found for found in digits)]
    full = (*shape, *(var.size for var in summed))
    here = views.positions(full)
    values, valid = dict(zip(summed, here[len(shape) :], strict=True)), list[Index]()
    for position, found, wanted in zip(index, digits, here, strict=False):
        starts = {var: const(0 if step > 0 else var.hi) for var, step in found.items()}
        rest = wanted - position.substitute(values | starts)
        for var, step in sorted(found.items(), key=lambda term: -abs(term[1])):
            count, rest = rest // abs(step), rest % abs(step)
            values[var] = count if step > 0 else var.hi - count
            valid += [count, var.hi - count]
        valid += [rest, -rest]
    return reductions.fold_last(views.view(g, full, [values[var] for var in dims(g.shape)], valid), "add", len(summed))


def _digits(steps: dict[Var, int]) -> dict[Var, int]:
    """Variables whose strides do not overlap, so that each can be recovered from their sum. Long ones are preferred."""
    chosen: dict[Var, int] = {}
    for var in sorted(steps, key=lambda var: -var.size):
        terms = sorted((abs(steps[other]), other.hi) for other in (*chosen, var))
        if all(step > sum(low * count for low, count in terms[:n]) for n, (step, _) in enumerate(terms)):
            chosen[var] = steps[var]
    return chosen
