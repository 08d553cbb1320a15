"""Applies the rules of ONNX's ops to `Coded` tensors, whose types kernels lack. `lowering.py` calls it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
from onnx.defs import OpSchema

from satura.composite import pointwise as pw
from satura.errors import UnsupportedError
from satura.frontends.onnx.element_types import CODINGS, Coded, Coding, Floats, Integers, held
from satura.frontends.onnx.quantised_rules import expanded
from satura.frontends.onnx.table import Op, element_type
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Node

Lower = Callable[..., Any]  # It takes the inputs, and attributes in place of the node's.

_MOVING = """Identity Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Concat Split Slice Gather GatherElements
    GatherND Compress Where Pad Shape Size Constant ConstantOfShape DepthToSpace SpaceToDepth ReverseSequence"""
# On uint64, these give the right bits in int64. The next ones do once the top bit is flipped, which keeps the order.
_WRAPPING = """Add Sub Mul Sum MatMul CumSum CumProd ReduceSum ReduceProd Equal NonZero Trilu OneHot ScatterND
    ScatterElements BitwiseAnd BitwiseOr BitwiseXor BitwiseNot"""
_ORDERING = "Less LessOrEqual Greater GreaterOrEqual Max Min Clip ReduceMax ReduceMin ArgMax ArgMin TopK Unique"
_TARGETS = {"Cast": "to", "BitCast": "to", "QuantizeLinear": "output_dtype"}
_TOP = -(2**63)


def coding_of(code: int) -> Coding | None:
    is_known = code in onnx.helper.get_all_tensor_dtypes()
    return CODINGS.get(onnx.helper.tensor_dtype_to_np_dtype(code).name) if is_known else None


def applies(name: str, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> bool:
    is_given = any(isinstance(x, Coded) for x in (*inputs, *attributes.values()))
    return is_given or (name in _TARGETS and coding_of(attributes.get(_TARGETS[name], 0)) is not None)


def apply(op: Op, schema: OpSchema, lower: Lower, inputs: Sequence[Any], attributes: dict[str, Any]) -> Any:
    """What `lower` would give if it knew these types. A result has the type that its schema ties it to."""
    code = attributes.get(_TARGETS.get(op.name, ""), 0)
    like = inputs[-1] if (op.name, len(inputs)) in (("CastLike", 2), ("QuantizeLinear", 3)) else None
    target, saturate = like.coding if isinstance(like, Coded) else coding_of(code), bool(attributes.get("saturate", 1))
    match op.name:
        case "Cast" | "CastLike":
            return _cast(op, inputs[0], target or (like.dtype if like else element_type(code)), saturate)
        case "BitCast":
            plain = onnx.helper.np_dtype_to_tensor_dtype(target.held.numpy) if target else code
            bits = lower(held(inputs[0]), to=plain)
            return Coded(bits, target) if target else bits
        case "QuantizeLinear" if target:
            return _quantised(*map(_decoded, inputs), coding=target, saturate=saturate, attributes=attributes)
        case "DequantizeLinear" if isinstance(getattr(inputs[0], "coding", None), Floats):
            x, scale = inputs[0].decoded(), inputs[1]  # The zero point of floats is 0.
            factor = expanded(pw.widen(_decoded(scale)), x, attributes.get("axis", 1), attributes.get("block_size", 0))
            wanted = attributes.get("output_dtype")
            return pw.cast(pw.mul(x, factor), element_type(wanted) if wanted else _decoded(scale).dtype)
    formal = [schema.inputs[min(at, len(schema.inputs) - 1)].type_str for at in range(len(inputs))]
    codings = {kind: x.coding for kind, x in zip(formal, inputs, strict=True) if isinstance(x, Coded)}
    if isinstance(value := attributes.get("value"), Coded):
        codings[schema.outputs[0].type_str] = value.coding
    unwrap: Callable[[Any], Any]
    wrap: Callable[[Node, Coding], Node]
    if op.name in _MOVING.split():
        unwrap, wrap = held, lambda x, _: x
    elif (
        CODINGS["uint64"] not in codings.values()
        or op.name in _WRAPPING.split()
        or (op.name, *codings) == ("Pow", "T1")
    ):
        unwrap, wrap = _decoded, lambda x, coding: coding.encode(x)
    elif op.name in _ORDERING.split():
        unwrap, wrap = lambda x: _flipped(x.bits) if isinstance(x, Coded) else x, lambda x, _: _flipped(x)
    else:
        return Coded(_unsigned(op.name, [x.bits for x in inputs], attributes), CODINGS["uint64"])
    found = lower(*map(unwrap, inputs), **{name: x.bits for name, x in attributes.items() if isinstance(x, Coded)})
    if found is NotImplemented:
        return found
    results = found if isinstance(found, list) else [found]
    kinds = [codings.get(schema.outputs[min(at, len(schema.outputs) - 1)].type_str) for at in range(len(results))]
    return [Coded(wrap(x, coding), coding) if coding else x for x, coding in zip(results, kinds, strict=True)]


def _decoded(x: Any) -> Any:
    return x.decoded() if isinstance(x, Coded) else x


def _flipped(bits: Node) -> Node:
    return pw.binary("xor", bits, _TOP)


def _cast(op: Op, x: Node | Coded, target: Coding | DType, saturate: bool) -> Node | Coded:
    value, wide = _decoded(x), target if isinstance(target, DType) else target.wide
    if isinstance(x, Coded) and x.coding.bits == 64 and wide.is_float:
        # Half of it fits int64, and keeping the last bit there lets it round as the whole would.
        half = pw.cast(pw.either(_shifted_right(value, 1), pw.both(value, 1)), wide.widened)
        value = pw.where(pw.lt(value, 0), pw.add(half, half), pw.cast(value, wide.widened))
    if not isinstance(target, DType):
        return Coded(target.encode(value, saturate), target)
    op.explicit_casts.add(result := pw.cast(value, target))
    return result


def _quantised(
    x: Node, scale: Node, zero: Node | None = None, *, coding: Coding, saturate: bool, attributes: Mapping[str, Any]
) -> Coded:
    along = x, attributes.get("axis", 1), attributes.get("block_size", 0)
    exact = element_type(attributes["precision"]) if attributes.get("precision") else scale.dtype
    scaled = pw.widen(pw.div(pw.cast(x, exact), pw.cast(expanded(scale, *along), exact)))
    scaled = pw.unary("round", scaled) if isinstance(coding, Integers) else scaled
    scaled = pw.add(scaled, pw.cast(expanded(zero, *along), scaled.dtype)) if zero else scaled
    return Coded(
        coding.encode(pw.clamp(scaled, *coding.bounds) if isinstance(coding, Integers) else scaled, saturate), coding
    )


def _shifted_right(x: Node, by: pw.Operand) -> Node:
    """With zeros from the left."""
    by = pw.cast(by, DType.int64)
    halved = pw.both(pw.binary("shr", x, 1), 2**63 - 1)
    return pw.where(pw.eq(by, 0), x, pw.binary("shr", halved, pw.sub(by, 1)))


def _unsigned(name: str, operands: Sequence[Node], attributes: Mapping[str, Any]) -> Node:
    """The ops on uint64 that need more than those on int64."""
    x, y = operands[0], operands[-1]
    match name:
        case "Abs":
            return x
        case "Sign":
            return pw.cast(pw.ne(x, 0), DType.int64)
        case "BitShift":
            return pw.binary("shl", x, y) if attributes["direction"] == "LEFT" else _shifted_right(x, y)
        case "Div" | "Mod":
            # Half of the dividend gives all of the quotient but its last bit. A divisor from 2^63 on goes at most once.
            estimate = pw.where(pw.lt(y, 0), 0, pw.mul(pw.binary("truncdiv", _shifted_right(x, 1), y), 2))
            is_short = pw.le(_flipped(y), _flipped(pw.sub(x, pw.mul(estimate, y))))
            quotient = pw.add(estimate, pw.cast(is_short, DType.int64))
            return quotient if name == "Div" else pw.sub(x, pw.mul(quotient, y))
    raise UnsupportedError("it is not supported for uint64")
