"""Splits a region's writes where a select changes sides along one axis, for `naming`. A concatenation is a tree of
such selects. Each of its parts so becomes a write of its own into the one output, with nothing left to test."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from math import prod

from satura.ir.dag import postorder, rewrite
from satura.ir.dtypes import DType
from satura.ir.graph import nodes
from satura.ir.graph.nodes import Node
from satura.ir.index import Index, Var
from satura.ir.sizes import at_most, hint
from satura.ir.values import scalars
from satura.ir.values.nodes import Apply, IndexTest, Literal, Load, Lookup, Position, Value, Write, walk

FEW_PARTS = 4  # So many may be selected from inside a fold, as the halves of a rotary embedding are.
_GROWTH = 4  # What is computed from the parts is repeated in each piece, up to this many times the region's values.
_SHORT_RUN = 1024  # elements. Pieces with shorter rows are written in one pass, since they share cache lines and pages.
_POINTWISE = (Load, Literal, Position, IndexTest, Apply, Lookup, Write)


def is_join(node: Node) -> bool:
    """Whether it is one tensor up to some position along a dim, and another from there on."""
    match node:
        case nodes.Select(nodes.Binary("lt" | "le", nodes.Iota(), edge)):
            return isinstance(nodes.behind_views(edge), nodes.Constant | nodes.Iota)
    return False


def part_counts(order: Iterable[Node]) -> dict[Node, int]:
    """How many parts each join has. `order` lists operands first."""
    counts: dict[Node, int] = {}
    for node in filter(is_join, order):
        counts[node] = sum(counts.get(x, 1) for x in node.operands[1:])
    return counts


def spans(output: Node) -> tuple[int, list[tuple[int, int]]]:
    """A dim along which the joins under an output's pointwise ops change sides, and the stretches between those."""
    pointwise = nodes.Unary | nodes.Binary | nodes.Select | nodes.Cast
    below = postorder([output], lambda x: x.operands if isinstance(x, pointwise) else ())
    edges = [edge for node in reversed(below) if (edge := _edge(node))]
    dim = edges[0][0] if edges else 0
    cuts = sorted({at for along, at in edges if along == dim and at > 0 and at_most(at + 1, output.shape[dim])})
    return dim, list(pairwise([0, *cuts, output.shape[dim]])) if cuts else []


def side_taken(node: Node, at: Sequence[Index]) -> Node | None:
    """The operand of a join that all positions of `at` come from, if there is one."""
    if not (edge := _edge(node)):
        return None
    position = at[edge[0]] - edge[1]
    return node.operands[1] if at_most(position.hi, -1) else node.operands[2] if at_most(0, position.lo) else None


def _edge(node: Node) -> tuple[int, int] | None:
    match node:
        case nodes.Select(nodes.Binary("lt", nodes.Iota(_, dim), nodes.Constant() as edge)):
            return dim, int(edge.value)
    return None


def obstacles(roots: Sequence[Value]) -> int:
    """How many tests and divisions keep a pointwise region from reading whole vectors. Any other region has none."""
    if not all(isinstance(x, _POINTWISE) for x in walk(roots)):
        return 0
    return len(seams(roots)) + sum(isinstance(x, Load) and not x.address.is_affine for x in walk(roots))


def is_better(pieces: Sequence[Value], whole: Sequence[Value]) -> bool:
    return obstacles(pieces) < obstacles(whole) and len(walk(pieces)) <= _GROWTH * len(walk(whole))


def seams(roots: Sequence[Value]) -> list[IndexTest]:
    """The tests of positions that choose between two computed values, outermost first, but not a padding's."""
    selects = (x for x in reversed(walk(roots)) if isinstance(x, Apply) and x.fn == "select")
    conditions = [x.operands[0] for x in selects if not any(isinstance(side, Literal) for side in x.operands[1:])]
    found = (y for x in conditions for y in postorder([x], lambda y: y.operands if _is_logical(y) else ()))
    return [x for x in found if isinstance(x, IndexTest)]


def _is_logical(value: Value) -> bool:
    return isinstance(value, Apply) and value.fn in ("and", "or") and value.dtype is DType.bool


def in_pieces(roots: Sequence[Value]) -> list[Value]:
    """Roots that write the same elements. A region that folds stays as it is, since its folds may share their axes."""
    if not all(isinstance(x, _POINTWISE) for x in walk(roots)):
        return list(roots)
    return [piece for root in roots if isinstance(root, Write) for piece in _pieces(root)]


def _pieces(root: Write) -> list[Write]:
    pending, done, room = [root], list[Write](), _GROWTH * len(walk([root]))
    while pending:
        piece = pending.pop()
        if cut := next(filter(None, map(_cut_at, seams([piece]))), None):
            axis, edge = cut
            for start, end in ((edge, axis.length), (0, edge)):
                pending.append(_moved(piece, {axis: Var(axis.name, 0, end - start - 1).index + start}))
            continue
        done.append(piece)
        if (room := room - len(walk([piece]))) < 0:
            return [root]
    return [_with_own_axes(piece, root) for piece in done] if len(done) > 1 else done


def _cut_at(test: IndexTest) -> tuple[Var, int] | None:
    """The axis and the position at which a test changes, if both sides are sure to have elements."""
    match test.index:
        case Index(((Var() as axis, 1 | -1 as sign),), offset):
            edge = -offset if sign == 1 else offset + 1
            if at_most(1, edge) and at_most(edge, axis.hi):
                return axis, edge
    return None


def _with_own_axes(piece: Write, whole: Write) -> Write:
    """Pieces of one shape share all their axes, and so their loops. Others share only those around short rows."""
    axes = sorted(piece.axes, key=lambda axis: -hint(piece.target.address.stride(axis) or 0))
    shared = 0
    while shared < len(axes) and axes[shared] in whole.axes:
        shared += 1
    if prod(axis.size for axis in axes[shared:]) >= _SHORT_RUN:
        shared = 0
    shape = [(axis.name, axis.length) for axis in axes]
    return _moved(piece, {axis: Var(f"{axis.name}{shape}", 0, axis.hi).index for axis in axes[shared:]})


def _moved(root: Write, change: dict[Var, Index]) -> Write:
    """A root with indices in place of some axes, and without the tests that this settles."""

    def rule(_: Value, new: Value) -> Value:
        match new:
            case Load(_, address):
                return new.at(address.substitute(change))
            case Position(index, dtype):
                return scalars.position(index.substitute(change), dtype) or Position(index.substitute(change), dtype)
            case IndexTest(index):
                return scalars.at_least_zero(index.substitute(change))
            case Lookup(place, x) | Write(place, x):
                return type(new)(place.at(place.address.substitute(change)), x)
            case Apply("select", operands):
                return scalars.select(*operands)
            case Apply(fn, operands) if _is_logical(new):
                decisive = scalars.FALSE if fn == "and" else scalars.TRUE
                return decisive if decisive in operands else scalars.binary(fn, *operands)
        return new

    [moved] = rewrite(list[Value]([root]), rule)
    assert isinstance(moved, Write)
    return moved
