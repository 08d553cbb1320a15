"""Links the compiled regions of a graph into a plan, with a place in memory for every tensor. The search calls it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, zip_longest

from msgspec import structs

from satura.codegen.source import SIZES
from satura.ir.graph.nodes import Graph, Input, Node
from satura.ir.graph.specialise import symbols
from satura.ir.sizes import Symbolic, at_most, hint
from satura.partition.regions import Region
from satura.plan.memory import LiveRange, pack, share_slots
from satura.plan.plan import Binary, Call, Library, Place, Plan, Repeat
from satura.plan.sharing import Sharing, Steps, held_in, loop_spans


def link(
    inputs: Sequence[Input],
    outputs: Sequence[Node],
    steps: Steps,
    target: str = "cpu",
    updates: Sequence[tuple[Node, Input]] = (),
) -> Plan:
    """The plan that runs each region in turn. Each of `updates` is a tensor that is to be written over an input.

    A copy at the end does that, unless the tensor can be computed in the input's memory in the first place.
    """
    sharing = Sharing(steps, outputs, updates)
    places: dict[object, Place] = {SIZES: Place("sizes", 0)} | {x: Place("input", x.position) for x in inputs}
    places |= {held_in(x): Place("output", position) for position, x in enumerate(outputs)}
    constants: list[int] = []
    lives: dict[object, LiveRange] = {}
    calls: list[tuple[Call, list[object]]] = []
    starts: list[int] = []  # for each step, how many calls come before it
    libraries: dict[Library, int] = {}

    for number, (region, binary) in enumerate(steps):
        starts.append(len(calls))
        library = libraries.setdefault(Library(binary.source.text, binary.code), len(libraries))
        tensors = (*region.inputs, *region.outputs)
        sizes = [*((x.size * x.dtype.itemsize, False) for x in tensors), *binary.source.buffers]
        keys: dict[int, object] = {slot: (number, slot) for slot in range(len(sizes))}
        keys |= {slot: sharing.owner(x) for slot, x in enumerate(tensors)} | {SIZES: SIZES}
        for slot, (nbytes, once) in enumerate(sizes):
            if keys[slot] not in places and (once or region.fixed):
                places[keys[slot]] = Place("constant", len(constants))
                constants.append(nbytes)
        for function, seconds in zip_longest(binary.source.functions, binary.seconds):
            args = [keys[slot] for slot in function.args]
            if function.copies and args[0] == args[1]:
                continue
            for slot, key in zip(function.args, args, strict=True):
                if key not in places:
                    life = lives.get(key) or LiveRange(sizes[slot][0], len(calls), 0)
                    lives[key] = replace(life, last=len(calls))
            once = function.once or region.fixed
            call = Call(library, function.name, (), function.tasks, once, function.launch, function.grid)
            call = structs.replace(call, footprints=function.footprints, seconds=seconds or 0.0, region=number)
            calls.append((call, args))

    starts.append(len(calls))
    ranges = {loop: range(starts[first], starts[last + 1]) for loop, (first, last) in loop_spans(steps).items()}
    conditions = {x: sharing.owner(x.carried(x.condition)) for x in ranges if x.condition is not None}
    for loop, inside in ranges.items():
        # What is there when a loop starts, and is used in it, is needed by every turn.
        used = {conditions.get(loop), *(key for at in inside for key in calls[at][1])}
        for key in (key for key in used if key in lives and lives[key].first < inside.start):
            lives[key] = replace(lives[key], last=max(lives[key].last, inside.stop - 1))

    sized = {key: life for key, life in lives.items() if isinstance(life.nbytes, Symbolic)}
    offsets, arena = pack({key: life for key, life in lives.items() if key not in sized})
    numbers, slots = share_slots(sized)
    places |= {key: Place("arena", offset) for key, offset in offsets.items()}
    places |= {key: Place("slot", number) for key, number in numbers.items()}
    scratches = dict.fromkeys(binary.source.scratch for _, binary in steps)
    counted = [0, *accumulate(not call.once for call, _ in calls)]
    repeats = (
        Repeat(counted[inside.start], counted[inside.stop], loop.count, places.get(conditions.get(loop)))
        for loop, inside in ranges.items()
    )
    return Plan(
        tuple(x.position for x in inputs if not x.frozen),
        tuple((x.shape, x.dtype) for x in outputs),
        tuple(libraries),
        tuple(structs.replace(call, args=tuple(places[key] for key in args)) for call, args in calls),
        tuple(constants),
        arena,
        max(map(hint, scratches), default=0),  # Kernels that run once get this, whatever the symbols' values.
        target,
        guards=_tightest(x for call, _ in calls if call.launch for x in call.launch.guards),
        slots=slots,
        scratches=tuple(x for x in scratches if isinstance(x, Symbolic)),
        updated=tuple(old.position for _, old in updates),
        loops=tuple(x for x in repeats if x.first < x.end),
    )


def _tightest(guards: Iterable[int]) -> tuple[int, ...]:
    """Those that neither always hold nor follow from another. Each call has to evaluate them."""
    kept = [0]
    for guard in sorted(dict.fromkeys(guards), key=hint):
        kept += [] if any(at_most(x, guard) for x in kept) else [guard]
    return tuple(kept[1:])


def link_alone(body: Graph, binary: Binary, target: str = "cpu") -> Plan:
    """The plan of a single region."""
    plan = link(body.inputs, body.outputs, [(Region(body, body.inputs, body.outputs, fixed=False), binary)], target)
    return replace(plan, symbols=symbols(body))
