"""`SearchSpace` saturates a region's roots, and tells the search its forms and `extract` each class's nodes."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from satura.egraph.forms import Form, forms, partial_fold
from satura.egraph.saturate import ClassId, Limits, saturate
from satura.ir.values import nodes as ir
from satura.ir.values.nodes import Band, Value
from satura.ir.values.predefined import OpSpec
from satura.ir.values.verify import verify

# The rule that adds each kind of tile node.
RULES = {
    "Inline": "inline", "Read": "stage", "Store": "fuse", "Slice": "lift",
    "Apply0": "apply0", "Apply1": "apply1", "Apply2": "apply2", "Apply3": "apply3",
    "Fold": "fold", "Scan": "scan", "Recur": "recur", "Resume": "split-scan", "Carry": "carry", "Call": "call",
    "Loop": "tile", "FoldLoop": "tile-fold", "StreamLoop": "stream", "FinalLoop": "stream-leader",
    "MergeLoop": "split", "Through": "window", "Under": "halo", "Behind": "roll",
}  # fmt: skip

# The nodes of one class: from a node's kind, and the band of any loop that it opens, to the nest that it leads to.
Alternatives = dict[tuple[str, Band | None], ClassId]


class SearchSpace:
    """Every program that the rules found for one region."""

    def __init__(self, roots: Sequence[Value], limits: Limits = Limits(), calls: Sequence[ir.Predefined] = ()) -> None:  # noqa: B008
        verify(roots)
        self.roots = tuple(x for x in roots if not isinstance(x, ir.Fill))
        self.fills = tuple(x for x in roots if isinstance(x, ir.Fill))
        self._egraph = egraph = saturate(self.roots, limits, calls)
        self.saturation = egraph.saturation
        self.top = egraph.tables["Top"][0][1]
        self._names = {kind: dict(egraph.tables[kind]) for kind in ("Use", "Held", "Make")}
        steps = egraph.tables["Inside"] + egraph.tables["Along"]
        self._bands = {nest: egraph.bands[band] for (_, band), nest in steps}
        self._outer = {nest: outer for (outer, _), nest in steps}
        self._nodes: dict[ClassId, list[tuple[str, tuple[Any, ...]]]] = defaultdict(list)
        for kind in RULES:
            for fields, owner in egraph.tables.get(kind, ()):
                self._nodes[owner].append((kind, fields))
        self._ways: dict[tuple[str, ClassId, Value], Alternatives] = {}

    def forms(self, ops: Collection[OpSpec] = ()) -> Iterator[Form]:
        return forms(self._egraph, self.roots, ops)

    def ways(self, name: str, nest: ClassId, value: Value, form: Form) -> Alternatives:
        """The nodes of the class `(name nest value)` within `form`. `name` is Use, Held or Make, as in loops.egg."""
        key = (name, nest, value)
        if key not in self._ways:
            ways: Alternatives = {}
            for kind, fields in self._nodes.get(self._class(name, nest, value, form), ()):
                if kind.endswith("Loop"):
                    if self._continues(kind, fields, value, form):
                        ways[kind, self._bands[fields[0]]] = fields[0]
                elif name != "Make" or self._computes(kind, fields, value, form):
                    ways[kind, None] = self._outer[nest] if kind == "Slice" else nest
            self._ways[key] = dict(sorted(ways.items(), key=lambda way: repr(way[0])))
        return self._ways[key]

    def outermost(self, band: Band) -> ClassId:
        """The nest of one loop over `band`."""
        return dict(self._egraph.tables["Inside"])[self.top, ir.band_name(band)]

    def _class(self, name: str, nest: ClassId, value: Value, form: Form) -> Any:
        return self._names[name].get((nest, form.classes.get(value)))

    def _computes(self, kind: str, fields: tuple[Any, ...], value: Value, form: Form) -> bool:
        """Whether a node without a loop computes `value` from the operands that it has in `form`."""
        nest, *rest = fields
        match value:
            case ir.Reduction(fn) | ir.PartialFold(fn):
                fits = kind == "Fold" and rest[0] == fn and self._egraph.bands[rest[1]] == value.band
            case ir.At(_, _, x):
                held = self._class("Held", self.top if kind == "Through" else nest, x, form)
                return kind in ("Under", "Behind", "Through") and _same(rest[1:], [held])
            case ir.Predefined(site):
                return kind == "Call" and getattr(self._egraph.labels[rest[0]], "site", None) is site
            case ir.Prefix() if kind == "Resume":
                return not value.fixed and _same(rest[:1], [self._class("Use", nest, value.x, form)])
            case ir.Prefix() | ir.Running():
                fits = kind in ("Scan", "Recur", "Carry")
            case ir.Apply(fn):
                fits = kind.startswith("Apply") and rest[0] == fn
            case _:
                fits = kind.startswith("Apply") and not isinstance(value, ir.Rebased | ir.Final)
        operands = [self._class("Use", nest, x, form) for x in value.operands]
        return fits and _same([field for field in rest if not isinstance(field, str)], operands)

    def _continues(self, kind: str, fields: tuple[Any, ...], value: Value, form: Form) -> bool:
        """Whether the body of a loop node goes on to compute `value` as `form` writes it."""
        inner, value = fields[0], value.whole if isinstance(value, ir.Share) else value
        match kind, value:
            case "Loop", ir.Predefined(site):
                return self._bands[inner][0] not in site.reduced
            case "Loop", _:
                # Such a loop would never reach a node that computes a leader, or a scan along it that cannot be split.
                scanned = isinstance(value, ir.Prefix) and value.band == self._bands[inner]
                resumes = scanned and ("Resume", None) in self.ways("Make", inner, value, form)
                return (resumes or not scanned) and not isinstance(value, ir.Running)
            case ("FoldLoop", ir.Reduction() | ir.PartialFold()) | ("StreamLoop", ir.Rebased()):
                assert isinstance(value, ir.Reduction | ir.PartialFold | ir.Rebased)
                return _same([fields[2]], [self._class("Make", inner, partial_fold(value), form)])
            case "FinalLoop", ir.Final(_, running):
                return _same([fields[1]], [self._class("Held", inner, running, form)])
            case "MergeLoop", ir.Final() | ir.Rebased():
                # What runs only once keeps no shares.
                return not value.fixed and _same([fields[1]], [self._class("Make", inner, ir.Share(value), form)])
        return False


def _same(found: list[Any], wanted: list[Any]) -> bool:
    return None not in wanted and found == wanted
