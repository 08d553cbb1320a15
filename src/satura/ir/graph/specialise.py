"""A graph with symbolic sizes: its guards, its symbols' values for given shapes, and the concrete graph at those
values. The search uses it to time kernels, and compiled programs to check each call."""

from collections.abc import Iterable, Mapping, Sequence

from satura.ir.dag import rewrite
from satura.ir.graph.nodes import Carried, Constant, Graph, Input, Iota, Loop, Node, Shape, View, symbols_of, walk
from satura.ir.index import Index, Quotient, Var, const
from satura.ir.sizes import Symbol, Symbolic, at_most, evaluate, hint, symbols_in

Values = Sequence[int] | Mapping[int, int]


def symbols(graph: Graph) -> tuple[Symbol, ...]:
    found = symbols_in(*graph.guards).union(*map(symbols_of, walk([*graph.inputs, *graph.outputs])))
    return tuple(sorted(found, key=lambda symbol: symbol.number))


def all_guards(graph: Graph) -> tuple[int, ...]:
    """The graph's guards, plus one that each symbolic size is not zero, which the later stages assume."""
    sizes = dict.fromkeys(size for node in walk(graph.outputs) for size in node.shape if symbols_in(size))
    return tuple(x for x in dict.fromkeys([*graph.guards, *(size - 1 for size in sizes)]) if not at_most(0, x))


def hints(graph: Graph) -> list[int]:
    """The typical value of each symbol, by number."""
    known = {symbol.number: symbol.hint for symbol in symbols(graph)}
    return [known.get(number, 0) for number in range(max(known, default=-1) + 1)]


def solving_dims(declared: Iterable[Shape]) -> dict[int, tuple[int, int, int, int]]:
    """For each symbol by number, the first size of the form `a * symbol + b`: its shape, its dim, `a` and `b`."""
    found: dict[int, tuple[int, int, int, int]] = {}
    for at, shape in enumerate(declared):
        for dim, size in enumerate(shape):
            match size:
                case Symbolic(terms=[((Symbol() as symbol,), factor), *rest]) if not any(x for x, _ in rest):
                    found.setdefault(symbol.number, (at, dim, factor, sum(n for _, n in rest)))
    return found


def solve(declared: Sequence[Shape], given: Sequence[Shape]) -> list[int]:
    """The value of each symbol, by number. Where a given shape lacks the dim that would tell it, that is its hint.

    Nothing is checked here: the caller compares the declared shapes, at those values, with the given ones.
    """
    values = {
        number: ((given[at][dim] if dim < len(given[at]) else hint(declared[at][dim])) - offset) // factor
        for number, (at, dim, factor, offset) in solving_dims(declared).items()
    }
    return [values.get(number, 0) for number in range(max(values, default=-1) + 1)]


def shape_at(shape: Shape, values: Values) -> Shape:
    return tuple(evaluate(size, values) for size in shape)


def specialised(graph: Graph, values: Values) -> Graph:
    """The graph at the given value of each symbol."""
    inputs = tuple(Input(x.position, shape_at(x.shape, values), x.dtype, x.frozen) for x in graph.inputs)
    return Graph(inputs, tuple(rewrite(graph.outputs, lambda _, new: node_at(new, values))), (), graph.updates)


def node_at(node: Node, values: Values) -> Node:
    """A node whose operands have the given value of each symbol already, with those values in its own fields too."""
    match node:
        case Carried(position, shape, dtype, frozen, loop):
            return Carried(position, shape_at(shape, values), dtype, frozen, loop)
        case Loop(state, initial, following, count, condition) if count is not None:
            return Loop(state, initial, following, evaluate(count, values), condition)
        case Input(position, shape, dtype, frozen):
            return Input(position, shape_at(shape, values), dtype, frozen)
        case Constant(data, shape, dtype):
            return Constant(data, shape_at(shape, values), dtype)
        case Iota(shape, dim):
            return Iota(shape_at(shape, values), dim)
        case View(x, shape, index, valid, fill):
            index, valid = (tuple(_index(each, values) for each in part) for part in (index, valid))
            return View(x, shape_at(shape, values), index, valid, fill)
    return node


def _index(index: Index, values: Values) -> Index:
    total = const(evaluate(index.offset, values))
    for atom, factor in index.terms:
        if isinstance(atom, Var):
            term = Var(atom.name, atom.lo, evaluate(atom.hi, values)).index
        else:
            x, by = _index(atom.x, values), evaluate(atom.by, values)
            term = x // by if isinstance(atom, Quotient) else x % by
        total += term * evaluate(factor, values)
    return total
