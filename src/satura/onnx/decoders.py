"""Tells a decoder's cache by its shapes, so that its plan is tuned for single steps and saved with the first's."""

from dataclasses import replace

from satura.ir.graph.layers import rebuilt
from satura.ir.graph.nodes import Graph, Input, Node
from satura.ir.graph.specialise import Values, all_guards, shape_at, symbols
from satura.ir.graph.vanishing import substituted
from satura.ir.sizes import Symbol, Symbolic, at_most, hint, symbol, symbols_in


def cache_lengths(graph: Graph) -> frozenset[Symbol]:
    """The dims along which outputs are two or more inputs and something further, as keys and values are."""
    shapes, found = {x.shape for x in graph.outputs}, list[int]()
    for own in (x.shape for x in graph.inputs if len(x.shape) > 2):
        for result in (shape for shape in shapes if len(shape) == len(own)):
            match [(a, b) for a, b in zip(own, result, strict=True) if a != b]:
                case [(Symbolic(terms=[([_], 1)]) as before, after)]:
                    found += [before] * (at_most(before + 1, after) or after - before in graph.guards)
    return symbols_in(*(x for x in found if found.count(x) > 1))


def tuned_for_steps(graph: Graph, given: Values | None) -> Graph:
    """A decoder with a cache gets few rows, and code that is tuned for many would be several times slower on those.

    So the batch and the new tokens, which are the dims of its results of lowest rank, get the `given` sizes or else 1.
    """
    if graph.decided or not (lengths := cache_lengths(graph)):
        return graph
    rank = min(len(x.shape) for x in graph.outputs)
    rows = symbols_in(*(size for x in graph.outputs if len(x.shape) == rank for size in x.shape))
    if rows & lengths:
        return graph
    values = {
        x.number: symbol(x.number, (given[x.number] if given else 1) if x in rows else x.hint, x.lo, x.hi)
        for x in symbols(graph)
    }
    if any(hint(x) < 0 for x in shape_at(all_guards(graph), values)):
        return graph
    inputs = tuple(Input(x.position, shape_at(x.shape, values), x.dtype, x.frozen) for x in graph.inputs)
    done: dict[Node, Node] = dict(zip(graph.inputs, inputs, strict=True))
    new = rebuilt(graph, substituted(graph.outputs, values, done), done)
    return replace(new, inputs=inputs, guards=shape_at(graph.guards, values))
