"""Stores and looks up drafts, outcomes and timings for `RegionSearch`, under this hardware and this compiler."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import msgspec
from msgspec import Struct

from satura.search.cache import store
from satura.search.cache.keys import compiler_key, hardware_key, region_key, structure_key
from satura.search.modelled.draft import Draft
from satura.search.modelled.saved_choices import SavedChoices
from satura.search.outcome import Outcome
from satura.search.problem import Problem
from satura.targets.device import Device

_BRIEF_WAIT = 0.5  # seconds. A compile that only read the memo does not queue behind a writer to say so.


class _Foreign(Struct, rename={"saved_choices": "recipe"}):
    """All that can be used of an outcome that another version of Satura, or another compiler, made."""

    saved_choices: SavedChoices


class Memo:
    """It only ever saves time: whatever goes wrong with it is one warning, and compiling goes on."""

    def __init__(self, device: Device) -> None:
        self._path, self._limit = store.location(), store.size_limit()
        self._scope = (hardware_key(device), compiler_key(device))
        self._used: set[tuple[str, str, str]] = set()
        self._warned = False

    def get(self, problem: Problem) -> Outcome | None:
        key = self._key(problem)
        with self._guarded():
            for stored, check in store.rows(self._path, f"SELECT outcome, digest FROM winners {store.WHERE}", *key):
                if check and check == store.checksum(key, stored):
                    return msgspec.msgpack.decode(stored, type=Outcome)
                self.forget(problem)
                self._warn("an entry was damaged, and its region is searched again")
        return None

    def seed(self, problem: Problem) -> tuple[SavedChoices, bool] | None:
        """The choices of the best entry that `get` cannot use, and whether they were timed on this hardware."""
        region, hardware, _ = self._key(problem)
        query = """SELECT region, hardware, compiler, outcome, digest, seconds FROM winners WHERE region = ?
            ORDER BY hardware = ? DESC, effort DESC"""
        with self._guarded():
            for *key, stored, check, seconds in store.rows(self._path, query, region, hardware):
                with suppress(msgspec.MsgspecError):
                    if check and check == store.checksum(tuple(key), stored):
                        found = msgspec.msgpack.decode(stored, type=_Foreign)
                        if (found.saved_choices.config is None) == (problem.device.gpu is None):
                            return found.saved_choices, key[1] == hardware and seconds is not None
        return None

    def drafts(self, structure: str) -> dict[str, Draft]:
        """The drafts of the regions with one `structure_key`, by `region_key`."""
        condition = "WHERE structure = ? AND hardware = ? AND compiler = ? ORDER BY region"
        with self._guarded():
            rows = store.drafts(self._path, condition, structure, *self._scope)
            return {region: msgspec.msgpack.decode(stored, type=Draft) for region, *_, stored, _ in rows}
        return {}

    def put_drafts(self, drafts: Mapping[Problem, Draft]) -> None:
        rows = []
        for problem, draft in drafts.items():
            key, stored = self._key(problem), msgspec.msgpack.encode(draft)
            rows.append((*key, structure_key(problem), draft.effort, stored, store.checksum(key, stored)))
        with self._guarded(), store.writing(self._path) as database:
            store.put_drafts(database, rows)
            store.record_uses(database, [row[:3] for row in rows])

    def close(self) -> None:
        """Record which entries were used, and keep the file within its limit."""
        # A memo that cannot be written may still have served every region, so that is no cause for a warning.
        with suppress(*store.FAULTS, OSError):
            if self._used:
                with store.writing(self._path, _BRIEF_WAIT) as database:
                    store.record_uses(database, self._used)
                store.trim(self._path, self._limit)

    def put(self, problem: Problem, outcome: Outcome, timings: Mapping[str, float] | None = None) -> None:
        """`timings` has the seconds of further programs, by `program_key`."""
        key, stored, report = self._key(problem), msgspec.msgpack.encode(outcome), outcome.report
        label = " -> ".join(", ".join(x.partition(" ")[2] for x in side) for side in (report.reads, report.writes))
        row = (*key, label, report.history.searched, report.history.seconds, stored, store.checksum(key, stored))
        with self._guarded(), store.writing(self._path) as database:
            database.execute(store.PUT_WINNER, row)
            store.record_uses(database, [key])  # At once, since the process may be ended before it closes the memo.
            database.executemany(store.PUT_TIMING, [(*key, *timing) for timing in (timings or {}).items()])

    def forget(self, problem: Problem) -> None:
        with self._guarded(), store.writing(self._path) as database:
            for table in ("winners", "timings"):
                database.execute(f"DELETE FROM {table} {store.WHERE}", self._key(problem))

    def timed(self, problem: Problem) -> set[str]:
        """The keys of the programs that have been timed."""
        with self._guarded():
            rows = store.rows(self._path, f"SELECT program FROM timings {store.WHERE}", *self._key(problem))
            return {program for (program,) in rows}
        return set()

    def seconds(self, key: str) -> list[float] | None:
        """The times of the regions, graphs or plans that were compared under `key`."""
        with self._guarded():
            query = f"SELECT program, seconds FROM timings {store.WHERE} ORDER BY program"
            rows = store.rows(self._path, query, *self._use(key))
            if [label for label, x in rows if isinstance(x, float) and x >= 0] == _labels(len(rows)):
                return [x for _, x in rows] or None
        return None

    def pair(self, key: str) -> tuple[float, float] | None:
        """The same, for two rivals."""
        match self.seconds(key):
            case [first, second] if first > 0:
                return first, second
        return None

    def put_seconds(self, key: str, seconds: Sequence[float]) -> None:
        timings = zip(_labels(len(seconds)), seconds, strict=True)
        with self._guarded(), store.writing(self._path) as database:
            database.executemany(store.PUT_TIMING, [(*self._use(key), *timing) for timing in timings])
            store.record_uses(database, [self._use(key)])

    def _key(self, problem: Problem) -> tuple[str, str, str]:
        return self._use(region_key(problem))

    def _use(self, name: str) -> tuple[str, str, str]:
        self._used.add(key := (name, *self._scope))
        return key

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


def _labels(count: int) -> list[str]:
    """Each holds the count, so that a list with a lost row is not taken for a shorter one."""
    return [f"{at:06} of {count}" for at in range(count)]
