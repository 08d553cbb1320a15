"""Prints, for blocks.py, how threads combine their parts of a fold or a scan: by shuffles, or in shared memory."""

from collections.abc import Sequence
from functools import reduce

from satura.codegen.gpu.dialect import TRUE
from satura.codegen.gpu.threads import Thread, from_words, to_words
from satura.ir.functions import identity
from satura.ir.tiles.gpu.exchange import EXCHANGED_VALUES, exchange_rounds, exchange_scratch
from satura.ir.values.nodes import PartialFold, Prefix

_Peer = tuple[str, str]  # another thread's value, and the condition that it comes earlier along the axis


def combined(thread: Thread, fold: PartialFold | Prefix, *names: str) -> str:
    return reduce(lambda x, y: thread.out.let(fold.dtype, f"{fold.fn}_{fold.dtype.value}({x}, {y})"), names)


def neutral(thread: Thread, fold: PartialFold | Prefix) -> str:
    return thread.number(identity(fold.fn, fold.dtype), fold.dtype)


def fold_across(thread: Thread, fold: PartialFold, parts: list[str]) -> list[str]:
    """Fold each part over all threads along the band. Every one of them gets a bitwise equal result."""
    for each in exchange_rounds(sorted(thread.layout.bits(fold.band)), thread.group.program.shuffle_bits):
        parts = [combined(thread, fold, *(x for x, _ in peers)) for peers in _exchange(thread, fold, parts, *each)]
    return parts


def scan_across(thread: Thread, fold: PartialFold | Prefix, terms: list[str]) -> tuple[list[str], list[str]]:
    """For each term: its fold with the terms of all earlier threads, and the fold over all threads."""
    prefixes, totals, select = list(terms), terms, f"select_{fold.dtype.value}"
    for each in exchange_rounds(thread.layout.bits(fold.band), thread.group.program.shuffle_bits):
        exchanged = _exchange(thread, fold, totals, *each)
        for at, peers in enumerate(exchanged):
            earlier = [f"{select}({before}, {x}, {neutral(thread, fold)})" for x, before in peers if before]
            prefixes[at] = combined(thread, fold, *earlier, prefixes[at])
        totals = [combined(thread, fold, *(x for x, _ in peers)) for peers in exchanged]
    return prefixes, totals


def _exchange(
    thread: Thread, fold: PartialFold | Prefix, names: Sequence[str], bits: Sequence[int], is_shuffle: bool
) -> list[list[_Peer]]:
    """For each of `names`, its value in every thread whose number differs only in `bits`."""
    out, dtype, mask = thread.out, fold.dtype, sum(1 << bit for bit in bits)
    if is_shuffle:
        others = [out.let(dtype, f"shuffle_xor_{dtype.value}({name}, {mask})") for name in names]
        return [[(other, f"(tid & {mask}) != 0"), (own, "")] for other, own in zip(others, names, strict=True)]
    scratch, threads = thread.group.pointers[exchange_scratch(dtype)], thread.group.program.config.threads
    exchanged = []
    numbers = [number for number in range(mask + 1) if number & mask == number]
    for first in range(0, len(names), EXCHANGED_VALUES):
        batch = names[first : first + EXCHANGED_VALUES]
        for at, name in enumerate(batch):
            out.store(scratch, f"tid + {at * threads}", [to_words(name, dtype, scratch)], TRUE)
        out.barrier()
        for at in range(len(batch)):
            places = [f"(tid & {threads - 1 - mask}) + {at * threads + number}" for number in numbers]
            values = [from_words(out.load(scratch, place, 1, TRUE)[0], dtype, scratch) for place in places]
            exchanged.append([(x, f"(tid & {mask}) > {number}") for x, number in zip(values, numbers, strict=True)])
        out.barrier()
    return exchanged
