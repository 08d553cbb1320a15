"""What `satura.compile` returns for an ONNX model: it checks each call's inputs, and runs a plan that serves them."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from satura.compiler import arrays, saved
from satura.errors import DTypeError, SaturaError, ShapeError
from satura.frontends.onnx.constant_folding import NeedsValuesError
from satura.frontends.onnx.definitions import check_ops
from satura.frontends.onnx.lowering import Feeds, Lowered, flatten, unflatten
from satura.frontends.onnx.model import InputType, Source, read
from satura.frontends.onnx.symbolic_dims import lower_declared, lower_symbolic
from satura.ir.dtypes import Array
from satura.onnx.original import in_onnxruntime
from satura.onnx.plans import ModelPlan, compile_plan
from satura.options import Options
from satura.runtime.forks import compiling
from satura.runtime.locks import Lock
from satura.runtime.segmented import Generator, UnservedError

MAX_PLANS = 32  # A model keeps no more, because each plan has its own packed weights.

_compiling = Lock()  # Threads that meet a new shape together compile it once.


class CompiledModel:
    """An ONNX model. It takes any sizes that the model allows, and compiles again only for those that no plan serves.

    Inputs go by position, by keyword, or in one dict by name.
    """

    def __init__(self, source: Source, examples: Sequence[Any], options: Options) -> None:
        self._model, self._options = read(source), options
        check_ops(self._model)
        self._plans: tuple[ModelPlan, ...] = ()  # Newest first. Replaced whole, so reading needs no lock.
        self._last: ModelPlan | None = None
        self._generator = Generator(options.seed)
        self.input_names, self.output_names = self._model.required, self._model.outputs
        is_concrete = all(self._model.inputs[name].is_concrete for name in self.input_names)
        if examples:
            self._plan_for(self._feeds(self._by_name(examples, {})))
        elif is_concrete or not options.tolerance:  # A tolerance needs real inputs to check.
            with suppress(NeedsValuesError):
                self._last = self._declared_plan({}, set())

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        results = self.run(inputs, named)
        return results[0] if len(results) == 1 else results

    def run(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
        """Every output, even if there is only one."""
        given = self._by_name(inputs, named)
        feeds = self._feeds(given)
        plan, sizes = self._plan_for(feeds)
        try:
            results = plan.run(flatten(feeds.values())[0], sizes, self._generator)
        except UnservedError as error:
            # A plan that is made for the values of the small inputs may still serve them.
            try:
                lowered = self._lower(feeds, by_value=True)
            except SaturaError as fault:
                raise error from fault
            if lowered.static.keys() <= plan.static.keys():
                raise
            self._keep(compile_plan(plan.signature, lowered, self._options))
            plan, sizes = self._plan_for(feeds)
            results = plan.run(flatten(feeds.values())[0], sizes, self._generator)
        convert = arrays.converter_like(next(iter(given.values()), None))
        return unflatten(list(map(convert, results)), plan.results)

    def explain(self) -> str:
        """Describe the plan that served the last call."""
        return self._latest().compiled.explain()

    def original(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> Callable[[], Any]:
        """The same call in ONNX Runtime, for `satura.profile`."""
        return in_onnxruntime(self._model, self._feeds(self._by_name(inputs, named)))

    def save(self, path: saved.Path) -> None:
        """Write the plan that served the last call, and those for a decoder's other steps."""
        first = self._latest().program()
        saved.save_all(path, [first, *(x.program() for x in self._companions(self._latest()))])

    def _companions(self, latest: ModelPlan) -> Iterator[ModelPlan]:
        """The plans for the other values of the model's flags, and for caches that are empty or that are not."""
        if not (latest.flags or latest.is_for_empty or latest.growing_dims()):
            return
        for values in product((False, True), repeat=len(latest.flags)):
            flags = dict(zip(latest.flags, values, strict=True))
            with suppress(NeedsValuesError, ShapeError):  # The declarations need not be enough to make a plan.
                yield from {plan := self._declared_plan(flags, set())} - {latest}
                # A merged decoder has a side of its own for an empty cache.
                if not flags and (growing := plan.growing_dims()):
                    yield from {self._declared_plan(flags, growing)} - {latest}

    def _declared_plan(self, flags: Mapping[str, bool], empty: set[str]) -> ModelPlan:
        """A plan for the declared inputs, with these flags and with 0 for the dims of these names."""
        signature = tuple(self.input_names), tuple(range(len(self.input_names)))
        with _compiling.current:
            for plan in (self._last, *self._plans):
                is_alike = plan and (plan.signature, plan.flags, plan.is_for_empty) == (signature, flags, bool(empty))
                if plan and is_alike and len(plan.static) == len(flags):
                    return plan
            return self._keep(compile_plan(signature, lower_declared(self._model, flags, empty), self._options, True))

    def _latest(self) -> ModelPlan:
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

    def _plan_for(self, feeds: Feeds) -> tuple[ModelPlan, list[int]]:
        """A plan that serves `feeds`, which is compiled if there is none, and the values of its symbols."""
        given, nesting = flatten(feeds.values())
        signature = tuple(feeds), nesting

        def served() -> tuple[ModelPlan, list[int]] | None:
            return next(((x, sizes) for x in self._plans if (sizes := x.sizes_for(signature, given)) is not None), None)

        if (found := served()) is None:
            with _compiling.current:
                if (found := served()) is None:
                    self._keep(compile_plan(signature, self._lower(feeds), self._options))
                    found = served()
        assert found
        self._last = found[0]
        return found

    def _keep(self, plan: ModelPlan) -> ModelPlan:
        if len(self._plans) == MAX_PLANS:
            warnings.warn(_TOO_MANY, stacklevel=5)
        self._plans = (plan, *self._plans[: MAX_PLANS - 1])
        return plan

    @compiling()
    def _lower(self, feeds: Feeds, by_value: bool = False) -> Lowered:
        # The error of a lossy form is measured at the hints, so there they must be the inputs' own sizes.
        return lower_symbolic(self._model, feeds, bool(self._options.tolerance), by_value)


_TOO_MANY = (
    f"an ONNX model has been compiled for more than {MAX_PLANS} sets of shapes, or of values that decide shapes, "
    "and now drops the oldest plan for each new one; pad its inputs to fewer sizes"
)


def _feed(value: Any, position: int, name: str, declared: InputType) -> Array | tuple[Array, ...] | None:
    def checked(value: Any) -> Array:
        array = arrays.to_numpy(value, position)
        if array.dtype != declared.dtype and array.dtype.name != declared.dtype.name:
            raise DTypeError(f"input {name!r} has dtype {array.dtype}, but the model takes {declared}")
        if not declared.allows(array.shape):
            raise ShapeError(f"input {name!r} has shape {array.shape}, but the model takes {declared}")
        return arrays.dense(array, declared.dtype)

    if value is None and declared.optional:
        return None
    if declared.sequence and not isinstance(value, list | tuple):
        raise DTypeError(f"input {name!r} must be a list of arrays, not {type(value).__name__}")
    return tuple(map(checked, value)) if declared.sequence else checked(value)
