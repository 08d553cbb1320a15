"""Random values for a region's integer inputs, which `Cases` asks for. They span all that its gathers, scatters and
divisions allow. An index may be any function of the inputs, so the ranges are found by trying them on the reference."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from satura.ir.dtypes import Array
from satura.ir.functions import DIVISIONS
from satura.ir.graph.nodes import Binary, Gather, Graph, Input, Node, Scatter, View, walk
from satura.ir.graph.reference import evaluate_boxes

_FAR = 1 << 24  # An input that may be this large is taken to be clamped or wrapped, and so to have no limit.
# The first ranges to try for every input. A divisor's is shifted by one, to leave out zero.
_STARTS = ((0, 1), (0, 0), *((1 << power, 1 << power) for power in range(24)))
_WIDE = 100


@dataclass(frozen=True)
class _Constraint:
    """A tensor that must index a dim of `size`, or that must have no zero if `size` is None."""

    node: Node
    size: int | None
    inputs: frozenset[Input]

    def holds(self, arrays: Sequence[Array]) -> bool:
        try:
            [values] = evaluate_boxes([self.node], arrays, {})
        except (IndexError, ZeroDivisionError):
            return False
        return bool(values.all() if self.size is None else ((values >= 0) & (values < self.size)).all())


class IntegerInputs:
    def __init__(self, region: Graph, generator: np.random.Generator) -> None:
        self._constraints = list(dict.fromkeys(_constraints(region)))
        self._fractions = {x: _fractions(x, generator) for x in region.inputs if not x.dtype.is_float}
        self._divisors = {x for each in self._constraints if each.size is None for x in each.inputs}
        self._indices = {x for each in self._constraints if each.size is not None for x in each.inputs}

    def allows(self, arrays: Sequence[Array], changed: Iterable[Input]) -> bool:
        """Whether no element of the region raises, given that none did before some inputs changed."""
        changed = set(changed)
        return all(x.holds(arrays) for x in self._constraints if x.inputs & changed)

    def ordinary(self, arrays: Sequence[Array]) -> list[Array] | None:
        """`arrays` with values for the integers, if any are allowed. All but indices are small, as masks must be."""
        arrays = list(arrays)
        for start in _STARTS:
            ranges = {x: _clamped(x, *(end + (x in self._divisors) for end in start)) for x in self._fractions}
            for x, ends in ranges.items():
                arrays[x.position] = self._drawn(x, *ends)
            if all(constraint.holds(arrays) for constraint in self._constraints):
                for x, ends in ranges.items():
                    if x in self._indices and x.dtype.is_integer:
                        arrays[x.position] = self._widest(x, *ends, arrays)
                return arrays
        return None

    def wide(self, arrays: Sequence[Array]) -> list[Array] | None:
        """`arrays` with large values of both signs for the integers that are not indices, if there are any."""
        arrays, free = list(arrays), [x for x in self._fractions if x.dtype.is_integer and x not in self._indices]
        for lo in (-_WIDE, 1):
            for x in free:
                arrays[x.position] = values = self._drawn(x, *_clamped(x, lo, _WIDE))
                if x in self._divisors:
                    values[values == 0] = 1
            if free and self.allows(arrays, free):
                return arrays
        return None

    def _widest(self, x: Input, lo: int, hi: int, arrays: Sequence[Array]) -> Array:
        def allowed(lo: int, hi: int) -> bool:
            return self.allows([*arrays[: x.position], self._drawn(x, lo, hi), *arrays[x.position + 1 :]], [x])

        sizes = sorted({each.size for each in self._constraints if each.size and x in each.inputs})
        least, most = _clamped(x, -max(_FAR, 4 * sizes[-1]), max(_FAR, 4 * sizes[-1]))
        hi = _furthest(lambda end: allowed(lo, end), hi, most, sizes)
        lo = -_furthest(lambda end: allowed(-end, hi), -lo, -least, sizes)
        return self._drawn(x, lo, hi)

    def _drawn(self, x: Input, lo: int, hi: int) -> Array:
        return np.asarray(lo + (self._fractions[x] * np.float64(hi - lo + 1)).astype(np.int64)).astype(x.dtype.numpy)


def _constraints(region: Graph) -> Iterable[_Constraint]:
    for node in walk(region.outputs):
        tensors: Iterable[tuple[Node, int | None]] = ()
        if isinstance(node, Gather | Scatter):
            tensors = zip(node.indices, node.x.shape, strict=True)
        elif isinstance(node, Binary) and node.fn in DIVISIONS and node.dtype.is_integer:
            tensors = [(node.y, None)]
        for tensor, size in tensors:
            if inputs := frozenset(x for x in walk([tensor]) if isinstance(x, Input)):
                yield _Constraint(_before_broadcast(tensor), size, inputs)


def _before_broadcast(node: Node) -> Node:
    while isinstance(node, View) and not node.valid and node.x.size <= node.size:
        node = node.x
    return node


def _fractions(x: Input, generator: np.random.Generator) -> Array:
    """Where in its range each element lies. The first and the last lie at its ends, and are always checked."""
    fractions = generator.random(x.size, np.float32)
    fractions[:1], fractions[-1:] = 0, np.nextafter(np.float32(1), np.float32(0))
    return fractions.reshape(x.shape)


def _clamped(x: Input, lo: int, hi: int) -> tuple[int, int]:
    if not x.dtype.is_integer:
        return 0, 1
    limits = np.iinfo(x.dtype.numpy)
    return max(limits.min, min(lo, limits.max)), min(hi, limits.max)


def _furthest(allowed: Callable[[int], bool], good: int, bad: int, sizes: Sequence[int]) -> int:
    """Bisect for the largest allowed bound from `good` to `bad`, first trying near the `sizes` of the indexed dims."""
    if allowed(bad):
        modest = max(good, min(bad, 2 * sizes[-1]))
        return modest if allowed(modest) else bad
    likely = [good + 1, *(size + step for size in sizes for step in (-1, 0, 1))]
    while bad - good > 1:
        end = next((end for end in likely if good < end < bad), (good + bad) // 2)
        good, bad = (end, bad) if allowed(end) else (good, end)
    return good
