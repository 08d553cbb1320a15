"""What keeps a model from being lowered. `lowering.py` goes on past such nodes, so that one error names them all."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import onnx

from satura.errors import UnsupportedError

_NAMED = 3  # nodes for each cause. The others are counted.


class Blocker(NamedTuple):
    cause: str  # It begins with the op.
    node: str  # the node's name, if it has one


Blockers = Mapping[int, Sequence[Blocker]]  # by the position in its graph of the node that has them


class BlockedError(UnsupportedError):
    """Nodes of a graph cannot be lowered."""

    def __init__(self, blockers: Blockers, advice: str = "") -> None:
        super().__init__(f"Satura cannot compile {listed(blockers)}" + f"\n{advice}" * bool(advice))
        self.blockers, self.advice = blockers, advice

    def __reduce__(self) -> tuple[object, ...]:
        return BlockedError, (self.blockers, self.advice)


@dataclass(frozen=True)
class Lacking:
    """A value that a graph cannot hold. It blocks each node that reads it, unless it has no `cause` of its own."""

    cause: str = ""


def listed(blockers: Blockers) -> str:
    """A line for each cause."""
    nodes = defaultdict[str, list[str]](list)
    for found in blockers.values():
        for cause, node in found:
            nodes[cause].append(node)
    lines = []
    for cause, names in nodes.items():
        shown = [repr(name) for name in names if name][:_NAMED]
        more = len(names) - len(shown)
        where = ", ".join(shown) + f" and {more} more" * bool(more) if shown else f"{more} nodes" * (more > 1)
        lines.append(f"\n  {cause}" + f" ({where})" * bool(where))
    count = sum(map(len, nodes.values()))
    return f"{count} of the model's nodes:" + "".join(lines)


def inferred_types(
    node: onnx.NodeProto, schema: onnx.defs.OpSchema | None, inputs: Mapping[str, onnx.TypeProto]
) -> Mapping[str, onnx.TypeProto]:
    """What ONNX can tell of the types of a node's outputs."""
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, KeyError, ValueError):
        return onnx.shape_inference.infer_node_outputs(schema, node, dict(inputs)) if schema else {}
    return {}
