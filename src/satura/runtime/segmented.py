"""Runs a program in segments: it follows the steps, and gives each segment the sizes that earlier ones have decided."""

import secrets
from collections.abc import Callable, Sequence
from itertools import count

import numpy as np

from satura.errors import ShapeError
from satura.ir.dtypes import Array
from satura.ir.graph.specialise import shape_at
from satura.ir.sizes import SYMBOL_LIMIT, evaluate, symbols_in
from satura.ir.steps import Check, Empty, Fail, Join, Move, Read, Run, Step, Steps, Switch

# It takes a segment's number, the addresses of its inputs and the values of its symbols, and gives its outputs.
RunSegment = Callable[[int, Sequence[int], Sequence[int]], Sequence[Array]]


class UnservedError(ShapeError):
    """Data gave sizes that the program was not compiled for."""


class Generator:
    """The state from which a program's random numbers follow: a seed, and the number of the call."""

    def __init__(self, seed: int | None = None) -> None:
        self._seed, self._calls = secrets.randbits(64) if seed is None else seed, count()

    def advanced(self) -> Array:
        return np.array([self._seed, next(self._calls)], np.uint64).view(np.int64)


def follow(
    program: Steps, run: RunSegment, addresses: Sequence[int], sizes: Sequence[int], generator: Generator | None = None
) -> tuple[list[Array], dict[int, int]]:
    """The outputs and the values of all symbols, given the inputs' addresses and the values that their shapes give."""
    places, values, tensors, layers = dict(enumerate(addresses)), dict(enumerate(sizes)), dict[int, Array](), {}
    if program.draws:
        tensors[len(addresses)] = (generator or Generator()).advanced()

    def take(steps: Sequence[Step]) -> None:
        for step in steps:
            match step:
                case Run(segment, inputs, outputs, symbols):
                    given = [tensors[x].ctypes.data if x in tensors else places[x] for x in inputs]
                    tensors.update(zip(outputs, run(segment, given, [values[x] for x in symbols]), strict=True))
                case Read(symbol, tensor, dim, layer):
                    value = values[symbol] = int(tensors[tensor]) if dim is None else tensors[tensor].shape[dim]
                    layers[symbol] = layer
                    if not 0 <= value <= SYMBOL_LIMIT:
                        raise ShapeError(f"{layer}: data gives a size of {value:,}, outside 0 to {SYMBOL_LIMIT:,}")
                case Check(guards):
                    for guard in (x for x in guards if evaluate(x, values) < 0):
                        numbers = sorted(x.number for x in symbols_in(guard) if x.number in layers)
                        found = ", ".join(f"{values[x]:,} in {layers[x]}" for x in numbers)
                        raise UnservedError(f"data gives sizes that do not fit the ops which use them: {found}")
                case Switch(symbol, then, otherwise):
                    take(then if values[symbol] else otherwise)
                case Move(tensor, source):
                    tensors[tensor] = tensors[source]
                case Join(tensor, parts, dim):
                    tensors[tensor] = np.concatenate([tensors[x] for x in parts], dim)
                case Empty(tensor, shape, dtype):
                    tensors[tensor] = np.empty(shape_at(shape, values), dtype.numpy)
                case Fail(layer):
                    raise UnservedError(f"{layer}: data gives a size of 0, and a later op needs an element")

    take(program.steps)
    results: list[Array] = []
    for tensor in map(tensors.__getitem__, program.outputs):
        results.append(tensor.copy() if any(tensor is x for x in results) else tensor)
    return results, values
