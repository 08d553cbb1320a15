"""The plans of a model that Satura runs whole. `CompiledModel` has one set, and `fallback.py` one for each part."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import product
from typing import Any

from satura.compiler import saved
from satura.errors import SaturaError, ShapeError
from satura.frontends.onnx.constant_folding import NeedsValuesError
from satura.frontends.onnx.lowering import Feeds, Lowered, flatten, unflatten
from satura.frontends.onnx.model import Model
from satura.frontends.onnx.symbolic_dims import lower_declared, lower_symbolic
from satura.onnx.plans import ModelPlan, compile_plan
from satura.options import Options
from satura.runtime.forks import compiling
from satura.runtime.locks import Lock
from satura.runtime.segmented import Generator, UnservedError

MAX_PLANS = 32  # A model keeps no more, because each plan has its own packed weights.

_compiling = Lock()  # Threads that meet a new shape together compile it once.


def lacking_examples(model: Model) -> ShapeError:
    inputs = ", ".join(f"{name!r}: {model.inputs[name]}" for name in model.required)
    return ShapeError(f"the model's shapes are open until it is given examples of its inputs ({inputs})")


class PlannedModel:
    """It compiles again only for inputs that none of its plans serves."""

    def __init__(self, model: Model, options: Options, generator: Generator) -> None:
        self._model, self._options, self._generator = model, options, generator
        self._plans: tuple[ModelPlan, ...] = ()  # Newest first. Replaced whole, so reading needs no lock.
        self.last: ModelPlan | None = None

    def prepare(self, feeds: Feeds | None) -> None:
        """Make a plan for these examples, or else for the declared inputs if those say enough."""
        is_concrete = all(self._model.inputs[name].is_concrete for name in self._model.required)
        if feeds is not None:
            self._plan_for(feeds)
        elif is_concrete or not self._options.tolerance:  # A tolerance needs real inputs to check.
            with suppress(NeedsValuesError):
                self.last = self._declared_plan({}, set())

    def run(self, feeds: Feeds) -> tuple[Any, ...]:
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
        return unflatten(results, plan.results)

    def explain(self) -> str:
        """Describe the plan that served the last call."""
        return self._latest().compiled.explain()

    def save(self, path: saved.Path) -> None:
        """Write the plan that served the last call, and those for a decoder's other steps."""
        first = self._latest().program()
        saved.save_all(path, [first, *(x.program() for x in self._companions(self._latest()))])

    def _companions(self, latest: ModelPlan) -> Iterator[ModelPlan]:
        """The plans for the other values of the model's flags, and for caches that are empty or that are not."""
        if not (latest.flags or latest.is_for_empty or latest.growing):
            return
        for values in product((False, True), repeat=len(latest.flags)):
            flags = dict(zip(latest.flags, values, strict=True))
            with suppress(NeedsValuesError, ShapeError):  # The declarations need not be enough to make a plan.
                yield from {plan := self._declared_plan(flags, set())} - {latest}
                # A merged decoder has a side of its own for an empty cache.
                if not flags and plan.growing:
                    yield from {self._declared_plan(flags, plan.growing)} - {latest}

    def _declared_plan(self, flags: Mapping[str, bool], empty: Collection[str]) -> ModelPlan:
        """A plan for the declared inputs, with these flags and with 0 for the dims of these names."""
        signature = tuple(self._model.required), tuple(range(len(self._model.required)))
        with _compiling.current:
            for plan in (self.last, *self._plans):
                is_alike = plan and (plan.signature, plan.flags, plan.is_for_empty) == (signature, flags, bool(empty))
                if plan and is_alike and len(plan.static) == len(flags):
                    return plan
            return self._keep(compile_plan(signature, lower_declared(self._model, flags, empty), self._options, True))

    def _latest(self) -> ModelPlan:
        if self.last is None:
            raise lacking_examples(self._model)
        return self.last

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
        self.last = found[0]
        return found

    def _keep(self, plan: ModelPlan) -> ModelPlan:
        if len(self._plans) == MAX_PLANS:
            warnings.warn(_TOO_MANY, stacklevel=6)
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
