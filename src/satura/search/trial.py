"""Checking and timing the candidates of one region, on inputs made for the purpose. This runs in the worker."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from satura.cost.device import Device
from satura.ir.arithmetic import binary
from satura.ir.dtypes import DType
from satura.ir.nodes import Binary, Graph, Input, Node, View, walk
from satura.ir.sampling import sample
from satura.ir.specialise import hints, specialised
from satura.runtime.binding import Runnable, bind
from satura.runtime.gpu.executable import GpuExecutable
from satura.runtime.memory import aligned_copy
from satura.runtime.plan import Plan
from satura.search.fences import run_fenced

Array = NDArray[Any]

_SAMPLED = 512  # elements of each output, about
_POISON = 0x7F  # In every byte, this is a huge number in each type.
_TOLERANCE = {DType.float16: 1e-2, DType.bfloat16: 4e-2, DType.float32: 1e-3, DType.float64: 1e-9}
_TURN_SECONDS = 0.008
_MOST_COPIES = 32


class Trial:
    def __init__(self, region: Graph, device: Device, weights: int) -> None:
        self.sizes = hints(region)
        region = specialised(region, self.sizes)
        self.region, self.device = region, device
        generator = np.random.default_rng(0)
        self.positions = [_positions(output.shape, generator) for output in region.outputs]
        self.tolerances = [_tolerance(output) for output in region.outputs]
        has_pairs = any(isinstance(x, Binary) and x.fn == "dot_bf16" for x in walk(region.outputs))
        # Signed inputs test more, but a logarithm or a root of them would test nothing, and an index would raise.
        for positive in (False, True):
            self.inputs = [_random(x, generator, positive, has_pairs) for x in region.inputs]
            try:
                self.expected = [
                    sample(x, self.inputs, at) for x, at in zip(region.outputs, self.positions, strict=True)
                ]
            except (IndexError, ZeroDivisionError):
                if positive:
                    raise
                continue
            if not any(np.isnan(x.astype(np.float64)).any() for x in self.expected):
                break
        self.addresses = [
            array.ctypes.data for x, array in zip(region.inputs, self.inputs, strict=True) if not x.frozen
        ]
        # In the model other weights push these out of the cache between calls. Here copies of them do.
        frozen = {x.position: self.inputs[x.position] for x in region.inputs if x.frozen}
        own = sum(array.nbytes for array in frozen.values())
        copies = min(_MOST_COPIES, min(weights, 2 * device.caches[2]) // own) if own and not device.gpu else 1
        self.frozen = [frozen] + [{at: aligned_copy(array) for at, array in frozen.items()} for _ in range(copies - 1)]
        self.first: list[Array] | None = None
        self.passed: dict[str, list[Runnable]] = {}

    def check(self, name: str, plan: Plan) -> bool:
        """Whether a candidate matches the reference on the samples, and the first that did so everywhere else."""
        executable = bind(plan, self.frozen[0], self.device.cores)
        _poison(executable.run(self.addresses, self.sizes))  # The next call gets this memory back.
        outputs = executable.run(self.addresses, self.sizes)
        sampled = [output[np.ix_(*at)] for output, at in zip(outputs, self.positions, strict=True)]
        for found, expected in ((sampled, self.expected), (outputs, self.first or outputs)):
            if not all(map(_close, found, expected, self.tolerances)):
                return False
        self.first = self.first or outputs
        self.passed[name] = [executable, *(bind(plan, frozen, self.device.cores) for frozen in self.frozen[1:])]
        return True

    def fence(self, plan: Plan) -> None:
        run_fenced(plan, self.inputs)

    def time(self, names: Sequence[str], turns: int) -> list[float]:
        """The seconds of each candidate, in alternating turns, since the machine's speed drifts. Others are let go."""
        self.passed = {name: self.passed[name] for name in names}
        seconds = [[self._turn(self.passed[name]) for name in names] for _ in range(turns)]
        # Each turn is compared with itself, and then scaled to a typical one.
        typical = statistics.median(min(turn) for turn in seconds)
        return [typical * statistics.median(turn[at] / min(turn) for turn in seconds) for at in range(len(names))]

    def _turn(self, copies: list[Runnable]) -> float:
        if isinstance(copies[0], GpuExecutable):
            return copies[0].seconds()
        times: list[float] = []
        while sum(times) < _TURN_SECONDS or (len(times) < 2 and times[0] < 10 * _TURN_SECONDS):
            copies.append(copies.pop(0))
            start = time.perf_counter()
            copies[0].run(self.addresses, self.sizes)
            times.append(time.perf_counter() - start)
        return statistics.median_low(times)


def _positions(shape: Sequence[int], generator: np.random.Generator) -> list[Array]:
    """A few positions along each dimension: both edges, where tiles are ragged, and some between."""
    count = min(12, round(_SAMPLED ** (1 / max(1, sum(size > 1 for size in shape)))))
    return [np.unique([0, size - 1, *generator.integers(size, size=max(1, count - 2))]) for size in shape]


def _random(node: Input, generator: np.random.Generator, positive: bool, has_pairs: bool) -> Array:
    """With `has_pairs`, a float32 is a modest number whether it is read whole or as two bfloat16."""
    if not node.dtype.is_float:
        whole = (
            generator.integers(0, 2, node.shape) if node.dtype is DType.bool or not positive else np.ones(node.shape)
        )
        return aligned_copy(np.asarray(whole).astype(node.dtype.numpy))
    numbers = np.asarray(generator.random(node.shape, np.float32))
    numbers = np.asarray(numbers + 0.25 if positive else numbers - 0.5).astype(node.dtype.numpy, copy=False)
    return aligned_copy(
        binary("pair_bf16", numbers / 3, numbers) if has_pairs and node.dtype is DType.float32 else numbers
    )


def _poison(outputs: Sequence[Array]) -> None:
    for output in outputs:
        output.reshape(-1).view(np.uint8)[...] = _POISON


def _tolerance(output: Node) -> float:
    """A result is no more exact than the narrowest type that it was rounded to on the way."""
    computed = [x for x in walk([output]) if not isinstance(x, Input | View)]
    return max(_TOLERANCE.get(x.dtype, 0) for x in (output, *computed))


def _close(found: Array, expected: Array, tolerance: float) -> bool:
    dtype = DType.of(found.dtype)
    if not dtype.is_float:
        return bool(np.array_equal(found, expected))
    found, expected = (np.asarray(x, dtype.widened.numpy) for x in (found, expected))
    scale = float(np.abs(expected).max(where=np.isfinite(expected), initial=0))
    with np.errstate(all="ignore"):
        return bool(np.allclose(found, expected, rtol=0, atol=tolerance * scale, equal_nan=True))
