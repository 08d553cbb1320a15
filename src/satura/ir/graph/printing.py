"""A graph as text, one node to a line, for people who debug a front end or follow the tutorial."""

from satura.ir.graph import nodes
from satura.ir.graph.loops import nests
from satura.ir.graph.nodes import Graph, Node, walk


def show(graph: Graph) -> str:
    """Inputs are `in0, in1, ...`, other nodes `t0, t1, ...`, and constants stand where they are used.

    The nodes of a loop's body are indented.
    """
    names: dict[Node, str] = {}
    lines = []
    count = 0
    around = nests(order := walk([*graph.inputs, *graph.outputs]))
    for node in order:
        if isinstance(node, nodes.Constant) and node not in graph.outputs:
            names[node] = repr(node.value)
            continue
        if isinstance(node, nodes.Input) and node not in around:
            names[node] = f"in{node.position}"
        else:
            names[node] = f"t{count}"
            count += 1
        operands = [names[operand] for operand in node.operands]
        kind = "" if isinstance(node, nodes.Loop) else f": {node.dtype.value}{list(node.shape)}"
        lines.append(f"{'  ' * len(around.get(node, ()))}{names[node]}{kind} = {_expression(node, operands)}")
    return "\n".join([*lines, f"return {', '.join(names[node] for node in graph.outputs)}"])


def _expression(node: Node, operands: list[str]) -> str:
    match node:
        case nodes.Carried(position):
            return f"state {position}"
        case nodes.Loop(state, _, _, count, condition):
            slots = ", ".join("{} = {} then {}".format(*operands[n :: len(state)]) for n in range(len(state)))
            test = "" if condition is None else f" while {operands[state.index(node.carried(condition))]}"
            return f"loop{'' if count is None else f' {count} times'}{test} ({slots})"
        case nodes.Final(_, position):
            return f"state {position} after {operands[0]}"
        case nodes.Input():
            return "frozen input" if node.frozen else "input"
        case nodes.Constant():
            return repr(node.value)
        case nodes.Iota(_, dim):
            return f"iota(d{dim})"
        case nodes.View(_, _, index, valid, fill):
            read = f"{operands[0]}{list(index)}"
            return f"{read} if {' and '.join(f'{test} >= 0' for test in valid)} else {fill.value!r}" if fill else read
        case nodes.Cast():
            return f"cast({operands[0]})"
        case nodes.Unary(fn) | nodes.Binary(fn):
            return f"{fn}({', '.join(operands)})"
        case nodes.Select():
            return f"select({', '.join(operands)})"
        case nodes.Reduce(fn, _, over):
            return f"reduce {fn}({operands[0]}, dims={list(over)})"
        case nodes.Scan(fn, _, dim):
            return f"scan {fn}({', '.join(operands)}, dim={dim})"
        case nodes.Gather():
            return f"gather {operands[0]}[{', '.join(operands[1:])}]"
        case nodes.Scatter(fn):
            return f"scatter {fn}({operands[0]}[{', '.join(operands[1:-1])}], {operands[-1]})"
    raise TypeError(f"{node!r} is not a primitive")
