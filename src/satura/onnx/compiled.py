"""What `satura.compile` returns for an ONNX model: it checks each call's inputs, and runs a plan that serves them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from satura.compiler import arrays, saved
from satura.errors import DTypeError, SaturaError, ShapeError
from satura.frontends.onnx.blockers import BlockedError, Blockers
from satura.frontends.onnx.constant_folding import NeedsValuesError
from satura.frontends.onnx.definitions import lacking_ops
from satura.frontends.onnx.lowering import Feeds, flatten
from satura.frontends.onnx.model import InputType, Source, read
from satura.frontends.onnx.symbolic_dims import guessed_shapes, lower_once
from satura.ir.dtypes import Array
from satura.ir.sizes import hint
from satura.onnx.fallback import DividedModel
from satura.onnx.original import in_onnxruntime
from satura.onnx.planned import PlannedModel, lacking_examples
from satura.options import Options
from satura.runtime.segmented import Generator

T = TypeVar("T")
Runner = PlannedModel | DividedModel


class CompiledModel:
    """An ONNX model. It takes any sizes that the model allows, and compiles again only for those that no plan serves.

    Inputs go by position, by keyword, or in one dict by name.
    """

    def __init__(
        self, source: Source, examples: Sequence[Any], options: Options, further: Sequence[Sequence[Any]] = ()
    ) -> None:
        self._model, self._options, self._generator = read(source), options, Generator(options.seed)
        self.input_names, self.output_names = self._model.required, self._model.outputs
        flat = (flatten(self._feeds(self._by_name(x, {})).values())[0] for x in further)
        options = replace(options, further=tuple(dict(enumerate(x)) for x in flat))
        self._runner: Runner = PlannedModel(self._model, options, self._generator)
        feeds = self._feeds(self._by_name(examples, {})) if examples else None
        if lacking := lacking_ops(self._model):
            self._cede(self._all_blockers(lacking, feeds))
        self._ceding(lambda runner: runner.prepare(feeds))

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        results = self.run(inputs, named)
        return results[0] if len(results) == 1 else results

    def run(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
        """Every output, even if there is only one."""
        given = self._by_name(inputs, named)
        feeds, convert = self._feeds(given), arrays.converter_like(next(iter(given.values()), None))
        return tuple(_converted(x, convert) for x in self._ceding(lambda runner: runner.run(feeds)))

    def explain(self) -> str:
        """Describe the plan that served the last call."""
        return self._runner.explain()

    def original(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> Callable[[], Any]:
        """The same call in ONNX Runtime, for `satura.profile`."""
        return in_onnxruntime(self._model, self._feeds(self._by_name(inputs, named)))

    def save(self, path: saved.Path) -> None:
        """Write the plan that served the last call, and those for a decoder's other steps."""
        self._runner.save(path)

    def typical_inputs(self) -> list[tuple[Sequence[int], Any]]:
        """The shape that the plan is tuned for, and the dtype, of each input. It is for `satura bench`."""
        if isinstance(self._runner, PlannedModel) and (plan := self._runner.last):
            return [(tuple(map(hint, x.shape)), x.numpy) for x in plan.arguments]
        declared = {name: self._model.inputs[name] for name in self.input_names}
        if isinstance(self._runner, DividedModel) or all(x.is_concrete for x in declared.values()):
            with suppress(NeedsValuesError):
                return [(shape, declared[name].dtype) for name, shape in guessed_shapes(self._model).items()]
        raise lacking_examples(self._model)

    def _all_blockers(self, lacking: Blockers, feeds: Feeds | None) -> Blockers:
        """The ops that are lacking, and what else one attempt at lowering finds."""
        with suppress(SaturaError, NeedsValuesError):
            try:
                lower_once(self._model, feeds)
            except BlockedError as error:
                found = {at: dict.fromkeys(error.blockers.get(at, ())) for at in sorted({*lacking, *error.blockers})}
                return {at: [*own, *(x for x in lacking.get(at, ()) if x not in own)] for at, own in found.items()}
        return lacking

    def _ceding(self, use: Callable[[Runner], T]) -> T:
        try:
            return use(self._runner)
        except BlockedError as error:
            if isinstance(self._runner, PlannedModel):
                self._cede(error.blockers)
        return use(self._runner)

    def _cede(self, blockers: Blockers) -> None:
        self._runner = DividedModel(self._model, blockers, self._options, self._generator)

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


def _converted(result: Any, convert: Callable[[Array], Any]) -> Any:
    """Strings and maps, which only ONNX Runtime gives, stay as they are."""
    if isinstance(result, list):
        return [_converted(x, convert) for x in result]
    return convert(result) if isinstance(result, np.ndarray) and not result.dtype.hasobject else result


def _feed(value: Any, position: int, name: str, declared: InputType) -> Array | tuple[Array, ...] | None:
    def checked(value: Any) -> Array:
        array = arrays.to_numpy(value, position)
        array = array.astype(object) if array.dtype.kind in "UT" and declared.dtype.hasobject else array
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
