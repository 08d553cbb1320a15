"""Heats on the workers of a Dask cluster."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError
from functools import cache
from typing import Any

from satura.errors import DeviceError, OptionError, ToolchainError
from satura.runtime.gpu.devices import describe
from satura.search.judge import Heat, Judge, Result
from satura.search.keys import compiler_key, hardware_key

_CONNECT_SECONDS = 5
_one_at_a_time = threading.Lock()  # A worker may have many threads, but two heats would spoil each other's timings.


class Cluster:
    """Like a `Judge`, with one heat for each worker that has this machine's hardware and compilers."""

    def __init__(self, address: str, target: str = "cpu") -> None:
        try:
            import distributed
        except ImportError as error:
            raise OptionError("cluster= needs Dask: install Satura with its extra `cluster`") from error
        self._distributed: Any = distributed
        try:
            self._client = self._distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise OptionError(f"cluster {address!r} is not a Dask scheduler that answers: {error}") from error
        found = self._client.run(_identity, target, on_error="return")
        self._workers = [worker for worker, identity in found.items() if identity == _identity(target)]
        self.width = len(self._workers)
        if not self._workers:
            self._client.close()
            others = "; ".join(sorted(set(map(str, found.values())))) or "it has none"
            raise OptionError(f"no worker of cluster {address!r} is like this machine ({_identity(target)}): {others}")

    def run(self, heats: Sequence[Heat]) -> list[Result]:
        """If a worker dies, Dask gives its heat to another. A heat that is not back in time counts for nothing."""
        futures = [self._client.submit(_run, heat, workers=self._workers, pure=False) for heat in heats]
        end, results = time.monotonic() + max(heat.patience for heat in heats), []
        for future in futures:
            try:
                results.append(future.result(timeout=max(0.01, end - time.monotonic())))
            except (TimeoutError, CancelledError, self._distributed.KilledWorker):
                future.cancel()
                results.append(Result())
        return results

    def close(self) -> None:
        self._client.run(_release, on_error="ignore")
        self._client.close()


def _identity(target: str) -> str:
    try:
        device = describe(target)
        return f"{hardware_key(device)}; {compiler_key(device)}"
    except DeviceError:
        return f"no {target}"
    except ToolchainError:
        return "no C compiler"


@cache
def _judge() -> Judge:
    return Judge()


def _run(heat: Heat) -> Result:
    with _one_at_a_time:
        return _judge().run([heat])[0]


def _release() -> None:
    """Free the memory of the last trial, unless another search is using it."""
    if _one_at_a_time.acquire(blocking=False):
        try:
            _judge().close()
        finally:
            _one_at_a_time.release()
