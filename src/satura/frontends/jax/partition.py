"""Splits a jaxpr into pieces, each a graph, and the equations that JAX runs between them, for `satura.jax`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from inspect import signature
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from satura.composite import pointwise as pw
from satura.errors import UnsupportedError
from satura.frontends.jax.control import CONTROL
from satura.frontends.jax.lowering import lower, why_unsupported
from satura.frontends.jax.table import Spec
from satura.ir.dtypes import Array
from satura.ir.graph.nodes import Graph, Input, Node, constant

# Primitives that only call a jaxpr, and the parameter that holds it. Derivatives were taken before lowering.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "composite": "jaxpr",
    "satura": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "remat_opt": "fwd_jaxpr",
    "custom_vmap_call": "call",
}


@dataclass(frozen=True, eq=False)
class Value:
    """An array in the jaxpr, once its calls are inlined."""

    aval: Any
    data: Any = None  # The data of a literal or a constant.


@dataclass(frozen=True, eq=False)
class Equation:
    eqn: JaxprEqn
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    unsupported: str | None  # Why it cannot be lowered, or None if it can.
    bodies: tuple["Body", ...] = ()  # those of a loop or a branch


@dataclass(frozen=True)
class Body:
    inputs: tuple[Value, ...]
    equations: tuple[Equation, ...]
    outputs: tuple[Value, ...]


@dataclass(frozen=True)
class Piece:
    graph: Graph
    frozen: dict[int, Array]  # the arrays of the graph's frozen inputs, by position
    inputs: tuple[Value, ...]  # the values for its other inputs
    outputs: tuple[Value, ...]


@dataclass(frozen=True)
class Partition:
    inputs: tuple[Value, ...]
    steps: tuple[Piece | Equation, ...]
    outputs: tuple[Value, ...]


def partition(jaxpr: ClosedJaxpr, freeze: bool) -> Partition:
    """With `freeze`, the jaxpr's constants are frozen inputs of the pieces."""
    inputs, equations = tuple(map(Value, jaxpr.in_avals)), list[Equation]()
    outputs = _inline(jaxpr, inputs, equations)
    stages = _stages(equations, outputs)
    by_stage: dict[int, list[Equation]] = defaultdict(list)
    last_read = dict.fromkeys(outputs, 2 * len(equations) + 2)
    for equation in filter(stages.__contains__, equations):
        by_stage[stages[equation]].append(equation)
        last_read |= {value: max(last_read.get(value, 0), stages[equation]) for value in equation.inputs}
    steps: list[Piece | Equation] = []
    for stage, members in sorted(by_stage.items()):
        kept = [value for member in members for value in member.outputs if last_read.get(value, 0) > stage]
        steps += [_piece(members, kept, freeze)] if stage % 2 else members
    return Partition(inputs, tuple(steps), outputs)


def _inline(called: ClosedJaxpr | Jaxpr, args: Sequence[Value], equations: list[Equation]) -> tuple[Value, ...]:
    """Append the equations of `called` to `equations`, with its own calls inlined, and return its results."""
    jaxpr, consts = (called.jaxpr, called.consts) if isinstance(called, ClosedJaxpr) else (called, [])
    values = {var: Value(var.aval, data) for var, data in zip(jaxpr.constvars, consts, strict=True)}
    values.update(zip(jaxpr.invars, args, strict=True))

    def read(atoms: Sequence[Any]) -> tuple[Value, ...]:
        return tuple(Value(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom] for atom in atoms)

    for eqn in jaxpr.eqns:
        if platforms := eqn.params.get("branches_platforms"):
            ours = next(number for number, names in enumerate(platforms) if names is None or "cpu" in names)
            outputs = _inline(eqn.params["branches"][ours], read(eqn.invars[1:]), equations)
        elif eqn.primitive.name in _CALLS:
            outputs = _inline(eqn.params[_CALLS[eqn.primitive.name]], read(eqn.invars), equations)
        else:
            outputs = tuple(Value(var.aval) for var in eqn.outvars)
            equations.append(_equation(eqn, read(eqn.invars), outputs))
        values.update(zip(eqn.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


def _equation(eqn: JaxprEqn, inputs: tuple[Value, ...], outputs: tuple[Value, ...]) -> Equation:
    """A loop or a branch can be lowered if everything in it can. Otherwise JAX runs it, around compiled bodies."""
    name = eqn.primitive.name
    if name not in CONTROL:
        return Equation(eqn, inputs, outputs, why_unsupported(eqn))
    rule, held = CONTROL[name]
    bodies = []
    for jaxpr in (x for key in held for x in (eqn.params[key] if name == "cond" else [eqn.params[key]])):
        arguments, inner = tuple(map(Value, jaxpr.in_avals)), list[Equation]()
        results = _inline(jaxpr, arguments, inner)
        bodies.append(Body(arguments, tuple(inner), results))
    try:
        for value in (*inputs, *outputs):
            Spec.of(value.aval)
        signature(rule).bind(inputs, *bodies, **{key: x for key, x in eqn.params.items() if key not in held})
    except (UnsupportedError, TypeError):  # A later JAX may have added a parameter.
        return Equation(eqn, inputs, outputs, name)
    is_whole = not any(x.unsupported for body in bodies for x in body.equations)
    return Equation(eqn, inputs, outputs, None if is_whole else name, tuple(bodies))


def _stages(equations: Sequence[Equation], outputs: Sequence[Value]) -> dict[Equation, int]:
    """The stage in which each live equation runs. JAX runs the even stages, and each odd one is a piece.

    JAX's equations run as early as they can, which makes the fewest pieces. The others run as late
    as they can, so that they fuse with their users.
    """
    ready: dict[Value, int] = {}
    earliest: dict[Equation, int] = {}
    last_effect = 0
    for equation in equations:
        stage = max([last_effect * bool(equation.eqn.effects), *(ready.get(value, 0) for value in equation.inputs)])
        earliest[equation] = stage = stage | 1 if equation.unsupported is None else stage + stage % 2
        last_effect = stage if equation.eqn.effects else last_effect
        ready.update(dict.fromkeys(equation.outputs, stage))
    deadline = dict.fromkeys(outputs, max(earliest.values(), default=0) | 1)
    stages: dict[Equation, int] = {}
    for equation in reversed(equations):
        wanted = [deadline[value] for value in equation.outputs if value in deadline]
        if wanted or equation.eqn.effects:
            stage = stages[equation] = (min(wanted) - 1) | 1 if equation.unsupported is None else earliest[equation]
            deadline |= {value: min(deadline.get(value, stage), stage) for value in equation.inputs}
    return stages


def _piece(members: Sequence[Equation], outputs: Sequence[Value], freeze: bool) -> Piece:
    inputs: dict[Value, Input] = {}
    frozen: dict[int, Array] = {}

    @cache
    def load(value: Value) -> Node:
        spec = Spec.of(value.aval)
        if value.data is not None and np.size(value.data) == 1:
            return constant(np.asarray(value.data, spec.declared).item(), spec.dtype, spec.shape)
        if is_frozen := freeze and value.data is not None:
            # A copy, since the caller may go on to change or to donate the array.
            frozen[len(inputs)] = np.array(value.data, spec.declared, order="C").view(spec.stored.numpy)
        inputs[value] = Input(len(inputs), spec.shape, spec.stored, is_frozen)
        return spec.cast(inputs[value])

    def run(body: Body, arguments: Sequence[Node]) -> list[Node]:
        nodes = dict(zip(body.inputs, arguments, strict=True))
        for member in body.equations:
            operands, eqn = [nodes.get(value) or load(value) for value in member.inputs], member.eqn
            if member.bodies:
                rule, held = CONTROL[eqn.primitive.name]
                params = {key: x for key, x in eqn.params.items() if key not in held}
                results = rule(operands, *(partial(run, x) for x in member.bodies), **params)
            else:
                results = lower(eqn, operands)
            nodes.update(zip(member.outputs, results, strict=True))
        return [nodes.get(value) or load(value) for value in body.outputs]

    results = zip(run(Body((), tuple(members), tuple(outputs)), ()), outputs, strict=True)
    stored = tuple(pw.cast(node, Spec.of(x.aval).stored) for node, x in results)
    graph = Graph(tuple(inputs.values()), stored)
    return Piece(graph, frozen, tuple(value for value in inputs if not inputs[value].frozen), tuple(outputs))
