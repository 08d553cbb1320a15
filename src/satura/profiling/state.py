"""Saves all the state that a call can reach from its function and its inputs, and puts it back after the call."""

import random
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from operator import is_
from pathlib import Path
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from satura.compiler.arrays import is_array

Restore = Callable[[], bool]  # It puts one thing back, and says whether that had changed.
Found = tuple[list[Restore], list[Any]]  # for an object: how to restore it, and the objects that it holds
_ABSENT = object()
_CLOSED = sys.stdlib_module_names | {"satura", "torch", "numpy", "jax"}  # Their objects' insides are not the user's.


class State:
    def __init__(self, *roots: Any) -> None:
        pytorch = import_module("satura.profiling.torch_state") if "torch" in sys.modules else None
        self._all: list[Restore] = [pytorch.random_state()] if pytorch else []
        self._changed: dict[Restore, None] = {}
        pending, seen = [*roots, random, np.random], dict[int, Any]()
        while pending:
            if id(x := pending.pop()) not in seen and type(x) not in weakref.ProxyTypes:
                seen[id(x)] = x
                restores, held = (pytorch and pytorch.save(x)) or _save(x)
                self._all += restores
                pending += held

    def restore_all(self) -> None:
        self._changed |= dict.fromkeys(restore for restore in self._all if restore())

    def restore(self) -> None:
        """Only what earlier calls have changed. Comparing all weights would empty the caches between timed calls."""
        for restore in self._changed:
            restore()


def _save(x: Any) -> Found:
    if x is random or isinstance(x, random.Random):
        return [] if isinstance(x, random.SystemRandom) else [generator(x.getstate, x.setstate)], []
    if x is np.random or isinstance(x, np.random.RandomState):
        return [generator(x.get_state, x.set_state)], []
    match x:
        case np.random.Generator():
            return [generator(lambda: x.bit_generator.state, partial(setattr, x.bit_generator, "state"))], []
        case np.ndarray():
            return [partial(_restore_array, x, x.copy())] if x.flags.writeable and not x.dtype.hasobject else [], []
        case dict():
            return [partial(_restore_dict, x, list(x), list(x.values()))], [*x.values(), *_instance(x)[1]]
        case list() | set() | deque():
            return [partial(_restore_items, x, list(x))], list(x)
        case tuple() | frozenset():
            return [], list(x)
        case MethodType():
            return [], [x.__self__, x.__func__]
        case partial():
            return [], [x.func, x.args, x.keywords]
        case FunctionType():
            return _function(x)
        case type():
            return [], [*vars(x).values(), *x.__bases__] if _is_users(x.__module__) else []
        case SimpleNamespace():
            return [], [vars(x)]
    return _instance(x)


def _instance(x: Any) -> Found:
    kind = type(x)
    if _package(kind.__module__) in _CLOSED or is_array(kind):
        return [], []
    slots = [
        name for base in kind.__mro__ for name, slot in vars(base).items() if isinstance(slot, MemberDescriptorType)
    ]
    restores, held = _variables((x, name) for name in slots if not name.startswith("__"))
    return restores, [*held, kind, getattr(x, "__dict__", None)]


def _function(x: FunctionType) -> Found:
    wrapped, home = vars(x).get("__wrapped__"), x.__globals__.get("__name__", "")
    if _package(home) in _CLOSED:
        return [], [wrapped]
    restores, held = _variables((cell, "cell_contents") for cell in x.__closure__ or ())
    for name in _names(x.__code__) if _is_users(home) else ():
        if name in x.__globals__:
            held.append(x.__globals__[name])
            restores.append(partial(_restore_global, x.__globals__, name, held[-1]))
    return restores, [*held, wrapped, x.__defaults__, x.__kwdefaults__]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _package(module: str | None) -> str:
    return str(module).partition(".")[0]


def _is_users(module: str) -> bool:
    """The globals and classes of an installed package hold its caches, and lead to all the rest of it."""
    parts = Path(getattr(sys.modules.get(module), "__file__", None) or "").parts
    return _package(module) not in _CLOSED and "site-packages" not in parts and "dist-packages" not in parts


def generator(get: Callable[[], Any], put: Callable[[Any], object]) -> Restore:
    """For a source of random numbers. Setting its state costs less than comparing it."""
    saved = get()

    def restore() -> bool:
        put(saved)
        return True

    return restore


def _variables(places: Iterable[tuple[Any, str]]) -> Found:
    saved = [(owner, name, _read(owner, name)) for owner, name in places]
    return [partial(_restore_variable, *each) for each in saved], [value for *_, value in saved]


def _read(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except (AttributeError, ValueError):  # An empty cell raises the latter.
        return _ABSENT


def _restore_variable(owner: Any, name: str, saved: Any) -> bool:
    now = _read(owner, name)
    # A member of a type that is written in C may give a new object each time that it is read.
    if now is saved or now is not _read(owner, name):
        return False
    if saved is _ABSENT:
        object.__delattr__(owner, name)
    else:
        object.__setattr__(owner, name, saved)
    return True


def _restore_global(names: dict[str, Any], name: str, saved: Any) -> bool:
    changed = names.get(name, _ABSENT) is not saved
    if changed:
        names[name] = saved
    return changed


def _restore_array(x: Any, saved: Any) -> bool:
    as_bytes = f"V{x.itemsize}"  # so that a NaN equals itself
    changed = not np.array_equal(np.asarray(x).view(as_bytes), np.asarray(saved).view(as_bytes))
    if changed:
        x[...] = saved
    return changed


def _restore_dict(x: dict[Any, Any], keys: list[Any], values: list[Any]) -> bool:
    if _same(x, keys) and _same(x.values(), values):
        return False
    x.clear()
    for key, value in zip(keys, values, strict=True):
        x[key] = value
    return True


def _restore_items(x: Any, saved: list[Any]) -> bool:
    if _same(x, saved):
        return False
    x.clear()
    (x.update if isinstance(x, set) else x.extend)(saved)
    return True


def _same(now: Any, saved: list[Any]) -> bool:
    return len(now) == len(saved) and all(map(is_, now, saved))
