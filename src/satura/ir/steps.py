"""A program in segments: the steps that run its graphs, and that read the sizes which data decides between them.

Steps name tensors by number, the program's inputs first. Each is written once. `partition/segments.py` makes the steps,
`runtime/segmented.py` follows them, and plan files hold them.
"""

from __future__ import annotations

from msgspec import Struct

from satura.ir.dtypes import DType
from satura.ir.sizes import Size, Symbol


class Run(Struct, frozen=True, tag=True):
    segment: int
    inputs: tuple[int, ...]  # those that are not frozen
    outputs: tuple[int, ...]
    sizes: tuple[int, ...]  # the program's number for each of the segment's symbols


class Read(Struct, frozen=True, tag=True):
    """Gives a symbol its value: that of a scalar, or with `dim` the size of a tensor."""

    symbol: int
    tensor: int
    dim: int | None
    layer: str


class Check(Struct, frozen=True, tag=True):
    guards: tuple[Size, ...]


class Switch(Struct, frozen=True, tag=True):
    """Takes `then`, unless the symbol is 0."""

    symbol: int
    then: tuple[Step, ...]
    otherwise: tuple[Step, ...]


class Move(Struct, frozen=True, tag=True):
    tensor: int
    source: int


class Join(Struct, frozen=True, tag=True):
    tensor: int
    parts: tuple[int, ...]
    dim: int


class Empty(Struct, frozen=True, tag=True):
    """A tensor with no elements, which needs no kernel."""

    tensor: int
    shape: tuple[Size, ...]
    dtype: DType


class Fail(Struct, frozen=True, tag=True):
    """The program reads an element of a tensor that has none."""

    layer: str


Step = Run | Read | Check | Switch | Move | Join | Empty | Fail


class Steps(Struct, frozen=True):
    steps: tuple[Step, ...]
    inputs: tuple[int, ...]  # the positions of those that each call is given
    outputs: tuple[int, ...]
    shapes: tuple[tuple[Size, ...], ...]  # of the outputs
    symbols: tuple[Symbol, ...]  # those that the inputs' shapes give
    guards: tuple[Size, ...]  # on those alone, so that a call can be refused before it begins
    draws: bool = False  # Its last input is the state of the random generator, which is not the caller's to give.
