"""Each compilation runs inside `compiling`, which refuses in a child that was forked while another thread compiled.
That thread may have held a lock of SQLite's or of Python's own, so the child could hang."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from satura.errors import DeviceError

_threads: list[int] = []  # the threads that are compiling
_lost: list[int] = []  # those that were compiling in a parent when it forked this process


@contextmanager
def compiling() -> Iterator[None]:
    if _lost:
        raise DeviceError("this process was forked while another thread compiled, so it cannot; spawn it instead")
    _threads.append(threading.get_ident())
    try:
        yield
    finally:
        _threads.remove(threading.get_ident())


os.register_at_fork(after_in_child=lambda: _lost.extend(set(_threads) - {threading.get_ident()}))
