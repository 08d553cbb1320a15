"""Splits the joint graph into a forward and a backward graph. The back end gives it to AOTAutograd.

PyTorch's minimum cut saves the fewest bytes that it can by computing pointwise ops again, but never a product or a
softmax. So where a product's result is far larger than its factors, this first prices that, and marks the ops.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._ops import OpOverload
from torch.utils.checkpoint import CheckpointPolicy

from satura.ir.dag import postorder
from satura.partition import prices
from satura.torch.joint import COPIES, PRODUCTS, Writer, aten, factors, first, is_tensor, is_view, unaliased, value
from satura.torch.softmax_parts import SOFTMAXES, take_apart

_LEAST_RATIO = 8  # Under it, the result takes little more room than all that is saved around it.
_PASSES = 5  # over a saved tensor: its new pages are cleared, it is written, and two products read it
_TIMES = 2  # A backward pass computes it for the sums along its rows, and again for those along its columns.
_POINTWISE = {*COPIES, aten.masked_fill.Scalar, aten.masked_fill.Tensor, aten.native_dropout_backward.default}
_POINTWISE |= {aten.triu.default, aten.tril.default}
_FACTORIES = {aten.ones, aten.zeros, aten.full, aten.arange, aten.scalar_tensor}
_SUMS = {aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim, aten.nll_loss_forward.default}
_PEAKS = {aten.amax.default, aten.logsumexp.default}
_BELOW_PEAK = "satura_below_peak"  # marks a subtraction that must not come out positive

Size = Callable[[fx.Node], int]


def partition(joint: fx.GraphModule, inputs: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    graph = joint.graph
    graph.eliminate_dead_code()
    for product in [node for node in graph.nodes if node.target in PRODUCTS and _is_forward(node)]:
        if (size := _sizes(product, grown=True)) and _is_wide(product, size) and _is_cheaper_again(product):
            _recompute(product, size)
    # A loss saves its scores rather than their logarithms, which the forward pass then never writes.
    for node in graph.find_nodes(op="call_function", target=aten._log_softmax.default):
        is_large = (size := _sizes(node)) and size(node) * value(node).element_size() > prices.CACHED_BYTES
        if is_large and _is_forward(node) and any(x.target is aten.nll_loss_forward.default for x in node.users):
            parts = take_apart(node)
            _mark(parts, parts)
    forward, backward = min_cut_rematerialization_partition(joint, inputs, **kwargs)
    _clamp(backward)
    return forward, backward


def _is_forward(node: fx.Node) -> bool:
    """Ops of the forward pass count only if the user has not said where they belong, as a checkpoint does."""
    return node.meta.get("partitioner_tag") == "is_forward" and "ac_graph_id" not in node.meta


def _sizes(node: fx.Node, grown: bool = False) -> Size | None:
    """What counts a tensor's elements, with no guard. With `grown`, a symbol that `node` holds twice is large."""
    count = value(node).numel() if is_tensor(node) and value(node).is_floating_point() else None
    if not isinstance(count, torch.SymInt):
        return None if not count else lambda x: _count(x, {})
    if count.node.hint is None:
        return None
    hints, powers = count.node.shape_env.backed_var_to_val, count.node.expr.as_powers_dict()
    larger = {x: max(hints[x], prices.GROWN) for x, power in powers.items() if grown and x in hints and power > 1}
    return lambda x: _count(x, larger)


def _count(node: fx.Node, larger: dict[Any, int]) -> int:
    count = value(node).numel() if is_tensor(node) else 0
    if isinstance(count, torch.SymInt):
        count = count.node.expr.subs(larger).subs(count.node.shape_env.backed_var_to_val)
        return int(count) if count.is_number else 0
    return int(count)


def _is_wide(node: fx.Node, size: Size) -> bool:
    return node.target in PRODUCTS and size(node) >= _LEAST_RATIO * max(map(size, factors(node)))


def _is_pointwise(node: fx.Node) -> bool:
    """Or a view, or a tensor of constants: whatever fuses with its users."""
    op = node.target
    if not isinstance(op, OpOverload) or op.namespace != "aten" or op._schema.is_mutable or not is_tensor(node):
        return False
    if torch.Tag.nondeterministic_seeded in op.tags or node.meta.get("recompute") is CheckpointPolicy.MUST_SAVE:
        return False
    return torch.Tag.pointwise in op.tags or op in _POINTWISE or op.overloadpacket in _FACTORIES or is_view(node)


def _is_dropout(node: fx.Node) -> bool:
    if node.target is not aten.native_dropout.default:
        return False
    _, chance, trains = node.args
    return isinstance(chance, float) and chance < 1 and trains is not False


def _family(product: fx.Node) -> tuple[list[fx.Node], list[fx.Node]]:
    """The tensors that follow from a product element by element, and the other ops that read them.

    What depends on an incoming gradient is left out.
    """
    tangents = [x for x in product.graph.find_nodes(op="placeholder") if "tangents" in x.name]
    backward = set(postorder(tangents, lambda x: x.users))

    def follows(node: fx.Node) -> bool:
        if node.target is operator.getitem:
            return bool(node.args[1] == 0) and _is_dropout(first(node))
        return _is_pointwise(node) or _is_dropout(node) or node.target in SOFTMAXES

    members = postorder([product], lambda node: [x for x in node.users if x not in backward and follows(x)])[::-1]
    readers = dict.fromkeys(x for node in members for x in node.users if x not in backward or x.op == "output")
    return members, [x for x in readers if x not in members and not _is_number_or_mask(x)]


def _is_number_or_mask(node: fx.Node) -> bool:
    return node.target in (aten.sym_size.int, aten.sym_numel.default, operator.getitem)


def _is_cheaper_again(product: fx.Node) -> bool:
    members, readers = _family(product)
    # If a mask of dropout is saved in any case, then memory grows with the square anyway.
    size = _sizes(product, grown=not any(map(_is_dropout, members)))
    assert size
    if not _is_wide(product, size) or any("ac_graph_id" in x.meta for x in members):
        return False
    if not all(_may_read(x, members, size) for x in readers):
        return False
    others = {x for node in members for x in node.all_input_nodes if x not in members}
    large = [x for x in _leaves(others) if prices.WIDE * size(x) > size(product)]
    if not all(x.op != "call_function" or value(x).dtype is torch.bool or _is_wide(x, size) for x in large):
        return False  # Another tensor as large would be saved in its place.
    steps = sum(prices.TRANSCENDENTAL if x.target in SOFTMAXES else not is_view(x) for x in members)
    ratio = size(product) / max(map(size, factors(product)))
    saving = prices.keeping(size(product) * value(product).element_size(), _PASSES, ratio)
    return bool(_TIMES * size(product) * (_depth(product) + steps) < saving)


def _depth(product: fx.Node) -> int:
    length = value(factors(product)[0]).size(-1)
    return int((length.node.hint or prices.GROWN) if isinstance(length, torch.SymInt) else length)


def _may_read(reader: fx.Node, members: list[fx.Node], size: Size) -> bool:
    """Whether `reader` gives something small, that stays right beside members which are rounded otherwise."""
    if prices.WIDE * size(reader) > size(members[0]):
        return False
    if reader.target in _PEAKS:
        return all(_subtracts(x, reader) for x in _users_past_views(reader) if x in members)
    return reader.target in PRODUCTS or reader.target in _SUMS


def _users_past_views(node: fx.Node) -> list[fx.Node]:
    views = postorder([node], lambda x: filter(is_view, x.users))
    return [user for x in views for user in x.users if not is_view(user)]


def _subtracts(node: fx.Node, peak: fx.Node) -> bool:
    """Whether `node` takes from each element the peak of its own row."""
    if node.target is not aten.sub.Tensor or node.kwargs or len(node.all_input_nodes) != 2:
        return False
    x, y = map(unaliased, node.all_input_nodes)
    if y.target is aten.unsqueeze.default and not (peak.args[2:] and peak.args[2]):
        rank = value(y).dim()
        is_restored = [dim % rank for dim in peak.args[1]] == [y.args[1] % rank] if peak.args[1:] else False  # type: ignore[union-attr]
        return is_restored and x is unaliased(first(peak)) and unaliased(first(y)) is peak
    return x is unaliased(first(peak)) and y is peak and value(y).dim() == value(x).dim()


def _cone(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    return postorder(nodes, lambda x: filter(is_tensor, x.all_input_nodes) if _is_pointwise(x) else ())


def _leaves(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    return [x for x in _cone(nodes) if is_tensor(x) and not _is_pointwise(x)]


def _recompute(product: fx.Node, size: Size) -> None:
    members, _ = _family(product)
    for dropout in filter(_is_dropout, members):
        _apply_mask_apart(dropout)
    for softmax in [x for x in members if x.target in SOFTMAXES]:
        take_apart(softmax)
    members, readers = _family(product)
    members = [x for x in members if not _is_dropout(x)]
    # A mask that is built from positions, or from small tensors, is built again too. Then it can also skip tiles.
    largest: dict[fx.Node, int] = {}
    for node in _cone(x for member in members[1:] for x in member.all_input_nodes if x not in members):
        below = [largest[x] for x in node.all_input_nodes if x in largest]
        largest[node] = max(below, default=0) if _is_pointwise(node) else size(node)
    built = [x for x, leaf in largest.items() if _is_pointwise(x) and prices.WIDE * leaf <= size(x)]
    _mark([*members, *built], readers)
    product.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE


def _apply_mask_apart(dropout: fx.Node) -> None:
    """Leave to dropout only its mask, which is saved. Applying that is then an op like any other."""
    parts = {user.args[1]: user for user in dropout.users}
    if 0 in parts and 1 in parts:
        dropout.append(parts[1])
        write, scale = Writer(parts[0]), 1 / (1 - dropout.args[1])  # type: ignore[operator]
        write.finish(write(aten.native_dropout_backward.default, first(dropout), parts[1], scale))


def _mark(members: list[fx.Node], readers: list[fx.Node]) -> None:
    """The pointwise ops among `members` are to be computed again, and the statistics among `readers` saved."""
    for node in filter(_is_pointwise, members):
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    for reader in (x for x in readers if x.target in _PEAKS or x.target in _SUMS):
        reader.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        for user in _users_past_views(reader) if reader.target in _PEAKS else ():
            user.meta[_BELOW_PEAK] = user in members and _subtracts(user, reader)


def _clamp(backward: fx.GraphModule) -> None:
    """A product that is computed again may round otherwise. Above its saved peak, an exponential could overflow."""
    for node in [x for x in backward.graph.nodes if x.meta.get(_BELOW_PEAK) and x.op == "call_function"]:
        write = Writer(node)
        write.finish(write(aten.clamp_max.default, write(aten.sub.Tensor, *node.args), 0))
    backward.recompile()
