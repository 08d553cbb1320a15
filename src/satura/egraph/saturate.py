"""Takes a region's roots, runs the rules on egglog within limits, and returns the e-graph as plain tables.
`SearchSpace` calls it, and no other module uses egglog."""

import ctypes
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache, lru_cache
from importlib import resources
from itertools import combinations
from math import prod
from typing import Any

from egglog import bindings

from satura.errors import DeviceError
from satura.ir.functions import identity
from satura.ir.index import Var, const
from satura.ir.values import nodes as ir
from satura.ir.values import scalars
from satura.ir.values.bands import bands
from satura.ir.values.halos import Follower
from satura.ir.values.lookups import parallel_axes
from satura.ir.values.nodes import Band, Value, band_name, volume, walk

ClassId = bindings.Value
Tables = dict[str, list[tuple[tuple[Any, ...], ClassId]]]
# egglog starts its threads when it is imported: one, unless this variable asks for more.
_IMPORTER, _IS_PARALLEL = os.getpid(), os.environ.get("RAYON_NUM_THREADS", "1") != "1"

# egglog reports every step at INFO, which would flood a program that logs at that level.
if logging.getLogger("egglog").level == logging.NOTSET:
    logging.getLogger("egglog").setLevel(logging.WARNING)


@dataclass(frozen=True)
class Limits:
    """Bounds on the size of an e-graph, and which rules apply."""

    rounds: int = 16  # of algebra
    value_nodes: int = 1_500
    depth: int = 4  # of nests
    sorted_depth: int = 7  # of nests whose axes come in one fixed order
    tile_nodes: int = 60_000
    shortest_fold: int = 128  # An axis that is only ever reduced is tiled if it has this many positions.
    shortest_stream: int = 8192  # A shorter fold stays in a cache for a second pass, and a shorter scan is not split.
    few_results: float = 0.25  # A state is split if it has at most this many results for each position.
    without: frozenset[str] = frozenset()  # rules to leave out, by name
    lossy: bool = False


class StopReason(Enum):
    """Why a phase of saturation stopped."""

    SATURATED = "saturated"
    ROUNDS = "round limit"
    NODES = "node limit"
    DEPTH = "depth limit"


@dataclass(frozen=True)
class Saturation:
    """The size of a finished e-graph and why each phase stopped, as `explain()` prints them."""

    nodes: int
    algebra: StopReason
    loops: StopReason
    depth: int

    def __str__(self) -> str:
        return f"{self.nodes:,} nodes; algebra: {self.algebra.value}; loops: {self.loops.value}, {self.depth} deep"


@dataclass(frozen=True)
class EGraphTables:
    """The tables of a finished e-graph, and what its strings stand for."""

    tables: Tables  # Strings are decoded; other fields are classes.
    written: dict[Value, ClassId]  # the class of each value of the region as it was written
    labels: dict[str, Value]  # a value that has this label
    bands: dict[str, Band]
    saturation: Saturation


def _egraph() -> bindings.EGraph:
    """Freeing an e-graph waits for egglog's threads, which a forked child lacks. So there it is never freed."""
    is_forked = os.getpid() != _IMPORTER
    if is_forked and _IS_PARALLEL:
        raise DeviceError("with RAYON_NUM_THREADS set, a forked child cannot search; spawn the process instead")
    egraph = bindings.EGraph()
    if is_forked:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(egraph))
    return egraph


@cache
def _rules(with_calls: bool) -> list[Any]:
    files = ["values", "algebra", "lossy", "loops"] + ["predefined"] * with_calls
    folder = resources.files("satura.egraph") / "rules"
    text = "\n".join((folder / f"{name}.egg").read_text(encoding="utf-8") for name in files)
    return _egraph().parse_program(text)


def _rule_name(command: Any) -> str:
    match command:
        case bindings.RuleCommand():
            return command.rule.name if command.rule.ruleset != "facts" else ""
        case bindings.RewriteCommand():
            return command.rewrite.name
    return ""


def rule_names() -> list[str]:
    """Every rule that can be left out. Those that only derive facts have no name."""
    return [name for name in map(_rule_name, _rules(True)) if name]


@cache
def lossy_rules() -> frozenset[str]:
    """The names of the rules that only a tolerance admits."""
    rules = (x.rule for x in _rules(False) if isinstance(x, bindings.RuleCommand))
    return frozenset(rule.name for rule in rules if rule.ruleset == "lossy")


def saturate(roots: Sequence[Value], limits: Limits, calls: Sequence[ir.Predefined] = ()) -> EGraphTables:
    """The e-graph of a region: its algebra first, then the loops of every form that the algebra found.

    Each of `calls` joins the class of the value that it computes.
    """
    values, groups = walk(roots), bands(roots)
    source, labels = _encode(values, groups)
    source += "\n" + "\n".join(line for band in groups for line in _long_folds(band, values, limits, labels))
    for number, call in enumerate(calls):
        labels[f"!{number}"] = call
        source += "\n" + _encode_call(call, f"!{number}", values, groups)
    tileable = tuple(band_name(band) for band in groups if _is_tileable(band, values, limits))
    tables, saturation = _grow(source, tuple(map(values.index, roots)), tileable, limits, bool(calls))
    written = {value: tables[_global(number)][0][1] for number, value in enumerate(values)}
    return EGraphTables(tables, written, labels, {band_name(band): band for band in groups}, saturation)


@lru_cache(maxsize=64)
def _grow(
    source: str, roots: tuple[int, ...], tileable: tuple[str, ...], limits: Limits, has_calls: bool
) -> tuple[Tables, Saturation]:
    """No size reaches the e-graph, so regions that differ only in their sizes share one."""
    egraph, rules = _egraph(), _rules(has_calls)
    egraph.run_program(*(command for command in rules if _rule_name(command) not in limits.without))

    def run(text: str) -> list[Any]:
        return egraph.run_program(*egraph.parse_program(text))

    def size() -> int:
        return sum(count for name, count in run("(print-size)")[0].sizes if name[0].isupper())

    run(source)
    if limits.lossy:
        run("(run-schedule (saturate facts) lossy)")
    algebra = StopReason.ROUNDS
    for _ in range(limits.rounds):
        if not run("(run-schedule (saturate facts)) (run algebra 1)")[-1].report.updated:
            algebra = StopReason.SATURATED
            break
        if size() > limits.value_nodes:
            algebra = StopReason.NODES
            break

    run("".join(f'(Tileable "{band}")' for band in tileable))
    run("".join(f"(Make (Top) {_global(root)})" for root in roots))
    add_loops = "(run-schedule (saturate (saturate facts) loops))"
    run(add_loops)
    loops, depth, nodes, last = StopReason.DEPTH, 0, size(), 0
    while depth < limits.depth:
        # One more depth multiplies the nests by the number of axes that can open.
        if depth > 1 and nodes + (nodes - last) * (len(tileable) - 1) > limits.tile_nodes:
            loops = StopReason.NODES
            break
        run(f"(Grows {depth}) {add_loops}")
        depth, nodes, last = depth + 1, size(), nodes
    if depth < len(tileable) <= limits.sorted_depth:
        pairs = "".join(f'(Precedes "{a}" "{b}")' for a, b in combinations(("", *tileable), 2))
        run(f'{pairs} (Sorted (Top) "") {add_loops}')
        nodes = size()

    return _tables(egraph), Saturation(nodes, algebra, loops, depth)


def _is_tileable(band: Band, values: Sequence[Value], limits: Limits) -> bool:
    """Whether a band may get a loop. A short sum gains nothing from one, but a maximum needs one to stream."""
    if any(isinstance(axis, Follower) for axis in band):
        return False
    if volume(band) >= limits.shortest_fold or _is_symbolic(band):
        return True
    is_written = any(band[0] in parallel_axes(x) for x in values)
    return is_written or any(isinstance(x, ir.Reduction) and x.fn == "max" and x.band == band for x in values)


def _long_folds(band: Band, values: Sequence[Value], limits: Limits, labels: dict[str, Value]) -> Iterator[str]:
    """The facts that let the folds over a band be streamed or split. They only spare the search what cannot pay."""
    name, is_long = band_name(band), volume(band) >= limits.shortest_stream
    folds = [x for x in values if isinstance(x, ir.Reduction | ir.Prefix) and x.band == band]
    # A sum of exponentials is split even if it is short, since a product may stand before and behind it.
    worth = [x for x in folds if is_long or (isinstance(x, ir.Reduction) and x.fn == "max")]
    if any(volume(x.axes.difference(band)) <= limits.few_results * volume(band) for x in worth):
        yield f'(Splits "{name}")'
    if not (is_long and folds):
        return
    yield f'(Long "{name}")'
    count = scalars.as_int64(const(prod(axis.length for axis in band)))
    for number, x in enumerate(values):
        if isinstance(x, ir.Apply) and x.fn == "sub" and x.dtype.is_float and band[0] in x.axes:
            labels[label := f"#{name}"] = count
            cast, length = x.dtype.value, f'(Map1 "{x.dtype.value}" (Map0 "{label}"))'
            yield f'(set (spans "{label}") (set-empty)) (set (spans "{cast}") (set-empty))'
            yield f'(Length {_global(number)} "{name}" {length})'


def _global(number: int) -> str:
    """egglog names its temporaries by appending a count, and would take the second use of `$v1` for `$v11`."""
    return f"$v{number}_"


def _encode(values: Sequence[Value], groups: Sequence[Band]) -> tuple[str, dict[str, Value]]:
    """The commands that add `values`. Anything with an address of its own gets a numbered label."""
    numbers = {value: number for number, value in enumerate(values)}
    labels: dict[str, Value] = {}
    lines = [_limit_repeats(band_name(band), band, groups) for band in groups]
    for value, number in numbers.items():
        operands = " ".join(_global(numbers[x]) for x in value.operands)
        if isinstance(value, ir.LinearPrefix):
            head = f'LinearPrefix "{band_name(value.band)}"'
        elif isinstance(value, ir.Reduction | ir.Prefix):
            head = f'{type(value).__name__} "{value.fn}" "{band_name(value.band)}"'
        else:
            label = value.fn if isinstance(value, ir.Apply) else f"#{number}"
            labels[label] = value
            spanned = (band_name(band) for band in groups if band[0] in _spans(value))
            lines.append(f'(set (spans "{label}") {_set_of(spanned)})')
            constructor = type(value).__name__ if isinstance(value, ir.Update | ir.At) else f"Map{len(value.operands)}"
            head = f'{constructor} "{label}"'
        lines.append(f"(let {_global(number)} ({head} {operands}))")
        if value.dtype.is_float:
            lines.append(f"(Real {_global(number)})")
        if isinstance(value, ir.Literal) and value.number.value == 0:
            lines.append(f"(Zero {_global(number)})")
        if (
            isinstance(value, ir.Literal)
            and value.dtype.is_integer
            and value.number.value == identity("min", value.dtype)
        ):
            lines.append(f"(Greatest {_global(number)})")
    return "\n".join(lines), labels


def _encode_call(call: ir.Predefined, label: str, values: Sequence[Value], groups: Sequence[Band]) -> str:
    lines = [f'(set (reduces "{label}") {_set_of(axis.name for axis in call.site.reduced)})']
    lines.append(_limit_repeats(label, call.site.reduced, groups))
    lines += [f'(Feeds "{label}" {_global(values.index(x))})' for x in call.operands]
    return "\n".join([*lines, f'(union {_global(values.index(call.site.covered[-1]))} (Predefined "{label}"))'])


def _limit_repeats(label: str, folded: Band, groups: Sequence[Band]) -> str:
    """The command that sets `may-not-repeat`, which `values.egg` explains, for one fold."""
    symbolic = [band_name(band) for band in groups if _is_symbolic(band) and _is_symbolic(folded)]
    return f'(set (may-not-repeat "{label}") {_set_of(symbolic)})'


def _is_symbolic(band: Band) -> bool:
    return any(axis.is_symbolic for axis in band)


def _set_of(names: Iterable[str]) -> str:
    members = "".join(f' "{name}"' for name in names)
    return f"(set-of{members})" if members else "(set-empty)"


def _spans(value: Value) -> frozenset[Var]:
    """The axes that a value has by its own address, apart from those of its operands."""
    if isinstance(value, ir.Lookup):
        return value.base.axes
    if isinstance(value, ir.Update):
        return parallel_axes(value)
    return frozenset() if isinstance(value, ir.Apply) else value.axes


def _tables(egraph: bindings.EGraph) -> Tables:
    text = cache(egraph.value_to_string)
    tables = {}
    for name, function in egraph.freeze().functions.items():
        if name[0].islower():
            continue
        strings = [place for place, sort in enumerate(function.input_sorts) if sort == "String"]
        rows = []
        for row in function.rows:
            fields: list[Any] = row.inputs
            for place in strings:
                fields[place] = text(fields[place])
            rows.append((tuple(fields), row.output))
        tables[name] = rows
    return tables
