"""Finds the outputs of a CPU program that may be written over its inputs, for `search/backends.py`."""

from satura.ir.tiles.program import CpuProgram, blocks, same_elements, storage
from satura.ir.values.nodes import Load, Predefined


def overwritable(program: CpuProgram) -> list[tuple[int, int]]:
    """The pairs of an output's slot and an input's slot that may share memory.

    They may if, once the first kernel that writes the output starts, the input is read only by the block
    that writes, and only at the element that it is about to replace.
    """
    pairs = []
    per_kernel = [blocks(kernel.body) for kernel in program.kernels]
    for own in per_kernel:
        for block in own:
            # A predefined op reads and writes in an order of its own.
            if not isinstance(target := block.target, Load) or isinstance(block.expression, Predefined):
                continue
            first = next(at for at, kernel in enumerate(program.kernels) if target.slot in kernel.written)
            accesses = [(other, x) for later in per_kernel[first:] for other in later for x in other.memories]
            for read in block.memories[:-1]:
                if not isinstance(read, Load) or read.frozen or not same_elements(read, target):
                    continue
                if all((other, x) == (block, read) for other, x in accesses if storage(x) == read.slot):
                    pairs.append((target.slot, read.slot))
    return pairs
