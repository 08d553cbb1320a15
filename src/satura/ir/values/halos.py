"""Bounds inference: which part of a stage each tile of its region's results needs. `partition.stages` gives a stage
its axes by it, and the search sizes its tiles by it."""

from collections.abc import Iterable, Mapping, Sequence, Set
from math import prod

from satura.ir.index import Index, Var
from satura.ir.sizes import symbols_in
from satura.ir.values.nodes import At, Value, walk

_SHORTEST_ROW = 24  # A tile is not cut below this along an axis that is contiguous in memory.
_ROW_UNIT = 16  # Long tiles along such an axis are a multiple of this, so that they start on a cache line.


class Follower(Var):
    """An axis of a stage that no loop cuts by itself. Its tile starts at `scale` times that of `leader`, and is as
    long as that tile's windows reach."""

    leader: Var
    scale: int

    def reach(self, length: int) -> int:
        """The length of its tile, if the leader's has this one."""
        return self.length - self.scale * (self.leader.length - length)


def leader_of(axis: Var) -> Var:
    return axis.leader if isinstance(axis, Follower) else axis


def overlap(axis: Var) -> int:
    """The positions that each tile of an axis shares with the one before it."""
    return max(axis.reach(0), 0) if isinstance(axis, Follower) else 0


def leaders(axes: Iterable[Var]) -> frozenset[Var]:
    """The axes whose loops move a tile over `axes`."""
    return frozenset(map(leader_of, axes))


def covering_axis(name: str, reads: Sequence[Index], results: frozenset[Var]) -> tuple[Var, int] | None:
    """An axis for one dim of a stage that is read at these positions, and the position at which it starts.

    It follows one of the axes of the region's `results`, if all reads move alike with that. Otherwise it covers all
    that is read, and there is none if that is symbolic.
    """
    for leader in sorted(leaders(reads[0].vars) & results, key=lambda axis: (-axis.size, axis.name)):
        moves = [_along(read, leader) for read in reads]
        if any(symbols_in(scale, rest.lo, rest.hi) for scale, rest in moves):
            continue
        if len(scales := {scale for scale, _ in moves}) == 1 and (scale := scales.pop()) > 0:
            start, end = min(rest.lo for _, rest in moves), max(rest.hi for _, rest in moves)
            return Follower(name, 0, scale * leader.hi + end - start, leader, scale), start
    if any(symbols_in(read.lo, read.hi) for read in reads):
        return None
    start = min(read.lo for read in reads)
    return Var(name, 0, max(read.hi for read in reads) - start), start


def _along(read: Index, leader: Var) -> tuple[int, Index]:
    """`read` as a multiple of `leader`, and a rest that does not vary with it. The multiple is 0 if there is none."""
    halos: dict[Var, Index] = {}
    for axis in read.vars:
        if isinstance(axis, Follower) and axis.leader is leader:
            # Its tile also has the positions between strided windows. An affine read of those lies between the others.
            reach = axis.reach(1) if read.is_affine else max(axis.reach(1), axis.scale)
            halos[axis] = leader.index * axis.scale + Var(axis.name, 0, reach - 1).index
    scale = (read := read.substitute(halos)).stride(leader) or 0
    return scale, read - leader.index * scale


def stages_of(roots: Iterable[Value]) -> list[Value]:
    return list(dict.fromkeys(x.x for x in walk(roots) if isinstance(x, At)))


def tile_volume(axes: Iterable[Var], sizes: Mapping[Var, int]) -> int:
    """The positions on `axes` that one tile has, if the results' axes are cut to `sizes`."""
    return prod(
        x.reach(sizes.get(x.leader, x.leader.size)) if isinstance(x, Follower) else sizes.get(x, x.size) for x in axes
    )


def tiled_volume(axes: Iterable[Var], sizes: Mapping[Var, int]) -> float:
    """The same over all tiles, which count each position of a halo as often as it is computed."""
    return tile_volume(axes, sizes) * prod(axis.size / size for axis, size in sizes.items())


def fitting_sizes(
    work: Mapping[Value, float],
    held: Sequence[Value],
    order: Sequence[Var],
    rows: Set[Var],
    room: int,
    tasks: int,
    steps: dict[Var, int],
) -> dict[Var, int]:
    """Tile sizes for the axes `order`, of which `rows` are contiguous in some tensor, so that the tiles of `held` fit
    `room` bytes and there are `tasks` tiles. Along a rolled axis, only one of its `steps` has to fit. Each round halves
    the axis that adds the least to the `work` of each value's element."""
    sizes = {axis: axis.size for axis in order}

    def halved(axis: Var) -> dict[Var, int]:
        unit = _ROW_UNIT if axis in rows and sizes[axis] >= 8 * _ROW_UNIT else 1
        return sizes | {axis: -(-sizes[axis] // (2 * unit)) * unit}

    def repeated(sizes: Mapping[Var, int]) -> float:
        return sum(each * tiled_volume(x.axes, sizes) for x, each in work.items())

    while True:
        cuttable = [x for x in order if sizes[x] >= (2 * _SHORTEST_ROW if x in rows and len(order) > 1 else 2)]
        is_large = sum(tile_volume(x.axes, sizes | steps) * x.dtype.itemsize for x in held) > room
        if is_large and (shrinking := [x for x in cuttable if x not in steps]):
            cuttable = shrinking
        elif not cuttable or prod(-(-axis.size // size) for axis, size in sizes.items()) >= tasks:
            return sizes
        # A cut along a contiguous axis also shortens the runs that memory is read in, so it must be clearly better.
        sizes = halved(min(cuttable, key=lambda x: repeated(halved(x)) * (1 + (x in rows) * 32 / sizes[x])))


def rollable(roots: Iterable[Value]) -> set[Var]:
    """The axes along which the tiles of some stage overlap."""
    return {leader_of(axis) for stage in stages_of(roots) for axis in stage.axes if overlap(axis)}
