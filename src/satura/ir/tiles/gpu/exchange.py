"""How the threads of a group exchange their partial results of a fold, as scheduling, pricing and printing assume."""

from collections.abc import Sequence

from satura.ir.dtypes import DType

EXCHANGED_VALUES = 4  # of each thread, that pass through shared memory between two barriers
EXCHANGED_BITS = 4  # of the thread's number, that one round through shared memory spans


def exchange_scratch(dtype: DType) -> str:
    """The name of the scratch array in shared memory for values of this type."""
    return f"exchange_{dtype.value}"


def exchange_rounds(bits: Sequence[int], shuffle_bits: int) -> list[tuple[list[int], bool]]:
    """How threads that differ in `bits` combine their values: the bits of each round, and whether it is a shuffle."""
    rounds: list[tuple[list[int], bool]] = []
    for bit in bits:
        taken, was_shuffle = rounds[-1] if rounds else ([], True)
        is_shuffle = bit < shuffle_bits
        if is_shuffle or was_shuffle or bit <= taken[-1] or len(taken) == EXCHANGED_BITS:
            rounds.append(([bit], is_shuffle))
        else:
            taken.append(bit)
    return rounds
