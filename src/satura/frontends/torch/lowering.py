"""Lowers one ATen op to primitives, by its rule or else through PyTorch's decomposition. The partitioner calls it."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

from satura.composite import pointwise as pw
from satura.composite import views
from satura.errors import SaturaError, UnsupportedError
from satura.frontends.torch import (  # noqa: F401  Importing them fills the table of rules.
    compaction_rules,
    gradient_rules,
    layer_rules,
    movement_rules,
    pointwise_rules,
    reduction_rules,
    resampling_rules,
    sorting_rules,
)
from satura.frontends.torch.control import CONTROL, lower_control
from satura.frontends.torch.foreach import foreach_decomposition
from satura.frontends.torch.recurrent import recurrent_decomposition
from satura.frontends.torch.specs import TORCH_DTYPES, Describer, Foreign, Spec, dtype_of
from satura.frontends.torch.symbols import SYMBOLIC, TorchSizes
from satura.frontends.torch.table import rule_for
from satura.ir.graph.nodes import Node, constant
from satura.ir.sizes import Symbolic

# Decompositions are written in terms of each other, now and then in a circle.
_MAX_DEPTH = 8


def lower(
    op: Any,
    out: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    depth: int = 0,
    describe: Describer | None = None,
) -> Any:
    """The node, or list of nodes, for `op`. `out` describes its result. Raises UnsupportedError.

    An op with subgraphs needs `describe`, for their values.
    """
    if op is operator.getitem:
        if args[0][args[1]] is None:
            raise UnsupportedError("one of its results")
        return args[0][args[1]]
    for value in tree_leaves([out, args, kwargs]):
        if isinstance(value, Foreign):
            raise UnsupportedError(value.reason)
        if isinstance(value, complex):
            raise UnsupportedError("a complex number")
    if isinstance(op, HigherOrderOperator) and op.__name__ in CONTROL and describe and not any(kwargs.values()):
        return _conformed(lower_control(op.__name__, partial(_lower_module, describe=describe, depth=depth), args), out)
    if not isinstance(op, OpOverload) or op._schema.is_mutable or out is None:
        raise UnsupportedError("")  # It is there for an effect, such as an assertion.
    refusal = ""
    if rule := rule_for(op):
        try:
            return _conformed(rule(out, *args, **kwargs), out)
        except SaturaError as error:
            refusal = str(error)
    if depth < _MAX_DEPTH and (decomposition := _decomposition(op)):
        try:
            return _conformed(_lower_decomposed(decomposition, args, kwargs, depth + 1), out)
        except UnsupportedError:
            pass  # The user is told of the op that they wrote, not of its parts.
    raise UnsupportedError(refusal)


def _conformed(result: Any, out: Any) -> Any:
    """`result`, checked against the shapes in `out` and cast to its dtypes."""
    if result is None or out is None:
        return None
    if not isinstance(out, Spec):
        if not isinstance(out, list) or not isinstance(result, list | tuple) or len(result) != len(out):
            raise UnsupportedError("a result that is not a tensor")
        return [_conformed(part, spec) for part, spec in zip(result, out, strict=True)]
    if not views.same_shape(result.shape, out.shape):
        raise UnsupportedError(f"a result of shape {out.shape}")
    if result.shape != out.shape:
        result = views.view(result, out.shape, views.positions(out.shape))
    return pw.cast(result, out.dtype) if result.size else constant(0, out.dtype, out.shape)


@cache
def _decomposition(op: OpOverload) -> Callable[..., Any] | None:
    if own := recurrent_decomposition(op):
        return own
    if torch._C._dispatch_has_kernel(op._name) and op._can_decompose():
        return op.decompose
    return decomposition_table.get(op) or foreach_decomposition(op)


@dataclass(frozen=True)
class _Call:
    """What a decomposition's trace depends on. Repeated layers make equal calls, which are traced once."""

    fn: Callable[..., Any]
    text: str  # of the arguments' structure
    forms: tuple[Any, ...]
    default_dtype: torch.dtype
    arguments: tuple[list[Any], TreeSpec] = field(compare=False)


def _form(leaf: Any) -> Any:
    """As text, -0.0 is not 0.0, True is not 1, and NaN is itself."""
    if isinstance(leaf, Node):
        return leaf.shape, leaf.dtype
    return leaf if isinstance(leaf, Symbolic) else repr(leaf)


def _lower_decomposed(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], depth: int) -> Any:
    """Trace the decomposition `fn` on fake tensors, and lower each op of the trace."""
    leaves, structure = tree_flatten((args, dict(kwargs)))
    wanted = _Call(fn, repr(structure), tuple(map(_form, leaves)), torch.get_default_dtype(), (leaves, structure))
    module, sizes = _traced(wanted)
    sizes.keep_guards()
    return _lower_module(module, [x for x in leaves if isinstance(x, Node | Symbolic)], Describer(sizes.values), depth)


@lru_cache(maxsize=512)
def _traced(wanted: _Call) -> tuple[fx.GraphModule, TorchSizes]:
    (leaves, structure), sizes = wanted.arguments, TorchSizes()
    places = [n for n, leaf in enumerate(leaves) if isinstance(leaf, Node | Symbolic)]

    def example(x: Any) -> Any:
        return sizes.tensor(x.shape, TORCH_DTYPES[x.dtype]) if isinstance(x, Node) else sizes(x)

    def call(*traced: Any) -> Any:
        given = dict(zip(places, traced, strict=True))
        args, kwargs = tree_unflatten([given.get(n, leaf) for n, leaf in enumerate(leaves)], structure)
        return wanted.fn(*args, **kwargs)

    try:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            with FakeTensorMode(shape_env=sizes.env):
                examples = [example(leaves[n]) for n in places]
            module = make_fx(dispatch_functionalize(call, FunctionalTensorMode()), tracing_mode="fake")(*examples)
    except Exception as error:  # A decomposition may decline, or need data, in any way that it likes.
        raise UnsupportedError("") from error
    module.graph.eliminate_dead_code()
    return module, sizes


def _lower_module(module: fx.GraphModule, args: Sequence[Any], describe: Describer, depth: int) -> Any:
    given = iter(args)
    values: dict[fx.Node, Any] = {}
    for node in module.graph.nodes:
        inner_args, inner_kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "placeholder":
            values[node] = next(given)
        elif node.op == "get_attr":
            held = getattr(module, node.target)
            values[node] = (
                held if isinstance(held, fx.GraphModule) else as_constant(held) or Foreign("a constant tensor")
            )
        elif isinstance(node.meta.get("val"), (*SYMBOLIC, int)):
            values[node] = describe(node.meta["val"])
        elif node.target is operator.getitem and node.meta.get("val") is None:
            values[node] = None  # A gradient that was not asked for.
        elif node.op == "call_function" and node.target is not torch.ops.aten._assert_tensor_metadata.default:
            values[node] = lower(node.target, describe(node.meta.get("val")), inner_args, inner_kwargs, depth, describe)
    return inner_args[0]  # The last node is the graph's output.


def as_constant(value: Any) -> Node | None:
    """A tensor of one element that is part of a graph, as a Constant."""
    if type(value) is not torch.Tensor or value.numel() != 1 or not isinstance(Describer()(value), Spec):
        return None
    return constant(value.item(), dtype_of(value.dtype), tuple(value.shape))
