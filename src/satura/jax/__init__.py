"""The way in for JAX: `jit` takes a function, and returns one whose jaxpr Satura compiles inside XLA's program."""

from collections.abc import Callable
from dataclasses import fields
from functools import partial, wraps
from inspect import signature
from typing import Any, Protocol, cast, overload

import jax

from satura.errors import OptionError, UnsupportedError
from satura.jax import ffi
from satura.jax.compiler import Compiler
from satura.jax.primitive import call
from satura.options import Options

__all__ = ["jit"]

_OPTIONS = [field.name for field in fields(Options)]
_JIT_ARGUMENTS = [x.name for x in signature(jax.jit).parameters.values() if x.kind is x.KEYWORD_ONLY]
_JIT_METHODS = ("lower", "trace", "eval_shape", "clear_cache")
_NO_FUNCTION: Any = object()


class Jitted(Protocol):
    """A function that is compiled for each set of shapes, dtypes and static arguments that it is called with."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def explain(self) -> str:
        """The loop nests of every graph that was compiled so far, those of gradients and batches included."""

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As for `jax.jit`."""

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """As for `jax.jit`."""

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """As for `jax.jit`."""

    def clear_cache(self) -> None:
        """Have the next call trace the function again. A graph that comes out the same is not searched again."""


@overload
def jit(fn: Callable[..., Any], **keywords: Any) -> Jitted: ...
@overload
def jit(**keywords: Any) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(fn: Callable[..., Any] = _NO_FUNCTION, **keywords: Any) -> Jitted | Callable[[Callable[..., Any]], Jitted]:
    """Like `jax.jit`, but Satura compiles the function, and its derivatives and batches too.

    The keywords are those of `jax.jit` and the options of `satura.compile`. `freeze` is on, and applies to the arrays
    that `fn` closes over. With no `fn`, it gives a decorator.
    """
    options, arguments = _split_keywords(keywords)
    if fn is _NO_FUNCTION:
        return partial(jit, **keywords)
    if not callable(fn):
        raise UnsupportedError(f"satura.jax.jit takes a function, not {type(fn).__name__}")
    compiler = Compiler(options)

    @wraps(fn, updated=())
    def traced(*args: Any, **kwargs: Any) -> Any:
        return call(compiler, partial(fn, *args, **kwargs))

    jitted = jax.jit(traced, **arguments)

    @wraps(fn, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        ffi.check_not_forked()
        return jitted(*args, **kwargs)

    vars(run).update({name: getattr(jitted, name) for name in _JIT_METHODS}, explain=compiler.explain)
    return cast(Jitted, run)


def _split_keywords(keywords: dict[str, Any]) -> tuple[Options, dict[str, Any]]:
    """Satura's options, and the arguments for `jax.jit`."""
    for name in keywords:
        if name not in (*_OPTIONS, *_JIT_ARGUMENTS):
            ours, theirs = ", ".join(_OPTIONS), ", ".join(_JIT_ARGUMENTS)
            raise OptionError(f"unknown option {name!r}; the options are {ours}, and jax.jit's {theirs}")
    arguments = {name: value for name, value in keywords.items() if name in _JIT_ARGUMENTS}
    # Both have a `device`. Satura's is a name, and JAX's is an object.
    if not isinstance(arguments.get("device"), jax.Device):
        arguments.pop("device", None)
    for name in ("device", "backend"):  # Another platform would leave Satura nothing to compile.
        if (given := arguments.get(name)) is not None and (platform := getattr(given, "platform", given)) != "cpu":
            raise OptionError(f"inside JAX the {name} must be 'cpu', not {platform!r}")
    return Options.parse({"freeze": True} | {k: v for k, v in keywords.items() if k not in arguments}), arguments
