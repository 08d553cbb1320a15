"""A plan: the kernel calls of a whole graph, with a place in memory for each argument."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from satura.codegen.source import Launch, Reach, Source
from satura.ir.dtypes import DType
from satura.ir.nodes import Shape
from satura.ir.sizes import Size, Symbol


class Place(NamedTuple):
    """An input or an output by position, a constant or a slot by number, an offset in the arena, or the sizes."""

    kind: Literal["input", "output", "constant", "arena", "slot", "sizes"]
    at: int


@dataclass(frozen=True)
class Call:
    library: int
    name: str
    args: tuple[Place, ...]
    tasks: Size
    once: bool  # when the frozen inputs are bound
    launch: Launch | None = None  # on a GPU
    grid: tuple[int, ...] = ()
    reaches: tuple[Reach, ...] = ()
    seconds: float = 0.0  # as the search expects


@dataclass(frozen=True)
class Library:
    source: str
    code: bytes


@dataclass(frozen=True)
class Plan:
    """Plain data, so that it can go to a worker or a file."""

    inputs: tuple[int, ...]  # the positions of those that each call is given
    outputs: tuple[tuple[Shape, DType], ...]
    libraries: tuple[Library, ...]
    calls: tuple[Call, ...]
    constants: tuple[int, ...]  # the bytes of each
    arena: int
    scratch: int
    target: str = "cpu"  # the option `device` that it was made for
    symbols: tuple[Symbol, ...] = ()
    guards: tuple[Size, ...] = ()  # It serves those values of its symbols at which none of these is negative.
    slots: tuple[tuple[Size, ...], ...] = ()  # for tensors of symbolic size: the bytes of each that a slot holds
    scratches: tuple[Size, ...] = ()  # `scratch`, for the kernels where it is symbolic
    updated: tuple[int, ...] = ()  # the positions of the inputs that it writes
    megakernel: bool = False  # Tasks wait for the tasks that they need, and no barrier follows a kernel.
    cooperative: Call | None = None  # On CUDA, the megakernel: a call that does all that those of each run do.


@dataclass(frozen=True)
class Binary:
    """The native code of one region."""

    source: Source
    code: bytes
    overwritable: tuple[tuple[int, int], ...]
    seconds: tuple[float, ...] = ()  # that each function is expected to take
