"""A graph as text, one node to a line."""

from satura.ir.graph.nodes import (
    Binary,
    Cast,
    Constant,
    Gather,
    Graph,
    Input,
    Iota,
    Node,
    Reduce,
    Scan,
    Scatter,
    Select,
    Unary,
    View,
    walk,
)


def show(graph: Graph) -> str:
    """Inputs are `in0, in1, ...`, other nodes `t0, t1, ...`, and constants stand where they are used."""
    names: dict[Node, str] = {}
    lines = []
    count = 0
    for node in walk([*graph.inputs, *graph.outputs]):
        if isinstance(node, Constant) and node not in graph.outputs:
            names[node] = repr(node.value)
            continue
        if isinstance(node, Input):
            names[node] = f"in{node.position}"
        else:
            names[node] = f"t{count}"
            count += 1
        operands = [names[operand] for operand in node.operands]
        lines.append(f"{names[node]}: {node.dtype.value}{list(node.shape)} = {_expression(node, operands)}")
    return "\n".join([*lines, f"return {', '.join(names[node] for node in graph.outputs)}"])


def _expression(node: Node, operands: list[str]) -> str:
    match node:
        case Input():
            return "frozen input" if node.frozen else "input"
        case Constant():
            return repr(node.value)
        case Iota(_, dim):
            return f"iota(d{dim})"
        case View(_, _, index, valid, fill):
            read = f"{operands[0]}{list(index)}"
            return f"{read} if {' and '.join(f'{test} >= 0' for test in valid)} else {fill.value!r}" if fill else read
        case Cast():
            return f"cast({operands[0]})"
        case Unary(fn) | Binary(fn):
            return f"{fn}({', '.join(operands)})"
        case Select():
            return f"select({', '.join(operands)})"
        case Reduce(fn, _, over):
            return f"reduce {fn}({operands[0]}, dims={list(over)})"
        case Scan(fn, _, dim):
            return f"scan {fn}({operands[0]}, dim={dim})"
        case Gather():
            return f"gather {operands[0]}[{', '.join(operands[1:])}]"
        case Scatter(fn):
            return f"scatter {fn}({operands[0]}[{', '.join(operands[1:-1])}], {operands[-1]})"
    raise TypeError(f"{node!r} is not a primitive")
