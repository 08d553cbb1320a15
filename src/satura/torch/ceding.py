"""Leaves to PyTorch the layers that it runs faster than Satura does. `AtenRunner` asks after each compilation.

The kernels of a call are timed, and put down to the user's layers. A layer is a candidate if its ops take PyTorch less
time than that. The graph is compiled without the candidates, and a timing of both variants on the real arguments
decides, since an op that leaves a piece also ends the fusion around it.
"""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import inf, prod
from typing import Any, TypeVar

import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map

from satura.explain.summary import in_seconds
from satura.frontends.torch.layers import layer_of, op_name
from satura.frontends.torch.specs import Spec
from satura.frontends.torch.steps import Fallback, Piece
from satura.frontends.torch.writes import is_write
from satura.ir.graph.layers import printable
from satura.options import Options
from satura.runtime.cpu import kernel_times
from satura.search.cache.keys import digest, plan_key
from satura.search.cache.memo import Memo
from satura.search.measured.timing import median_time, time_in_turns
from satura.torch.piece import HOST, CompiledPiece, SegmentedPiece
from satura.torch.variants import CompiledStep, Specialisation, Variant

logger = logging.getLogger("satura")

BUDGET_SHARE = 0.1
_CALLS = 12  # A trial takes about as long as this many calls.
_TURNS, _TURN_SECONDS = 3, 0.002
_LAYER_MARGIN, _CALL_MARGIN = 0.8, 0.95  # Of Satura's time, what PyTorch's must stay under.
_STEP_SECONDS = 30e-6  # what it costs to cut a piece in two, about
# PyTorch stores what Satura may stream, as attention's scores. A layer may make this much, and a few times what its
# piece reads and writes.
_SPARE_BYTES, _GROWTH = 64 << 20, 4

Pair = tuple[float, float]  # Satura's seconds, and PyTorch's
Rebuild = Callable[[dict[fx.Node, Fallback]], Variant]
T = TypeVar("T")


def applies(options: Options, args: Sequence[Any]) -> bool:
    on_cpu = options.device in (None, "cpu") and all(x.is_cpu for x in args if isinstance(x, torch.Tensor))
    return on_cpu and not options.strict and not options.background


def fastest(sized: Specialisation, args: Sequence[Any], seconds: float, rebuild: Rebuild) -> Variant:
    """The variant of `sized`, or one that `rebuild` makes without some ops. Timing may take `seconds`."""
    pieces = [step for step in sized.steps if isinstance(step, CompiledPiece)]
    if not pieces or any(piece.place.target != "cpu" or isinstance(piece, SegmentedPiece) for piece in pieces):
        return sized.variant
    try:
        with torch.no_grad(), torch._C._DisableAutocast():
            return _Trial(sized, pieces, rebuild).fastest(args, seconds)
    except Exception as fault:  # The arguments need not be valid. If they are not, the call itself will say so.
        logger.debug("Satura could not time a graph beside PyTorch: %r", fault)
        return sized.variant


class _Trial:
    def __init__(self, sized: Specialisation, pieces: Sequence[CompiledPiece], rebuild: Rebuild) -> None:
        self.sized, self.pieces, self.rebuild = sized, pieces, rebuild
        self.memo = Memo(pieces[0].compiled.summary.device)
        plans = [plan_key(piece.compiled.plan) for piece in pieces]
        nodes = [(node.name, node.target) for node in sized.graph.nodes if isinstance(node.target, OpOverload)]
        self.key = digest(repr((plans, nodes, torch.__version__, torch.get_num_threads())))

    def fastest(self, args: Sequence[Any], seconds: float) -> Variant:
        if known := self.memo.pair(self.key):
            names = self.layers() if _wins(known) else {}
            found = {name: pair for name in names if (pair := self.memo.pair(self.key + digest(name)))}
            self.memo.close()
            return self.taken(self.without(found), found, known) if found else self.sized.variant
        predicted = sum(piece.compiled.summary.predicted for piece in self.pieces)
        if _CALLS * predicted >= seconds or not all(map(_can_repeat, self.sized.graph.nodes)):
            return self.sized.variant
        draws = any(map(_draws, self.sized.graph.nodes))
        with torch.random.fork_rng([], enabled=draws):
            return self.measure(_with_own_state(self.sized, args), time.monotonic() + seconds)

    def measure(self, args: Sequence[Any], deadline: float) -> Variant:
        clock, call = _LayerClock(), partial(self.sized.interpret, args)
        whole = median_time(partial(call, clock), 0)
        if time.monotonic() + whole < deadline:  # The first call packs the weights, and faults pages in.
            whole = median_time(partial(call, clock := _LayerClock()), 0)
        found = self.candidates(clock.seconds, deadline - 2 * (_TURNS + 1) * whole)
        pair, rival = (whole, whole), None
        if sum(ours - theirs for ours, theirs in found.values()) > (1 - _CALL_MARGIN) * whole:
            rival = self.without(found)
            calls = partial(call, _Unwatched()), partial(self.sized.of(rival).interpret, args, _Unwatched())
            calls[1]()
            ours, theirs = time_in_turns([partial(median_time, each, _TURN_SECONDS) for each in calls], _TURNS)
            pair = ours, theirs
        for name, own in found.items() if _wins(pair) else ():
            self.memo.put_seconds(self.key + digest(name), own)
        self.memo.put_seconds(self.key, pair)
        return self.taken(rival, found, pair) if rival and _wins(pair) else self.sized.variant

    def layers(self) -> dict[str, list[fx.Node]]:
        """The compiled ops of each layer, in order."""
        found = defaultdict(list)
        for step in self.sized.variant.parts.steps:
            for node in step.nodes if isinstance(step, Piece) else ():
                found[printable(layer_of(node))].append(node)
        return found

    def candidates(self, ours: Counter[str], deadline: float) -> dict[str, Pair]:
        """The layers that PyTorch runs faster on their own. The slowest are tried first."""
        moved = sum(_nbytes([*piece.specs.values(), *(spec for _, spec in piece.outputs)]) for piece in self.pieces)
        layers, found, timed = self.layers(), {}, dict[str, float]()
        for name, seconds in ours.most_common():
            if seconds < _STEP_SECONDS or time.monotonic() > deadline:
                break
            nodes = layers.get(name, [])
            specs = {x: self.sized.describe(x.meta.get("val")) for node in nodes for x in (*node.all_input_nodes, node)}
            made = _nbytes([specs[node] for node in nodes if _computes(node)])
            if not made or made > _SPARE_BYTES + _GROWTH * moved or any(map(_draws, nodes)):
                continue
            form = repr([(node.target, fx.node.map_arg((node.args, node.kwargs), specs.get)) for node in nodes])
            if form not in timed:  # Models repeat their layers.
                timed[form] = _eager_seconds(nodes, specs, seconds) + _STEP_SECONDS
            if timed[form] < _LAYER_MARGIN * seconds:
                found[name] = float(seconds), timed[form]
        return found

    def without(self, found: Mapping[str, Pair]) -> Variant:
        layers = self.layers()
        nodes = (node for name in found for node in layers[name] if _computes(node))
        return self.rebuild({node: Fallback(node, "", why="PyTorch's own op was timed as faster") for node in nodes})

    def taken(self, rival: Variant, found: Mapping[str, Pair], call: Pair) -> Variant:
        for piece in self.pieces:
            piece.unbind()
        layers, lines = self.layers(), []
        for name, (ours, theirs) in found.items():
            ops = ", ".join(dict.fromkeys(op_name(node) for node in layers[name] if _computes(node)))
            what = ops if ops == name else f"{ops} in {name}"
            lines.append(f"PyTorch runs {what}, since it is faster: {in_seconds(theirs)} against {in_seconds(ours)}")
        lines.append(f"With that a call is measured at {in_seconds(call[1])}, and without at {in_seconds(call[0])}.")
        return Variant(rival.parts, rival.steps, ("\n".join(lines),), self.sized.variant)


class _Unwatched:
    """It keeps the calls of a trial out of the profile that may have set off the compilation."""

    def step(self, _step: CompiledStep, _values: Mapping[fx.Node, Any], call: Callable[[], T]) -> T:
        return call()


class _LayerClock:
    """Puts the time of each kernel down to the layer that has most of its work."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()

    def step(self, step: CompiledStep, _values: Mapping[fx.Node, Any], call: Callable[[], T]) -> T:
        if not isinstance(step, CompiledPiece):
            return call()
        times: list[float] = []
        token = kernel_times.wanted.set(times)
        try:
            result = call()
        finally:
            kernel_times.wanted.reset(token)
        for kernel, seconds in zip(step.compiled.summary.calls, times, strict=True):
            self.seconds.update(dict.fromkeys(kernel.layers[:1], seconds))
        return result


def _wins(call: Pair) -> bool:
    return call[1] < _CALL_MARGIN * call[0]


def _eager_seconds(nodes: Sequence[fx.Node], specs: Mapping[fx.Node, Any], limit: float) -> float:
    """On made-up operands: the real ones are inside a piece, and may never be stored."""
    generator = torch.Generator(HOST)

    def made_up(spec: Any) -> Any:
        if not isinstance(spec, Spec):
            return spec
        flat = Spec((prod(spec.memory_shape),), spec.dtype, (1,), 0, HOST).empty(HOST)
        flat = flat.uniform_(generator=generator) if spec.dtype.is_float else flat.fill_(1)
        return flat.as_strided(spec.shape, spec.strides)

    def run() -> None:
        values = dict(operands)
        for node in nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]

    try:
        operands = {node: tree_map(made_up, specs[node]) for node in specs.keys() - nodes}
        first = median_time(run, 0)
        return first if first > 4 * limit + _TURN_SECONDS else median_time(run, _TURN_SECONDS, 2)
    except (RuntimeError, IndexError, TypeError):
        return inf


def _with_own_state(sized: Specialisation, args: Sequence[Any]) -> list[Any]:
    """The arguments, with copies of those that the graph writes to."""
    written = {node.args[0] for node in sized.graph.nodes if is_write(node)}
    return [x.clone() if node in written else x for node, x in zip(sized.placeholders, args, strict=True)]


def _can_repeat(node: fx.Node) -> bool:
    """Whether a trial can run it unnoticed. An op of the user's may count its calls, print or send."""
    if is_write(node):
        return node.target is torch.ops.aten.copy_.default and node.all_input_nodes[0].op == "placeholder"
    if isinstance(node.target, OpOverload):
        return node.target.namespace in ("aten", "prims")
    return not isinstance(node.target, torch._ops.OperatorBase)


def _draws(node: fx.Node) -> bool:
    """Attention has the tag too, but its fused forms have no dropout on a CPU."""
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and "attention" not in op_name(node)


def _computes(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and not node.target.is_view


def _nbytes(specs: Sequence[Any]) -> int:
    return sum(prod(x.shape) * x.dtype.itemsize for x in tree_leaves(specs) if isinstance(x, Spec))
