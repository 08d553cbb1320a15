"""Lays out the shared memory of a kernel: its buffers, and the scratch through which threads exchange values."""

from satura.ir.dtypes import DType
from satura.ir.tiles.gpu.exchange import EXCHANGED_VALUES, FRAGMENT_SCRATCH, exchange_scratch
from satura.ir.tiles.gpu.layouts import FRAGMENT, WARP, WARP_BITS
from satura.ir.tiles.gpu.memory import word_type
from satura.ir.tiles.gpu.program import GpuProgram, SharedArray
from satura.ir.tiles.nests import Buffer
from satura.ir.tiles.program import Kernel, blocks

_ALIGNMENT = 16


def lay_out_shared(kernel: Kernel, program: GpuProgram) -> tuple[dict[Buffer | str, SharedArray], int]:
    """The arrays, and the bytes of them all."""
    threads = program.config.threads
    wanted: dict[Buffer | str, tuple[DType, int]] = {}
    for block in blocks(kernel.body):
        layout = program.tilings[block]
        if isinstance(block.target, Buffer) and (alloc := program.shared.get(block.target)):
            is_pipelined = any(copy.target is block.target for copy in program.ahead)
            wanted[block.target] = alloc.stored, alloc.length * (program.config.stages if is_pipelined else 1)
        for fold in block.folds:
            if layout.matrix:
                scratch, length = FRAGMENT_SCRATCH, threads // WARP * FRAGMENT**2 * layout.matrix.is_opaque
            else:
                through_memory = any(bit >= WARP_BITS or not program.shuffles for bit in layout.bits(fold.band))
                scratch = exchange_scratch(fold.dtype)
                length = through_memory * threads * min(EXCHANGED_VALUES, layout.held(block.axes))
            if length > wanted.get(scratch, (None, 0))[1]:
                wanted[scratch] = word_type(fold.dtype), length
    arrays, nbytes = {}, 0
    for key, (stored, length) in wanted.items():
        arrays[key] = SharedArray(stored, length, nbytes)
        nbytes += -(-length * stored.itemsize // _ALIGNMENT) * _ALIGNMENT
    return arrays, nbytes
