"""Tells whether the user's program was busy during a timing. The timers of a background compilation ask."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_MOST_LOAD = 0.1  # of one core

_watched: list[psutil.Process] = []


class BusyError(Exception):
    """The user's program took cores from a timing, which is therefore worthless."""


def watch(pid: int) -> None:
    """From now on, this process trusts a timing only if the process `pid` and its other children were idle."""
    _watched[:] = [psutil.Process(pid)]


@contextmanager
def undisturbed() -> Iterator[None]:
    """Raise BusyError at the end if a watched program has been busy meanwhile."""
    before, start = _cpu_seconds(), time.monotonic()
    yield
    used = sum(seconds - before.get(pid, 0) for pid, seconds in _cpu_seconds().items())
    if used > _MOST_LOAD * (time.monotonic() - start):
        raise BusyError


def _cpu_seconds() -> dict[int, float]:
    found = {}
    for user in _watched:
        own = psutil.Process()
        for process in {user, *user.children(recursive=True)} - {own, *own.children(recursive=True)}:
            with suppress(psutil.Error):  # It may have ended since it was listed.
                found[process.pid] = sum(process.cpu_times()[:2])
    return found
