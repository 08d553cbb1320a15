"""Runs batches on the workers of a Dask cluster. `RegionSearch` uses it in place of a `Checker`."""

import threading
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from satura.errors import DeviceError, OptionError, ToolchainError
from satura.runtime.gpu.devices import describe
from satura.search.cache.keys import compiler_key, hardware_key
from satura.search.measured.checker import Batch, BatchResult, Checker

_CONNECT_SECONDS = 5
_ANSWER_SECONDS = 60  # A worker's first answer has to import Satura.
_POLL_SECONDS = 1.0
_one_at_a_time = threading.Lock()  # A worker may have many threads, but two batches would spoil each other's times.
_checker = Checker()  # Only Dask's workers use it, and each has its own.


class Cluster:
    """It runs one batch on each worker that has this machine's hardware and compilers."""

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
        self._address = address
        self._local: Checker | None = None  # It takes over if the cluster is lost.
        try:
            self._workers = self._matching_workers(target)
        except BaseException:
            self._client.close()
            raise
        self.parallelism = len(self._workers)

    def run(self, batches: Sequence[Batch]) -> list[BatchResult]:
        """If a worker dies, Dask gives its batch to another. A batch that is not back in time counts for nothing."""
        if self._local:
            return self._local.run(batches)
        end = time.monotonic() + max(batch.timeout for batch in batches)
        try:
            futures = [self._client.submit(_run, batch, workers=self._workers, pure=False) for batch in batches]
            return [self._result(future, end) for future in futures]
        except Exception as error:  # Dask raises many kinds once its scheduler is gone, and whatever a worker raised.
            lost = f"cluster {self._address!r} failed, so the search goes on on this machine: {error!r}"
            warnings.warn(lost, RuntimeWarning, stacklevel=1)
            self._local, self.parallelism = Checker(), 1
            return [BatchResult() for _ in batches]

    def close(self) -> None:
        if self._local:
            self._local.close()
        else:
            with suppress(Exception):  # A failure to free the workers' memory must not lose the results.
                self._on_each(_release, seconds=_POLL_SECONDS)
        with suppress(TimeoutError):
            self._client.close(timeout=_POLL_SECONDS)

    def _matching_workers(self, target: str) -> list[str]:
        try:
            found = self._on_each(_identity, target, seconds=_ANSWER_SECONDS)
        except OSError as error:
            raise OptionError(f"the workers of cluster {self._address!r} do not all answer: {error!r}") from error
        if workers := [worker for worker, identity in found.items() if identity == _identity(target)]:
            return workers
        others = "; ".join(sorted(set(map(str, found.values())))) or "it has none"
        raise OptionError(
            f"no worker of cluster {self._address!r} is like this machine ({_identity(target)}): {others}"
        )

    def _on_each(self, *call: Any, seconds: float) -> dict[str, Any]:
        answers: dict[str, Any] = self._client.run(*call, on_error="return", callback_timeout=seconds)
        return answers

    def _result(self, future: Any, end: float) -> BatchResult:
        while True:
            try:
                result: BatchResult = future.result(timeout=max(0.01, min(_POLL_SECONDS, end - time.monotonic())))
            except self._distributed.KilledWorker:
                return BatchResult()
            except TimeoutError:
                if time.monotonic() >= end:
                    future.cancel()
                    return BatchResult()
                if not self._client.nthreads(self._workers, callback_timeout=_CONNECT_SECONDS):
                    raise ConnectionError("its workers are gone") from None
            else:
                return result


def _identity(target: str) -> str:
    try:
        device = describe(target)
        return f"{hardware_key(device)}; {compiler_key(device)}"
    except DeviceError:
        return f"no {target}"
    except ToolchainError:
        return "no C compiler"


def _run(batch: Batch) -> BatchResult:
    with _one_at_a_time:
        return _checker.run([batch])[0]


def _release() -> None:
    """Free the memory of the last harness, unless another search is using it."""
    if _one_at_a_time.acquire(blocking=False):
        try:
            _checker.close()
        finally:
            _one_at_a_time.release()
