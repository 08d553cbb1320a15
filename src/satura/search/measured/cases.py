"""From a region, the inputs on which `Harness` checks its candidates, each with the reference's results.
The *ordinary* case has small numbers, on which rounding hardly matters. Candidates are timed on it. The *wide* cases
have numbers that move running maxima, overflow a bare exponential and take the far branches of functions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from satura.ir.dtypes import Array, DType
from satura.ir.graph.nodes import Binary, Cast, Graph, Input, Node, Reduce, Scan, Scatter, Unary, View, walk
from satura.ir.graph.sampling import sample
from satura.runtime.memory import aligned_copy
from satura.search.measured.integers import IntegerInputs

_SAMPLED = 512  # elements of each output, about
_TOLERANCE = {DType.float16: 1e-2, DType.bfloat16: 4e-2, DType.float32: 1e-3, DType.float64: 1e-9}
# Signed inputs test more, but a result of NaN tests nothing, so the later ranges suit a root, an asin or an acosh.
_DOMAINS = ((-0.5, 0.5), (0.25, 1.25), (0.05, 0.95), (1.25, 2.25))
# Each is a shift and then a scale. The last makes entire rows negative, which a maximum that starts at zero gets wrong.
_STRETCHES = ((0, 8), (0, 64), (-1, 512))
_EXTREME = 1e30  # A sum beyond this, or under its reciprocal, may overflow in one right program and not in another.
# How far inputs are moved to see what rounding can do: a few steps of a narrow type, and a long sum's error in others.
_NUDGE = {DType.float16: 2.0**-8, DType.bfloat16: 2.0**-5, DType.float32: 2.0**-16, DType.float64: 2.0**-45}
_NUDGE_MARGIN = 4
_MOST_WEIGHTS = 1 << 20  # elements of a weight that wide cases may copy. An embedding table can take gigabytes.
_NOISE_PERIOD = 10_007  # A prime, so that no two rows are moved alike.


@dataclass(frozen=True)
class Case:
    inputs: list[Array]
    expected: list[Array]  # on the samples of each output
    slack: list[Array]  # for each sample, the error that is allowed on top of the tolerance
    extremes: int  # how many of the samples, and of the sums behind them, are near overflow or underflow


class Cases:
    def __init__(self, region: Graph, rounds: bool = False) -> None:
        """With `rounds`, products may round their factors to as few digits as a float16 has."""
        self._region, self._nodes = region, walk(region.outputs)
        self._generator = generator = np.random.default_rng(0)
        self._positions = [_positions(output.shape, generator) for output in region.outputs]
        self._sums = [[x for x in walk([output]) if _can_overflow(x)] for output in region.outputs]
        self._tolerances = [_by_narrowest_type(_TOLERANCE, output) for output in region.outputs]
        self._tolerances = [max(x, rounds * _TOLERANCE[DType.float16]) if x else 0 for x in self._tolerances]
        self._least_nudge = rounds * _NUDGE[DType.float16]
        self._integers = IntegerInputs(region, generator)
        # Weights are varied only if there are no other floats, since each candidate then has to pack them again.
        floats = [x for x in region.inputs if x.dtype.is_float]
        self._varied = [x for x in floats if not x.frozen] or [x for x in floats if x.size <= _MOST_WEIGHTS]
        self.ordinary, numbers = self._ordinary(floats)
        # Only inputs that candidates run on are copied to aligned memory, which is slow to get for large ones.
        self.wide = [replace(x, inputs=_aligned(x.inputs, self.ordinary.inputs)) for x in self._wide(numbers) if x]

    def accepts(self, case: Case, outputs: Sequence[Array]) -> bool:
        """Whether a candidate's outputs match the reference on the samples."""
        sampled = [output[np.ix_(*at)] for output, at in zip(outputs, self._positions, strict=True)]
        return all(map(_close, sampled, case.expected, self._tolerances, case.slack))

    def agree(self, outputs: Sequence[Array], others: Sequence[Array]) -> bool:
        """Whether two candidates match everywhere. That holds only for the ordinary case, which needs no slack."""
        return all(map(_close, outputs, others, self._tolerances))

    def _ordinary(self, floats: Sequence[Input]) -> tuple[Case, dict[Input, Array]]:
        """The case with the fewest NaNs, and the numbers in its varied inputs."""
        best: tuple[int, Case, dict[Input, Array]] | None = None
        for lo, hi in _DOMAINS:
            arrays: list[Array] = [np.empty(0)] * len(self._region.inputs)
            numbers: dict[Input, Array] = {}
            for x in floats:
                drawn = np.asarray(self._generator.random(x.shape, np.float32) * (hi - lo) + lo)
                arrays[x.position] = drawn.astype(x.dtype.numpy, copy=False)
                numbers |= {x: drawn} if x in self._varied else {}
            if (inputs := self._integers.ordinary(arrays)) is None:
                continue
            case = self._case(inputs)
            nans = sum(int(np.isnan(x.astype(np.float64)).sum()) for x in case.expected)
            best = best if best and best[0] <= nans else (nans, case, numbers)
            if not nans:
                break
        if best is None:
            raise ValueError("no inputs were found on which all indices are in range and no divisor is zero")
        return replace(best[1], inputs=list(map(aligned_copy, best[1].inputs))), best[2]

    def _wide(self, numbers: dict[Input, Array]) -> Iterator[Case | None]:
        # Sums and products behave alike at any scale, and only an exponential is ever rescaled.
        has_exp = any(isinstance(x, Unary) and x.fn == "exp" for x in self._nodes)
        count = len(_STRETCHES) if has_exp else int(not all(map(_is_polynomial, self._nodes)))
        for shift, scale in _STRETCHES[: count if numbers else 0]:
            stretched = {x: np.asarray((drawn + shift) * scale) for x, drawn in numbers.items()}
            yield self._with_slack(self.ordinary.inputs, stretched)
        # Wide integers have a case of their own, since as a mask they would hide what the floats do.
        if inputs := self._integers.wide(self.ordinary.inputs):
            yield self._with_slack(inputs, numbers)

    def _with_slack(self, inputs: list[Array], numbers: dict[Input, Array]) -> Case | None:
        """`inputs` with `numbers` put in, and slack for how far the reference moves when those are nudged both ways.

        There is none if right programs could differ on it by more than rounding, or if it would raise.
        """
        step = max(self._least_nudge, *(_by_narrowest_type(_NUDGE, x) for x in (*self._region.outputs, *numbers)))
        noise = self._generator.uniform(-1, 1, _NOISE_PERIOD) * step

        def moved(way: int) -> Case | None:
            arrays = list(inputs)
            for x, drawn in numbers.items():
                nudged = _scaled(drawn, 1 + way * noise, x.dtype) if way else drawn
                arrays[x.position] = nudged.astype(x.dtype.numpy, copy=False)
            case = self._case(arrays) if self._integers.allows(arrays, numbers) else None
            return case if case and case.extremes <= self.ordinary.extremes else None

        if not (case := moved(0)) or not numbers:
            return case
        if not ((up := moved(1)) and (down := moved(-1))):
            return None
        return replace(case, slack=list(map(_slack, case.expected, up.expected, down.expected)))

    def _case(self, inputs: list[Array]) -> Case:
        expected, extremes = [], 0
        for output, at, sums in zip(self._region.outputs, self._positions, self._sums, strict=True):
            samples, totals = sample(output, inputs, at, sums)
            expected.append(samples)
            extremes += int(np.count_nonzero(~(np.abs(samples.astype(np.float64)) < _EXTREME)))
            for size in (np.abs(x.astype(np.float64)) for x in totals):
                extremes += int(np.count_nonzero(~(size < _EXTREME) | (size > 0) & (size < 1 / _EXTREME)))
        return Case(inputs, expected, [np.zeros(())] * len(expected), extremes)


def _scaled(numbers: Array, factors: Array, dtype: DType) -> Array:
    """`numbers` times `factors`, which repeat. It works in place, since fresh memory is most of the cost."""
    product = np.resize(factors.astype(dtype.widened.numpy), numbers.shape)
    product *= numbers
    return product


def _aligned(arrays: Sequence[Array], already: Sequence[Array]) -> list[Array]:
    return [new if new is old else aligned_copy(new) for new, old in zip(arrays, already, strict=True)]


def _positions(shape: Sequence[int], generator: np.random.Generator) -> list[Array]:
    """A few positions along each dimension: both edges, where tiles are ragged, and some between."""
    count = min(12, round(_SAMPLED ** (1 / max(1, sum(size > 1 for size in shape)))))
    return [np.unique([0, size - 1, *generator.integers(size, size=max(1, count - 2))]) for size in shape]


def _can_overflow(node: Node) -> bool:
    return isinstance(node, Reduce) and node.fn in ("add", "mul") and node.dtype.is_float


def _is_polynomial(node: Node) -> bool:
    if isinstance(node, Cast):
        return node.dtype.is_float or not node.x.dtype.is_float
    if isinstance(node, Unary | Binary | Reduce | Scan | Scatter) and node.operands[0].dtype.is_float:
        return node.fn in ("add", "sub", "mul", "neg", "set", "dot_bf16", "pair_bf16")
    return True


def _by_narrowest_type(table: dict[DType, float], output: Node) -> float:
    """A result is no more exact than the narrowest type that it was rounded to on the way."""
    computed = [x for x in walk([output]) if not isinstance(x, Input | View)]
    return max(table.get(x.dtype, 0) for x in (output, *computed))


def _slack(expected: Array, up: Array, down: Array) -> Array:
    with np.errstate(invalid="ignore"):
        moves = [np.abs(x.astype(np.float64) - expected.astype(np.float64)) for x in (up, down)]
    return np.asarray(_NUDGE_MARGIN * np.nan_to_num(np.maximum(*moves), nan=0, posinf=0))


def _close(found: Array, expected: Array, tolerance: float, slack: Array | float = 0.0) -> bool:
    dtype = DType.of(found.dtype)
    if not dtype.is_float:
        return bool(((found == expected) | (np.asarray(slack) > 0)).all())
    found, expected = (np.asarray(x, dtype.widened.numpy) for x in (found, expected))
    scale = float(np.abs(expected).max(where=np.isfinite(expected), initial=0))
    # Denormal results have few digits, and a GPU may flush them to zero.
    tiny, eps = float(np.finfo(dtype.widened.numpy).smallest_normal), float(np.spacing(dtype.numpy.type(1)))
    floor = 2 * float(np.finfo(np.float16).smallest_subnormal) if dtype is DType.float16 else tiny / eps
    with np.errstate(all="ignore"):
        return bool(np.allclose(found, expected, rtol=0, atol=max(tolerance * scale, floor) + slack, equal_nan=True))
