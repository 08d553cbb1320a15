"""What a code generator hands to the runtime."""

from dataclasses import dataclass

from satura.ir.sizes import Size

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
    sizes: tuple[int, ...]  # the bytes of each argument
    written: tuple[bool, ...]  # for each argument
    faults: bool  # whether it can raise any
    bundle: tuple[int, ...] = ()  # offsets in bytes
    registers: int = 0  # of a thread, as the model estimates
    cycles: int = 0  # likewise, of one group that has a multiprocessor to itself
    cooperative: bool = False  # It is a megakernel, which has a counter for each group after its arguments.


@dataclass(frozen=True)
class Footprint:
    """Bytes of an argument that a task may touch: from `start` up to `end`, within `0..limit`.

    Both move by the matching one of `steps` for each unit of each digit of the task's number.
    """

    arg: int
    writes: bool
    start: int
    end: int
    steps: tuple[int, ...]
    limit: int
    is_lookup: bool = False  # It touches few of those bytes, and which depends on data.


@dataclass(frozen=True)
class Function:
    """On a CPU, `int name(void *const *args, char *scratch, int64_t task)`, which returns a mask of faults."""

    name: str
    args: tuple[int, ...]  # Slots: the region's inputs, its outputs, and then the buffers at the top.
    tasks: Size
    once: bool
    launch: Launch | None = None
    copies: bool = False  # It only copies its first argument to its second, so has nothing to do if they are one.
    grid: tuple[int, ...] = ()  # the bases of the digits of a task's number, unless one is symbolic
    footprints: tuple[Footprint, ...] = ()


@dataclass(frozen=True)
class Source:
    text: str
    functions: tuple[Function, ...]
    buffers: tuple[tuple[Size, bool], ...]  # for each buffer at the top: its bytes, and whether it is filled once
    scratch: Size  # bytes for each thread of a CPU
