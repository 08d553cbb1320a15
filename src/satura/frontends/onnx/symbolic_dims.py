"""Lowers a model with a symbol for each dim that it leaves open, so that one graph serves many sizes.

`satura.onnx` calls it. Concrete sizes are the last resort, and it is their errors that the user sees.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from satura.errors import SaturaError, ShapeError
from satura.frontends.onnx.constant_folding import NeedsValuesError
from satura.frontends.onnx.lowering import Feeds, Lowered, lower
from satura.frontends.onnx.model import Model
from satura.frontends.onnx.shape_arithmetic import NeedsSizesError
from satura.frontends.tensor.named_sizes import HINT_FLOORS, is_tight, with_names
from satura.ir.graph.decided import Decisions, is_decided
from satura.ir.graph.nodes import Input, Shape, symbols_of, walk
from satura.ir.graph.specialise import all_guards, shape_at, solving_dims
from satura.ir.graph.verify import verify
from satura.ir.sizes import (
    FIRST_DECIDED,
    Symbolic,
    at_most,
    divide,
    equal,
    evaluate,
    guarding,
    hint,
    symbol,
    symbols_in,
)

# Hints for open dims when there is no example. The first dim gets _ROWS if it is a matrix's only open one.
_BATCH, _ROWS = 2, 32
_LENGTHS = 128, 32  # Other dims try each in turn, since a model's table of positions may be short.
_MOST_ATTEMPTS = 8  # Sizes that data decides and that are still apart after these stay so, with a guard.


def lower_symbolic(model: Model, feeds: Feeds, exact: bool = False, by_value: bool = False) -> Lowered:
    """A graph that serves these inputs. Their sizes are its hints, but small ones are raised unless `exact`.

    A kernel computes the sizes that follow from small inputs, unless that fails or `by_value` is asked for.
    """
    for reads_values in (False, True)[by_value:]:
        tried = []
        for floors in HINT_FLOORS[-1:] if exact else HINT_FLOORS:
            shapes, actual, names = _symbolic_shapes(model, feeds, floors)
            if shapes not in tried and (actual or not reads_values):
                tried.append(shapes)
                try:
                    return _with_unread_inputs_open(
                        _lower_unifying(model, feeds, shapes, actual, False, reads_values), names
                    )
                except ShapeError:
                    continue
                except SaturaError:  # Other hints would seldom help, and a model past a limit is slow to try.
                    break
    return _lower_unifying(model, feeds, {}, [], shapes_only=False, by_value=True)


def lower_declared(model: Model, flags: Mapping[str, bool] | None = None, empty: Collection[str] = ()) -> Lowered:
    """A graph from the declared input types alone, with guessed hints. It may raise NeedsValuesError.

    An input of one bool on which the model branches is taken to be false, unless `flags` has its value. The dims
    that have one of the names in `empty` are 0.
    """
    faults = set()
    # If no guess fits, a dim that is declared open may have only one possible size.
    for length, pins in [*((x, False) for x in _LENGTHS), (_LENGTHS[0], True)]:
        feeds = {
            name: np.broadcast_to(np.full((), (flags or {}).get(name, 0), model.inputs[name].dtype), shape)
            for name, shape in guessed_shapes(model, length, empty).items()
        }
        shapes, actual, names = _symbolic_shapes(model, feeds, (1, 1))
        try:
            return _with_unread_inputs_open(
                _lower_unifying(model, feeds, shapes, actual, shapes_only=True, pins=pins), names
            )
        except SaturaError as error:
            # Without open dims, or if another guess failed in the same way, the fault is not the guess's.
            if not actual or (str(error) in faults and not isinstance(error, ShapeError)):
                _lower_unifying(model, feeds, shapes, actual, shapes_only=True, by_value=True)  # It may need values.
                raise
            faults.add(str(error))
    raise NeedsValuesError


def lower_once(model: Model, feeds: Feeds | None) -> Lowered:
    """The quickest attempt, which shows what blocks a model: at the sizes of `feeds`, or else at guessed ones."""
    shapes_only = feeds is None
    if feeds is None:
        feeds = {name: np.zeros(shape, model.inputs[name].dtype) for name, shape in guessed_shapes(model).items()}
    with guarding():
        return lower(model, feeds, shapes_only)


def guessed_shapes(model: Model, length: int = _LENGTHS[0], empty: Collection[str] = ()) -> dict[str, list[int]]:
    """A shape for each input that the model needs. It raises NeedsValuesError if the declarations are too open."""
    guesses, found = dict.fromkeys(empty, 0), {}
    for name in model.required:
        declared = model.inputs[name]
        if (shape := declared.shape) is None or declared.sequence or declared.optional:
            raise NeedsValuesError
        first = _ROWS if len(shape) <= 2 and all(isinstance(size, int) for size in shape[1:]) else _BATCH
        guessed = [length if dim else first for dim in range(len(shape))]
        found[name] = [
            size if isinstance(size, int) else guesses.setdefault(size, guess) if size else guess
            for size, guess in zip(shape, guessed, strict=True)
        ]
    return found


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
    model: Model,
    feeds: Feeds,
    shapes: Mapping[str, Shape],
    actual: list[int],
    shapes_only: bool,
    by_value: bool = False,
    pins: bool = False,
) -> Lowered:
    """Where lowering finds a symbol equal to a number or to other symbols, substitute that and lower again.

    With `pins`, a symbol whose guess does not fit a number becomes that number.
    """
    decisions = Decisions()
    for attempt in count():
        own = {x.number: symbol(x.number, x.hint) for shape in shapes.values() for x in symbols_in(*shape)}
        with guarding() as guards:
            try:
                lowered: Lowered | SaturaError = lower(model, feeds, shapes_only, shapes, decisions, by_value)
            except NeedsSizesError as error:
                for x in error.symbols:
                    equal(own[x.number], x.hint)
            except SaturaError as error:
                lowered = error
        zeros = [x for x in guards if is_tight(x, guards)]
        values = _solve_equalities([x for x in zeros if not is_decided(x)], own)
        known = {at: size for x in zeros if is_decided(x) for at, size in _solved(x).items()}
        demanded: dict[int, int] = {}
        if values == own and isinstance(lowered, ShapeError):
            # Two sizes were found to differ just before the error, so they may only have been guessed apart.
            needed = _solved(next(reversed(guards.values()), None) or 0, is_guess=True)
            demanded = {at: x for at, x in needed.items() if at in own and (symbols_in(x) or (pins and x > 1))}
            values = values | demanded
            known |= {at: x for at, x in needed.items() if at not in own}
        known = {at: x for at, x in known.items() if at not in decisions.known and attempt < _MOST_ATTEMPTS}
        if values == own and not known:
            break
        pinned = {at: actual[at] for at, x in values.items() if not isinstance(x, Symbolic) and at not in demanded}
        if shapes_only and pinned:
            raise NeedsValuesError
        if not shapes_only and any(evaluate(x, actual) != actual[at] for at, x in (values | pinned).items()):
            raise ShapeError("sizes that are equal at the hints differ in the inputs")
        shapes = {name: shape_at(shape, values | pinned) for name, shape in shapes.items()}
        decisions.known = {at: _with(x, values | pinned) for at, x in (decisions.known | known).items()}
    if isinstance(lowered, SaturaError):
        raise lowered
    verify(graph := replace(lowered.graph, guards=tuple(guards)))
    for guard in all_guards(graph):
        if not is_decided(guard) and (hint(guard) < 0 or (not shapes_only and evaluate(guard, actual) < 0)):
            raise ShapeError("the graph for the hints does not serve the inputs")
    return replace(lowered, graph=graph)


def _with_unread_inputs_open(lowered: Lowered, names: Sequence[str]) -> Lowered:
    """The open dims of inputs that nothing reads may be anything, even 0, as a merged decoder's first cache is."""
    fresh: dict[int, int] = {}

    def opened(x: Input) -> Input:
        for size in (size for size in x.shape if isinstance(size, Symbolic)):
            fresh.setdefault(size, symbol(len(names) + len(fresh), hint(size), 0))
        return Input(x.position, tuple(fresh.get(size, size) for size in x.shape), x.dtype, x.frozen)

    # A size that no other input gives must stay, if the graph has come to be written in it.
    inputs, graph = lowered.graph.inputs, lowered.graph
    given = solving_dims(x.shape for x in inputs if x.position not in lowered.unread)
    needed = symbols_in(*graph.guards).union(
        *map(symbols_of, walk([*graph.outputs, *(x for x in inputs if x.position not in lowered.unread)]))
    )
    is_free = all(x.number in given or x.number >= FIRST_DECIDED for x in needed)
    graph = replace(graph, inputs=tuple(opened(x) if is_free and x.position in lowered.unread else x for x in inputs))
    return replace(lowered, graph=graph, names=(*names, *(with_names(str(size), names) for size in fresh)))


def _with(size: int, values: Mapping[int, int]) -> int:
    """`size`, with those of its symbols replaced that have a value."""
    return evaluate(size, {x.number: symbol(x.number, x.hint, x.lo, x.hi) for x in symbols_in(size)} | dict(values))


def _solve_equalities(zeros: Iterable[int], values: dict[int, int]) -> dict[int, int]:
    """`values`, each symbol's size by its number, after eliminating the symbols that these equations determine."""
    for zero in zeros:
        step = _solved(evaluate(zero, values))
        values = {number: _with(size, step) for number, size in values.items()}
    return values


def _solved(zero: int, is_guess: bool = False) -> dict[int, int]:
    """One symbol in terms of the others, if `zero == 0` gives that. With `is_guess`, it does not hold at the hints."""
    # Data's latest symbol goes first, since only it is known after all the others. Else, in `a = b + c`, eliminate the
    # largest symbol, `a`, so that `b` and `c` can each be as small as 1.
    found = sorted(symbols_in(zero), key=lambda x: (-x.hint, -x.number))
    for x in [max(found, key=lambda x: x.number)] if is_decided(zero) else found:
        free = symbol(x.number, x.hint, x.lo, x.hi)
        choices = [x.hint] if divide(zero, free - x.hint)[1] == 0 else [free - zero, free + zero]
        for value in choices:
            if x not in symbols_in(value) and (not is_guess or at_most(1, value)):
                return {x.number: value}
    return {}
