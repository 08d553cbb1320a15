"""`satura.jax.jit`: a block inside a JAX program."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from typing import Any, Protocol, cast

import jax

from satura.errors import UnsupportedError
from satura.jax import ffi
from satura.jax.compiler import Compiler
from satura.jax.primitive import call
from satura.options import Options

__all__ = ["jit"]


class Jitted(Protocol):
    """A function that is compiled for each set of shapes, dtypes and static arguments that it is called with."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def explain(self) -> str:
        """The loop nests of every graph that was compiled so far, those of gradients and batches included."""

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As for `jax.jit`."""


def jit(
    fn: Callable[..., Any],
    *,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    **options: Any,
) -> Jitted:
    """Like `jax.jit`, but Satura compiles the function, and its derivatives and batches too.

    The options are those of `satura.compile`. `freeze` is on, and applies to the arrays that `fn` closes over.
    """
    compiler = Compiler(Options.parse({"freeze": True} | options))
    if not callable(fn):
        raise UnsupportedError(f"satura.jax.jit takes a function, not {type(fn).__name__}")

    @wraps(fn, updated=())
    def traced(*args: Any, **kwargs: Any) -> Any:
        return call(compiler, partial(fn, *args, **kwargs))

    jitted = jax.jit(traced, static_argnums=static_argnums, static_argnames=static_argnames)

    @wraps(fn, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        if ffi.forked:
            ffi.refuse_forked()
        return jitted(*args, **kwargs)

    vars(run).update(explain=compiler.explain, lower=jitted.lower)
    return cast(Jitted, run)
