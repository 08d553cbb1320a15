"""Holds back Python's garbage collector, which would otherwise take a third of the time of a search."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**31 - 1


@contextmanager
def without_collection() -> Iterator[None]:
    """For the search of one region, whose many small objects are nearly all freed when it ends."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def without_full_collection() -> Iterator[None]:
    """For tracing and compiling. A full collection scans the user's framework and model, which takes about a second."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:  # Otherwise another compilation is under way, and will restore it.
            gc.set_threshold(young, middle, old)
