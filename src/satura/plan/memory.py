"""Gives each intermediate tensor an offset in the arena, or a slot, from the live ranges that linking.py finds."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeVar

from satura.ir.sizes import Size, Symbolic, hint

_ALIGNMENT = 256  # What WebGPU asks of a binding. A CPU needs a cache line.

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class LiveRange:
    """A tensor's bytes, and the first and last calls that use it."""

    nbytes: Size
    first: int
    last: int


def padded(nbytes: int) -> int:
    """What a tensor takes of the arena."""
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def placed(
    lives: Mapping[Key, LiveRange],
) -> tuple[dict[Key, tuple[Literal["arena", "slot"], int]], int, tuple[tuple[int, ...], ...]]:
    """Where each tensor lies, the arena's size, and the sizes in each slot."""
    sized = {key: life for key, life in lives.items() if isinstance(life.nbytes, Symbolic)}
    offsets, arena = pack({key: life for key, life in lives.items() if key not in sized})
    numbers, slots = share_slots(sized)
    return {key: ("slot", numbers[key]) if key in sized else ("arena", offsets[key]) for key in lives}, arena, slots


def pack(lives: Mapping[Key, LiveRange]) -> tuple[dict[Key, int], int]:
    """An offset for each tensor, and the arena's size. Each takes the lowest gap that is free at its first use."""
    offsets: dict[Key, int] = {}
    held: list[tuple[int, int, int]] = []  # start, end, last step
    size = 0
    for key, life in sorted(lives.items(), key=lambda item: (item[1].first, -item[1].nbytes)):
        held = sorted(span for span in held if span[2] >= life.first)
        length, start = padded(life.nbytes), 0
        for taken, end, _ in held:
            if start + length <= taken:
                break
            start = end
        offsets[key] = start
        held.append((start, start + length, life.last))
        size = max(size, start + length)
    return offsets, size


def share_slots(lives: Mapping[Key, LiveRange]) -> tuple[dict[Key, int], tuple[tuple[int, ...], ...]]:
    """For tensors of symbolic size: a slot for each, and the sizes in each slot, which is as large as the largest.

    Which tensors share memory is then the same at all sizes, and so is the order that this forces on the kernels.
    """
    slots: dict[Key, int] = {}
    held: list[list[LiveRange]] = []
    for key, life in sorted(lives.items(), key=lambda item: (item[1].first, -hint(item[1].nbytes))):
        free = [at for at, past in enumerate(held) if past[-1].last < life.first]
        gaps = {at: abs(max(hint(x.nbytes) for x in held[at]) - hint(life.nbytes)) for at in free}
        slots[key] = min(gaps, key=gaps.__getitem__, default=len(held))
        held += [[]] if not free else []
        held[slots[key]].append(life)
    return slots, tuple(tuple(dict.fromkeys(life.nbytes for life in past)) for past in held)
