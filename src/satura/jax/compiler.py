"""Turns a jaxpr into XLA's ops for `primitive.py`: a custom call for each piece, and JAX's lowering for the rest."""

import logging
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters import mlir

from satura.compiler import pipeline
from satura.errors import OptionError, UnsupportedError
from satura.frontends.jax.partition import Equation, Piece, Value, partition
from satura.ir.graph.nodes import Graph, walk
from satura.jax import ffi
from satura.options import Options
from satura.runtime.cpu.executable import CpuExecutable

logger = logging.getLogger("satura")

# XLA runs loops and branches. These parameters hold their bodies, which are compiled in turn.
_BODIES = {"scan": "jaxpr", "while": "body_jaxpr", "cond": "branches"}
# JAX runs these with no warning, since they compute nothing or are already compiled.
_BOOKKEEPING = {"satura_component", "device_put", "sharding_constraint", "reshard", "pvary", "empty"}


def require_cpu(options: Options) -> None:
    if options.device not in (None, "cpu"):
        raise OptionError(f"inside JAX the device must be 'cpu', not {options.device!r}")


class Compiler:
    """Holds one jitted function's options, and the graphs compiled for it and for its derivatives and batches."""

    def __init__(self, options: Options) -> None:
        require_cpu(options)
        self._options = options
        self._compiled: dict[Graph, pipeline.CompiledGraph] = {}
        self._fallbacks: dict[str, None] = {}

    def __repr__(self) -> str:
        return repr(self._options)

    def explain(self) -> str:
        """For each graph so far, the loop nests, the rules behind them, and their predicted and measured time."""
        parts = [compiled.explain() for compiled in list(self._compiled.values())]
        parts += [f"JAX runs {', '.join(self._fallbacks)}."] if self._fallbacks else []
        return "\n\n".join(parts) or "Nothing has been compiled yet."

    def fall_back(self, reasons: Iterable[str]) -> None:
        """Warn, once for each, that JAX runs these in Satura's place. With `strict`, raise instead."""
        new = dict.fromkeys(reason for reason in reasons if reason not in self._fallbacks)
        if new and self._options.strict:
            raise UnsupportedError(f"Satura cannot compile {', '.join(new)}; without strict=True, JAX would run it")
        if new:
            warnings.warn(f"Satura cannot compile {', '.join(new)}, so JAX runs it", stacklevel=2)
            self._fallbacks |= new

    def run(
        self, context: mlir.ModuleContext, call: Callable[..., Any], jaxpr: ClosedJaxpr, *args: Any
    ) -> Sequence[Any]:
        """Trace the steps of `jaxpr`. `call(function, *args)` traces a function that is to be compiled later."""
        parts = partition(jaxpr, self._options.freeze)
        left = [step for step in parts.steps if isinstance(step, Equation)]
        self.fall_back(str(x.unsupported) for x in left if x.eqn.primitive.name not in {*_BODIES, *_BOOKKEEPING})
        sizes = {step.graph: len(walk(step.graph.outputs)) for step in parts.steps if isinstance(step, Piece)}
        values = dict(zip(parts.inputs, args, strict=True))

        def read(wanted: Sequence[Value]) -> list[Any]:
            return [values.get(value, value.data) for value in wanted]

        for step in parts.steps:
            if isinstance(step, Piece):
                executable = self._bind(step, sizes[step.graph] / sum(sizes.values()))
                results = ffi.call(context, executable, read(step.inputs), [value.aval for value in step.outputs])
            else:
                results = _in_jax(step, call, read(step.inputs))
            values.update(zip(step.outputs, results, strict=True))
        return read(parts.outputs)

    def _bind(self, piece: Piece, share: float) -> CpuExecutable:
        """The piece's executable. If its graph is new, it is searched with this `share` of the budget."""
        if piece.graph not in self._compiled:
            options = replace(self._options, budget=self._options.budget * share)
            compiled = self._compiled[piece.graph] = pipeline.compile_graph(piece.graph, options)
            if logger.isEnabledFor(logging.INFO):
                logger.info("%s", compiled.explain())
        executable = self._compiled[piece.graph].bind(piece.frozen)
        assert isinstance(executable, CpuExecutable)
        return executable


def _in_jax(step: Equation, call: Callable[..., Any], args: Sequence[Any]) -> Sequence[Any]:
    """Trace an equation that JAX runs. The bodies of a loop or a branch are wrapped so that Satura compiles them."""

    def compiled(body: Any) -> Any:
        if isinstance(body, tuple):
            return tuple(map(compiled, body))
        return jax.make_jaxpr(partial(call, jaxpr_as_fun(body)))(*body.in_avals)

    primitive: Any = step.eqn.primitive
    params = step.eqn.params
    if name := _BODIES.get(primitive.name):
        params = params | {name: compiled(params[name])}
    bound = primitive.get_bind_params(params)
    functions, params = bound if isinstance(bound, tuple) else ((), bound)  # Older releases pass functions apart.
    with step.eqn.ctx.manager:
        results = primitive.bind(*functions, *args, **params)
    return results if primitive.multiple_results else [results]
