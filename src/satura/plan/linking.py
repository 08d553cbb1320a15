"""Links the compiled regions of a graph into a plan, with a place in memory for every tensor. The search calls it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, zip_longest
from typing import NamedTuple

from msgspec import structs

from satura.codegen.source import SIZES
from satura.ir.graph.loops import Nest
from satura.ir.graph.nodes import Graph, Input, Loop, Node
from satura.ir.graph.specialise import symbols
from satura.ir.sizes import Symbolic, at_most, hint
from satura.partition.regions import Region
from satura.plan.memory import LiveRange, placed
from satura.plan.plan import Binary, Call, Library, Place, Plan, Repeat
from satura.plan.sharing import Sharing, Steps, held_in


class _Linked(NamedTuple):
    call: Call  # still without its places
    args: list[tuple[object, int]]  # a key for the memory of each, and its bytes
    loops: Nest  # those that repeat it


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
    libraries: dict[Library, int] = {}
    linked: list[_Linked] = []
    constants: dict[object, int] = {}
    for number, (region, binary) in enumerate(steps):
        library = libraries.setdefault(Library(binary.source.text, binary.code), len(libraries))
        for each in _calls(number, region, binary, library, sharing, constants):
            # A kernel that has left its region's loop goes in front of that.
            inside = (at for at, x in enumerate(linked) if region.loops[-1] in x.loops)
            linked.insert(len(linked) if each.loops == region.loops else next(inside, len(linked)), each)
    constants = {key: nbytes for key, nbytes in constants.items() if key not in places}
    places |= {key: Place("constant", number) for number, key in enumerate(constants)}
    ranges: dict[Loop, range] = {}
    for at, each in enumerate(linked):
        ranges |= {loop: range(ranges.get(loop, [at])[0], at + 1) for loop in each.loops}
    conditions = {x: sharing.owner(x.carried(x.condition)) for x in ranges if x.condition is not None}
    lives = {key: life for key, life in _lives(linked, ranges, conditions).items() if key not in places}
    found, arena, slots = placed(lives)
    places |= {key: Place(*where) for key, where in found.items()}
    scratches = dict.fromkeys(binary.source.scratch for _, binary in steps)
    counted = [0, *accumulate(not call.once for call, _, _ in linked)]
    repeats = (
        Repeat(counted[inside.start], counted[inside.stop], loop.count, places.get(conditions.get(loop)))
        for loop, inside in ranges.items()
    )
    return Plan(
        tuple(x.position for x in inputs if not x.frozen),
        tuple((x.shape, x.dtype) for x in outputs),
        tuple(libraries),
        tuple(structs.replace(call, args=tuple(places[key] for key, _ in args)) for call, args, _ in linked),
        tuple(constants.values()),
        arena,
        max(map(hint, scratches), default=0),  # Kernels that run once get this, whatever the symbols' values.
        target,
        guards=_tightest(x for call, _, _ in linked if call.launch for x in call.launch.guards),
        slots=slots,
        scratches=tuple(x for x in scratches if isinstance(x, Symbolic)),
        updated=tuple(old.position for _, old in updates),
        loops=tuple(x for x in repeats if x.first < x.end),
        tenants=tuple((places[key], life) for key, life in lives.items() if life.nbytes != 0),
    )


def _calls(
    number: int, region: Region, binary: Binary, library: int, sharing: Sharing, constants: dict[object, int]
) -> Iterator[_Linked]:
    """The calls of one step. It adds the bytes of what is computed when the weights are bound to `constants`."""
    tensors, steady = (*region.inputs, *region.outputs), set(region.steady)
    memory: dict[int, tuple[object, int]] = {SIZES: (SIZES, 0)}
    memory |= {slot: (sharing.owner(x), x.size * x.dtype.itemsize) for slot, x in enumerate(tensors)}
    buffers = dict(enumerate(binary.source.buffers, len(tensors)))
    memory |= {slot: ((number, slot), nbytes) for slot, (nbytes, _) in buffers.items()}
    for function, seconds in zip_longest(binary.source.functions, binary.seconds):
        args, launch = [memory[slot] for slot in function.args], function.launch
        if function.copies and args[0][0] == args[1][0]:
            continue
        # The search took a steady input for frozen. What it would prepare once is prepared before the loop instead.
        is_ahead = function.once and not steady.isdisjoint(function.args)
        once = (function.once and not is_ahead) or region.fixed
        kept = [slot for slot in function.args if region.fixed or (slot in buffers and buffers[slot][1])]
        steady.update(
            slot for slot in function.args if is_ahead and slot in buffers and memory[slot][0] not in constants
        )
        constants.update(memory[slot] for slot in kept if once)
        launch = replace(launch, overlaps=False) if launch and steady else launch  # It would read those too early.
        call = Call(library, function.name, (), function.tasks, once, launch, function.grid)
        call = structs.replace(call, footprints=function.footprints, seconds=seconds or 0.0, region=number)
        yield _Linked(call, args, region.loops[:-1] if is_ahead else region.loops)


def _lives(
    linked: Sequence[_Linked], ranges: Mapping[Loop, range], conditions: Mapping[Loop, Node]
) -> dict[object, LiveRange]:
    lives: dict[object, LiveRange] = {}
    for at, each in enumerate(linked):
        lives |= {key: replace(lives.get(key) or LiveRange(nbytes, at, at), last=at) for key, nbytes in each.args}
    for loop, inside in ranges.items():
        # What is there when a loop starts, and is used in it, is needed by every turn.
        used = {conditions.get(loop), *(key for at in inside for key, _ in linked[at].args)}
        for key in (key for key in used if key in lives and lives[key].first < inside.start):
            lives[key] = replace(lives[key], last=max(lives[key].last, inside.stop - 1))
    return lives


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
