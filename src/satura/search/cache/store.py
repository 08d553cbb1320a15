"""The memo's SQLite file: reads and transactions for `Memo`, and list, clear, export and import for `satura cache`."""

import os
import sqlite3
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from satura.errors import FileFormatError, OptionError
from satura.runtime.files import replacing
from satura.search.cache.keys import digest

VERSION = 1
_APPLICATION = 0x53415455  # "SATU"
_WAIT_SECONDS = 30
# SQLite's message about a damaged schema may quote bytes that are not UTF-8.
FAULTS = (sqlite3.Error, UnicodeDecodeError)

# An outcome is opaque here, and only the compiler named in its row reads it. The tables outlive releases.
_TABLES = (
    """CREATE TABLE IF NOT EXISTS winners (
        region TEXT, hardware TEXT, compiler TEXT, label TEXT, effort REAL, seconds REAL, outcome BLOB, digest TEXT,
        PRIMARY KEY (region, hardware, compiler))""",
    """CREATE TABLE IF NOT EXISTS timings (
        region TEXT, hardware TEXT, compiler TEXT, program TEXT, seconds REAL,
        PRIMARY KEY (region, hardware, compiler, program))""",
)
# What the modelled search knows of each region, built or not. A file of an earlier release lacks this table.
_DRAFTS = (
    """CREATE TABLE IF NOT EXISTS drafts (
        region TEXT, hardware TEXT, compiler TEXT, structure TEXT, effort REAL, draft BLOB, digest TEXT,
        PRIMARY KEY (region, hardware, compiler))""",
    "CREATE INDEX IF NOT EXISTS structures ON drafts (structure)",
)
_PUT_DRAFT = """INSERT INTO drafts VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
    effort = excluded.effort, draft = excluded.draft, digest = excluded.digest WHERE excluded.effort >= drafts.effort"""
# When each entry was last read or written. It is no part of the format: an entry with no row here is the oldest.
_USES = """CREATE TABLE IF NOT EXISTS uses (
    region TEXT, hardware TEXT, compiler TEXT, time REAL, PRIMARY KEY (region, hardware, compiler))"""
_LATEST_FIRST = """SELECT region, hardware, compiler FROM (
    SELECT region, hardware, compiler FROM winners UNION SELECT region, hardware, compiler FROM timings
    UNION SELECT region, hardware, compiler FROM drafts
) LEFT JOIN uses USING (region, hardware, compiler) ORDER BY time DESC"""
WHERE = "WHERE region = ? AND hardware = ? AND compiler = ?"
_USUAL_MEGABYTES = 1000
_FILL = 0.8  # of the limit, after entries are dropped. The room that is left saves most compiles from dropping any.
# Of two outcomes for a region, the one from the longer search stays.
PUT_WINNER = """INSERT INTO winners VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
    effort = excluded.effort, seconds = excluded.seconds, outcome = excluded.outcome, digest = excluded.digest
    WHERE excluded.effort >= winners.effort"""
PUT_TIMING = "INSERT OR REPLACE INTO timings VALUES (?, ?, ?, ?, ?)"


def location() -> Path:
    folder = os.environ.get("SATURA_CACHE") or platformdirs.user_cache_dir("satura")
    return Path(folder).expanduser() / f"memo-{VERSION}.sqlite"


def size_limit() -> float:
    """In bytes."""
    setting = os.environ.get("SATURA_CACHE_MB") or _USUAL_MEGABYTES
    with suppress(ValueError):
        if float(setting) > 0:
            return float(setting) * 1e6
    raise OptionError(f"SATURA_CACHE_MB must be a positive number of megabytes, not {setting!r}")


def checksum(key: tuple[Any, ...], outcome: Any) -> str:
    """It covers the key too: a damaged index must not hand one region the code of another."""
    return digest(repr(key).encode() + outcome) if isinstance(outcome, bytes) else ""


@contextmanager
def writing(path: Path, wait: float = _WAIT_SECONDS) -> Iterator[sqlite3.Connection]:
    """One transaction, on a file that is made if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):  # A file that SQLite made would not follow a umask that lets the group write.
        path.touch(exist_ok=False)
    with closing(sqlite3.connect(path, timeout=wait, isolation_level=None)) as database:
        database.execute("BEGIN IMMEDIATE")
        if not database.execute("PRAGMA user_version").fetchone()[0]:
            for statement in (*_TABLES, f"PRAGMA application_id = {_APPLICATION}", f"PRAGMA user_version = {VERSION}"):
                database.execute(statement)
        yield database
        database.execute("COMMIT")


def rows(path: Path, query: str, *values: Any) -> list[Any]:
    """The answer to a query. A file that is missing, or that nothing was committed to, has no rows."""
    if not path.exists():
        return []
    with closing(sqlite3.connect(path, timeout=_WAIT_SECONDS)) as database:
        started = database.execute("PRAGMA user_version").fetchone()[0]
        return database.execute(query, values).fetchall() if started else []


def drafts(path: Path, condition: str = "", *values: Any) -> list[Any]:
    """The sound rows of the table `drafts`. A damaged one costs only a search, so it is passed over in silence."""
    if not rows(path, "SELECT 1 FROM sqlite_master WHERE name = 'drafts'"):
        return []
    return [row for row in rows(path, f"SELECT * FROM drafts {condition}", *values) if _is_sound(row)]


def put_drafts(database: sqlite3.Connection, new: Iterable[Sequence[Any]]) -> None:
    for statement in _DRAFTS:
        database.execute(statement)
    database.executemany(_PUT_DRAFT, new)


def _is_sound(row: tuple[Any, ...]) -> bool:
    return bool(row[-1]) and row[-1] == checksum(row[:3], row[-2])


def record_uses(database: sqlite3.Connection, keys: Iterable[tuple[str, str, str]]) -> None:
    database.execute(_USES)
    database.executemany("INSERT OR REPLACE INTO uses VALUES (?, ?, ?, ?)", [(*key, time.time()) for key in keys])


def trim(path: Path, limit: float) -> None:
    """If the file is over `limit` bytes, drop the entries that were used least recently. Uses must be on record."""
    if path.stat().st_size <= limit:
        return
    with writing(path) as database:
        put_drafts(database, [])
        keys = database.execute(_LATEST_FIRST).fetchall()
        while keys and _bytes_in_use(database) > _FILL * limit:
            key = keys.pop()
            for table in ("winners", "timings", "drafts", "uses"):
                database.execute(f"DELETE FROM {table} {WHERE}", key)
    rows(path, "VACUUM")


def _bytes_in_use(database: sqlite3.Connection) -> int:
    pages, free, size = (
        database.execute(f"PRAGMA {x}").fetchone()[0] for x in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * size)


def listing() -> list[dict[str, Any]]:
    names = ("label", "seconds", "effort", "hardware", "compiler")
    with _explained(location(), "; `satura cache clear` starts a new one"):
        found = rows(location(), f"SELECT {', '.join(names)} FROM winners ORDER BY hardware, compiler, label")
    return [dict(zip(names, row, strict=True)) for row in found]


def clear() -> None:
    for suffix in ("-journal", ""):
        Path(f"{location()}{suffix}").unlink(missing_ok=True)


def export_file(target: Path) -> int:
    """Replace `target` by a copy of the memo. Gives the number of regions."""
    with replacing(target) as draft:
        return len(_merge(location(), draft))


def import_file(source: Path) -> int:
    """Add an exported memo to this one. Gives the number of regions in it."""
    source.open("rb").close()  # The system's own error names a missing file or a folder best.
    with _explained(source):
        marks = [rows(source, f"PRAGMA {name}") for name in ("application_id", "user_version")]
    if marks[0] != [(_APPLICATION,)]:
        raise FileFormatError(f"{source} is not an exported Satura cache")
    if marks[1] != [(VERSION,)]:
        raise FileFormatError(f"{source} has format version {marks[1][0][0]}, and this Satura reads {VERSION}")
    keys = _merge(source, location())
    with _explained(location()), writing(location()) as database:
        record_uses(database, keys)
    return len(keys)


def _merge(source: Path, target: Path) -> list[tuple[str, str, str]]:
    """Gives the keys of the regions."""
    with _explained(source):
        winners, timings = (rows(source, f"SELECT * FROM {table}") for table in ("winners", "timings"))
        known = drafts(source)
    sound = list(filter(_is_sound, winners))
    if len(sound) < len(winners):  # A damaged entry could take the place of a good one.
        warnings.warn(f"left out {len(winners) - len(sound)} damaged entries of {source}", RuntimeWarning, stacklevel=1)
    with _explained(target), writing(target) as database:
        database.executemany(PUT_WINNER, sound)
        database.executemany(PUT_TIMING, timings)
        put_drafts(database, known)
    return [row[:3] for row in sound]


@contextmanager
def _explained(path: Path, advice: str = "") -> Iterator[None]:
    try:
        yield
    except FAULTS as error:
        raise FileFormatError(f"cannot use {path} as a Satura cache: {error}{advice}") from error
