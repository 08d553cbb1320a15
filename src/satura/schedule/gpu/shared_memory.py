"""The shared memory of one kernel: its buffers, and the room in which threads pass values to each other."""

from math import prod
from typing import NamedTuple

from satura.ir.dtypes import DType
from satura.ir.tiles.gpu.layouts import FRAGMENT, WARP, WARP_BITS
from satura.ir.tiles.gpu.program import GpuProgram, in_words
from satura.ir.tiles.nests import Buffer
from satura.ir.tiles.program import Kernel, blocks

PASSED_AT_ONCE = 4  # values of each thread
BITS_AT_ONCE = 4  # of a thread's number, in one round through shared memory
SQUARES = "squares"  # the room in which each warp takes an opaque matrix apart
_ALIGNMENT = 16


class Array(NamedTuple):
    stored: DType
    length: int
    offset: int  # in bytes


class SharedLayout(NamedTuple):
    arrays: dict[Buffer | str, Array]  # A name stands for a room in which values are passed.
    nbytes: int


def room_for(dtype: DType) -> str:
    return f"passed_{dtype.value}"


def shared_layout(kernel: Kernel, program: GpuProgram) -> SharedLayout:
    threads = program.config.threads
    wanted: dict[Buffer | str, tuple[DType, int]] = {}
    for block in blocks(kernel.body):
        deal = program.tilings[block]
        if isinstance(block.target, Buffer) and (home := program.shared.get(block.target)):
            wanted[block.target] = home.stored, home.length * program.copies(block.target)
        for fold in block.folds:
            if deal.matrix:
                room, length = SQUARES, threads // WARP * FRAGMENT**2 * (deal.matrix.side == FRAGMENT)
            else:
                far = any(bit >= WARP_BITS or not program.shuffles for bit in deal.bits(fold.band))
                room = room_for(fold.dtype)
                length = far * threads * min(PASSED_AT_ONCE, prod(len(deal.of[x].offsets) for x in block.axes))
            if length > wanted.get(room, (None, 0))[1]:
                wanted[room] = in_words(fold.dtype), length
    arrays, nbytes = {}, 0
    for key, (stored, length) in wanted.items():
        arrays[key] = Array(stored, length, nbytes)
        nbytes += -(-length * stored.itemsize // _ALIGNMENT) * _ALIGNMENT
    return SharedLayout(arrays, nbytes)
