"""Takes a softmax of the joint graph apart, into two statistics for each row and pointwise ops. The statistics can then
be saved, and the rest computed again. `recomputing` calls it."""

import operator
from math import inf

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from satura.torch.joint import Writer, aten, factors, first, is_view, original, unaliased, value

SOFTMAXES = {aten._softmax.default, aten._safe_softmax.default, aten._log_softmax.default}


def take_apart(softmax: fx.Node) -> list[fx.Node]:
    """Gives the new ops of the forward pass. They lower to the primitives that the softmax would have."""
    write, result = Writer(softmax), value(softmax)
    dim = operator.index(softmax.args[1]) % result.dim()  # type: ignore[arg-type]
    x = write.widen(write.cast(first(softmax), result.dtype))
    peak = write(aten.amax.default, x, [dim], True)
    centred = write(aten.sub.Tensor, x, peak)
    weights = write(aten.exp.default, centred)
    total = write(aten.sum.dim_IntList, weights, [dim], True)
    if softmax.target is aten._log_softmax.default:
        logarithm = write(aten.log.default, total)
        new = write(aten.sub.Tensor, centred, logarithm)
        for loss in [user for user in softmax.users if user.target is aten.nll_loss_forward.default]:
            if result.dim() == 2 and dim == 1 and first(loss) is softmax:
                _pick_early(loss, x, peak, logarithm)
    else:
        new = write(aten.mul.Tensor, weights, write(aten.reciprocal.default, total))
        if softmax.target is aten._safe_softmax.default:
            new = write(aten.masked_fill.Scalar, new, write(aten.eq.Scalar, peak, -inf), 0)
        for gradient in _gradients(softmax) if dim == result.dim() - 1 else ():
            _sum_over_result(gradient, softmax, peak)
    write.finish(write.cast(new, result.dtype))
    return write.written


def _pick_early(loss: fx.Node, x: fx.Node, peak: fx.Node, logarithm: fx.Node) -> None:
    """Have the loss read one score of each row, found by a masked sum, since a gather would need them all in memory."""
    write, (scores, target) = Writer(loss), loss.all_input_nodes[:2]
    sizes = write.sizes(x)
    classes = write(aten.arange.default, sizes[1], dtype=torch.int32, device=value(x).device)
    others = write(aten.ne.Tensor, classes, write(aten.unsqueeze.default, write.cast(target, torch.int32), 1))
    picked = write(aten.sum.dim_IntList, write(aten.masked_fill.Scalar, x, others, 0), [1], True)
    picked = write(aten.sub.Tensor, write(aten.sub.Tensor, picked, peak), logarithm)
    # The loss still checks each target against the length of a row, and weighs it.
    loss.update_arg(0, write(aten.expand.default, write.cast(picked, value(scores).dtype), sizes))


def _gradients(softmax: fx.Node) -> list[fx.Node]:
    found = softmax.graph.find_nodes(op="call_function", target=aten._softmax_backward_data.default)
    return [node for node in found if unaliased(node.all_input_nodes[-1]) is softmax and _is_over_rows(node)]


def _is_over_rows(gradient: fx.Node) -> bool:
    return gradient.args[2] in (-1, value(gradient).dim() - 1)


def _sum_over_result(gradient: fx.Node, softmax: fx.Node, peak: fx.Node) -> None:
    """The gradient is `p * (g - sum(g * p))`. If `g = d @ v.T` and `p @ v` is known, that sum is `sum(d * (p @ v))`.

    This exchanges two sums, and the short one that is left needs no pass over `g` ahead of the others.
    """
    incoming, weights = first(gradient), gradient.all_input_nodes[-1]
    source, dropped = _before_dropout(incoming)
    if source.target not in (aten.mm.default, aten.bmm.default) or not _is_transpose(factors(source)[1]):
        return
    of_result, v = factors(source)[0], first(factors(source)[1])
    for result in v.users:
        is_product = result.target is source.target and result.args[1] is v
        if is_product and _before_dropout(first(result), until=softmax) == (softmax, dropped):
            if not _same_shape(result, of_result) or not result < gradient:
                continue
            write = Writer(gradient)
            terms = write(aten.mul.Tensor, write.widen(of_result), write.widen(result))
            sums = write(aten.view.default, write(aten.sum.dim_IntList, terms, [-1], True), write.sizes(peak))
            centred = write(aten.sub.Tensor, write.widen(incoming), sums)
            write.finish(write.cast(write(aten.mul.Tensor, write.widen(weights), centred), value(gradient).dtype))
            return


def _before_dropout(node: fx.Node, until: fx.Node | None = None) -> tuple[fx.Node, tuple[object, ...]]:
    """The tensor behind reshapes, casts and a masking as by dropout, with that mask and its scale."""
    node = original(node)
    if node is not until and node.target is aten.native_dropout_backward.default:
        return original(first(node)), (unaliased(node.all_input_nodes[1]), node.args[2])
    return node, ()


def _is_transpose(node: fx.Node) -> bool:
    """Whether it exchanges the last two dims."""
    if not is_view(node):
        return False
    rank = value(node).dim()
    swapped = {dim % rank for dim in node.args[1:]} if node.target is aten.transpose.int else set()
    return node.target is aten.t.default or swapped == {rank - 2, rank - 1}


def _same_shape(x: fx.Node, y: fx.Node) -> bool:
    return all(statically_known_true(a == b) for a, b in zip(value(x).shape, value(y).shape, strict=True))
