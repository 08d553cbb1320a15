"""A component as a JAX primitive, with rules for gradients, batching and XLA. `component.call` sends tracers here."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from satura.component.core import Component, dense
from satura.ir.dtypes import DType
from satura.jax import ffi
from satura.jax.compiler import require_cpu
from satura.runtime.cpu.executable import CpuExecutable

component_p: Any = Primitive("satura_component")
component_p.multiple_results = True


def call(component: Component, inputs: Sequence[Any]) -> Sequence[Any]:
    require_cpu(component.options)
    # Unless it is told otherwise, JAX has no 64-bit types.
    dtypes = [DType.of(jax.dtypes.canonicalize_dtype(y.dtype.numpy)) for y in component.graph.outputs]
    inputs = [jnp.asarray(x) for x in inputs]
    outputs: Sequence[Any] = _differentiable(component.with_output_dtypes(dtypes, component.check(inputs)), *inputs)
    return outputs


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(component: Component, *inputs: Any) -> Any:
    return component_p.bind(*inputs, component=component)


def _forward(component: Component, *inputs: Any) -> Any:
    values = [x.value for x in inputs]
    # Residuals must be arrays, so it is their nesting that says which gradients are wanted.
    return _differentiable(component, *values), (values, [() if x.perturbed else None for x in inputs])


def _backward(component: Component, residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
    values, marks = residuals
    wanted = [mark is not None and x.dtype.is_float for mark, x in zip(marks, component.arguments, strict=True)]
    given = [not isinstance(g, SymbolicZero) and g.dtype != jax.dtypes.float0 for g in cotangents]
    found = iter(_differentiable(component.gradient(wanted, given), *values, *compress(cotangents, given)))
    return tuple(next(found) if is_wanted else None for is_wanted in wanted)


def _abstract_eval(*inputs: Any, component: Component) -> list[Any]:
    return [jax.core.ShapedArray(y.shape, y.dtype.numpy) for y in component.graph.outputs]


def _batch(inputs: Sequence[Any], dims: Sequence[int | None], *, component: Component) -> Any:
    """The code is for one shape, so it runs on each member of the batch."""

    def one(rows: dict[int, Any]) -> Any:
        return component_p.bind(*(rows.get(n, x) for n, x in enumerate(inputs)), component=component)

    outputs = jax.lax.map(one, {n: jnp.moveaxis(inputs[n], dim, 0) for n, dim in enumerate(dims) if dim is not None})
    return outputs, [0] * len(outputs)


def _lower(context: mlir.LoweringRuleContext, *operands: Any, component: Component) -> Any:
    # XLA does not take Python's lock, so it gets an executable of its own.
    executable = component.compiled.bind(component.frozen)
    assert isinstance(executable, CpuExecutable)
    # Live weights become constants, as any array that a jitted function closes over. As bytes, they keep their type.
    live = [dense(array).reshape(-1).view(np.uint8).copy() for array in component.live.values()]

    def run(*inputs: Any) -> Any:
        return ffi.call(context.module_context, executable, [*inputs, *live], context.avals_out)

    return mlir.lower_fun(run)(context, *operands)


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)
component_p.def_impl(lambda *inputs, component: [jnp.array(y) for y in component.run([*map(np.asarray, inputs)])])
component_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[component_p] = _batch
mlir.register_lowering(component_p, _lower, platform="cpu")
