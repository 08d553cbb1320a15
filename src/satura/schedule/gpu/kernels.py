"""Decides what concerns each kernel: its arguments, barriers, shared memory and launch bounds.

arrange.py calls it once every block has a thread layout and every buffer a place.
"""

from functools import lru_cache
from math import prod

from satura.cost.common import compulsory_bytes
from satura.cost.gpu.occupancy import resident
from satura.cost.gpu.resources import estimate_resources
from satura.ir.tiles.gpu.layouts import ThreadLayout
from satura.ir.tiles.gpu.memory import Allocation, global_allocation
from satura.ir.tiles.gpu.program import GpuProgram, KernelSchedule
from satura.ir.tiles.nests import Buffer, extent
from satura.ir.tiles.program import Block, Kernel, blocks, frozen_tensors, storage
from satura.ir.values.nodes import Band, Lookup, PartialFold
from satura.schedule.gpu.barriers import place_barriers
from satura.schedule.gpu.shared_memory import lay_out_shared
from satura.targets.device import Gpu

_BUNDLE_ALIGNMENT = 16  # bytes
_MARGIN = 16  # registers that an estimate may be short by
_PLENTY = 128  # registers of a thread
_EARLY_BYTES = 8 << 20  # about what main memory delivers between two kernels
_LONGEST_SUM, _SUBTOTAL = 4096, 512  # additions to one accumulator


def schedule_kernel(kernel: Kernel, program: GpuProgram, gpu: Gpu) -> KernelSchedule:
    order, threads = blocks(kernel.body), program.config.threads
    tensors = (x for block in order for x in block.memories if not (isinstance(x, Buffer) and x.is_local))
    arguments = {storage(x): global_allocation(x) for x in tensors}
    bundle = _bundle(arguments, gpu.bindings)
    arguments |= {key: arguments.pop(key) for key in bundle}  # Those in the bundle move to the end.
    shared, nbytes = lay_out_shared(kernel, program, reuse=gpu.dialect == "cuda")
    barriers = place_barriers(kernel, program, shared)
    subtotals = {(x, band): turns for x in order for band, turns in _subtotals(x, program.tilings[x])}
    longest = max([x.length for x in arguments.values()] + [axis.size for x in order for axis in x.axes + x.fold_axes])
    resources = estimate_resources(kernel, program, barriers, gpu)
    # The compiler does not know how much shared memory a launch asks for, and may spill to make room for groups
    # that can never be resident. So it is told their number, if they are so few that registers are plentiful.
    held = resident(gpu, threads, resources.registers + _MARGIN, nbytes)
    bound = held if held * threads * _PLENTY <= gpu.core_registers else 0
    overlaps = gpu.overlaps_launches and not kernel.once and not bundle
    early = _early_weights(kernel, arguments) if overlaps else {}
    return KernelSchedule(
        arguments, bundle, shared, nbytes, barriers, subtotals, longest, resources, bound, overlaps, early
    )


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
        for key in sorted(arguments, key=lambda key: arguments[key].nbytes)[: len(arguments) - bindings + 2]:
            offsets[key] = end
            end += -(-arguments[key].nbytes // _BUNDLE_ALIGNMENT) * _BUNDLE_ALIGNMENT
    return offsets


@lru_cache(maxsize=1 << 13)
def _subtotals(block: Block, layout: ThreadLayout) -> list[tuple[Band, int]]:
    """A long sum of floats is made of subtotals, to bound its rounding error. Gives the loop turns in each."""
    sums = [x.band for x in block.folds if isinstance(x, PartialFold) and x.fn == "add" and x.dtype.is_float]
    turns = {band: prod(-(-extent(block.nest, axis) // layout.of[axis].step) for axis in band) for band in sums}
    long = [band for band in turns if not layout.matrix and turns[band] * layout.held(band) > _LONGEST_SUM]
    return [(band, max(1, _SUBTOTAL // layout.held(band))) for band in long]
