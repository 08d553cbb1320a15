"""The gradients of normalisations, from the statistics that the forward pass has kept. Each gives those of the input,
the weight and the bias, in 32 bits or more."""

from math import prod

from satura.composite import pointwise as pw
from satura.composite import views
from satura.composite.reductions import Dims, affine, broadcast_back, count, fold, keep_dims
from satura.ir.graph.nodes import Node


def layer_norm(grad: Node, x: Node, over: Dims, mean: Node, scale: Node, weight: Node | None) -> list[Node]:
    """`over` are the last dims. `mean` and `scale`, the inverse deviation, broadcast to `x`."""
    grad, x, mean, scale = map(pw.widen, (grad, x, mean, scale))
    normal, weighted = pw.mul(pw.sub(x, mean), scale), affine(grad, weight, None)
    shift, slope = (
        broadcast_back(pw.div(fold(terms, "add", over), count(x, over)), x, over)
        for terms in (weighted, pw.mul(weighted, normal))
    )
    rows = tuple(range(len(x.shape) - len(over)))
    of_input = pw.mul(pw.sub(pw.sub(weighted, shift), pw.mul(normal, slope)), scale)
    return [of_input, fold(pw.mul(grad, normal), "add", rows), fold(grad, "add", rows)]


def group_norm(grad: Node, x: Node, mean: Node, scale: Node, weight: Node | None) -> list[Node]:
    """`mean` and `scale` are (batch, groups). One pass sums over each plane, and the other sums are of those."""
    shape, (batch, groups) = x.shape, mean.shape
    grouped = (batch, groups, shape[1] // groups, prod(shape[2:]))
    grad, x = (views.reshape(pw.widen(side), grouped) for side in (grad, x))
    mean, scale = (views.reshape(pw.widen(side), (batch, groups, 1, 1)) for side in (mean, scale))
    weight = weight and views.reshape(weight, (groups, grouped[2], 1))

    def group_mean(sums: Node) -> Node:
        return pw.div(keep_dims(fold(affine(sums, weight, None), "add", (2, 3)), x, (2, 3)), count(x, (2, 3)))

    plain, against = (keep_dims(fold(terms, "add", (3,)), x, (3,)) for terms in (grad, pw.mul(grad, pw.sub(x, mean))))
    against = pw.mul(against, scale)
    shift, slope = pw.mul(group_mean(plain), scale), pw.mul(pw.mul(group_mean(against), scale), scale)
    # The difference is turned round, since one that both passes shared would be stored between them.
    of_input = pw.add(pw.sub(pw.mul(grad, affine(scale, weight, None)), shift), pw.mul(pw.sub(mean, x), slope))
    return [
        views.reshape(of_input, shape),
        *(views.reshape(fold(y, "add", (0,)), shape[1:2]) for y in (against, plain)),
    ]
