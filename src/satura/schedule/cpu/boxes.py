"""The shape in memory of a tensor's tile, for `prefetch.py` and `tile_fetches.py`."""

from satura.ir.index import Index, Var
from satura.ir.sizes import symbols_in
from satura.ir.tiles.nests import Nest, extent, longest
from satura.targets.device import CACHE_LINE

Box = tuple[int, tuple[tuple[int, int], ...]]  # the bytes of a run, and the counts and distances of runs


def box_of(address: Index, itemsize: int, nest: Nest) -> Box | None:
    """Dims that adjoin or overlap, as a window's do, become one."""
    found = [(address.stride(axis) or 0, longest(nest, axis)) for axis in address.vars]
    if any(symbols_in(step, length) or step <= 0 for step, length in found):
        return None
    dims = [(itemsize, 1)]
    for step, length in sorted((step * itemsize, length) for step, length in found if length > 1):
        apart, count = dims[-1]
        if step % apart == 0 and step <= max(apart * count, CACHE_LINE * (len(dims) == 1)):
            dims[-1] = apart, count + step // apart * (length - 1)
        else:
            dims.append((step, length))
    return dims[0][1] * itemsize, tuple((count, step) for step, count in dims[1:])


def cut_axes(nest: Nest) -> list[tuple[int, Var, int]]:
    """The axes that a nest cuts, outermost first, each with the depth of its loop and the size of its tiles."""
    loops = ((depth, *each) for depth, x in enumerate(nest) for each in zip(x.band, x.sizes, strict=True))
    return [(depth, axis, size) for depth, axis, size in loops if size < extent(nest[:depth], axis)]
