"""Warp ops: threads put their parts of a fold together, by shuffles where they can and else through shared memory."""

from collections.abc import Iterator, Sequence
from functools import reduce

from satura.codegen.gpu.dialect import TRUE
from satura.codegen.gpu.threads import Thread, from_words, to_words
from satura.ir.functions import identity
from satura.ir.tiles.gpu.layouts import WARP_BITS
from satura.ir.values.nodes import PartialFold, Prefix
from satura.schedule.gpu.shared_memory import BITS_AT_ONCE, PASSED_AT_ONCE, room_for

Member = tuple[str, str]  # another thread's value, and the condition that it comes earlier along the axis


def combined(thread: Thread, fold: PartialFold | Prefix, *names: str) -> str:
    return reduce(lambda x, y: thread.out.let(fold.dtype, f"{fold.fn}_{fold.dtype.value}({x}, {y})"), names)


def neutral(thread: Thread, fold: PartialFold | Prefix) -> str:
    return thread.number(identity(fold.fn, fold.dtype), fold.dtype)


def fold_across(thread: Thread, fold: PartialFold, parts: list[str]) -> list[str]:
    """Each part, folded over all threads along the band. They all get the same bits."""
    for bits in _rounds(thread, sorted(thread.deal.bits(fold.band))):
        parts = [combined(thread, fold, *(x for x, _ in members)) for members in _exchange(thread, fold, parts, bits)]
    return parts


def scan_across(thread: Thread, fold: Prefix, terms: list[str]) -> tuple[list[str], list[str]]:
    """Each term folded with those of earlier threads, and with those of all."""
    prefixes, totals, select = list(terms), terms, f"select_{fold.dtype.value}"
    for bits in _rounds(thread, thread.deal.bits(fold.band)):
        teams = _exchange(thread, fold, totals, bits)
        for at, members in enumerate(teams):
            earlier = [f"{select}({before}, {x}, {neutral(thread, fold)})" for x, before in members if before]
            prefixes[at] = combined(thread, fold, *earlier, prefixes[at])
        totals = [combined(thread, fold, *(x for x, _ in members)) for members in teams]
    return prefixes, totals


def _shuffles(thread: Thread, bit: int) -> bool:
    return thread.group.program.shuffles and bit < WARP_BITS


def _rounds(thread: Thread, bits: Sequence[int]) -> Iterator[list[int]]:
    taken: list[int] = []
    for bit in bits:
        if taken and (
            _shuffles(thread, bit) or _shuffles(thread, taken[0]) or not taken[-1] < bit or len(taken) == BITS_AT_ONCE
        ):
            yield taken
            taken = []
        taken.append(bit)
    if taken:
        yield taken


def _exchange(
    thread: Thread, fold: PartialFold | Prefix, names: Sequence[str], bits: Sequence[int]
) -> list[list[Member]]:
    """For each of `names`, its value in every thread whose number differs only in `bits`."""
    out, dtype, mask = thread.out, fold.dtype, sum(1 << bit for bit in bits)
    if _shuffles(thread, bits[0]):
        others = [out.let(dtype, f"shuffle_xor_{dtype.value}({name}, {mask})") for name in names]
        return [[(other, f"(tid & {mask}) != 0"), (own, "")] for other, own in zip(others, names, strict=True)]
    room, threads, teams = thread.group.pointers[room_for(dtype)], thread.group.program.config.threads, []
    numbers = [number for number in range(mask + 1) if number & mask == number]
    for first in range(0, len(names), PASSED_AT_ONCE):
        batch = names[first : first + PASSED_AT_ONCE]
        for at, name in enumerate(batch):
            out.store(room, f"tid + {at * threads}", [to_words(name, dtype, room)], TRUE)
        out.barrier()
        for at in range(len(batch)):
            places = [f"(tid & {threads - 1 - mask}) + {at * threads + number}" for number in numbers]
            values = [from_words(out.load(room, place, 1, TRUE)[0], dtype, room) for place in places]
            teams.append([(x, f"(tid & {mask}) > {number}") for x, number in zip(values, numbers, strict=True)])
        out.barrier()
    return teams
