"""A plan: the kernel calls of a whole graph, with a place in memory for each argument."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from satura.codegen.source import Launch, Source
from satura.ir.dtypes import DType
from satura.ir.nodes import Graph, Input, Node, Shape
from satura.rewrite.regions import Region
from satura.schedule.memory import Life, pack


class Place(NamedTuple):
    """An input or an output by position, a constant by number, or an offset in the arena."""

    kind: Literal["input", "output", "constant", "arena"]
    at: int


@dataclass(frozen=True)
class Call:
    library: int
    name: str
    args: tuple[Place, ...]
    tasks: int
    once: bool  # when the frozen inputs are bound
    launch: Launch | None = None  # on a GPU


@dataclass(frozen=True)
class Library:
    source: str
    code: bytes


@dataclass(frozen=True)
class Plan:
    """Plain data, so that it can go to a worker or a file."""

    inputs: tuple[int, ...]  # the positions of those that each call is given
    outputs: tuple[tuple[Shape, DType], ...]
    libraries: tuple[Library, ...]
    calls: tuple[Call, ...]
    constants: tuple[int, ...]  # the bytes of each
    arena: int
    scratch: int
    target: str = "cpu"  # the option `device` that it was made for


@dataclass(frozen=True)
class Binary:
    """The native code of one region."""

    source: Source
    code: bytes
    overwritable: tuple[tuple[int, int], ...]


def link(
    inputs: Sequence[Input], outputs: Sequence[Node], steps: Sequence[tuple[Region, Binary]], target: str = "cpu"
) -> Plan:
    """The plan that runs each region in turn."""
    places: dict[object, Place] = {x: Place("input", x.position) for x in inputs}
    places |= {x: Place("output", position) for position, x in enumerate(outputs)}
    constants: list[int] = []
    lives: dict[object, Life] = {}
    owners: dict[object, object] = {}  # A tensor that was written over another lives on in its memory.
    last_reader = {x: number for number, (region, _) in enumerate(steps) for x in region.inputs}
    calls: list[tuple[Call, list[object]]] = []
    libraries: dict[Library, int] = {}

    for number, (region, binary) in enumerate(steps):
        library = libraries.setdefault(Library(binary.source.text, binary.code), len(libraries))
        tensors = [*region.inputs, *region.outputs]
        sizes: dict[object, tuple[int, bool]] = {x: (x.size * x.dtype.itemsize, False) for x in tensors}
        sizes |= {(number, at): buffer for at, buffer in enumerate(binary.source.buffers)}
        keys = list(sizes)
        spare = {x for x in region.inputs if last_reader[x] == number and x not in places}
        for written, read in ((tensors[a], tensors[b]) for a, b in binary.overwritable if not region.fixed):
            if read in spare and written not in places and written not in owners:
                spare.remove(read)
                owners[written] = owners.get(read, read)
        for key, (nbytes, once) in sizes.items():
            if key not in places and (once or region.fixed):
                places[key] = Place("constant", len(constants))
                constants.append(nbytes)
        for function in binary.source.functions:
            args = [owners.get(keys[slot], keys[slot]) for slot in function.args]
            for slot, key in zip(function.args, args, strict=True):
                if key not in places:
                    born = lives.get(key) or Life(sizes[keys[slot]][0], len(calls), 0)
                    lives[key] = replace(born, last=len(calls))
            once = function.once or region.fixed
            calls.append((Call(library, function.name, (), function.tasks, once, function.launch), args))

    offsets, arena = pack(lives)
    places |= {key: Place("arena", offset) for key, offset in offsets.items()}
    return Plan(
        tuple(x.position for x in inputs if not x.frozen),
        tuple((x.shape, x.dtype) for x in outputs),
        tuple(libraries),
        tuple(replace(call, args=tuple(places[key] for key in args)) for call, args in calls),
        tuple(constants),
        arena,
        max((binary.source.scratch for _, binary in steps), default=0),
        target,
    )


def link_alone(body: Graph, binary: Binary, target: str = "cpu") -> Plan:
    """The plan of a single region."""
    return link(body.inputs, body.outputs, [(Region(body, body.inputs, body.outputs, fixed=False), binary)], target)
