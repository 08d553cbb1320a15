"""Lowers a model with a symbol for each dim that it leaves open, so that one graph serves many sizes.

`satura.onnx` calls it. Concrete sizes are the last resort, and it is their errors that the user sees.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from satura.errors import SaturaError, ShapeError
from satura.frontends.onnx.constant_folding import NeedsValuesError
from satura.frontends.onnx.lowering import Feeds, Lowered, lower
from satura.frontends.onnx.model import Model
from satura.frontends.onnx.shape_arithmetic import NeedsSizesError
from satura.frontends.tensor.named_sizes import HINT_FLOORS, is_tight
from satura.ir.graph.nodes import Shape
from satura.ir.graph.specialise import all_guards, shape_at
from satura.ir.graph.verify import verify
from satura.ir.sizes import Symbolic, divide, equal, evaluate, guarding, hint, symbol, symbols_in

# Hints for open dims when there is no example. The first dim gets _ROWS if it is a matrix's only open one.
_BATCH, _ROWS = 2, 32
_LENGTHS = 128, 32  # Other dims try each in turn, since a model's table of positions may be short.


def lower_symbolic(model: Model, feeds: Feeds, exact: bool = False) -> Lowered:
    """A graph that serves these inputs. Their sizes are its hints, but small ones are raised unless `exact`."""
    tried = []
    for floors in HINT_FLOORS[-1:] if exact else HINT_FLOORS:
        shapes, actual, names = _symbolic_shapes(model, feeds, floors)
        if actual and shapes not in tried:
            tried.append(shapes)
            try:
                return replace(_lower_unifying(model, feeds, shapes, actual, shapes_only=False), names=names)
            except ShapeError:
                continue
            except SaturaError:  # Other hints would seldom help, and a model past a limit is slow to try.
                break
    return lower(model, feeds)


def lower_declared(model: Model) -> Lowered:
    """A graph from the declared input types alone, with guessed hints. It may raise NeedsValuesError."""
    declared = {name: model.inputs[name] for name in model.required}
    if any(x.shape is None or x.sequence or x.optional for x in declared.values()):
        raise NeedsValuesError
    faults = set()
    for length in _LENGTHS:
        guesses: dict[str, int] = {}
        feeds = {}
        for name, x in declared.items():
            shape = x.shape or ()
            first = _ROWS if len(shape) <= 2 and all(isinstance(size, int) for size in shape[1:]) else _BATCH
            guessed = [length if dim else first for dim in range(len(shape))]
            sizes = [
                size if isinstance(size, int) else guesses.setdefault(size, guess) if size else guess
                for size, guess in zip(shape, guessed, strict=True)
            ]
            feeds[name] = np.broadcast_to(np.zeros((), x.dtype.numpy), sizes)
        shapes, actual, names = _symbolic_shapes(model, feeds, (1, 1))
        if not actual:
            return lower(model, feeds, shapes_only=True)
        try:
            return replace(_lower_unifying(model, feeds, shapes, actual, shapes_only=True), names=names)
        except SaturaError as error:
            if str(error) in faults and not isinstance(error, ShapeError):  # Another guess failed the same way.
                raise
            faults.add(str(error))
    raise NeedsValuesError


def _symbolic_shapes(
    model: Model, feeds: Feeds, floors: tuple[int, int]
) -> tuple[dict[str, Shape], list[int], tuple[str, ...]]:
    """The inputs' shapes with a symbol for each open dim, and each symbol's size in the feeds and its name."""
    symbols: dict[tuple[str, int], int] = {}

    def size_of(name: str, dim: int, declared: int | str, size: int) -> int:
        if isinstance(declared, int) or not size:  # A symbol is at least 1, so an empty dim stays concrete.
            return size
        # Exporters reuse names carelessly, so two dims share a symbol only if their sizes agree too.
        key = declared or f"{name}[{dim}]", size
        return symbols.setdefault(key, symbol(len(symbols), max(size, floors[dim > 0])))

    shapes = {
        name: tuple(size_of(name, dim, own, fed.shape[dim]) for dim, own in enumerate(declared))
        for name, fed in feeds.items()
        if isinstance(fed, np.ndarray) and (declared := model.inputs[name].shape)
    }
    return shapes, [size for _, size in symbols], tuple(name for name, _ in symbols)


def _lower_unifying(
    model: Model, feeds: Feeds, shapes: Mapping[str, Shape], actual: list[int], shapes_only: bool
) -> Lowered:
    """Where lowering finds a symbol equal to a number or to other symbols, substitute that and lower again."""
    while True:
        symbols = symbols_in(*(size for shape in shapes.values() for size in shape))
        own = {x.number: symbol(x.number, x.hint) for x in symbols}
        with guarding() as guards:
            try:
                lowered: Lowered | SaturaError = lower(model, feeds, shapes_only, shapes)
            except NeedsSizesError as error:
                for x in error.symbols:
                    equal(own[x.number], x.hint)
            except SaturaError as error:
                lowered = error
        if (values := _solve_equalities(guards, own)) == own:
            break
        pinned = {number: actual[number] for number, value in values.items() if not isinstance(value, Symbolic)}
        if shapes_only and pinned:
            raise NeedsValuesError
        if any(evaluate(value, actual) != actual[number] for number, value in (values | pinned).items()):
            raise ShapeError("sizes that are equal at the hints differ in the inputs")
        shapes = {name: shape_at(shape, values | pinned) for name, shape in shapes.items()}
    if isinstance(lowered, SaturaError):
        raise lowered
    verify(graph := replace(lowered.graph, guards=tuple(guards)))
    if any(min(hint(guard), evaluate(guard, actual)) < 0 for guard in all_guards(graph)):
        raise ShapeError("the graph for the hints does not serve the inputs")
    return replace(lowered, graph=graph)


def _solve_equalities(guards: Collection[int], values: dict[int, int]) -> dict[int, int]:
    """`values`, each symbol's size by its number, after eliminating the symbols that equality guards determine."""
    for guard in guards:
        zero = evaluate(guard, values)
        if not is_tight(guard, guards) or not isinstance(zero, Symbolic):
            continue
        # In `a = b + c`, eliminate the largest symbol, `a`, so that `b` and `c` can each be as small as 1.
        for x in sorted(zero.symbols, key=lambda x: (-x.hint, -x.number)):
            free = values[x.number]
            choices = [x.hint] if divide(zero, free - x.hint)[1] == 0 else [free - zero, free + zero]
            if (value := next((y for y in choices if x not in symbols_in(y)), None)) is not None:
                step = {y.number: values[y.number] for y in symbols_in(*values.values())} | {x.number: value}
                values = {number: evaluate(size, step) for number, size in values.items()}
                break
    return values
