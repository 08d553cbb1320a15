"""Turns an executable into a custom call in XLA's program, which handler.c runs with no Python.
`compiler.py` and components call it while JAX lowers a function.
"""

import ctypes
import functools
import os
import secrets
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from satura.errors import DeviceError
from satura.runtime.cpu.executable import CpuExecutable
from satura.runtime.locks import Lock
from satura.runtime.toolchain import build, load

_TARGET = "satura"

# An executable lives while a lowering refers to it, and then while XLA holds a program that was compiled from that.
_executables: dict[int, CpuExecutable] = {}
_released: set[int] = set()  # The keys that no lowering refers to any more.
_registering = Lock()
_forked = threading.Event()

# XLA may still be running when the interpreter frees its modules at exit.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_executables))


class _Keepalive:
    """A lowering holds one of these for each executable, and its finaliser releases the executable."""


def call(
    context: mlir.ModuleContext, executable: CpuExecutable, operands: Sequence[Any], results: Sequence[Any]
) -> Any:
    """Trace a call for the module that is being lowered. `results` has the type of each output."""
    with _registering.current:
        handler = _handler()
    _sweep()
    # The key is random, so that a program which another process serialised finds nothing and fails.
    key, keepalive = secrets.randbits(63), _Keepalive()
    launch, plan, threads = executable.launcher.native
    if not handler.satura_add(ctypes.c_uint64(key), launch, plan, threads):
        raise MemoryError("cannot register a program with XLA")
    _executables[key] = executable
    weakref.finalize(keepalive, _release, key).atexit = False
    context.add_keepalive(keepalive)
    return jax.ffi.ffi_call(_TARGET, list(results))(*operands, key=np.uint64(key))


def check_not_forked() -> None:
    if _forked.is_set():
        raise DeviceError("JAX cannot run in a forked child, which has none of its threads; spawn the process instead")


def _release(key: int) -> None:
    _released.add(key)
    _sweep()


def _sweep() -> None:
    """Free the executables that XLA has dropped. This polls, since XLA drops them on threads that cannot run Python."""
    for key in _released.copy():
        if _handler().satura_remove(ctypes.c_uint64(key)):
            _released.discard(key)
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
    os.register_at_fork(after_in_child=_forked.set)
    return library
