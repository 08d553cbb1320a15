"""Links the compiled regions of a graph into a plan, with a place in memory for every tensor. The search calls it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest

from msgspec import structs

from satura.codegen.source import SIZES
from satura.ir.graph.nodes import Graph, Input, Node
from satura.ir.graph.specialise import symbols
from satura.ir.sizes import Symbolic, at_most, hint
from satura.partition.regions import Region
from satura.plan.memory import LiveRange, pack, share_slots
from satura.plan.plan import Binary, Call, Library, Place, Plan

Steps = Sequence[tuple[Region, Binary]]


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
    places: dict[object, Place] = {SIZES: Place("sizes", 0)} | {x: Place("input", x.position) for x in inputs}
    places |= {x: Place("output", position) for position, x in enumerate(outputs)}
    last_reader = {x: number for number, (region, _) in enumerate(steps) for x in region.inputs}
    replaced = _replaceable(steps, last_reader)
    for new, old in updates:
        places |= dict.fromkeys([new, *_made_in_place(new, old, replaced, places)], places[old])
    constants: list[int] = []
    lives: dict[object, LiveRange] = {}
    owners: dict[object, object] = {}  # for a tensor that overwrites another: the one whose memory it takes
    calls: list[tuple[Call, list[object]]] = []
    libraries: dict[Library, int] = {}

    for number, (region, binary) in enumerate(steps):
        library = libraries.setdefault(Library(binary.source.text, binary.code), len(libraries))
        sizes: dict[object, tuple[int, bool]] = {
            x: (x.size * x.dtype.itemsize, False) for x in (*region.inputs, *region.outputs)
        }
        sizes |= {(number, at): buffer for at, buffer in enumerate(binary.source.buffers)}
        keys = dict(enumerate(sizes)) | {SIZES: SIZES}
        spare = {x for x in region.inputs if x not in places}
        for written in region.outputs:
            if written not in places and (read := next((x for x in replaced[written] if x in spare), None)):
                spare.remove(read)
                owners[written] = owners.get(read, read)
        for key, (nbytes, once) in sizes.items():
            if key not in places and (once or region.fixed):
                places[key] = Place("constant", len(constants))
                constants.append(nbytes)
        for function, seconds in zip_longest(binary.source.functions, binary.seconds):
            args = [owners.get(keys[slot], keys[slot]) for slot in function.args]
            if function.copies and places.get(args[0], args[0]) == places.get(args[1], args[1]):
                continue
            for slot, key in zip(function.args, args, strict=True):
                if key not in places:
                    life = lives.get(key) or LiveRange(sizes[keys[slot]][0], len(calls), 0)
                    lives[key] = replace(life, last=len(calls))
            once = function.once or region.fixed
            call = Call(library, function.name, (), function.tasks, once, function.launch, function.grid)
            calls.append((structs.replace(call, footprints=function.footprints, seconds=seconds or 0.0), args))

    sized = {key: life for key, life in lives.items() if isinstance(life.nbytes, Symbolic)}
    offsets, arena = pack({key: life for key, life in lives.items() if key not in sized})
    numbers, slots = share_slots(sized)
    places |= {key: Place("arena", offset) for key, offset in offsets.items()}
    places |= {key: Place("slot", number) for key, number in numbers.items()}
    scratches = dict.fromkeys(binary.source.scratch for _, binary in steps)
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


def _replaceable(steps: Steps, last_reader: dict[Node, int]) -> dict[Node, list[Node]]:
    """For each tensor, the inputs of its region that it may overwrite and that no later region reads."""
    found: dict[Node, list[Node]] = {}
    for number, (region, binary) in enumerate(steps):
        tensors = [*region.inputs, *region.outputs]
        found |= {x: [] for x in region.outputs}
        for written, read in binary.overwritable if not region.fixed else ():
            if last_reader[tensors[read]] == number:
                found[tensors[written]].append(tensors[read])
    return found


def _made_in_place(new: Node, old: Input, replaced: dict[Node, list[Node]], placed: dict[object, Place]) -> list[Node]:
    """A chain of tensors from `old` to the one that `new` copies, each of which may overwrite the one before it."""
    chains: dict[Node, list[Node]] = {x: [x] for x in new.operands[0].operands if x not in placed}
    for tensor in (queue := list(chains)):
        for earlier in replaced.get(tensor, ()):
            if earlier is old:
                return chains[tensor]
            if earlier not in placed and earlier not in chains:
                chains[earlier] = [*chains[tensor], earlier]
                queue.append(earlier)
    return []
