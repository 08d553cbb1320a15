"""What a code generator returns: source text, and what plan/ and the runtimes need to know of each function."""

from dataclasses import dataclass

from satura.ir.sizes import Size
from satura.ir.tiles.gpu.warpgroups import TensorMap

FAULTS = {"below": 1, "nonzero": 2}  # the bit that each check raises
UNBOUNDED = 2**60  # bytes: the limit of an argument whose size is symbolic
SIZES = -1  # the slot of the symbols' values, which are int64


@dataclass(frozen=True)
class Launch:
    """How a GPU runs a kernel: one group of `threads` threads for each task.

    The kernel's parameters are its arguments in order, and then a word that collects faults. If a
    device has too few bindings for that, the last `len(bundle)` arguments share one: the runtime
    copies them into it before the launch, and copies back those that are written.
    """

    threads: int
    shared: int  # bytes of a group's shared memory
    sizes: tuple[Size, ...]  # the bytes of each argument
    written: tuple[bool, ...]  # for each argument
    faults: bool  # whether it can raise any
    bundle: tuple[Size, ...] = ()  # offsets in bytes
    registers: int = 0  # of a thread, as the model estimates
    cycles: int = 0  # that one group takes alone on a multiprocessor, as the model estimates
    cooperative: bool = False  # A megakernel takes a progress counter for each group after its arguments.
    warpgroups: bool = False  # It needs whole warpgroups and aligned shared memory, so it cannot join a megakernel.
    maps: tuple[tuple[int, TensorMap], ...] = ()  # parameters after the fault word, with the argument that each maps
    overlaps: bool = False  # It waits for the kernel before it by itself, so it may be started early.
    symbols: tuple[int, ...] = ()  # the numbers of those whose values it takes, as its last parameter
    guards: tuple[Size, ...] = ()  # Where one is negative, its positions or its loops would pass the device's limits.


@dataclass(frozen=True)
class Extent:
    """One side of a box. If a tensor is cut into rows of `row` bytes, a task stays from `start` up to `end` in each.

    Those are for task 0. Each digit of the task's number shifts both by that digit times its entry in `steps`.
    """

    row: Size
    start: Size
    end: Size
    steps: tuple[Size, ...]


@dataclass(frozen=True)
class Footprint:
    """The bytes of an argument that a task may access: an `Extent` in all of its `limit` bytes, and within that a box.

    If any number is symbolic, the plain fields cover the whole argument. Then there is a `grid`, and the box's first
    side is the extent in the whole.
    """

    arg: int
    writes: bool
    start: int
    end: int
    steps: tuple[int, ...]
    limit: int
    is_lookup: bool = False  # It accesses few of those bytes, and which ones depends on data.
    box: tuple[Extent, ...] = ()
    grid: tuple[Size, ...] | None = None  # as in `Function`


@dataclass(frozen=True)
class Function:
    """One kernel. On a CPU it is `int name(void *const *args, char *scratch, int64_t task)`, and returns its faults."""

    name: str
    args: tuple[int, ...]  # Slots number the region's inputs, its outputs, and then `Source.buffers`.
    tasks: Size
    once: bool  # It runs when the weights are bound, and not in each call.
    launch: Launch | None = None
    copies: bool = False  # It only copies its first argument to its second, so is left out if they are one place.
    grid: tuple[int, ...] = ()  # the mixed radix of a task's number: each parallel loop's turns, unless one is symbolic
    footprints: tuple[Footprint, ...] = ()


@dataclass(frozen=True)
class Source:
    text: str
    functions: tuple[Function, ...]
    buffers: tuple[tuple[Size, bool], ...]  # for each buffer between kernels: its bytes, and whether it is constant
    scratch: Size  # bytes for each thread of a CPU


@dataclass(frozen=True)
class DeviceFunction:
    """A CUDA kernel in the form in which a megakernel calls it. The megakernel gives it its name."""

    parameters: tuple[tuple[str, str], ...]  # the type and the name of each tensor
    body: str
