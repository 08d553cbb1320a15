"""Executables as custom calls of XLA, through handler.c.

XLA's program names an executable by a random key, so one that was serialised by another process
finds nothing and fails. An executable lives while a lowering that names it does, and then for as
long as XLA holds a program that was compiled from that lowering, which may still be running.
"""

import ctypes
import functools
import os
import secrets
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from satura.errors import DeviceError
from satura.runtime.cpu.executable import Executable
from satura.runtime.locks import Lock
from satura.runtime.toolchain import build, load

_TARGET = "satura"

_executables: dict[int, Executable] = {}
_unnamed: set[int] = set()  # The keys that no lowering names any more.
_registering = Lock()
forked = False

# XLA may still be running when the interpreter frees its modules at exit.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_executables))


class _Name:
    """What a lowering holds of an executable."""


def call(context: mlir.ModuleContext, executable: Executable, operands: Sequence[Any], results: Sequence[Any]) -> Any:
    """Trace a call for the module that is being lowered. `results` has the type of each output."""
    with _registering.current:
        handler = _handler()
    _sweep()
    key, name = secrets.randbits(63), _Name()
    launch, plan, threads = executable.launcher.native
    if not handler.satura_add(ctypes.c_uint64(key), launch, plan, threads):
        raise MemoryError("cannot register a program with XLA")
    _executables[key] = executable
    weakref.finalize(name, _forget, key).atexit = False
    context.add_keepalive(name)
    return jax.ffi.ffi_call(_TARGET, list(results))(*operands, key=np.uint64(key))


def refuse_forked() -> None:
    raise DeviceError("JAX cannot run in a forked child, which has none of its threads; spawn the process instead")


def _forget(key: int) -> None:
    _unnamed.add(key)
    _sweep()


def _sweep() -> None:
    """Free what XLA has let go of. It does so on any thread, where Python cannot be called."""
    for key in _unnamed.copy():
        if _handler().satura_remove(ctypes.c_uint64(key)):
            _unnamed.discard(key)
            del _executables[key]


@functools.cache
def _handler() -> ctypes.CDLL:
    source = Path(__file__).with_name("handler.c").read_text(encoding="utf-8")
    library = load(build(source, flags=["-pthread", f"-I{jax.ffi.include_dir()}"]).read_bytes())
    capsule: Any = jax.ffi.pycapsule
    if hasattr(library, "satura_type_info"):
        jax.ffi.register_ffi_type(
            _TARGET, {"type_id": capsule(library.satura_type_id), "type_info": capsule(library.satura_type_info)}
        )
    else:  # In jax 0.8.0 a type is only a number.
        jax.ffi.register_ffi_type_id(_TARGET, capsule(library.satura_type_id))
    jax.ffi.register_ffi_target(_TARGET, dict.fromkeys(("instantiate", "execute"), capsule(library.satura_handler)))
    os.register_at_fork(after_in_child=_note_fork)
    return library


def _note_fork() -> None:
    global forked  # noqa: PLW0603
    forked = True
