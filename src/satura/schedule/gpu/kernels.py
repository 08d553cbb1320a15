"""Decides what concerns each kernel: its arguments, barriers, shared memory and launch bounds.

arrange.py calls it once every block has a thread layout and every buffer a place.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

from satura.cost.common import compulsory_bytes
from satura.cost.gpu.occupancy import resident
from satura.cost.gpu.resources import estimate_resources
from satura.ir.index import Var
from satura.ir.sizes import hint, symbols_in
from satura.ir.tiles.extents import magnitudes, sizes_and_indices, symbols_used
from satura.ir.tiles.gpu.layouts import ThreadLayout
from satura.ir.tiles.gpu.memory import Allocation, global_allocation
from satura.ir.tiles.gpu.program import INT32_LIMIT, GpuProgram, HeavyFirst, KernelSchedule
from satura.ir.tiles.nests import Buffer, extent, longest
from satura.ir.tiles.program import Block, For, Kernel, Statement, base_of, blocks, frozen_tensors, statements, storage
from satura.ir.values.nodes import Band, Load, Lookup, PartialFold
from satura.schedule.gpu.barriers import place_barriers
from satura.schedule.gpu.shared_memory import lay_out_shared
from satura.targets.device import Gpu

_BUNDLE_ALIGNMENT = 16  # bytes
_MARGIN = 16  # registers that an estimate may be short by
_PLENTY = 128  # registers of a thread
_EARLY_BYTES = 8 << 20  # about what main memory delivers between two kernels
_KEPT_BYTES = 48 << 20  # of all tensors of a kernel, whose reused part L2 then keeps
_GROWTH = 64  # A symbolic size can grow at least this much beyond its hint, on a device with 64-bit positions.
_LONGEST_SUM, _SUBTOTAL = 4096, 512  # additions to one accumulator


def schedule_kernel(kernel: Kernel, program: GpuProgram, gpu: Gpu) -> KernelSchedule:
    order, threads = blocks(kernel.body), program.config.threads
    tensors = [x for block in order for x in block.memories if not (isinstance(x, Buffer) and x.is_local)]
    arguments = {storage(x): global_allocation(x) for x in tensors}
    used = symbols_used(kernel) | symbols_in(*(x.length for x in arguments.values()))
    symbols = tuple(sorted(used, key=lambda symbol: symbol.number))
    bundle = _bundle(arguments, gpu.bindings - (bool(symbols) and gpu.dialect == "metal"))  # They take one there.
    arguments |= {key: arguments.pop(key) for key in bundle}  # Those in the bundle move to the end.
    shared, nbytes = lay_out_shared(kernel, program, reuse=gpu.dialect == "cuda")
    barriers = place_barriers(kernel, program, shared)
    subtotals = {(x, band): turns for x in order for band, turns in _subtotals(x, program.tilings[x])}
    sizes, indices = sizes_and_indices(kernel)
    # Other concrete indices are computed in 64 bits one by one, where they need it.
    addresses = {x.address for x in map(base_of, tensors) if isinstance(x, Load)}
    sizes += [size for x in indices if x.symbols or x in addresses for size in magnitudes(x)]
    sizes += [x.length for x in arguments.values()]
    room = _GROWTH if gpu.dialect != "wgsl" else 1
    wide = any(abs(hint(x)) * (room if symbols_in(x) else 1) >= INT32_LIMIT for x in sizes)
    turns = _loop_turns(kernel.inside, program) if gpu.loop_turns else 0
    guards = [] if wide else [INT32_LIMIT - 1 - (-x if hint(x) < 0 else x) for x in sizes if symbols_in(x)]
    guards += [gpu.loop_turns - 1 - turns] if symbols_in(turns) else []
    resources = estimate_resources(kernel, program, barriers, gpu)
    # The compiler does not know how much shared memory a launch asks for, and may spill to make room for groups
    # that can never be resident. So it is told their number, if they are so few that registers are plentiful.
    held = resident(gpu, threads, resources.registers + _MARGIN, nbytes)
    bound = held if held * threads * _PLENTY <= gpu.core_registers else 0
    overlaps = gpu.overlaps_launches and not kernel.once and not bundle
    early = _early_weights(kernel, arguments) if overlaps else {}
    return KernelSchedule(
        arguments,
        bundle,
        shared,
        nbytes,
        barriers,
        subtotals,
        wide,
        symbols,
        tuple(dict.fromkeys(guards)),
        turns,
        resources,
        bound,
        overlaps,
        early,
        _heavy_first(kernel),
    )


def _heavy_first(kernel: Kernel) -> HeavyFirst | None:
    needed = [x for loop in statements(kernel.inside) if isinstance(loop, For) for x in loop.needed]
    cut = [
        (loop.nest, *pair) for loop in kernel.parallel for pair in zip(loop.level.band, loop.level.sizes, strict=True)
    ]
    grid = [axis for nest, axis, size in cut if size < extent(nest[:-1], axis)]
    for axis in (x for x in grid if grid.count(x) == 1):
        if min((hint(stride) for x in needed if (stride := x.stride(axis))), default=0) > 0:
            return HeavyFirst(axis, sum(compulsory_bytes(kernel).values()) <= _KEPT_BYTES)
    return None


def _early_weights(kernel: Kernel, arguments: dict[Buffer | int, Allocation]) -> dict[Buffer | int, int]:
    """The frozen tensors that are read whole, each with the same share of its bytes."""
    used, frozen = compulsory_bytes(kernel), frozen_tensors(kernel)
    tables = {storage(x) for block in blocks(kernel.body) for x in block.memories if isinstance(x, Lookup)}
    sizes = {key: x.nbytes for key, x in arguments.items() if key in frozen - tables and used[key] >= x.nbytes}
    share = min(1, _EARLY_BYTES / max(sum(sizes.values()), 1))
    return {key: wanted for key, nbytes in sizes.items() if (wanted := int(nbytes * share) // 16 * 16)}


def _bundle(arguments: dict[Buffer | int, Allocation], bindings: int) -> dict[Buffer | int, int]:
    """If the device has too few bindings for the arguments and the fault word, the smallest arguments share one."""
    offsets: dict[Buffer | int, int] = {}
    if len(arguments) >= bindings:
        end = 0
        for key in sorted(arguments, key=lambda key: hint(arguments[key].nbytes))[: len(arguments) - bindings + 2]:
            offsets[key] = end
            end += ((arguments[key].nbytes - 1) // _BUNDLE_ALIGNMENT + 1) * _BUNDLE_ALIGNMENT
    return offsets


@lru_cache(maxsize=1 << 13)
def _subtotals(block: Block, layout: ThreadLayout) -> list[tuple[Band, int]]:
    """A long sum of floats is made of subtotals, to bound its rounding error. Gives the loop turns in each."""
    sums = [x.band for x in block.folds if isinstance(x, PartialFold) and x.fn == "add" and x.dtype.is_float]
    turns = {band: prod(-(-extent(block.nest, axis) // layout.of[axis].step) for axis in band) for band in sums}
    unbounded = {band for band in turns if any(symbols_in(longest(block.nest, axis)) for axis in band)}
    long = [x for x in turns if not layout.matrix and (x in unbounded or turns[x] * layout.held(x) > _LONGEST_SUM)]
    return [(band, max(1, _SUBTOTAL // layout.held(band))) for band in long]


def _loop_turns(body: Sequence[Statement], program: GpuProgram) -> int:
    """An upper bound on the turns of all loops of one thread, which some devices limit. Leaving a loop counts too."""
    total = 0
    for x in body:
        if isinstance(x, For):
            cut = zip(x.level.band, x.level.sizes, strict=True)
            count = prod((longest(x.nest[:-1], axis) - 1) // size + 1 for axis, size in cut)
            total += 1 + count * (1 + _loop_turns(x.body, program))
        else:
            total += _block_turns(x, program)
    return total


def _block_turns(block: Block, program: GpuProgram) -> int:
    def nested(axes: Sequence[Var], inside: int) -> int:
        for axis in reversed(axes):
            count = (longest(block.nest, axis) - 1) // program.tilings[block].of[axis].step + 1
            inside = inside if count == 1 else 1 + count * (1 + inside)
        return inside

    bands = dict.fromkeys(fold.band for fold in block.folds)
    return nested([x for x in block.axes if x not in block.scanned], sum(nested(band, 0) for band in bands))
