"""Lays out the shared memory of a kernel: its buffers, and the scratch through which threads exchange values."""

from satura.ir.dtypes import DType
from satura.ir.tiles.gpu.exchange import EXCHANGED_VALUES, exchange_scratch
from satura.ir.tiles.gpu.memory import word_type
from satura.ir.tiles.gpu.program import GpuProgram, SharedArray
from satura.ir.tiles.gpu.warpgroups import SWIZZLE_ALIGNMENT
from satura.ir.tiles.nests import Buffer
from satura.ir.tiles.program import Kernel, blocks

_ALIGNMENT = 16


def lay_out_shared(kernel: Kernel, program: GpuProgram, reuse: bool) -> tuple[dict[Buffer | str, SharedArray], int]:
    """The arrays, and the bytes of them all. With `reuse`, buffers that are never alive together may overlap."""
    threads = program.config.threads
    wanted: dict[Buffer | str, tuple[DType, int]] = {}
    for block in blocks(kernel.body):
        layout = program.tilings[block]
        if isinstance(block.target, Buffer) and (alloc := program.shared.get(block.target)):
            is_pipelined = any(copy.target is block.target for copy in program.ahead)
            wanted[block.target] = alloc.stored, alloc.length * (program.config.stages if is_pipelined else 1)
        for fold in () if layout.matrix else block.folds:
            through_memory = any(bit >= program.shuffle_bits for bit in layout.bits(fold.band))
            scratch = exchange_scratch(fold.dtype)
            length = through_memory * threads * min(EXCHANGED_VALUES, layout.held(block.axes))
            if length > wanted.get(scratch, (None, 0))[1]:
                wanted[scratch] = word_type(fold.dtype), length
    wanted |= dict.fromkeys(program.arrivals(kernel).values(), (DType.int64, program.config.stages))
    lives = _lifetimes(kernel) if reuse else {}
    arrays: dict[Buffer | str, SharedArray] = {}
    for key, (stored, length) in wanted.items():
        unit = SWIZZLE_ALIGNMENT if isinstance(key, Buffer) and program.shared[key].swizzle else _ALIGNMENT
        rivals = [x for other, x in arrays.items() if not _apart(lives.get(key), lives.get(other))]
        places = (SharedArray(stored, length, -(-end // unit) * unit) for end in sorted([0, *(x.end for x in rivals)]))
        arrays[key] = next(place for place in places if not any(map(place.overlaps, rivals)))
    return arrays, -(-max((x.end for x in arrays.values()), default=0) // _ALIGNMENT) * _ALIGNMENT


def _lifetimes(kernel: Kernel) -> dict[object, tuple[int, int]]:
    """For each memory, the first and the last of a task's outermost statements that use it."""
    lives: dict[object, tuple[int, int]] = {}
    for at, statement in enumerate(kernel.inside):
        for memory in (memory for block in blocks([statement]) for memory in block.memories):
            lives[memory] = lives.get(memory, (at, at))[0], at
    return lives


def _apart(one: tuple[int, int] | None, other: tuple[int, int] | None) -> bool:
    return one is not None and other is not None and (one[1] < other[0] or other[1] < one[0])
