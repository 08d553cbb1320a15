"""The table from ONNX op names to lowering rules. The `*_rules.py` fill it, and `definitions.py` looks rules up."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any, TypeVar

import numpy as np
import onnx

from satura.composite.pointwise import cast
from satura.errors import ShapeError, UnsupportedError
from satura.frontends.onnx.constant_folding import ConstantFolder
from satura.frontends.onnx.element_types import Coded
from satura.frontends.onnx.shape_arithmetic import concrete
from satura.ir.dtypes import DType
from satura.ir.graph import decided
from satura.ir.graph.decided import Amount
from satura.ir.graph.nodes import Node

Value = Node | Coded | tuple[Node, ...] | None  # a tensor, a sequence, or an optional that is empty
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
    standard: Callable[..., list[Any]]  # lowers one of ONNX's own ops, given its name, inputs and attributes
    turns: list[Node]  # the counters of the loops that it is in, from which each turn gets its own random numbers
    serial: int  # a number that no other node has, nor this one where it is lowered again

    def numbers(self, x: Node | float | Sequence[float]) -> list[Any]:
        """The numbers in an input or an attribute, which must be known while compiling."""
        return list(map(concrete, self.constants.known(x) if isinstance(x, Node) else self.amounts(x)))

    def amounts(self, x: Node | float | Sequence[float]) -> list[Amount]:
        """The integers in an input or an attribute, as numbers, symbolic sizes or what a kernel computes."""
        found = self.constants.elements(x) if isinstance(x, Node) else x if isinstance(x, Sequence) else [x]
        return [decided.Data(cast(each, DType.int64)) if isinstance(each, Node) else each for each in found]

    def sizes(self, x: Node | float | Sequence[float]) -> list[Any]:
        """Like `amounts`, for the sizes of dims. Each that data decides becomes a symbol."""
        return [decided.size(each) for each in self.amounts(x)]

    def number(self, x: Node | float) -> Any:
        numbers = self.numbers(x)
        if len(numbers) != 1:
            raise ShapeError(f"expected one number, not {len(numbers)}")
        return numbers[0]


def lowers(names: str, takes: str = "", ignores: str = "") -> Callable[[R], R]:
    """Register a rule. `takes` names the attributes that go to its `**` parameter.

    The name of an op for which ONNX has no schema begins with its domain.
    """

    def enter(rule: R) -> R:
        parameters = frozenset([*signature(rule).parameters, *takes.split()])
        ignored = frozenset([*ignores.split(), "consumed_inputs"])  # The last was a hint about reusing memory.
        RULES.update(dict.fromkeys(names.split(), Rule(rule, parameters, ignored)))
        return rule

    return enter


def parameter_for(attribute: str) -> str:
    return re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), attribute)


def numpy_type(code: int) -> np.dtype[Any]:
    """NumPy's type for a member of `TensorProto.DataType`."""
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise UnsupportedError(f"element type {code} is unknown")
    return onnx.helper.tensor_dtype_to_np_dtype(code)


def element_type(code: int) -> DType:
    """The same as a type that kernels have."""
    if (name := numpy_type(code).name) not in DType.__members__:
        raise UnsupportedError(f"tensors of {'strings' if name == 'object' else name} are not supported here")
    return DType[name]


def choose(attribute: str, value: str, options: Mapping[str, T]) -> T:
    """The option that an attribute's value selects. Any other value is refused, with a list of the options."""
    if value not in options:
        raise UnsupportedError(f"{attribute} can be {', '.join(options)}, but not {value!r}")
    return options[value]
