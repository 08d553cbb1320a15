"""A region whose result is padded writes it in place, and fills the margins around it apart. `naming` asks for both.
No fold then runs at positions that the padding replaces, and the result needs no copy."""

from math import prod

from satura.composite import views
from satura.ir.graph.nodes import Graph, Node, Reduce, View, dims, substituted, walk
from satura.ir.index import Index, Var, const, flatten
from satura.ir.sizes import at_most, symbols_in
from satura.ir.values.bands import canonicalise
from satura.ir.values.nodes import Fill, Load, literal


def inside_of(view: View) -> list[Index]:
    """If a view only pads and permutes its whole source, where each element of that lies in it. Otherwise nothing."""
    pairs = zip(view.index, views.positions(view.x.shape), strict=True)
    found = [(at - at.offset, own - at.offset) for at, own in pairs if at.terms or own.terms]
    moved, here = dict(found), views.positions(view.shape)
    if not view.valid or len(moved) < len(found) or moved.keys() != {at for at in here if at.terms}:
        return []
    inside = [moved.get(at, const(0)) for at in here]
    is_whole = all(at.is_within(0, size - 1) for at, size in zip(inside, view.shape, strict=True))
    return inside if is_whole and all(at_most(0, x.lo) for x in substituted(view.valid, view.shape, inside)) else []


def interior(view: View) -> list[tuple[int, int]]:
    """If a view pads a box with as many elements as its source has, the start and the length of that in each dim.
    The source may have been reshaped or permuted on the way."""
    starts, ends = dict.fromkeys(axes := dims(view.shape), 0), dict(zip(axes, view.shape, strict=True))
    for test in view.valid:
        match test:
            case Index(((Var() as axis, 1),), offset) if at_most(starts[axis], -offset):
                starts[axis] = -offset
            case Index(((Var() as axis, -1),), offset) if at_most(offset + 1, ends[axis]):
                ends[axis] = offset + 1
            case _:
                return []
    box = [(starts[axis], ends[axis] - starts[axis]) for axis in axes]
    return box if view.valid and prod(length for _, length in box) == view.x.size else []


def as_one_view(node: Node) -> Node:
    """A padding under a change of layout, as one view. Any other node is returned as it is."""
    match node:
        case View(View(x, shape, index, valid, fill), _, at, ()) if valid:
            whole = View(x, node.shape, substituted(index, shape, at), substituted(valid, shape, at), fill)
            return whole if interior(whole) else node
    return node


def frame_of(region: Graph) -> View | None:
    """A region's one result, if that is a padding with a fold under it."""
    match region.outputs:
        case [View() as view] if (box := interior(view)) and any(isinstance(x, Reduce) for x in walk([view])):
            margins = (n for (start, length), size in zip(box, view.shape, strict=True) for n in (start, size - length))
            return None if symbols_in(*margins) else view
    return None


def fills(region: Graph) -> list[Fill]:
    """One root for each margin of a dim, or for both if they are equally wide."""
    if not (view := frame_of(region)) or not view.fill:
        return []
    found: list[Fill] = []
    box, here, value = interior(view), views.positions(view.shape), literal(view.fill.value, view.dtype.widened)
    for dim, ((before, length), size) in enumerate(zip(box, view.shape, strict=True)):
        after, beyond = size - before - length, before + length
        both = [(before, Var("side", 0, 1).index * beyond)]
        for width, start in both if before == after else [(before, const(0)), (after, const(beyond))]:
            if width:
                # The margins of earlier dims have their corners already.
                earlier = [_axis(f"inside{n}", count) + first for n, (first, count) in enumerate(box[:dim])]
                address = flatten([*earlier, _axis("margin", width) + start, *here[dim + 1 :]], view.shape)
                root = Fill(Load(len(region.inputs), address, view.size, view.dtype, False, False), value)
                found += [x for x in canonicalise([root], suffix=f"_{len(found)}") if isinstance(x, Fill)]
    return found


def _axis(name: str, length: int) -> Index:
    return Var(name, 0, length - 1).index
