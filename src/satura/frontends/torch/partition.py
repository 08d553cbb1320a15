"""Splits a functional ATen graph into pieces of primitives and ops left to PyTorch, for `AtenRunner` and `llm/`.

Primitives have no layout, so a piece reads inputs through their strides and writes results in eager's memory order.
"""

import operator
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from satura.composite import pointwise as pw
from satura.composite import views
from satura.errors import SaturaError, UnsupportedError, first_line
from satura.frontends.torch.as_strided import AS_STRIDED_OPS, lower_as_strided, uses_as_strided
from satura.frontends.torch.layers import layer_of
from satura.frontends.torch.lowering import as_constant, lower
from satura.frontends.torch.specs import Describer, Foreign, Spec
from satura.frontends.torch.steps import Alias, Fallback, Partition, Piece, Step, dropout_mask
from satura.frontends.torch.symbols import SYMBOLIC, Symbols
from satura.frontends.torch.unbacked import Unbacked
from satura.frontends.torch.writes import in_place_slices, is_write, trailing_writes
from satura.ir.dag import rewrite
from satura.ir.dtypes import DType
from satura.ir.graph.decided import Decisions, is_decided
from satura.ir.graph.layers import label, rebuilt
from satura.ir.graph.nodes import Graph, Input, Layers, Node, View, walk
from satura.ir.graph.specialise import all_guards
from satura.ir.index import flatten
from satura.ir.sizes import at_most, guarding, hint, symbols_in

aten = torch.ops.aten
_PRODUCTS = {aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default}
_RESHAPES = {aten.view.default, aten._unsafe_view.default}
_SHAPE_CHECKS = {aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default}


def partition(
    module: fx.GraphModule,
    args: Sequence[Any],
    frozen: Collection[int],
    symbolic: bool = False,
    in_place: bool = False,
    at: Sequence[int] = (),
    excluded: Mapping[fx.Node, Fallback] | None = None,
    deciding: bool = False,
) -> Partition:
    """`frozen` lists the positions of the arguments that are the same in every call.

    With `symbolic`, sizes that were traced as symbols stay so where they can, and the arguments give their hints.
    With `in_place`, the copies into arguments that end the graph become updates of the last piece.
    With `at`, each of the trace's symbols has the size that is given there, which may be symbolic.
    `excluded` has the steps of the nodes that PyTorch must run.
    With `deciding`, a piece may compute sizes from data. It is then compiled in segments.
    """
    symbols = Symbols(module.graph.find_nodes(op="placeholder"))
    values = symbols.values(args)
    by_address = uses_as_strided(module.graph)

    def attempt(sizes: Sequence[Any]) -> Partition:
        if deciding and not by_address and (unbacked := Unbacked(module.graph, symbols.at(sizes))).sizes:
            with suppress(SaturaError):
                return attempt_deciding(sizes, unbacked)
        with guarding() as found:
            describe = Describer(symbols.at(sizes))
            parts = _Partitioner(module, args, frozen, describe, in_place and not by_address).run(excluded or {})
            if any(isinstance(step, Piece) and _reads_what_it_updates(step) for step in parts.steps):
                parts = _Partitioner(module, args, frozen, describe, False).run(excluded or {})
        return _guarded(parts, sizes, found)

    def attempt_deciding(sizes: Sequence[Any], unbacked: Unbacked) -> Partition:
        with guarding() as found, unbacked.decisions.attempt():
            describe = Describer({**symbols.at(sizes), **unbacked.sizes})
            parts = _Partitioner(module, args, frozen, describe, False, unbacked).run(excluded or {})
        unbacked.check(parts, found)
        return _guarded(parts, sizes, [*found, *unbacked.checks])

    if at:
        return attempt(at)
    fixed: set[int] = set()
    while symbolic and not by_address and symbols_in(*(sizes := symbols.symbolic(values, fixed))):
        try:
            general = attempt(sizes)
        except SaturaError:
            break
        # A symbol that the guards leave only one value is better known as that number.
        if pinned := {n for n, x in enumerate(sizes) if symbols_in(x) and _is_pinned(x, general.guards)}:
            fixed |= pinned
        elif not general.serves(values):  # Some size is zero for these arguments.
            break
        elif general.fallback_ops and len((concrete := attempt(values)).fallback_ops) < len(general.fallback_ops):
            return concrete
        else:
            return general
    return attempt(values)


def _guarded(parts: Partition, sizes: Sequence[Any], found: Collection[int]) -> Partition:
    """The guards on sizes that data decides go only to the piece that decides them."""
    pieces = [step.graph for step in parts.steps if isinstance(step, Piece)]
    every = dict.fromkeys([*found, *(guard for graph in pieces for guard in all_guards(graph))])
    guards, later = tuple(x for x in every if not is_decided(x)), tuple(filter(is_decided, found))
    steps = (
        replace(x, graph=replace(x.graph, guards=guards + later * bool(x.graph.decided))) if isinstance(x, Piece) else x
        for x in parts.steps
    )
    return replace(parts, steps=tuple(steps), values=tuple(sizes), guards=guards)


def eager_partition(module: fx.GraphModule, values: Sequence[Any], fault: Exception | None) -> Partition:
    """The partition in which PyTorch runs everything. It is the last resort, so it does nothing that could fail."""
    known = {node: operator.attrgetter(node.target)(module) for node in module.graph.nodes if node.op == "get_attr"}
    ops = [node for node in module.graph.nodes if node.op == "call_function"]
    return Partition(tuple(fallback_steps(ops, fault).values()), known, (), (), tuple(values))


def fallback_steps(nodes: Sequence[fx.Node], fault: Exception | None) -> dict[fx.Node, Fallback]:
    """Steps in which PyTorch runs some ops. If that is for a fault, there is one complaint for them all."""
    ops = [node for node in nodes if isinstance(node.target, OpOverload)]
    why = failure(fault) if fault else "the compilation in the background has given no plan yet"
    steps = {node: Fallback(node, "") for node in nodes} | {node: Fallback(node, "", why=why) for node in ops}
    if ops and fault:
        others = f" and the {len(ops) - 1} ops after it" if len(ops) > 1 else ""
        steps[ops[0]] = Fallback(ops[0], f"{ops[0].target}{others}", fault, why)
    return steps


def _reads_what_it_updates(piece: Piece) -> bool:
    """Whether it updates an argument and also reads a view of it. The compiler assumes that inputs do not overlap."""
    nodes = [node for node, _ in piece.inputs]
    updated = {nodes[position].meta["val"].untyped_storage()._cdata for _, position in piece.graph.updates}
    made = [node.meta.get("val") for node in nodes if node.op == "call_function"] if updated else []
    return any(isinstance(x, torch.Tensor) and x.untyped_storage()._cdata in updated for x in made)


def _is_pinned(x: int, guards: Collection[int]) -> bool:
    return all(gap in guards or at_most(0, gap) for gap in (x - hint(x), hint(x) - x))


class _Partitioner:
    """Lowers ops in order into the open piece, and closes that when PyTorch has to run an op on its results."""

    def __init__(
        self,
        module: fx.GraphModule,
        args: Sequence[Any],
        frozen: Collection[int],
        describe: Describer,
        in_place: bool,
        unbacked: Unbacked | None = None,
    ) -> None:
        self.module, self.describe, self.unbacked = module, describe, unbacked
        self.has_decided = False  # whether a piece has taken the sizes that data decides
        self.placeholders = placeholders = module.graph.find_nodes(op="placeholder")
        self.specs: dict[fx.Node, Any] = {}
        self.known: dict[fx.Node, Any] = {}
        self.numbers: set[fx.Node] = set()  # They are described only if an op takes them, since that may pin a size.
        for node in module.graph.nodes:
            example = node.meta.get("val")
            if node.op == "get_attr":
                example = self.known[node] = operator.attrgetter(node.target)(module)
            if isinstance(example, SYMBOLIC) and describe.knows(example):
                self.numbers.add(node)
                continue
            self.specs[node] = describe(example)
            if isinstance(self.specs[node], int | float) or self._is_absent(node):
                self.known[node] = self.specs[node]
        self.frozen = {placeholders[position] for position in frozen} | self.known.keys()
        self.by_address = uses_as_strided(module.graph)
        # Dynamo does not guard on storage offsets, so those in the graph may come from another call.
        self.moved = any(
            self.specs[node].offset != arg.storage_offset()
            for node, arg in zip(placeholders, args, strict=True)
            if isinstance(self.specs.get(node), Spec) and arg is not None  # AOTAutograd passes None for a token.
        )
        ops = [node for node in module.graph.nodes if node.op == "call_function" and not self._is_number(node)]
        self.writes = trailing_writes(ops, self.specs) if in_place else []
        self.in_place_slices = in_place_slices(self.writes)
        self.extra_nodes = fx.Graph()  # Nodes for tensors that the trace has none for.
        self.held: dict[tuple[int, Spec, bool], fx.Node] = {}
        self.steps: list[Step] = []
        self.lowered: dict[fx.Node, Any] = {}  # The values of the open piece.
        self.inputs: dict[fx.Node, Input] = {}  # What the open piece reads.
        self.layers: Layers = {}  # The user's names for its nodes.
        self.assertions: list[Step] = []  # Checks of its results, which run after it.

    def _is_absent(self, node: fx.Node) -> bool:
        """Whether `node` is a gradient that a backward op was not asked for."""
        whole = self.specs.get(node.all_input_nodes[0]) if node.target is operator.getitem else None
        return isinstance(whole, list) and self.specs[node] is None and whole[node.args[1]] is None  # type: ignore[index]

    def run(self, excluded: Mapping[fx.Node, Fallback]) -> Partition:
        for node in self.module.graph.nodes:
            if node.op != "call_function" or not self._needs_tensor(node):
                continue
            if node.target is aten._assert_async.msg:
                self.assertions.append(Fallback(node, "", why="it is an assertion"))
                continue
            if step := excluded.get(node) or self._try_to_lower(node):
                # An op that needs nothing from the open piece runs ahead of it, and does not cut it.
                if is_write(node) or any(x in self.lowered or self._is_decided(x) for x in node.all_input_nodes):
                    self._close_piece()
                self.steps.append(step)
        targets = {write: write.all_input_nodes[0] for write in self.writes}
        self._close_piece({x: self._written(write) for write, x in targets.items() if 0 not in self.specs[x].shape})
        self.steps += [Alias(write, self.specs[x], x, self.specs[x]) for write, x in targets.items() if write.users]
        users = [self.module.graph.output_node(), *(step.node for step in self.steps if isinstance(step, Fallback))]
        needed = dict.fromkeys(node for user in users for node in user.all_input_nodes if node in self.numbers)
        decided = tuple((node, self._read(node)) for node in needed if self._is_decided(node))
        if any(isinstance(size, Foreign) for _, size in decided):
            raise UnsupportedError("a float follows from a size that data decides")
        given, arguments = (
            tuple(x for x in needed if not self._is_decided(x)),
            tuple(map(self.specs.get, self.placeholders)),
        )
        return Partition(tuple(self.steps), self.known, given, arguments, decided=decided)

    def _is_decided(self, node: fx.Node) -> bool:
        """Whether it is a number that follows from a size which data decides."""
        found = node.meta["val"].node.expr.free_symbols if node in self.numbers else ()
        return self.unbacked is not None and not self.unbacked.sizes.keys().isdisjoint(found)

    def _try_to_lower(self, node: fx.Node) -> Fallback | None:
        """Adds `node` to the open piece, or gives the step in which PyTorch runs it."""
        if node.target is aten.view.dtype and self._is_float16_input(self._base(node.all_input_nodes[0])):
            return Fallback(node, "")  # A kernel's load would change the bits of some NaNs, and a view costs nothing.
        if self.unbacked:
            self.unbacked.decisions.layer, self.unbacked.decisions.expected = (
                str(node.target),
                self.unbacked.makers.get(node),
            )
        try:
            self.lowered |= self._lower(node)
        except UnsupportedError as error:
            return Fallback(node, _complaint(node, str(error)), why=_why(node, str(error)))
        except Exception as fault:
            return Fallback(node, str(node.target), fault, failure(fault))
        value = self.lowered[node]
        label(self.layers, value if isinstance(value, list | tuple) else [value], layer_of(node))
        return None

    def _is_float16_input(self, node: fx.Node) -> bool:
        """Whether `node` is a float16 tensor from outside the open piece."""
        return node not in self.lowered and getattr(self.specs.get(node), "dtype", None) is DType.float16

    def _written(self, write: fx.Node) -> Node:
        old, new = (self._read(side) for side in write.args[:2])  # type: ignore[arg-type]
        return pw.cast(new, old.dtype)

    def _is_proven_check(self, node: fx.Node) -> bool:
        """Whether `node` only checks something that is known to hold."""
        if node.target is aten._assert_scalar.default:
            if self.unbacked and isinstance(condition := node.args[0], fx.Node) and self._is_decided(condition):
                return self.unbacked.holds(condition.meta["val"])
            return fx.node.map_arg(node.args[0], self._read) is True
        return node.target in _SHAPE_CHECKS

    def _lower(self, node: fx.Node) -> dict[fx.Node, Any]:
        if node.target is operator.getitem:
            raise UnsupportedError("")  # Those of lowered ops were lowered with them.
        args: Any
        kwargs: Any
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._read)
        if node.target in AS_STRIDED_OPS:
            base = self._base(source := node.all_input_nodes[0])
            out, view, whole = (self.specs[x] for x in (node, source, base))
            return {node: lower_as_strided(node.target, out, args, view, whole, self._read(base), self.moved)}
        if node in self.in_place_slices:
            kwargs = {**kwargs, "in_place": True}
        if node.target in _PRODUCTS:
            kwargs = {**kwargs, **self._product_hint(node)}
        if isinstance(node.target, OpOverload) and node.target._schema.name == "satura::component":
            kwargs = {**kwargs, "hold": self._read_weight}
        if node.target is aten.bernoulli.p and isinstance(self.specs[node], Spec) and not kwargs:
            return {node: self._dropout_mask(node, self.specs[node], args[1])}
        if node.target is aten.native_dropout.default and _drops_some(*args):
            kwargs = {"kept": self._dropout_mask(node, self.specs[node][1], 1 - args[1])}
        result = lower(node.target, self.specs[node], args, kwargs, describe=self.describe)
        parts = [user for user in node.users if user.target is operator.getitem and not self._is_number(user)]
        return {node: result} | {part: lower(part.target, None, (result, part.args[1]), {}) for part in parts}

    def _dropout_mask(self, op: fx.Node, spec: Spec, chance: Any) -> Any:
        """A dropout mask. PyTorch's generator draws it ahead of the piece, so that a seed gives eager's numbers."""
        if isinstance(chance, Foreign):
            raise UnsupportedError(chance.reason)
        node = self.extra_nodes.call_function(dropout_mask, (spec, float(chance)))  # type: ignore[arg-type]
        self.specs[node], node.meta["nn_module_stack"] = spec, op.meta.get("nn_module_stack")
        self.steps.append(Fallback(node, "", why="PyTorch's generator draws the mask, so that a seed gives eager's"))
        return self._read(node)

    def _read_weight(self, weight: torch.Tensor, frozen: bool) -> Any:
        """Reads a weight that an op brings with it. However often the op is called, that is one input."""
        spec = self.describe(weight)
        if (key := (weight.data_ptr(), spec, frozen)) not in self.held:
            node = self.held[key] = self.extra_nodes.placeholder("weight")
            self.specs[node], self.known[node] = spec, weight
            if frozen:
                self.frozen.add(node)
        return self._read(self.held[key])

    def _product_hint(self, node: fx.Node) -> dict[str, Any]:
        """`viewed_as` for a product's rule, if its only user splits its leading dims."""
        own = self.specs[node]
        match [(user.target, self.specs[user]) for user in node.users if user not in self.numbers]:
            case [(target, Spec(shape))] if target in _RESHAPES and _splits_leading_dims(shape, own.shape):
                return {"viewed_as": shape}
        return {}

    def _read(self, node: fx.Node) -> Any:
        """The value of `node` in the open piece. A tensor from outside becomes one of its inputs."""
        if node in self.lowered:
            return self.lowered[node]
        spec = self.describe(node.meta["val"]) if node in self.numbers else self.specs[node]
        if not isinstance(spec, Spec):
            return spec
        if node in self.frozen and (folded := as_constant(self.known.get(node))):
            return folded
        if node not in self.inputs:
            frozen = node in self.frozen and not symbols_in(*spec.memory_shape)
            self.inputs[node] = Input(len(self.inputs), spec.memory_shape, spec.dtype, frozen)
        return spec.read(self.inputs[node])

    def _base(self, node: fx.Node) -> fx.Node:
        """The tensor that `node` is a view of, as far back as this piece can see."""
        while node in self.lowered:
            op = node.args[0] if node.target is operator.getitem else node
            assert isinstance(op, fx.Node)
            if not isinstance(op.target, OpOverload) or not op.target.is_view:
                break
            assert isinstance(op.args[0], fx.Node)
            node = op.args[0]
        return node

    def _close_piece(self, updates: dict[fx.Node, Node] | None = None) -> None:
        """End the open piece. It stores what later steps need, except views, which become aliases as in eager."""
        # Only the last piece has updates. What an earlier one computes for them must last until then.
        waiting = set(self.writes if updates is None else ())
        needed = [node for node in self.lowered if any(x in waiting or self._needs_tensor(x) for x in node.users)]
        bases = {node: self._base(node) for node in needed}
        sharing = Counter(bases.values())
        stored: dict[fx.Node, None] = {}
        aliases: list[Step] = []
        for node, base in bases.items():
            spec = self.specs[node]
            alone = base in self.lowered and sharing[base] == 1 and not self.by_address
            # Bits that are only viewed as 16-bit floats must not be stored as such, which would alter NaN patterns.
            exact = spec.dtype is spec.dtype.widened or spec.dtype is self.specs[base].dtype
            if node is base or (alone and spec.is_dense and exact):
                stored[node] = None
            else:
                aliases.append(Alias(node, spec, base, self.specs[base]))
                if base in self.lowered:
                    stored[base] = None
        if stored or updates or self._definitions():
            self.steps.append(self._piece(list(stored), updates or {}))
        self.steps += aliases + self.assertions
        self.lowered, self.inputs, self.layers, self.assertions = {}, {}, {}, []

    def _definitions(self) -> list[Node]:
        """The scalars with which the open piece decides sizes."""
        return list(self.unbacked.decisions.definitions.values()) if self.unbacked and not self.has_decided else []

    def _needs_tensor(self, user: fx.Node) -> bool:
        return not (user in self.lowered or user in self.writes or self._is_number(user) or self._is_proven_check(user))

    def _is_number(self, node: fx.Node) -> bool:
        return node in self.known or node in self.numbers

    def _piece(self, stored: list[fx.Node], updates: dict[fx.Node, Node]) -> Piece:
        roots = [self.specs[node].write(self.lowered[node]) for node in stored]
        # A reshape has the memory of what it reshapes. If that is stored anyway, it need not be copied.
        readers = Counter(operand for value in walk(roots) for operand in value.operands)
        roots = [root.operands[0] if _is_reshape(root) and readers[root.operands[0]] > 1 else root for root in roots]
        roots += [self.specs[node].write(value) for node, value in updates.items()]
        decisions = self.unbacked.decisions if self.unbacked and self._definitions() else Decisions()
        self.has_decided |= bool(decisions.definitions)
        reached = {*walk([*roots, *decisions.definitions.values()]), *(self.inputs[node] for node in updates)}
        used = {node: memory for node, memory in self.inputs.items() if memory in reached}
        inputs = {x: Input(position, x.shape, x.dtype, x.frozen) for position, x in enumerate(used.values())}
        read = tuple((node, self.specs[node]) for node in used)
        written = tuple((node, self.specs[node].packed()) for node in stored)
        replaced = tuple((at, inputs[used[node]].position) for at, node in enumerate(updates, len(stored)))
        for node, root in zip([*stored, *updates], roots, strict=True):
            label(self.layers, [root], layer_of(node))
        graph = decisions.attached(Graph(tuple(inputs.values()), tuple(roots), (), replaced, self.layers))
        done: dict[Node, Node] = dict(inputs.items())
        graph = rebuilt(
            graph, rewrite(graph.outputs, done=done) if len(used) < len(self.inputs) else graph.outputs, done
        )
        return Piece(graph, read, written, tuple(self.lowered))


def _drops_some(x: Any, p: Any, train: bool | None) -> bool:
    return isinstance(x, Node) and not isinstance(p, Foreign) and p < 1 and train is not False


def _is_reshape(node: Node) -> bool:
    if not isinstance(node, View) or node.valid or node.size != node.x.size:
        return False
    return flatten(node.index, node.x.shape) is flatten(views.positions(node.shape), node.shape)


def _splits_leading_dims(fine: Sequence[int], coarse: Sequence[int]) -> bool:
    """Whether a reshape from `coarse` to `fine` keeps the last dim, and only splits the others."""
    cuts = {prod(fine[:n]) for n in range(len(fine) + 1)}
    return fine[-1:] == coarse[-1:] and all(prod(coarse[:n]) in cuts for n in range(len(coarse)))


def failure(fault: Exception) -> str:
    return f"Satura failed ({type(fault).__name__}: {first_line(fault)})"


def _why(node: fx.Node, reason: str) -> str:
    if not isinstance(node.target, torch._ops.OperatorBase):
        return ""
    if not _complaint(node, reason):
        return "it copies a result into an argument"
    if reason:
        return f"Satura cannot compile {reason}"
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return "PyTorch's generator draws random numbers" if is_random else "Satura has no lowering for it"


def _complaint(node: fx.Node, reason: str) -> str:
    if not isinstance(node.target, torch._ops.OperatorBase):
        return ""
    if is_write(node) and str(node.target).startswith("aten.") and node.all_input_nodes[0].op == "placeholder":
        return ""  # It only copies a result into an argument.
    return f"{node.target} ({reason})" if reason else str(node.target)
