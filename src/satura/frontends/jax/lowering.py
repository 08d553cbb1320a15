"""Lowers one equation of a jaxpr to nodes, or says why it cannot. `partition.py` calls it."""

from collections.abc import Sequence
from functools import cache
from inspect import signature
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from satura.composite import views
from satura.errors import SaturaError, UnsupportedError
from satura.frontends.jax import movement_rules, pointwise_rules, reduction_rules  # noqa: F401 (they fill RULES)
from satura.frontends.jax.table import RULES, Spec
from satura.ir.graph.nodes import Constant, Graph, Input, Node, constant
from satura.ir.graph.reference import evaluate

# Parameters that repeat the type of the result, or that only give the compiler a hint. Any other one must
# be taken by the rule, so that one which a later JAX adds is refused and never overlooked.
_IGNORED = frozenset(
    """shape new_sizes dtype new_dtype out_dtype index_dtype preferred_element_type weak_type
    sharding out_sharding accuracy indices_are_sorted unique_indices""".split()  # noqa: SIM905
)
_signature = cache(signature)


def lower(eqn: JaxprEqn, operands: Sequence[Node]) -> list[Node]:
    """The nodes for the results of an equation whose primitive has a rule."""
    rule = RULES[eqn.primitive.name.replace("-", "_")]
    specs = [Spec.of(var.aval) for var in eqn.outvars]
    if all(0 in spec.shape for spec in specs):
        return [constant(0, spec.dtype, spec.shape) for spec in specs]
    params = {name: _plain(value) for name, value in eqn.params.items() if name not in _IGNORED}
    found = rule(specs[0], *operands, **params) if "out" in _signature(rule).parameters else rule(*operands, **params)
    results = [found] if isinstance(found, Node) else found
    results = [views.broadcast(spec.cast(result), spec.shape) for result, spec in zip(results, specs, strict=True)]
    return list(map(_folded, results)) if all(isinstance(x, Constant) and x.size == 1 for x in operands) else results


def _folded(x: Node) -> Node:
    """Fold a constant scalar: JAX traces even `jnp.sqrt(64)`, which as a number can join the kernel that uses it."""
    return Constant(evaluate(Graph((), (x,)), [])[0].tobytes(), x.shape, x.dtype) if x.size == 1 else x


def _plain(param: Any) -> Any:
    """JAX leaves NumPy's integers in its parameters, and index arithmetic takes only Python's."""
    if type(param) in (tuple, list):
        return tuple(map(_plain, param))
    return int(param) if isinstance(param, np.integer) else param


def why_unsupported(eqn: JaxprEqn) -> str | None:
    """None if the equation can be lowered. Otherwise the primitive's name, and the reason if it does have a rule."""
    name = eqn.primitive.name
    if name.replace("-", "_") not in RULES:
        return name
    try:
        specs = [Spec.of(var.aval) for var in eqn.invars]
        lower(eqn, [Input(position, spec.shape, spec.dtype, False) for position, spec in enumerate(specs)])
    except UnsupportedError as error:
        return f"{name} {error}"
    except (SaturaError, IndexError, TypeError) as error:
        return f"{name} ({error})"
    return None
