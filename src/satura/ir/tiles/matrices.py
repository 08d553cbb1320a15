"""What a block must be like to run on a CPU's matrix registers. The scheduler and the printer both ask here."""

from typing import NamedTuple

from satura.ir.functions import DOTS
from satura.ir.index import Var
from satura.ir.tiles.nests import Buffer
from satura.ir.values.nodes import Apply, Load, PartialFold, Value

SIDE = 2  # A register tile is this many matrices high and wide, which with its factors takes all eight registers.


class MatrixProduct(NamedTuple):
    dot: str
    left: Buffer | Load  # varies along the rows
    right: Buffer | Load  # varies along the lanes
    is_swapped: bool  # The left one is the dot product's second operand.


def matrix_product(fold: Value, lanes: Var | None, rows: Var | None) -> MatrixProduct | None:
    """A sum of dot products whose words all come straight from memory."""
    match fold:
        case PartialFold("add", _, Apply(dot, (Buffer() | Load() as x, Buffer() | Load() as y))) if dot in DOTS:
            for left, right in ((x, y), (y, x)):
                if rows in left.axes - right.axes and lanes in right.axes - left.axes:
                    return MatrixProduct(dot, left, right, left is not x)
    return None
