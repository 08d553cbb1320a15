"""`satura.compile` of a function over Tensor: `api.py` passes one, and `CompiledFunction` traces and compiles it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

from satura import component
from satura.compiler import arrays, saved
from satura.component.core import Component, dense
from satura.errors import DTypeError, OptionError, ShapeError
from satura.frontends.tensor.named_sizes import HINT_FLOORS, is_tight, with_names
from satura.frontends.tensor.tensor import Tensor, node_of
from satura.frontends.tensor.tracing import tracing
from satura.ir.dtypes import Array
from satura.ir.graph.nodes import Graph, Input, Node, Shape
from satura.ir.graph.specialise import all_guards, shape_at, solve
from satura.ir.sizes import Floor, Symbolic, evaluate, guarding, symbol
from satura.options import Options

Shapes = Sequence[Sequence[int | str] | None]
Rebuild = Callable[[Sequence[Any]], Any]


class CompiledFunction:
    """A function over Tensor. The arrays that it closes over are its weights.

    PyTorch, JAX and other such functions can trace a call of it, and the first two can differentiate one.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        examples: Sequence[Any],
        options: Options,
        shapes: Shapes | None = None,
        further: Sequence[Sequence[Any]] = (),
    ) -> None:
        given = [arrays.to_numpy(example, position) for position, example in enumerate(examples)]
        declared = _declared(shapes, given)
        actual = _named_sizes(declared, given)
        # The error of a lossy form is measured at the hints, so there they must be the examples' own sizes.
        attempts = dict.fromkeys(_symbolic(declared, actual, x) for x in HINT_FLOORS[-1 if options.tolerance else 0 :])
        *raised, exact = attempts
        traced = None
        for symbolic in raised:
            with suppress(Exception):  # A fault that is not due to the raised hints shows in the last attempt.
                traced = traced or _trace(function, given, symbolic, actual, options.freeze)
        graph, weights, self._rebuild = traced or _trace(function, given, exact, actual, options.freeze)
        options = replace(options, further=tuple(_further(x, graph.inputs[: len(given)]) for x in further))
        self._component = Component(graph, weights, options, () if traced else given, list(actual))

    def __call__(self, *inputs: Any) -> Any:
        return self._rebuild(component.call(self._component, inputs))

    def __deepcopy__(self, _: Any) -> "CompiledFunction":
        return self  # Like any function, it is shared by the copies of a module that holds it.

    def explain(self) -> str:
        return self._component.compiled.explain()

    def save(self, path: saved.Path) -> None:
        part = self._component
        arguments = [saved.Argument(x.shape, x.dtype, x.position, tuple(range(len(x.shape)))) for x in part.arguments]
        results = [
            saved.Result(at, shape, tuple(prod(shape[dim + 1 :]) for dim in range(len(shape))), 0)
            for at, (shape, _) in enumerate(part.executable.plan.outputs)
        ]
        weights = {position: dense(array) for position, array in part.live.items()}
        names = saved.Names(symbols=part.names)
        saved.save(path, part.executable, weights, arguments, self._rebuild(results), part.compiled.summary, names)


def _further(example: Sequence[Any], arguments: Sequence[Input]) -> dict[int, Array]:
    arrays.check_count(len(example), len(arguments))
    given = [arrays.to_numpy(x, position) for position, x in enumerate(example)]
    sizes = solve([x.shape for x in arguments], [x.shape for x in given])
    for array, x in zip(given, arguments, strict=True):
        arrays.check(array, x.position, shape_at(x.shape, sizes), x.dtype.numpy)
    return dict(enumerate(map(dense, given)))


def _declared(shapes: Shapes | None, given: Sequence[Array]) -> list[Sequence[int | str]]:
    if shapes is None:
        return [array.shape for array in given]
    if not isinstance(shapes, list | tuple) or not all(isinstance(shape, list | tuple | None) for shape in shapes):
        raise OptionError(f"shapes must be a list with a tuple or None for each input, not {shapes!r}")
    if len(shapes) != len(given):
        raise OptionError(f"shapes has {len(shapes)} entries for {len(given)} inputs")
    return [array.shape if shape is None else shape for shape, array in zip(shapes, given, strict=True)]


def _named_sizes(declared: Sequence[Sequence[int | str]], given: Sequence[Array]) -> dict[str, int]:
    """What each name stands for in the examples."""
    actual: dict[str, int] = {}
    for position, (shape, array) in enumerate(zip(declared, given, strict=True)):
        pairs = zip(shape, array.shape, strict=False)
        sizes = tuple(actual.setdefault(own, size or 1) if isinstance(own, str) else own for own, size in pairs)
        if len(shape) != array.ndim or sizes != array.shape:
            fault = f"example {position} has shape {array.shape}, which does not fit {tuple(shape)}"
            raise ShapeError(fault + "".join(f", {name} = {size}" for name, size in actual.items()))
    return actual


def _symbolic(
    declared: Sequence[Sequence[int | str]], actual: dict[str, int], floors: tuple[int, int]
) -> tuple[Shape, ...]:
    symbols: dict[str, int] = {}

    def size_of(dim: int, own: int | str) -> int:
        if not isinstance(own, str):
            return int(own)
        return symbols.setdefault(own, symbol(len(symbols), max(actual[own], floors[dim > 0])))

    return tuple(tuple(map(size_of, range(len(shape)), shape)) for shape in declared)


def _trace(
    function: Callable[..., Any], given: Sequence[Array], shapes: Sequence[Shape], actual: dict[str, int], freeze: bool
) -> tuple[Graph, list[Array], Rebuild]:
    """The function's graph and weights. It raises if the guards reject the examples or pin a named size."""
    outputs, names = list[Node](), list(actual)
    with tracing(given, freeze, shapes) as trace, guarding() as guards:
        try:
            rebuild = _flatten(function(*map(Tensor, tuple(trace.inputs))), outputs)
        except ShapeError as error:
            error.args = (with_names(str(error), names),)
            raise
    graph = Graph(tuple(trace.inputs), tuple(outputs), tuple(guards), layers=trace.layers)
    for guard in all_guards(graph):
        # A guard may ask for divisibility, but not that a size equal a number or another size.
        if (tight := is_tight(guard, guards) and not _divides(guard)) or evaluate(guard, list(actual.values())) < 0:
            needed = with_names(f"{guard} {'=' if tight else '>'}= 0", names)
            raise ShapeError(f"the function holds only where {needed}; it may count on a size that was given a name")
    return graph, trace.captured, rebuild


def _divides(x: int) -> bool:
    return isinstance(x, Symbolic) and any(isinstance(y, Floor) for product, _ in x.terms for y in product)


def _flatten(result: Any, outputs: list[Node]) -> Rebuild:
    """Add the tensors in `result` to `outputs`, and give a function that puts arrays in their places."""
    if result is None:
        return lambda _: None
    if isinstance(result, dict):
        values = _flatten(list(result.values()), outputs)
        keys = list(result)
        return lambda found: dict(zip(keys, values(found), strict=True))
    if isinstance(result, list | tuple):
        parts = [_flatten(part, outputs) for part in result]
        build = getattr(type(result), "_make", list if isinstance(result, list) else tuple)
        return lambda found: build([part(found) for part in parts])
    try:
        outputs.append(node_of(result))
    except DTypeError as error:
        raise DTypeError(f"the function must return Tensors, or tuples, lists or dicts of them: {error}") from None
    position = len(outputs) - 1
    return lambda found: found[position]
