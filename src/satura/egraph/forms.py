"""Takes a saturated e-graph and lists its forms, each of which picks one node for every class of values that it
uses. `SearchSpace.forms` calls it."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from satura.egraph.saturate import ClassId, EGraphTables
from satura.ir.dag import postorder, rewrite
from satura.ir.values import nodes as ir
from satura.ir.values.nodes import Value, band_name, walk
from satura.ir.values.predefined import OpSpec

_FOLDS: dict[str, Any] = {x.__name__: x for x in (ir.Reduction, ir.Prefix, ir.Final, ir.Rebased)}
_CONSTRUCTORS = ("Map0", "Map1", "Map2", "Map3", "At", "Update", "LinearPrefix", "Running", *_FOLDS)
_OF_FACTORS = ("recentre", "reciprocal", "round-early")  # These rewrite one factor of a term, not the term.


@dataclass(frozen=True)
class _Node:
    constructor: str
    strings: tuple[str, ...]
    children: tuple[ClassId, ...]


@dataclass(frozen=True, eq=False)
class Form:
    """One way to write a region."""

    roots: tuple[Value, ...]
    classes: dict[Value, ClassId]
    rules: tuple[str, ...]  # the rules that derive it from the region as it was written

    @cached_property
    def ops(self) -> frozenset[OpSpec]:
        return frozenset(x.site.op for x in walk(self.roots) if isinstance(x, ir.Predefined))


def forms(egraph: EGraphTables, roots: Sequence[Value], ops: Collection[OpSpec] = ()) -> Iterator[Form]:
    """The region as it was written, and then every other form. Each calls `ops` wherever it can, and no others."""
    parts, shares = dict(egraph.tables["PartialFold"]), dict(egraph.tables["Share"])

    def finish(classes: dict[Value, ClassId], new_roots: Sequence[Value]) -> Form:
        for value in list(classes):
            if isinstance(value, ir.Final | ir.Rebased) and (band_name(value.band), classes[value]) in shares:
                classes[ir.Share(value)] = shares[band_name(value.band), classes[value]]
            if isinstance(value, ir.Reduction | ir.Rebased | ir.Prefix):
                part = partial_fold(value)
                key = (part.fn, band_name(part.band), classes[part.x])
                if key in parts:
                    classes[part] = parts[key]
        return Form(tuple(new_roots), classes, _derivation(egraph, new_roots, classes))

    calls: dict[ClassId, tuple[str, ir.Predefined]] = {}
    for (label,), owner in egraph.tables.get("Predefined", ()):
        if isinstance(call := egraph.labels[label], ir.Predefined) and call.site.op in ops:
            calls[owner] = label, call
    first: dict[Value, Value] = {}

    def with_calls(old: Value, new: Value) -> Value:
        _, call = calls.get(egraph.written[old], (None, None))
        return call.with_operands(tuple(first[x] for x in call.operands)) if call else new

    written = rewrite(roots, with_calls, first)
    yield finish({first[value]: owner for value, owner in egraph.written.items()}, written)
    options: dict[ClassId, list[_Node]] = defaultdict(list)
    for constructor in _CONSTRUCTORS:
        for fields, owner in egraph.tables[constructor]:
            strings = tuple(field for field in fields if isinstance(field, str))
            options[owner].append(_Node(constructor, strings, fields[len(strings) :]))
    for owner, (label, call) in calls.items():
        options[owner] = [_Node("Predefined", (label,), tuple(egraph.written[x] for x in call.operands))]
    starts = [egraph.written[root] for root in roots]
    for picks in _assignments(options, {}, starts):
        built: dict[ClassId, Value] = {}
        for owner in postorder(starts, lambda owner: picks[owner].children):  # noqa: B023
            if not all(child in built for child in picks[owner].children):
                break  # The picks form a cycle.
            built[owner] = _build(egraph, picks[owner], tuple(built[child] for child in picks[owner].children))
        else:
            new_roots = [built[start] for start in starts]
            if new_roots != written:
                yield finish({value: owner for owner, value in built.items()}, new_roots)


def partial_fold(value: ir.Reduction | ir.Rebased | ir.PartialFold | ir.Prefix) -> ir.PartialFold:
    """What one turn of a loop over the reduced axis contributes."""
    return ir.PartialFold(value.fn, value.band, value.x)


def _assignments(
    options: dict[ClassId, list[_Node]], picks: dict[ClassId, _Node], pending: list[ClassId]
) -> Iterator[dict[ClassId, _Node]]:
    """Every way to extend `picks` with a node for each class that `pending` depends on."""
    picks, pending = dict(picks), list(pending)
    while pending:
        owner = pending.pop()
        if owner in picks:
            continue
        # Hoisted products are listed first, so that a cap on the count keeps the most rewritten forms.
        *others, picks[owner] = options[owner]
        for node in others:
            yield from _assignments(options, picks | {owner: node}, [*pending, *node.children])
        pending += picks[owner].children
    yield picks


def _build(egraph: EGraphTables, node: _Node, operands: tuple[Value, ...]) -> Value:
    if node.constructor == "Running":
        return ir.LEADERS[node.strings[0]](egraph.bands[node.strings[1]], *operands)
    if node.constructor == "LinearPrefix":
        return ir.LinearPrefix("linear", egraph.bands[node.strings[0]], *operands)
    if node.constructor in _FOLDS:
        *fn, band = node.strings
        value: Value = _FOLDS[node.constructor](*fn, egraph.bands[band], *operands)
        return value
    label = node.strings[0]
    return egraph.labels[label].with_operands(operands) if label[0] in "#!" else ir.Apply(label, operands)


def _derivation(egraph: EGraphTables, roots: Sequence[Value], classes: dict[Value, ClassId]) -> tuple[str, ...]:
    """The rules on a shortest path from the summands as written to those of a form."""
    terms = [egraph.written[value.x] for value in egraph.written if isinstance(value, ir.Reduction)]
    known = set(egraph.written.values())
    steps: dict[ClassId, list[tuple[str, ClassId]]] = defaultdict(list)
    for (rule, before, after), _ in egraph.tables["Led"]:
        steps[before].append((rule, after))
    ways: dict[ClassId, tuple[str, ...]] = dict.fromkeys(terms, ())
    for term in (queue := list(terms)):
        for rule, after in steps[term]:
            if after not in ways and rule not in _OF_FACTORS:
                ways[after] = (*ways[term], rule)
                queue.append(after)
    made = {after: rule for (rule, _, after), _ in egraph.tables["Led"] if rule in _OF_FACTORS and after not in known}
    rules: list[str] = []
    for value in walk(roots):
        if classes[value] in made:
            rules.append(made[classes[value]])
        if isinstance(value, ir.Reduction | ir.Rebased):
            rules += ways.get(classes[value.x], ())
        if isinstance(value, ir.Final):
            rules.append("finish")
        if isinstance(value, ir.Predefined):
            rules.append(str(value.site.op))
    return tuple(dict.fromkeys(rules))
