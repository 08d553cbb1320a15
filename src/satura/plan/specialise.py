"""A GPU plan at given values of its symbols: the same kernels, with concrete grids, sizes and places in the arena."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from satura.codegen.source import Launch
from satura.errors import ShapeError
from satura.ir.graph.specialise import shape_at
from satura.ir.sizes import evaluate
from satura.plan.memory import padded
from satura.plan.plan import Place, Plan, launch_of, why_unserved


def specialised(plan: Plan, sizes: Sequence[int]) -> Plan:
    if not plan.symbols:
        return plan
    if len(sizes) <= (last := max(symbol.number for symbol in plan.symbols)):
        raise ShapeError(f"the plan needs the values of {last + 1} symbols, but was given {len(sizes)}")
    if why := why_unserved(plan, sizes):
        raise ShapeError(f"the plan does not serve these sizes: {why}")
    arena, moved = plan.arena, {}
    for number, slot in enumerate(plan.slots):
        moved[Place("slot", number)] = Place("arena", arena)
        arena += padded(max(shape_at(slot, sizes)))
    launches = {launch: _launch_at(launch, sizes) for launch in set(map(launch_of, plan.calls))}
    calls = tuple(
        structs.replace(
            call,
            args=tuple(moved.get(place, place) for place in call.args),
            tasks=evaluate(call.tasks, sizes),
            launch=launches[launch_of(call)],
        )
        for call in plan.calls
    )
    outputs = tuple((shape_at(shape, sizes), dtype) for shape, dtype in plan.outputs)
    loops = tuple(structs.replace(x, count=x.count and evaluate(x.count, sizes)) for x in plan.loops)
    return replace(plan, outputs=outputs, calls=calls, arena=arena, loops=loops, symbols=(), guards=(), slots=())


def _launch_at(launch: Launch, sizes: Sequence[int]) -> Launch:
    maps = tuple(
        (
            at,
            replace(
                x, offset=evaluate(x.offset, sizes), sizes=shape_at(x.sizes, sizes), strides=shape_at(x.strides, sizes)
            ),
        )
        for at, x in launch.maps
    )
    return replace(
        launch,
        sizes=shape_at(launch.sizes, sizes),
        bundle=shape_at(launch.bundle, sizes),
        maps=maps,
    )
