"""A lock that a forked child can take, for the state that executables and compiled programs share among threads."""

import os
import threading
import weakref

_locks: weakref.WeakSet["Lock"] = weakref.WeakSet()


class Lock:
    """Take it by `with lock.current:`. In a forked child it is free, since the thread that held it is not there.

    It suits state that is sound wherever its holder stops, such as an arena that each call writes before it reads.
    """

    def __init__(self) -> None:
        self.current = threading.Lock()
        _locks.add(self)


def _renew() -> None:
    for lock in _locks:
        lock.current = threading.Lock()


os.register_at_fork(after_in_child=_renew)
