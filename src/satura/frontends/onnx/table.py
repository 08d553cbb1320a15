"""The table of ONNX lowerings.

A rule takes an `Op`, the node's inputs by position with None for one that is left out, and its attributes by name in
snake case, with the defaults of the model's opset filled in. Where an attribute became an input in a later opset, one
parameter takes both. An attribute that a rule does not name is refused, never ignored.

It gives a value, or a list with at least one for each output. NotImplemented asks for the op's own function body.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any, TypeVar

import onnx

from satura.errors import ShapeError, UnsupportedError
from satura.frontends.onnx.known import Known, dtype_of
from satura.frontends.onnx.sizes import concrete
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Node

Value = Node | tuple[Node, ...] | None  # a tensor, a sequence, or an optional that is empty
Ints = Node | Sequence[int]  # as an input or as an attribute
R = TypeVar("R", bound=Callable[..., Any])
T = TypeVar("T")


@dataclass(frozen=True)
class Rule:
    lower: Callable[..., Any]
    attributes: frozenset[str]


RULES: dict[str, Rule] = {}
NEWEST_OPSET = 29  # that the rules were written from. An op that has changed since is refused.


@dataclass(frozen=True)
class Op:
    """The node that is being lowered."""

    name: str
    version: int  # the opset in which the op last changed
    outputs: int  # up to the last that has a name
    known: Known
    run: Callable[[onnx.GraphProto, Sequence[Value]], list[Value]]  # lowers a subgraph, in the node's scope
    afford: Callable[[int], None]  # counts ops that the rule is about to unroll against the limit

    def numbers(self, x: Node | float | Sequence[float]) -> list[Any]:
        """The numbers in an input or an attribute, which must be known while compiling."""
        return list(map(concrete, self.sizes(x)))

    def sizes(self, x: Node | float | Sequence[float]) -> list[Any]:
        """As `numbers`, for a rule that can take symbolic ones."""
        return self.known.sizes(x) if isinstance(x, Node) else list(x) if isinstance(x, Sequence) else [x]

    def number(self, x: Node | float) -> Any:
        numbers = self.numbers(x)
        if len(numbers) != 1:
            raise ShapeError(f"expected one number, not {len(numbers)}")
        return numbers[0]


def lowers(names: str, takes: str = "") -> Callable[[R], R]:
    """Enter a rule for ops of the default domain. `takes` names the attributes that go to its `**` parameter."""

    def enter(rule: R) -> R:
        attributes = frozenset([*signature(rule).parameters, *takes.split()])
        RULES.update(dict.fromkeys(names.split(), Rule(rule, attributes)))
        return rule

    return enter


def element_type(code: int) -> DType:
    """The type for a member of `TensorProto.DataType`."""
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise UnsupportedError(f"element type {code} is unknown")
    return dtype_of(onnx.helper.tensor_dtype_to_np_dtype(code))


def choose(attribute: str, value: str, options: Mapping[str, T]) -> T:
    if value not in options:
        raise UnsupportedError(f"{attribute} can be {', '.join(options)}, but not {value!r}")
    return options[value]
