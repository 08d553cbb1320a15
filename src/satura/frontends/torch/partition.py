"""A functional ATen graph, as pieces for the core and ops left to PyTorch.

Nodes have no memory layout, so layout is settled at the edges of a piece: an input is read through
its strides, a result is written in eager's memory order, and a result that in eager is a view of
something else that the caller can see is made as such a view.
"""

import operator
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from satura.composite import pointwise as pw
from satura.composite import views
from satura.errors import SaturaError, UnsupportedError
from satura.frontends.torch.addresses import BY_ADDRESS, lower_by_address, reads_by_address
from satura.frontends.torch.lowering import as_constant, lower
from satura.frontends.torch.specs import Describer, Foreign, Spec
from satura.frontends.torch.steps import Alias, Fallback, Partition, Piece, Step, draw
from satura.frontends.torch.symbols import SYMBOLIC, Symbols
from satura.frontends.torch.writes import is_write, last_writes, windows
from satura.ir.dag import rewrite
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Graph, Input, Node, View, walk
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
    left: Mapping[fx.Node, Fallback] | None = None,
) -> Partition:
    """`frozen` lists the positions of the arguments that are the same in every call.

    With `symbolic`, sizes that were traced as symbols stay so where they can, and the arguments give their hints.
    With `in_place`, the copies into arguments that end the graph become updates of the last piece.
    With `at`, each of the trace's symbols has the size that is given there, which may be symbolic.
    `left` has the steps of nodes that are not to be lowered.
    """
    symbols = Symbols(module.graph.find_nodes(op="placeholder"))
    values = symbols.values(args)
    by_address = reads_by_address(module.graph)

    def attempt(opened: Sequence[Any]) -> Partition:
        with guarding() as found:
            describe = Describer(symbols.at(opened))
            parts = _Partitioner(module, args, frozen, describe, in_place and not by_address).run(left or {})
            if any(isinstance(step, Piece) and _reads_what_it_updates(step) for step in parts.steps):
                parts = _Partitioner(module, args, frozen, describe, False).run(left or {})
        pieces = [step.graph for step in parts.steps if isinstance(step, Piece)]
        guards = tuple(dict.fromkeys([*found, *(guard for graph in pieces for guard in all_guards(graph))]))
        steps = [replace(x, graph=replace(x.graph, guards=guards)) if isinstance(x, Piece) else x for x in parts.steps]
        return replace(parts, steps=tuple(steps), values=tuple(opened), guards=guards)

    if at:
        return attempt(at)
    fixed: set[int] = set()
    while symbolic and not by_address and symbols_in(*(opened := symbols.opened(values, fixed))):
        try:
            general = attempt(opened)
        except SaturaError:
            break
        # A symbol that the guards leave only one value is better known as that number.
        if pinned := {n for n, x in enumerate(opened) if symbols_in(x) and _is_pinned(x, general.guards)}:
            fixed |= pinned
        elif not general.serves(values):  # A size of it is zero here.
            break
        elif general.complaints and len((concrete := attempt(values)).complaints) < len(general.complaints):
            return concrete
        else:
            return general
    return attempt(values)


def all_left(module: fx.GraphModule, values: Sequence[Any], fault: Exception) -> Partition:
    """The partition in which PyTorch runs everything. It asks nothing of the graph that could fail."""
    known = {node: operator.attrgetter(node.target)(module) for node in module.graph.nodes if node.op == "get_attr"}
    ops = [node for node in module.graph.nodes if node.op == "call_function"]
    return Partition(tuple(leaving(ops, fault).values()), known, (), (), tuple(values))


def leaving(nodes: Sequence[fx.Node], fault: Exception) -> dict[fx.Node, Fallback]:
    """Steps for ops that failed together, with one complaint for them all."""
    ops = [node for node in nodes if isinstance(node.target, OpOverload)]
    steps = {node: Fallback(node, "") for node in nodes}
    if ops:
        others = f" and the {len(ops) - 1} ops after it" if len(ops) > 1 else ""
        steps[ops[0]] = Fallback(ops[0], f"{ops[0].target}{others}", fault)
    return steps


def _reads_what_it_updates(piece: Piece) -> bool:
    """Whether it reads an argument that it updates through a view as well, which the core would take for apart."""
    nodes = [node for node, _ in piece.inputs]
    updated = {nodes[position].meta["val"].untyped_storage()._cdata for _, position in piece.graph.updates}
    made = [node.meta.get("val") for node in nodes if node.op == "call_function"] if updated else []
    return any(isinstance(x, torch.Tensor) and x.untyped_storage()._cdata in updated for x in made)


def _is_pinned(x: int, guards: Collection[int]) -> bool:
    return all(gap in guards or at_most(0, gap) for gap in (x - hint(x), hint(x) - x))


class _Partitioner:
    def __init__(
        self, module: fx.GraphModule, args: Sequence[Any], frozen: Collection[int], describe: Describer, in_place: bool
    ) -> None:
        self.module, self.describe = module, describe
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
        self.by_address = reads_by_address(module.graph)
        # Tracing does not pin an argument's offset, so addresses in the graph may be of another call.
        self.moved = any(
            self.specs[node].offset != arg.storage_offset()
            for node, arg in zip(placeholders, args, strict=True)
            if isinstance(self.specs.get(node), Spec) and arg is not None  # AOTAutograd passes None for a token.
        )
        ops = [node for node in module.graph.nodes if node.op == "call_function" and not self._is_number(node)]
        self.writes = last_writes(ops, self.specs) if in_place else []
        self.windows = windows(self.writes)
        self.extras = fx.Graph()  # Nodes for tensors that the trace has none for.
        self.held: dict[tuple[int, Spec, bool], fx.Node] = {}
        self.steps: list[Step] = []
        self.lowered: dict[fx.Node, Any] = {}  # The piece that is being built,
        self.inputs: dict[fx.Node, Input] = {}  # what it reads,
        self.assertions: list[Step] = []  # and the checks of its results.

    def _is_absent(self, node: fx.Node) -> bool:
        """Whether `node` is a gradient that a backward op was not asked for."""
        whole = self.specs.get(node.all_input_nodes[0]) if node.target is operator.getitem else None
        return isinstance(whole, list) and self.specs[node] is None and whole[node.args[1]] is None  # type: ignore[index]

    def run(self, left: Mapping[fx.Node, Fallback]) -> Partition:
        for node in self.module.graph.nodes:
            if node.op != "call_function" or not self._needs_tensor(node):
                continue
            if node.target is aten._assert_async.msg:
                self.assertions.append(Fallback(node, ""))
                continue
            if step := left.get(node) or self._try_to_lower(node):
                # An op that needs nothing from the open piece runs ahead of it, and does not cut it.
                if is_write(node) or not self.lowered.keys().isdisjoint(node.all_input_nodes):
                    self._close()
                self.steps.append(step)
        targets = {write: write.all_input_nodes[0] for write in self.writes}
        changed = {write: target for write, target in targets.items() if 0 not in self.specs[target].shape}
        self._close({target: self._written(write) for write, target in changed.items()})
        self.steps += [Alias(write, self.specs[x], x, self.specs[x]) for write, x in targets.items() if write.users]
        users = [self.module.graph.output_node(), *(step.node for step in self.steps if isinstance(step, Fallback))]
        needed = dict.fromkeys(node for user in users for node in user.all_input_nodes if node in self.numbers)
        return Partition(tuple(self.steps), self.known, tuple(needed), tuple(map(self.specs.get, self.placeholders)))

    def _try_to_lower(self, node: fx.Node) -> Fallback | None:
        """Adds `node` to the open piece, or gives the step in which PyTorch runs it."""
        if node.target is aten.view.dtype and self._holds_halves(self._base(node.all_input_nodes[0])):
            return Fallback(node, "")  # A kernel's load would change the bits of some NaNs, and a view costs nothing.
        try:
            self.lowered |= self._lower(node)
        except UnsupportedError as error:
            return Fallback(node, _complaint(node, str(error)))
        except Exception as fault:
            return Fallback(node, str(node.target), fault)
        return None

    def _holds_halves(self, node: fx.Node) -> bool:
        """Whether `node` is a float16 tensor from outside the open piece."""
        return node not in self.lowered and getattr(self.specs.get(node), "dtype", None) is DType.float16

    def _written(self, write: fx.Node) -> Node:
        old, new = (self._read(side) for side in write.args[:2])  # type: ignore[arg-type]
        return pw.cast(new, old.dtype)

    def _is_settled(self, node: fx.Node) -> bool:
        """Whether `node` only checks something that is known to hold."""
        if node.target is aten._assert_scalar.default:
            return fx.node.map_arg(node.args[0], self._read) is True
        return node.target in _SHAPE_CHECKS

    def _lower(self, node: fx.Node) -> dict[fx.Node, Any]:
        if node.target is operator.getitem:
            raise UnsupportedError("")  # Those of lowered ops were lowered with them.
        args: Any
        kwargs: Any
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._read)
        if node.target in BY_ADDRESS:
            return {node: self._lower_by_address(node, args)}
        if node in self.windows:
            kwargs = {**kwargs, "in_place": True}
        if node.target in _PRODUCTS:
            kwargs = {**kwargs, **self._product_hint(node)}
        if isinstance(node.target, OpOverload) and node.target._schema.name == "satura::component":
            kwargs = {**kwargs, "hold": self._hold}
        if node.target is aten.bernoulli.p and isinstance(self.specs[node], Spec) and not kwargs:
            return {node: self._drawn(self.specs[node], args[1])}
        if node.target is aten.native_dropout.default and _drops_some(*args):
            kwargs = {"kept": self._drawn(self.specs[node][1], 1 - args[1])}
        result = lower(node.target, self.specs[node], args, kwargs)
        parts = [user for user in node.users if user.target is operator.getitem and not self._is_number(user)]
        return {node: result} | {part: lower(part.target, None, (result, part.args[1]), {}) for part in parts}

    def _drawn(self, spec: Spec, chance: Any) -> Any:
        """A dropout mask. PyTorch's generator draws it ahead of the piece, so that a seed gives eager's numbers."""
        if isinstance(chance, Foreign):
            raise UnsupportedError(chance.reason)
        node = self.extras.call_function(draw, (spec, float(chance)))  # type: ignore[arg-type]
        self.specs[node] = spec
        self.steps.append(Fallback(node, ""))
        return self._read(node)

    def _hold(self, weight: torch.Tensor, frozen: bool) -> Any:
        """Reads a weight that an op brings with it. However often the op is called, that is one input."""
        spec = self.describe(weight)
        if (key := (weight.data_ptr(), spec, frozen)) not in self.held:
            node = self.held[key] = self.extras.placeholder("weight")
            self.specs[node], self.known[node] = spec, weight
            if frozen:
                self.frozen.add(node)
        return self._read(self.held[key])

    def _product_hint(self, node: fx.Node) -> dict[str, Any]:
        match [(user.target, self.specs[user]) for user in node.users if user not in self.numbers]:
            case [(target, Spec(shape))] if target in _RESHAPES and shape[-1:] == self.specs[node].shape[-1:]:
                if _refines(shape, self.specs[node].shape):
                    return {"viewed_as": shape}
        return {}

    def _read(self, node: fx.Node) -> Any:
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

    def _lower_by_address(self, node: fx.Node, args: tuple[Any, ...]) -> Node:
        source = node.args[0]
        assert isinstance(source, fx.Node)
        base, specs = self._base(source), self.specs
        if isinstance(specs[base], Spec) and specs[base].dtype is not args[0].dtype:
            raise UnsupportedError("of a view as another dtype")
        return lower_by_address(
            node.target, specs[node], args, specs[source], specs[base], self._read(base), self.moved
        )

    def _close(self, updates: dict[fx.Node, Node] | None = None) -> None:
        """End the open piece, and give it as results all that later steps need."""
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
            # A kernel that stored other bits as 16-bit floats would change those that make a NaN.
            exact = spec.dtype is spec.dtype.widened or spec.dtype is self.specs[base].dtype
            if node is base or (alone and spec.is_dense and exact):
                stored[node] = None
            else:
                aliases.append(Alias(node, spec, base, self.specs[base]))
                if base in self.lowered:
                    stored[base] = None
        if stored or updates:
            self.steps.append(self._piece(list(stored), updates or {}))
        self.steps += aliases + self.assertions
        self.lowered, self.inputs, self.assertions = {}, {}, []

    def _needs_tensor(self, user: fx.Node) -> bool:
        return not (user in self.lowered or user in self.writes or self._is_number(user) or self._is_settled(user))

    def _is_number(self, node: fx.Node) -> bool:
        return node in self.known or node in self.numbers

    def _piece(self, stored: list[fx.Node], updates: dict[fx.Node, Node]) -> Piece:
        roots = [self.specs[node].write(self.lowered[node]) for node in stored]
        # A reshape has the memory of what it reshapes. If that is stored anyway, it need not be copied.
        readers = Counter(operand for value in walk(roots) for operand in value.operands)
        roots = [root.operands[0] if _is_reshape(root) and readers[root.operands[0]] > 1 else root for root in roots]
        roots += [self.specs[node].write(value) for node, value in updates.items()]
        reached = {*walk(roots), *(self.inputs[node] for node in updates)}
        used = {node: memory for node, memory in self.inputs.items() if memory in reached}
        inputs = {x: Input(position, x.shape, x.dtype, x.frozen) for position, x in enumerate(used.values())}
        if len(used) < len(self.inputs):
            roots = rewrite(roots, done=dict(inputs.items()))
        read = tuple((node, self.specs[node]) for node in used)
        written = tuple((node, self.specs[node].packed()) for node in stored)
        replaced = tuple((at, inputs[used[node]].position) for at, node in enumerate(updates, len(stored)))
        return Piece(Graph(tuple(inputs.values()), tuple(roots), (), replaced), read, written, tuple(self.lowered))


def _drops_some(x: Any, p: Any, train: bool | None) -> bool:
    return isinstance(x, Node) and not isinstance(p, Foreign) and p < 1 and train is not False


def _is_reshape(node: Node) -> bool:
    if not isinstance(node, View) or node.valid or node.size != node.x.size:
        return False
    return flatten(node.index, node.x.shape) is flatten(views.positions(node.shape), node.shape)


def _refines(fine: Sequence[int], coarse: Sequence[int]) -> bool:
    """Whether a reshape from `coarse` to `fine` only splits dims."""
    cuts = {prod(fine[:n]) for n in range(len(fine) + 1)}
    return all(prod(coarse[:n]) in cuts for n in range(len(coarse)))


def _complaint(node: fx.Node, reason: str) -> str:
    if not isinstance(node.target, torch._ops.OperatorBase):
        return ""
    if is_write(node) and str(node.target).startswith("aten.") and node.all_input_nodes[0].op == "placeholder":
        return ""  # It only hands a result over.
    return f"{node.target} ({reason})" if reason else str(node.target)
