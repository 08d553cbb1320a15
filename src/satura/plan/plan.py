"""A plan: the kernel calls of a graph, with a place for each argument. linking.py makes it, and a runtime runs it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from msgspec import Struct, field

from satura.codegen.source import Footprint, Launch, Source
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Shape
from satura.ir.sizes import Size, Symbol, evaluate
from satura.ir.steps import Steps
from satura.plan.memory import LiveRange

T = TypeVar("T")


class Place(NamedTuple):
    """An input or an output by position, a constant or a slot by number, an offset in the arena, or the sizes."""

    kind: Literal["input", "output", "constant", "arena", "slot", "sizes"]
    at: int


class Call(Struct, frozen=True):
    """One kernel of a library, with the place of each of its arguments."""

    library: int
    name: str
    args: tuple[Place, ...]
    tasks: Size
    once: bool  # It runs when the weights are bound, and not in each call.
    launch: Launch | None = None  # on a GPU
    grid: tuple[int, ...] = ()  # as in `Function`
    footprints: tuple[Footprint, ...] = field(default=(), name="reaches")  # `name` is its key in plan files.
    seconds: float = 0.0  # as the search expects
    region: int = 0  # the position of its region among those that were linked


class Repeat(Struct, frozen=True):
    """A loop over the calls from `first` up to `end`, which are counted without those that run once."""

    first: int
    end: int
    count: Size | None  # the most turns
    condition: Place | None  # a bool that is read before each turn, and ends the loop if it is false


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
    arena: int  # bytes
    scratch: int  # bytes for each thread of a CPU
    target: str = "cpu"  # the option `device` that it was made for
    symbols: tuple[Symbol, ...] = ()
    guards: tuple[Size, ...] = ()  # It serves those values of its symbols at which none of these is negative.
    slots: tuple[tuple[Size, ...], ...] = ()  # for tensors of symbolic size: the bytes of each that a slot holds
    scratches: tuple[Size, ...] = ()  # `scratch`, for the kernels where it is symbolic
    updated: tuple[int, ...] = ()  # the positions of the inputs that it writes
    megakernel: bool = False  # Tasks wait for the tasks that they need, and no barrier follows a kernel.
    cooperative: Call | None = None  # On CUDA, the megakernel: one call in place of all that are not `once`.
    loops: tuple[Repeat, ...] = ()  # in the order of their starts, and each before those inside it
    # The tensors in the arena and the slots. They are listed only until it is settled how the plan is launched.
    tenants: tuple[tuple[Place, LiveRange], ...] = ()


@dataclass(frozen=True)
class Binary:
    """The native code of one region."""

    source: Source
    code: bytes
    overwritable: tuple[tuple[int, int], ...]  # the slots of an output, and of an input whose memory it may take
    seconds: tuple[float, ...] = ()  # that each function is expected to take


def launch_of(call: Call) -> Launch:
    if call.launch is None:
        raise ValueError(f"{call.name} is not a kernel for a GPU")
    return call.launch


def nested(calls: Sequence[T], loops: Sequence[Repeat], start: int = 0) -> Iterator[T | tuple[Repeat, list[Any]]]:
    """The calls as a tree, in which a loop is paired with its body. The first of them has the position `start`."""
    at, end = start, start + len(calls)
    for number, loop in enumerate(loops):
        if at <= loop.first < end:
            yield from calls[at - start : loop.first - start]
            yield loop, list(nested(calls[loop.first - start : loop.end - start], loops[number + 1 :], loop.first))
            at = loop.end
    yield from calls[at - start :]


def sizes_of(calls: Iterable[Call]) -> dict[Place, int]:
    """The bytes that these GPU calls access at each place. Empty places are left out."""
    sizes: dict[Place, int] = {}
    for call in calls:
        for place, nbytes in zip(call.args, launch_of(call).sizes, strict=True):
            if nbytes > sizes.get(place, 0):
                sizes[place] = nbytes
    return sizes


def why_unserved(plan: Plan | Steps, sizes: Sequence[int]) -> str:
    """Why a plan does not serve these values of its symbols. It is empty if the plan does."""
    for symbol in plan.symbols:
        if not symbol.lo <= sizes[symbol.number] <= symbol.hi:
            return f"{symbol} is {sizes[symbol.number]}, outside its range of {symbol.lo} to {symbol.hi}"
    for guard in plan.guards:
        if evaluate(guard, sizes) < 0:
            return f"it needs {guard} >= 0, at {', '.join(f'{x} = {sizes[x.number]}' for x in plan.symbols)}"
    return ""
