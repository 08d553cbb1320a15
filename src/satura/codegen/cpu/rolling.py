"""Prints the head of a rolling loop for `kernels.py`, with the new part of the tile of each axis that it moves."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import NamedTuple

from satura.codegen.loops import Span, span_of
from satura.codegen.writer import Writer
from satura.ir.index import Var, const
from satura.ir.tiles.nests import rolled_axes
from satura.ir.tiles.program import For, base_of, blocks
from satura.ir.values.halos import Follower, overlap


class Rolled(NamedTuple):
    counter: Var  # It also counts the iterations before the first tile, which only make halos.
    spans: dict[Var, Span]
    started: dict[Var, str]  # the test whether an axis has a tile yet


def open_rolling_loop(out: Writer, braces: ExitStack, loop: For, spans: Mapping[Var, Span]) -> Rolled:
    """The loop ends with `braces`."""
    [leader], [step], depth = loop.level.band, loop.level.sizes, len(loop.nest) - 1
    axes = {x for block in blocks(loop.body) for memory in block.memories for x in base_of(memory).axes}
    followers = sorted((x for x in rolled_axes(loop.nest, axes) if isinstance(x, Follower)), key=lambda x: x.name)
    leads: dict[Var, int] = {x: -(-overlap(x) // (x.scale * step)) for x in followers}  # in iterations
    whole, lead = span_of(leader, spans), max(leads.values(), default=0)
    counter = Var(f"{leader}_tile{depth}", 0, lead + (whole.longest - 1) // step)
    done = f"{step} * ({counter} - {lead})"
    braces.enter_context(out.braces(f"for (int64_t {counter} = 0; {done} < {whole.length}; {counter}++)"))
    lengths = frozenset({step, *(x % step for x in whole.lengths)} - {0}) if whole.lengths or step == 1 else frozenset()
    length = str(step) if len(lengths) == 1 else f"{counter}_length"
    if len(lengths) != 1:
        out.least(length, f"{whole.length} - {done}", step)
    tile = Span(whole.shifted(depth, (counter.index - lead) * step).offsets, length, lengths, step)
    found = {leader: tile} | {x: _new_part(out, tile, x, f"{counter} == {lead - leads[x]}", depth) for x in followers}
    return Rolled(counter, found, {x: f"{counter} >= {lead - leads.get(x, 0)}" for x in found})


def _new_part(out: Writer, tile: Span, axis: Follower, is_first: str, depth: int) -> Span:
    whole, halo = tile.followed(axis), overlap(axis)
    start, length = whole.shifted(depth, const(halo)), f"({whole.length} - {halo})"
    lengths, pace = {x - halo for x in whole.lengths}, axis.scale * tile.limit
    if missing := -halo % pace:  # Its first iteration would start before the halo does.
        early = Var(out.name("early"), 0, missing)
        out.line(f"const int64_t {early} = {is_first} ? {missing} : 0;")
        start, length = start.shifted(depth, early.index), f"({length} - {early})"
        lengths |= {pace - missing} if lengths else set()
    return Span(start.offsets, length, frozenset(lengths), whole.limit - halo)
