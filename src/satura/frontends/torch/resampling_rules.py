"""Rules that lower ATen's padding modes and grid sampling to primitives. See `table.py`."""

from collections.abc import Sequence
from functools import partial

from satura.composite import pointwise as pw
from satura.composite import resampling, views
from satura.frontends.torch.specs import Spec
from satura.frontends.torch.table import lowers
from satura.ir.graph.nodes import Node

_TAPS = (2, 1, 4)  # by ATen's number of the mode: bilinear, nearest, bicubic
_ZEROS, _REFLECTION = 0, 2


def _padded(border: resampling.Border, out: Spec, x: Node, widths: Sequence[int]) -> Node:
    return resampling.padded(x, out.shape, widths[::2][::-1], border)


lowers("reflection_pad1d reflection_pad2d reflection_pad3d")(partial(_padded, resampling.reflected_once))
lowers("replication_pad1d replication_pad2d replication_pad3d")(partial(_padded, resampling.clamped))


@lowers("grid_sampler_2d grid_sampler_3d")
def _grid_sample(out: Spec, x: Node, grid: Node, mode: int, padding: int, align_corners: bool) -> Node:
    count = _TAPS[mode]

    def locate(coordinate: Node, size: int) -> Node:
        point = resampling.grid_point(coordinate, size, align_corners)
        # A cubic filter applies the border to each of its taps, and the others apply it to the point.
        if padding == _ZEROS or count == 4:
            return point
        point = _reflected(point, size, align_corners) if padding == _REFLECTION else point
        return pw.clamp(point, 0, size - 1)

    reflection = resampling.reflected if align_corners else resampling.mirrored
    border = None if padding == _ZEROS else reflection if padding == _REFLECTION and count == 4 else resampling.clamped
    return resampling.sampled(pw.widen(x), grid, locate, count, border)


def _reflected(point: Node, size: int, align_corners: bool) -> Node:
    """Mirrored in the centres of the outermost elements, or else in their outer edges."""
    low, period = (0, views.larger(2 * size - 2, 1)) if align_corners else (-0.5, 2 * size)
    distance = pw.absolute(pw.sub(point, low))
    phase = pw.sub(distance, pw.mul(pw.unary("floor", pw.div(distance, period)), period))
    return pw.add(pw.minimum(phase, pw.sub(period, phase)), low)
