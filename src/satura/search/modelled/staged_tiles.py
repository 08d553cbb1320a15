"""Computes choices for a region with stages, and a rough price for it, from the sizes of its halos and of the cache."""

from collections.abc import Iterator, Sequence

from satura.cost.arithmetic import instructions, least_work
from satura.egraph.choices import Choices, Roll
from satura.ir.index import Var
from satura.ir.sizes import hint
from satura.ir.values.halos import Follower, fitting_sizes, leader_of, leaders, rollable, stages_of, tiled_volume
from satura.ir.values.nodes import Rebased, Reduction, Value, Write, tensors_of, volume, walk
from satura.search.modelled.moves import Moves
from satura.targets.device import Device

# The shares of L2 that the stages of one tile may take, each with the step of a rolling loop or with none.
_ROOMS = ((0.5, 0), (1.0, 0), (0.12, 1), (0.5, 1), (0.3, 2), (0.5, 4))
_TASKS = 4  # for each core


def staged_choices(moves: Moves) -> Iterator[Choices]:
    """A few sizes of tiles, with vectors along the windows and across them. It yields nothing for any other region."""
    roots = moves.form.roots
    if not stages_of(roots):
        return
    order = _followed(roots)
    for share, step in _ROOMS:
        roll = _roll(roots, step)
        sizes = _tile_sizes(roots, moves.device, share, roll)
        cut = [band for band in moves.bands if not sizes.keys().isdisjoint(band)]
        loops = tuple((band, tuple(sizes.get(axis, axis.size) for axis in band)) for band in cut)
        for along in (False, True):
            lanes = {fold.band: _lanes(moves, fold, order, along) for fold in moves.contractions}
            yield Choices(moves.form, {None: loops}, {}, lanes, roll=roll)


def staged_work(roots: Sequence[Value], device: Device) -> float:
    """The scalar instructions of a region with stages, at tiles that fit the cache."""
    sizes, work = _tile_sizes(roots, device, 1.0, _roll(roots, 1)), _stage_work(roots)
    return least_work(roots) + sum(each * (tiled_volume(x.axes, sizes) - volume(x.axes)) for x, each in work.items())


def _roll(roots: Sequence[Value], step: int) -> Roll | None:
    """Along the outermost axis that has halos. The innermost is left for the vectors, unless the stages have others."""
    order, overlapping = _followed(roots), rollable(roots)
    has_depth = all(not all(isinstance(axis, Follower) for axis in stage.axes) for stage in stages_of(roots))
    return next(((axis, step) for axis in (order if has_depth else order[:-1]) if step and axis in overlapping), None)


def _lanes(moves: Moves, fold: Reduction | Rebased, order: Sequence[Var], along: bool) -> Var:
    axes = moves.lane_axes(fold)
    sliding = [x for x in axes if order and leader_of(x) is order[-1]]
    across = [x for x in axes if leader_of(x) not in order and x not in fold.band]
    across.sort(key=lambda x: x.size < moves.device.lanes)
    return (sliding + across + axes if along else across + sliding + axes)[0]


def _followed(roots: Sequence[Value]) -> list[Var]:
    """The axes of the results that every stage follows, outermost first. A loop over another would repeat a stage, and
    one along a fold would repeat that."""
    stages = [leaders(x for x in stage.axes if isinstance(x, Follower)) for stage in stages_of(roots)]
    address = next(x for x in roots if isinstance(x, Write)).target.address
    shared = frozenset.intersection(*filter(None, stages), address.vars) if any(stages) else frozenset()
    shared -= {axis for x in walk(roots) if isinstance(x, Reduction | Rebased) for axis in x.band}
    return sorted(shared, key=lambda axis: (-hint(address.stride(axis) or 0), axis.name))


def _stage_work(roots: Sequence[Value]) -> dict[Value, float]:
    """For each value that has a halo, the instructions for one of its elements."""
    moving = (x for x in walk(roots) if not x.fixed and any(isinstance(axis, Follower) for axis in x.axes))
    return {x: max(instructions(x), 0.5) for x in moving}


def _tile_sizes(roots: Sequence[Value], device: Device, share: float, roll: Roll | None) -> dict[Var, int]:
    room = int(share * device.caches[1])
    tensors = tensors_of(walk(roots))
    rows = leaders(axis for x in tensors if not x.frozen for axis in x.axes if x.address.stride(axis) == 1)
    tasks, steps = _TASKS * device.cores, dict([roll] if roll else [])
    return fitting_sizes(_stage_work(roots), stages_of(roots), _followed(roots), rows, room, tasks, steps)
