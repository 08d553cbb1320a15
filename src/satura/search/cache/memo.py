"""Stores and looks up outcomes and timings for `RegionSearch`, under this hardware and this compiler."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import msgspec

from satura.search.cache import store
from satura.search.cache.keys import compiler_key, hardware_key, region_key
from satura.search.outcome import Outcome
from satura.search.problem import Problem
from satura.targets.device import Device

_WHERE = "WHERE region = ? AND hardware = ? AND compiler = ?"


class Memo:
    """It only ever saves time: whatever goes wrong with it is one warning, and compiling goes on."""

    def __init__(self, device: Device) -> None:
        self._path = store.location()
        self._scope = (hardware_key(device), compiler_key(device))
        self._warned = False

    def get(self, problem: Problem) -> Outcome | None:
        key = self._key(problem)
        with self._guarded():
            for stored, check in store.rows(self._path, f"SELECT outcome, digest FROM winners {_WHERE}", *key):
                if check and check == store.checksum(key, stored):
                    return msgspec.msgpack.decode(stored, type=Outcome)
                self.forget(problem)
                self._warn("an entry was damaged, and its region is searched again")
        return None

    def put(self, problem: Problem, outcome: Outcome, timings: Mapping[str, float] | None = None) -> None:
        """`timings` has the seconds of further programs, by `program_key`."""
        key, stored, report = self._key(problem), msgspec.msgpack.encode(outcome), outcome.report
        label = " -> ".join(", ".join(x.partition(" ")[2] for x in side) for side in (report.reads, report.writes))
        row = (*key, label, report.history.searched, report.history.seconds, stored, store.checksum(key, stored))
        with self._guarded(), store.writing(self._path) as database:
            database.execute(store.PUT_WINNER, row)
            database.executemany(store.PUT_TIMING, [(*key, *timing) for timing in (timings or {}).items()])

    def forget(self, problem: Problem) -> None:
        with self._guarded(), store.writing(self._path) as database:
            for table in ("winners", "timings"):
                database.execute(f"DELETE FROM {table} {_WHERE}", self._key(problem))

    def timed(self, problem: Problem) -> set[str]:
        """The keys of the programs that have been timed."""
        with self._guarded():
            rows = store.rows(self._path, f"SELECT program FROM timings {_WHERE}", *self._key(problem))
            return {program for (program,) in rows}
        return set()

    def pair(self, key: str) -> tuple[float, float] | None:
        """The seconds of the two graphs or plans that were compared under `key`."""
        with self._guarded():
            match store.rows(self._path, f"SELECT seconds FROM timings {_WHERE} ORDER BY program", key, *self._scope):
                case [(float(first),), (float(second),)] if first > 0:
                    return first, second
        return None

    def put_pair(self, key: str, seconds: tuple[float, float]) -> None:
        timings = zip(("first", "second"), seconds, strict=True)
        with self._guarded(), store.writing(self._path) as database:
            database.executemany(store.PUT_TIMING, [(key, *self._scope, *timing) for timing in timings])

    def _key(self, problem: Problem) -> tuple[str, str, str]:
        return region_key(problem), *self._scope

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except (*store.FAULTS, OSError) as error:
            self._warn(f"{error}, so searches may be repeated; set SATURA_CACHE, or run `satura cache clear`")

    def _warn(self, trouble: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"Satura's cache at {self._path}: {trouble}", RuntimeWarning, stacklevel=2)
