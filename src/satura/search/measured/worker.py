"""Runs an object in a child process, so that a crash or a hang there takes nothing else with it. `Checker` and the
checks of predefined ops keep a `Harness` there, and other callers a search."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from multiprocessing.connection import Connection
from typing import Any

from satura.errors import DeviceError
from satura.runtime.files import process_folder
from satura.search.measured.harness import Harness

# Not multiprocessing: its spawn would run the user's script again, and its fork would inherit OpenMP's threads.
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; from satura.search.measured.worker import serve; serve(int(sys.argv[1]))"
)


class WorkerError(Exception):
    """The worker crashed, raised or ran out of time. Its process and its object are gone."""


class NoDeviceError(WorkerError):
    """A second process cannot use the GPU, as when that is in exclusive-process mode."""


class Worker:
    """The method "begin" makes a new object of `kind`, and any other is called on it. It starts on first use."""

    def __init__(self, kind: type = Harness) -> None:
        self._kind = kind
        self._running: tuple[subprocess.Popen[bytes], Connection, str] | None = None

    def start(self) -> Connection:
        if self._running is None:
            # A worker always ends by being killed, so its temporary files go where `close` can remove them.
            folder = tempfile.mkdtemp(dir=process_folder())
            near, far = socket.socketpair()
            with far:
                command = [sys.executable, "-c", _START, str(far.fileno()), *map(str, sys.path)]
                process = subprocess.Popen(
                    command,
                    pass_fds=[far.fileno()],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"TMPDIR": folder},
                    process_group=0,  # Ctrl-C is meant for the user's code, which decides whether this process ends.
                )
            self._running = process, Connection(near.detach()), folder
        return self._running[1]

    def call(self, method: str, *args: Any, timeout: float | None) -> Any:
        connection = self.start()
        try:
            connection.send((method, (self._kind, *args) if method == "begin" else args))
            failure, result = connection.recv() if connection.poll(timeout) else ("ran out of time", None)
        except (EOFError, OSError):
            failure, result = "crashed", None
        if failure:
            self.close()
            raise failure if isinstance(failure, WorkerError) else WorkerError(failure)
        return result

    def interrupt(self) -> None:
        """Make a call that another thread is waiting for fail now."""
        if running := self._running:
            running[0].kill()

    def close(self) -> None:
        if self._running:
            process, connection, folder = self._running
            self._running = None
            process.kill()
            process.communicate()
            connection.close()
            shutil.rmtree(folder, ignore_errors=True)


def _end_with_parent() -> None:
    """Standard input closes when the parent dies. A candidate that hangs would otherwise spin for ever."""
    os.read(0, 1)
    os._exit(1)


def serve(descriptor: int) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    connection, held = Connection(descriptor), None
    with contextlib.suppress(EOFError):
        while True:
            method, args = connection.recv()
            try:
                if method == "begin":
                    del held  # A harness's inputs may be large.
                    held, result = args[0](*args[1:]), None
                else:
                    result = getattr(held, method)(*args)
            except Exception as error:
                refused = NoDeviceError(f"the process that times candidates cannot open the GPU ({error})")
                is_refusal = method == "begin" and isinstance(error, DeviceError)
                connection.send((refused if is_refusal else f"raised {error!r}", None))
            else:
                connection.send((None, result))
