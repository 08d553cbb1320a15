"""The table from ONNX op names to lowering rules. The `*_rules.py` fill it, and `definitions.py` looks rules up."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any, TypeVar

import onnx

from satura.errors import ShapeError, UnsupportedError
from satura.frontends.onnx.constant_folding import ConstantFolder, dtype_of
from satura.frontends.onnx.shape_arithmetic import concrete
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Node

Value = Node | tuple[Node, ...] | None  # a tensor, a sequence, or an optional that is empty
Ints = Node | Sequence[int]  # as an input or as an attribute
R = TypeVar("R", bound=Callable[..., Any])
T = TypeVar("T")


@dataclass(frozen=True)
class Rule:
    """`lower` takes the node's inputs by position, with None for one that is left out, and its attributes by name.

    Names are in snake case, and the opset's defaults are filled in. Where an attribute became an input in a later
    opset, one parameter takes both. An attribute that the rule neither takes nor ignores is refused.
    It returns a value, a list with at least one for each output, or NotImplemented to use the op's function body.
    """

    lower: Callable[..., Any]
    parameters: frozenset[str]  # If one is `op`, it comes before the inputs and is given the `Op`.
    ignored: frozenset[str]  # attributes that cannot change the result


RULES: dict[str, Rule] = {}
NEWEST_OPSET = 29  # The rules were written from this opset, so an op that has changed since is refused.


@dataclass(frozen=True)
class Op:
    """The node that is being lowered."""

    name: str
    version: int  # the opset in which the op last changed
    outputs: int  # how many are wanted, without unnamed optional ones at the end
    constants: ConstantFolder
    explicit_casts: set[Node]  # A rule adds the roundings that `keep_precision` must not drop.
    run: Callable[[onnx.GraphProto, Sequence[Value]], list[Value]]  # lowers a subgraph, in the node's scope
    count_ops: Callable[[int], None]  # counts ops that the rule is about to unroll against the limit
    visible: Callable[[], list[Node]]  # the tensors that a subgraph can read so far

    def numbers(self, x: Node | float | Sequence[float]) -> list[Any]:
        """The numbers in an input or an attribute, which must be known while compiling."""
        return list(map(concrete, self.sizes(x)))

    def sizes(self, x: Node | float | Sequence[float]) -> list[Any]:
        """Like `numbers`, but those that depend on symbols stay symbolic."""
        return self.constants.sizes(x) if isinstance(x, Node) else list(x) if isinstance(x, Sequence) else [x]

    def number(self, x: Node | float) -> Any:
        numbers = self.numbers(x)
        if len(numbers) != 1:
            raise ShapeError(f"expected one number, not {len(numbers)}")
        return numbers[0]


def lowers(names: str, takes: str = "", ignores: str = "") -> Callable[[R], R]:
    """Register a rule for ops of the default domain. `takes` names the attributes that go to its `**` parameter."""

    def enter(rule: R) -> R:
        parameters = frozenset([*signature(rule).parameters, *takes.split()])
        ignored = frozenset([*ignores.split(), "consumed_inputs"])  # The last was a hint about reusing memory.
        RULES.update(dict.fromkeys(names.split(), Rule(rule, parameters, ignored)))
        return rule

    return enter


def element_type(code: int) -> DType:
    """The type for a member of `TensorProto.DataType`."""
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise UnsupportedError(f"element type {code} is unknown")
    return dtype_of(onnx.helper.tensor_dtype_to_np_dtype(code))


def choose(attribute: str, value: str, options: Mapping[str, T]) -> T:
    """The option that an attribute's value selects. Any other value is refused, with a list of the options."""
    if value not in options:
        raise UnsupportedError(f"{attribute} can be {', '.join(options)}, but not {value!r}")
    return options[value]
