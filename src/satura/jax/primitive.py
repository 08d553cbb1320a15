"""The JAX primitive that `jit` wraps a function in. It calls a jaxpr, which Satura compiles when JAX lowers it.
Each transformation of the call is a call of the transformed jaxpr, so derivatives and batches are compiled too.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import jax
from jax.core import ShapedArray, Tracer
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive, Var, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from satura.jax.compiler import Compiler

call_p: Any = Primitive("satura")
call_p.multiple_results = True


def call(compiler: Compiler, function: Callable[..., Any], *args: Any, linear: bool = False) -> Any:
    """`function(*args)` as one call of the primitive. The arguments are arrays, and the result is any pytree.

    Tracers that the function closes over become operands, and other arrays stay constants. If it is
    `linear`, a result that no argument reaches is a symbolic zero, as JAX's own rules would give.
    """
    traced, types = jax.make_jaxpr(function, return_shape=True)(*args)
    jaxpr = traced.jaxpr
    given = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *args], strict=True))
    if not all(isinstance(var.aval, ShapedArray) for var in given):
        compiler.fall_back(["a function of references or tokens"])
        return jax.tree.unflatten(jax.tree.structure(types), jaxpr_as_fun(traced)(*args))
    constants = {var: given[var] for var in jaxpr.constvars if not isinstance(given[var], Tracer)}
    reached = _reached(jaxpr.eqns, jaxpr.invars) if linear else None

    def is_zero(atom: Any) -> bool:
        return reached is not None and (isinstance(atom, Literal) or atom not in reached)

    # A result that is just an input, such as a weight among a gradient's residuals, bypasses the call to save a copy.
    computed = [var for var in jaxpr.outvars if isinstance(var, Var) and var not in given and not is_zero(var)]
    jaxpr = jaxpr.replace(
        constvars=list(constants),
        invars=[var for var in given if var not in constants],
        outvars=list(dict.fromkeys(computed)),
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )
    if jaxpr.outvars or jaxpr.effects:
        pruned, used = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        closed = ClosedJaxpr(pruned, list(constants.values()))
        results = call_p.bind(*(given[var] for var in compress(jaxpr.invars, used)), jaxpr=closed, compiler=compiler)
        given.update(zip(jaxpr.outvars, results, strict=True))
    leaves = [
        ad.Zero(atom.aval) if is_zero(atom) else atom.val if isinstance(atom, Literal) else given[atom]
        for atom in traced.jaxpr.outvars
    ]
    return jax.tree.unflatten(jax.tree.structure(types), leaves)


def _reached(eqns: Sequence[JaxprEqn], sources: Sequence[Var]) -> set[Var]:
    reached = set(sources)
    for eqn in eqns:
        if any(isinstance(atom, Var) and atom in reached for atom in eqn.invars):
            reached.update(eqn.outvars)
    return reached


def _replaced(values: Sequence[Any], chosen: Sequence[bool], new: Sequence[Any]) -> list[Any]:
    remaining = iter(new)
    return [next(remaining) if is_chosen else value for value, is_chosen in zip(values, chosen, strict=True)]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: ClosedJaxpr, compiler: Compiler) -> Any:
    """Two calls: one gives the results and the residuals, and the other is linear, so it can be transposed."""
    varied = [not isinstance(tangent, ad.Zero) for tangent in tangents]

    def forward(*args: Any) -> Any:
        return jax.linearize(lambda *xs: jaxpr_as_fun(jaxpr)(*_replaced(args, varied, xs)), *compress(args, varied))

    results, derivative = call(compiler, forward, *primals)
    return results, call(compiler, derivative, *compress(tangents, varied), linear=True)


def _transpose(cotangents: Sequence[Any], *args: Any, jaxpr: ClosedJaxpr, compiler: Compiler) -> list[Any]:
    unknown = list(map(ad.is_undefined_primal, args))
    nonzero = [not isinstance(cotangent, ad.Zero) for cotangent in cotangents]

    def forward(*xs: Any) -> list[Any]:
        return list(compress(jaxpr_as_fun(jaxpr)(*_replaced(args, unknown, xs)), nonzero))

    def backward(*ys: Any) -> Any:
        return jax.linear_transpose(forward, *(x.aval for x in compress(args, unknown)))(list(ys))

    return _replaced([None] * len(args), unknown, call(compiler, backward, *compress(cotangents, nonzero), linear=True))


def _batch(axis: Any, args: Sequence[Any], dims: Sequence[Any], *, jaxpr: ClosedJaxpr, compiler: Compiler) -> Any:
    batched: list[bool] = []

    def split_by_batching(*xs: Any) -> Any:
        """Results that do not vary along the batch must not be given its dim."""
        results = jaxpr_as_fun(jaxpr)(*xs)
        batched.extend(getattr(result, "batch_dim", None) is not None for result in results)
        return list(compress(results, batched)), [x for x, varies in zip(results, batched, strict=True) if not varies]

    mapped = jax.vmap(split_by_batching, tuple(dims), (0, None), axis.name, axis.size, axis.spmd_name)
    varying, shared = map(iter, call(compiler, mapped, *args))
    return [next(varying if varies else shared) for varies in batched], [0 if varies else None for varies in batched]


def _dce(wanted: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    if not any(wanted) and not eqn.effects:
        return [False] * len(eqn.invars), None
    jaxpr, used = pe.dce_jaxpr(eqn.params["jaxpr"].jaxpr, wanted)
    params = eqn.params | {"jaxpr": eqn.params["jaxpr"].replace(jaxpr=jaxpr)}
    invars, outvars = list(compress(eqn.invars, used)), list(compress(eqn.outvars, wanted))
    return used, eqn.replace(invars=invars, outvars=outvars, params=params, effects=jaxpr.effects)


def _lower(context: mlir.LoweringRuleContext, *operands: Any, jaxpr: ClosedJaxpr, compiler: Compiler) -> Any:
    steps = partial(compiler.run, context.module_context, partial(call, compiler), jaxpr)
    return mlir.lower_fun(steps)(context, *operands)


def _lower_in_jax(context: mlir.LoweringRuleContext, *operands: Any, jaxpr: ClosedJaxpr, compiler: Compiler) -> Any:
    compiler.fall_back(["a function of arrays that are not on the CPU"])
    return mlir.lower_fun(jaxpr_as_fun(jaxpr))(context, *operands)


call_p.def_impl(lambda *args, jaxpr, compiler: jaxpr_as_fun(jaxpr)(*args))  # Only under `jax.disable_jit`.
call_p.def_effectful_abstract_eval(lambda *_, jaxpr, compiler: (jaxpr.out_avals, jaxpr.effects))
ad.primitive_jvps[call_p] = _jvp
ad.primitive_transposes[call_p] = _transpose
batching.fancy_primitive_batchers[call_p] = _batch
pe.dce_rules[call_p] = _dce
mlir.register_lowering(call_p, _lower, platform="cpu")
mlir.register_lowering(call_p, _lower_in_jax)
