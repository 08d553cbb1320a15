"""NumPy's `x[key]` as views and a gather, for `Tensor.__getitem__`."""

from collections.abc import Sequence
from types import EllipsisType

from satura.composite import indexing, views
from satura.errors import UnsupportedError
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Node, constant

Key = int | slice | Node | EllipsisType | None


def subscript(x: Node, keys: Sequence[Key]) -> Node:
    if any(isinstance(key, bool) or (isinstance(key, Node) and key.dtype is DType.bool) for key in keys):
        raise UnsupportedError("indexing by a mask gives a shape that depends on data; use where")
    spare = len(x.shape) - sum(key is not None and key is not ... for key in keys)
    if spare < 0 or keys.count(...) > 1:
        raise IndexError(f"too many indices for shape {x.shape}")
    gathers = any(isinstance(key, Node) for key in keys)
    chosen: list[Node | None] = []
    for key in keys:
        dim = len(chosen)
        match key:
            case EllipsisType():
                chosen += [None] * spare
            case None:
                x = views.unsqueeze(x, dim)
                chosen.append(None)
            case slice():
                step = 1 if key.step is None else key.step
                x = views.narrow(x, dim, *views.sliced(x.shape[dim], key.start, key.stop, step))
                chosen.append(None)
            case Node():
                chosen.append(indexing.wrap(key, x.shape[dim]))
            case _:
                x = views.take_one(x, dim, key)
                if gathers:  # Beside an array, NumPy takes an integer for an advanced index too.
                    x = views.unsqueeze(x, dim)
                    chosen.append(constant(0, DType.int64))
    return indexing.gather(x, indexing.advanced(x.shape, chosen)) if gathers else x
