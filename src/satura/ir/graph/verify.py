"""The verifier of graphs. The compiler runs it on what a front end built, so that later stages need not check."""

from satura.errors import DTypeError, ShapeError
from satura.ir.dtypes import DType
from satura.ir.functions import BINARY, FOLDS, ON_WORDS, ORDERINGS, REINTERPRETED, UNARY
from satura.ir.graph import nodes
from satura.ir.graph.nodes import Graph, Node, View, dims, walk
from satura.ir.index import Index, Var
from satura.ir.sizes import Symbolic, hint


def verify(graph: Graph, is_part: bool = False) -> None:
    """Raise ShapeError or DTypeError for the first fault in `graph`. A part need not list its inputs."""
    for position, node in enumerate(graph.inputs):
        if node.position != position:
            raise ShapeError(f"input {position} says that its position is {node.position}")
    declared = set(graph.inputs)
    order = walk([*graph.inputs, *graph.outputs])
    for used in order:
        if type(used) is nodes.Input and used not in declared and not is_part:
            raise ShapeError(f"{used} at position {used.position} is not an input of the graph")
        _check_node(used)
    _check_scopes(order, graph.outputs)
    for output, position in graph.updates:
        new, old = graph.outputs[output], graph.inputs[position]
        if old.frozen or (new.shape, new.dtype) != (old.shape, old.dtype):
            raise ShapeError(f"{new} cannot replace {'frozen ' * old.frozen}input {position}, {old}")


def _check_scopes(order: list[Node], outputs: tuple[Node, ...]) -> None:
    """Each state belongs to one loop, and only that loop's turns read it."""
    bound = [x for node in order if isinstance(node, nodes.Loop) for x in node.state]
    if len(set(bound)) < len(bound):
        raise ShapeError("a state is carried twice")
    free: dict[Node, frozenset[Node]] = {}  # the states that a node reads, less those of the loops under it
    for node in order if any(isinstance(x, nodes.Carried) for x in order) else ():
        free[node] = frozenset([node] if isinstance(node, nodes.Carried) else ()).union(
            *(free[x] for x in node.operands)
        )
        if isinstance(node, nodes.Loop):
            free[node] = free[node].difference(node.state).union(*(free[x] for x in node.initial))
    if leaked := next((x for output in outputs for x in free.get(output, ())), None):
        raise ShapeError(f"{leaked} is read outside the turns of its loop")


def _check_loop(loop: nodes.Loop) -> None:
    for state, first, following in loop.slots:
        _check_alike("a loop's state", state, first)
        _check_alike("a loop's state", state, following)
        if state.frozen or not state.size:
            raise ShapeError(f"a loop's state can be neither frozen nor empty, as {state} is")
    kinds = {x.position: (x.shape, x.dtype) for x in loop.state}
    if len(kinds) < len(loop.state):
        raise ShapeError("each state of a loop needs a position of its own")
    if loop.condition is not None and kinds.get(loop.condition) != ((), DType.bool):
        raise DTypeError("the condition of a loop must be a state that is one bool")
    if loop.condition is None if loop.count is None else hint(loop.count) < 1:
        raise ShapeError("a loop needs a count of 1 or more, or a condition")


def _check_node(node: Node) -> None:
    """Check one node against its operands."""
    if not all(type(size) in (int, Symbolic) and hint(size) >= 0 for size in node.shape):
        raise ShapeError(f"the sizes of {node} must be integers, 0 or more")
    match node:
        case nodes.Constant(data, _, dtype) if len(data) != dtype.itemsize:
            raise DTypeError(f"a {dtype.name} constant has {dtype.itemsize} bytes, not {len(data)}")
        case nodes.Iota(shape, dim):
            _check_dims("Iota", (dim,), len(shape))
        case View():
            _check_view(node)
        case nodes.Unary(fn, x):
            _check_function("unary function", UNARY | {"reinterpret": frozenset(REINTERPRETED)}, fn, x.dtype)
        case nodes.Binary(fn, x, y):
            _check_alike(fn, x, y)
            _check_function("binary function", BINARY | ON_WORDS, fn, x.dtype)
        case nodes.Select(condition, x, y):
            _check_alike("Select", x, y)
            if condition.dtype is not DType.bool:
                raise DTypeError(f"the condition of a Select must be bool, not {condition.dtype.name}")
            if condition.shape != x.shape:
                raise ShapeError(f"the condition of a Select has shape {condition.shape}, but its sides {x.shape}")
        case nodes.Reduce(fn, x, over):
            _check_function("fold", FOLDS, fn, x.dtype)
            _check_dims("Reduce", over, len(x.shape))
        case nodes.LinearScan(_, x, dim, factor):
            _check_alike("a linear Scan", x, factor)
            _check_function("fold", FOLDS, "mul", x.dtype)
            _check_dims("Scan", (dim,), len(x.shape))
        case nodes.Scan(fn, x, dim):
            _check_function("fold", FOLDS | ORDERINGS, fn, x.dtype)
            _check_dims("Scan", (dim,), len(x.shape))
        case nodes.Loop():
            _check_loop(node)
        case nodes.Final(loop, position) if all(x.position != position for x in loop.state):
            raise ShapeError(f"the loop has no state at position {position}")
        case nodes.Gather(x, indices):
            _check_indices("Gather", x, indices, node)
        case nodes.Scatter(fn, x, indices, updates):
            if fn != "set":
                _check_function("fold", FOLDS, fn, x.dtype)
            if updates.dtype is not x.dtype:
                raise DTypeError(f"Scatter cannot put {updates.dtype.name} updates into a {x.dtype.name} tensor")
            _check_indices("Scatter", x, indices, updates)


def _check_function(kind: str, table: dict[str, frozenset[DType]], fn: str, dtype: DType) -> None:
    if fn not in table:
        raise DTypeError(f"there is no {kind} {fn!r}")
    if dtype not in table[fn]:
        raise DTypeError(f"{fn} does not take {dtype.name}")


def _check_alike(op: str, x: Node, y: Node) -> None:
    if x.shape != y.shape:
        raise ShapeError(f"{op} needs operands of one shape, not {x.shape} and {y.shape}")
    if x.dtype is not y.dtype:
        raise DTypeError(f"{op} needs operands of one dtype, not {x.dtype.name} and {y.dtype.name}")


def _check_dims(op: str, over: tuple[int, ...], rank: int) -> None:
    if list(over) != sorted(set(over)) or not all(0 <= dim < rank for dim in over):
        raise ShapeError(f"{op} needs distinct dims in rising order, each below the rank {rank}, not {over}")


def _check_indices(op: str, x: Node, indices: tuple[Node, ...], elements: Node) -> None:
    if not indices or len(indices) != len(x.shape):
        raise ShapeError(f"{op} needs one index tensor for each of the {len(x.shape)} dims, not {len(indices)}")
    for index in indices:
        if index.dtype is not DType.int64:
            raise DTypeError(f"the indices of a {op} must be int64, not {index.dtype.name}")
        if index.shape != elements.shape:
            raise ShapeError(f"the indices of a {op} must have shape {elements.shape}, not {index.shape}")


def _check_view(view: View) -> None:
    if len(view.index) != len(view.x.shape):
        raise ShapeError(f"a View of {view.x} needs {len(view.x.shape)} indices, not {len(view.index)}")
    if (view.fill is None) != (not view.valid):
        raise ShapeError("a View has a fill exactly if it has a predicate")
    if view.fill is not None and view.fill.dtype is not view.dtype:
        raise DTypeError(f"a View of {view.dtype.name} cannot be filled with {view.fill.dtype.name}")
    variables = dims(view.shape)
    for index in view.index + view.valid:
        if unknown := index.vars.difference(variables):
            raise ShapeError(f"index {index} uses {min(map(repr, unknown))}, not a dim of shape {view.shape}")
    if view.size == 0:
        return
    for dim, (index, size) in enumerate(zip(view.index, view.x.shape, strict=True)):
        if index.is_within(0, size - 1):
            continue
        # Bounds on divisions are loose, so only an element that is really read counts as a fault.
        for corner in _corners(index, variables):
            position = hint(index.evaluate(corner))
            if not 0 <= position < hint(size) and all(hint(test.evaluate(corner)) >= 0 for test in view.valid):
                raise ShapeError(f"index {index} reaches {position}, outside dim {dim} of shape {view.x.shape}")


def _corners(index: Index, variables: tuple[Var, ...]) -> list[dict[Var, int]]:
    """The points at which `index` is least and greatest, if it is affine."""
    falling = {var for var in variables if hint(index.stride(var) or 0) < 0}
    return [{var: var.hi if (var in falling) == least else var.lo for var in variables} for least in (True, False)]
