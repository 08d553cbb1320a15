"""What `satura.compile` returns for an ONNX model: it checks each call's inputs, and runs a plan that serves them."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any

from satura.compiler import arrays, pipeline, recording, saved
from satura.errors import DTypeError, ShapeError, UnsupportedError
from satura.frontends.onnx.constant_folding import NeedsValuesError
from satura.frontends.onnx.definitions import check_ops
from satura.frontends.onnx.lowering import Feeds, Lowered, Nesting, flatten, unflatten
from satura.frontends.onnx.model import InputType, Source, read
from satura.frontends.onnx.symbolic_dims import lower_declared, lower_symbolic
from satura.ir.dtypes import Array
from satura.ir.graph.specialise import shape_at, solve
from satura.ir.sizes import hint
from satura.onnx.original import in_onnxruntime
from satura.options import Options
from satura.plan.plan import why_unserved
from satura.runtime.binding import AnyExecutable
from satura.runtime.forks import compiling
from satura.runtime.locks import Lock

MAX_PLANS = 32  # A model keeps no more, because each plan has its own packed weights.

_compiling = Lock()  # Threads that meet a new shape together compile it once.

Signature = tuple[tuple[str, ...], Nesting]  # the names of the inputs that were given, and their nesting


@dataclass(frozen=True, eq=False)
class _Plan:
    """The model for a range of sizes, and for one set of values of the inputs that decide shapes or branches."""

    signature: Signature
    static: Mapping[int, tuple[str, bytes]]  # the name and the value of each such input, by position
    arguments: tuple[saved.Argument, ...]
    results: Nesting
    symbol_names: tuple[str, ...]
    compiled: pipeline.CompiledGraph
    executable: AnyExecutable

    def sizes_for(self, signature: Signature, given: Sequence[Array]) -> list[int] | None:
        """The values of its symbols, or None if it does not serve these inputs."""
        if signature != self.signature or any(given[at].tobytes() != x for at, (_, x) in self.static.items()):
            return None
        shapes, found, sizes = [x.shape for x in self.arguments], [x.shape for x in given], []
        if self.executable.plan.symbols:
            sizes = solve(shapes, found)
            shapes = [shape_at(shape, sizes) for shape in shapes]
        return sizes if shapes == found and not why_unserved(self.executable.plan, sizes) else None


class CompiledModel:
    """An ONNX model. It takes any sizes that the model allows, and compiles again only for those that no plan serves.

    Inputs go by position, by keyword, or in one dict by name.
    """

    def __init__(self, source: Source, examples: Sequence[Any], options: Options) -> None:
        self._model, self._options = read(source), options
        check_ops(self._model)
        self._plans: tuple[_Plan, ...] = ()  # Newest first. Replaced whole, so reading needs no lock.
        self._last: _Plan | None = None
        self.input_names, self.output_names = self._model.required, self._model.outputs
        is_concrete = all(self._model.inputs[name].is_concrete for name in self.input_names)
        if examples:
            self._plan_for(self._feeds(self._by_name(examples, {})))
        elif is_concrete or not options.tolerance:  # A tolerance needs real inputs to check.
            with suppress(NeedsValuesError):
                signature = tuple(self.input_names), tuple(range(len(self.input_names)))
                self._last = self._compile(signature, lower_declared(self._model), shapes_only=True)
                self._plans = (self._last,)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        results = self.run(inputs, named)
        return results[0] if len(results) == 1 else results

    def run(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
        """Every output, even if there is only one."""
        given = self._by_name(inputs, named)
        feeds = self._feeds(given)
        plan, sizes = self._plan_for(feeds)
        addresses = [array.ctypes.data for array in flatten(feeds.values())[0]]
        results = recording.run(plan.executable, plan.compiled.summary, addresses, sizes)
        convert = arrays.converter_like(next(iter(given.values()), None))
        return unflatten(list(map(convert, results)), plan.results)

    def explain(self) -> str:
        """Describe the plan that served the last call."""
        return self._latest().compiled.explain()

    def original(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> Callable[[], Any]:
        """The same call in ONNX Runtime, for `satura.profile`."""
        return in_onnxruntime(self._model, self._feeds(self._by_name(inputs, named)))

    def save(self, path: saved.Path) -> None:
        """Write the plan that served the last call. The file serves all the sizes that the plan does."""
        plan = self._latest()
        for name, _ in plan.static.values():
            raise UnsupportedError(f"the model cannot be saved, because input {name!r} decides a shape or a branch")
        views = [
            saved.Result(at, shape, tuple(prod(shape[dim + 1 :]) for dim in range(len(shape))), 0)
            for at, (shape, _) in enumerate(plan.executable.plan.outputs)
        ]
        results = unflatten(views, plan.results)
        bare = results[0] if len(results) == 1 else results
        inputs, nesting = plan.signature  # The arrays of a sequence come one by one, so they have no names.
        names = saved.Names(inputs if all(isinstance(at, int) for at in nesting) else (), plan.symbol_names)
        saved.save(path, plan.executable, {}, plan.arguments, bare, plan.compiled.summary, names)

    def _latest(self) -> _Plan:
        if self._last is None:
            inputs = ", ".join(f"{name!r}: {self._model.inputs[name]}" for name in self.input_names)
            raise ShapeError(f"the model's shapes are open until it is given examples of its inputs ({inputs})")
        return self._last

    def _by_name(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        declared, required = self._model.inputs, self.input_names
        given = arrays.by_name(required, declared, inputs, named)
        if missing := [name for name in required if name not in given and not declared[name].optional]:
            raise ShapeError(f"the model was not given its inputs {missing}")
        return given

    def _feeds(self, given: Mapping[str, Any]) -> Feeds:
        """The inputs, checked and made dense, in the model's order."""
        declared = self._model.inputs
        names = [name for name in declared if name in given or name not in self._model.weights]
        return {name: _feed(given.get(name), at, name, declared[name]) for at, name in enumerate(names)}

    def _plan_for(self, feeds: Feeds) -> tuple[_Plan, list[int]]:
        """A plan that serves `feeds`, which is compiled if there is none, and the values of its symbols."""
        given, nesting = flatten(feeds.values())
        signature = tuple(feeds), nesting

        def served() -> tuple[_Plan, list[int]] | None:
            return next(((x, sizes) for x in self._plans if (sizes := x.sizes_for(signature, given)) is not None), None)

        if (found := served()) is None:
            with _compiling.current:
                if (found := served()) is None:
                    if len(self._plans) == MAX_PLANS:
                        warnings.warn(_TOO_MANY, stacklevel=4)
                    self._plans = (self._compile(signature, self._lower(feeds)), *self._plans[: MAX_PLANS - 1])
                    found = served()
        assert found
        self._last = found[0]
        return found

    @compiling()
    def _lower(self, feeds: Feeds) -> Lowered:
        # The error of a lossy form is measured at the hints, so there they must be the inputs' own sizes.
        exact = bool(self._options.tolerance)
        return lower_symbolic(self._model, feeds, exact)

    def _compile(self, signature: Signature, lowered: Lowered, shapes_only: bool = False) -> _Plan:
        graph, values = lowered.graph, lowered.arrays
        # The search runs the graph at the hints, so it can use the caller's inputs only if they have those sizes.
        fit = not shapes_only and all(tuple(map(hint, x.shape)) == values[x.position].shape for x in graph.inputs)
        compiled = pipeline.compile_graph(graph, self._options, (lambda: values) if fit else None)
        executable = compiled.bind({x.position: values[x.position] for x in graph.inputs if x.frozen})
        fed = [x for x in graph.inputs if not x.frozen]
        arguments = tuple(saved.Argument(x.shape, x.dtype, x.position, tuple(range(len(x.shape)))) for x in fed)
        static = {at: (name, values[at].tobytes()) for at, name in lowered.static.items()}
        return _Plan(signature, static, arguments, lowered.results, lowered.names, compiled, executable)


_TOO_MANY = (
    f"an ONNX model has been compiled for more than {MAX_PLANS} sets of shapes, or of values that decide shapes, "
    "and now drops the oldest plan for each new one; pad its inputs to fewer sizes"
)


def _feed(value: Any, position: int, name: str, declared: InputType) -> Array | tuple[Array, ...] | None:
    def checked(value: Any) -> Array:
        array = arrays.to_numpy(value, position)
        if array.dtype != declared.dtype.numpy and array.dtype.name != declared.dtype.name:
            raise DTypeError(f"input {name!r} has dtype {array.dtype}, but the model takes {declared}")
        if not declared.allows(array.shape):
            raise ShapeError(f"input {name!r} has shape {array.shape}, but the model takes {declared}")
        return arrays.dense(array, declared.dtype.numpy)

    if value is None and declared.optional:
        return None
    if declared.sequence and not isinstance(value, list | tuple):
        raise DTypeError(f"input {name!r} must be a list of arrays, not {type(value).__name__}")
    return tuple(map(checked, value)) if declared.sequence else checked(value)
