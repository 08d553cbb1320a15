"""The memo: a search is paid for once, and nothing that happens to its file gives a wrong answer."""

import json
import os
import random
import re
import signal
import sqlite3
import subprocess
import sys
import time
import warnings
from contextlib import closing

import numpy as np
import pytest

import satura
from satura.cli import main
from satura.errors import OptionError
from satura.search import outcome
from satura.search.cache import memo, store
from satura.search.graph import regions as region_search
from satura.search.measured import checker, tuner
from satura.search.modelled.evolution import ModelledSearch

NUMBERS = np.random.default_rng(0)
X, W, OTHER = NUMBERS.standard_normal((3, 200, 200), np.float32)


def linear(weight=W, **options):
    fast = satura.compile(lambda x: x @ weight, X, **options)
    np.testing.assert_allclose(fast(X), X @ weight, atol=1e-3)
    return fast


def timed(fast):
    return int(re.search(r"(\d+) timed", fast.explain())[1])


@pytest.fixture
def no_search(monkeypatch):
    """Call it, and any search from then on fails."""
    return lambda: [monkeypatch.delattr(outcome, "ModelledSearch"), monkeypatch.delattr(region_search, "Checker")]


def test_other_weights_need_no_second_search(no_search):
    first = linear(budget=2)
    no_search()
    assert linear(OTHER, budget=2).explain() == linear(budget=0).explain() == first.explain()


def test_a_larger_budget_goes_on_from_a_smaller(monkeypatch):
    batches = []
    run = checker.Checker.run
    monkeypatch.setattr(checker.Checker, "run", lambda self, given: batches.extend(given) or run(self, given))
    monkeypatch.setattr(tuner.Tuner, "is_over", property(lambda self: len(batches) in stop))
    stop = [1]
    first = timed(linear(budget=30))
    stop = [2]
    assert timed(linear(budget=90)) > first > 0
    before, after = ({x.source.text for x in batch.candidates} for batch in batches)
    assert not before & after


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda x: x + 1, lambda x: x + 2),
        (lambda x: 1 / (x * 0.0), lambda x: 1 / (x * -0.0)),
        (lambda x: x.pad([(0, 1), (0, 0)], 1), lambda x: x.pad([(0, 1), (0, 0)], 2)),
        (lambda x: x[1:], lambda x: x[:-1]),
        (lambda x: x.sum(0), lambda x: x.sum(1)),
        (lambda x: (x + 1, x * 3), lambda x: (x * 3, x + 1)),
    ],
)
def test_programs_that_differ_a_little_are_kept_apart(first, second):
    assert not np.array_equal(*(satura.compile(function, X, budget=0)(X) for function in (first, second)))


def test_an_interrupt_keeps_what_was_measured(monkeypatch, no_search):
    step = tuner.Tuner.step

    def interrupted(self, *args):
        if self.outcome.report.history.timed:
            raise KeyboardInterrupt
        return step(self, *args)

    monkeypatch.setattr(tuner.Tuner, "step", interrupted)
    with pytest.warns(UserWarning, match="interrupted"):
        count = timed(linear(budget=60))
    no_search()
    assert timed(linear(budget=0)) == count > 0


def test_export_clear_and_import(tmp_path, capsys, no_search):
    def regions():
        capsys.readouterr()
        assert main(["cache", "list", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["regions"]

    linear(budget=0)
    before = regions()
    assert [entry["label"] for entry in before] == ["f32[200, 200], f32[200, 200] frozen -> f32[200, 200]"]
    assert main(["cache", "export", str(tmp_path / "all")]) == main(["cache", "clear"]) == 0
    assert regions() == []
    assert main(["cache", "import", str(tmp_path / "all")]) == 0
    assert regions() == before
    no_search()
    linear(budget=0)


def test_a_file_that_is_no_export_is_refused(tmp_path, capsys):
    linear(budget=0)
    store.export_file(tmp_path / "newer")
    (tmp_path / "cut").write_bytes((tmp_path / "newer").read_bytes()[:6000])
    with closing(sqlite3.connect(tmp_path / "newer")) as database:
        database.execute("PRAGMA user_version = 7")
    (tmp_path / "text").write_text("no database " * 100)
    (tmp_path / "empty").touch()
    causes = {"newer": "format version 7", "cut": "malformed", "text": "not a database", "empty": "not an exported"}
    for name, cause in (causes | {"missing": "No such file"}).items():
        assert main(["cache", "import", str(tmp_path / name)]) == 1
        assert cause in capsys.readouterr().err
    assert len(store.listing()) == 1


def truncate(path):
    os.truncate(path, path.stat().st_size // 2 + 100)


def flip_a_bit_of_the_code(path):
    data = bytearray(path.read_bytes())
    data[data.index(b"\x7fELF") + 900] ^= 1
    path.write_bytes(data)


def put_a_file_in_place_of_the_folder(path):
    path.unlink()
    path.parent.rmdir()
    path.parent.touch()


def spoil_the_schema(path):
    path.write_bytes(path.read_bytes().replace(b"CREATE TABLE", b"CREATE T\xc1BLE"))


def test_a_damaged_export_replaces_no_good_entry(tmp_path, no_search):
    linear(budget=0)
    store.export_file(tmp_path / "all")
    flip_a_bit_of_the_code(tmp_path / "all")
    with pytest.warns(RuntimeWarning, match="left out 1 damaged"):
        assert store.import_file(tmp_path / "all") == 0
    no_search()
    linear(budget=0)


@pytest.mark.parametrize(
    "damage", [truncate, flip_a_bit_of_the_code, spoil_the_schema, put_a_file_in_place_of_the_folder]
)
def test_a_damaged_cache_warns_once_and_compiling_goes_on(damage):
    linear(budget=0)
    damage(store.location())
    with pytest.warns(RuntimeWarning, match="Satura's cache") as caught:
        linear(budget=0)
    assert len(caught) == 1


@pytest.mark.parametrize(("pragma", "cause"), [("query_only = 1", "readonly"), ("max_page_count = 1", "full")])
def test_a_cache_that_cannot_be_written_is_still_read(monkeypatch, pragma, cause):
    """Permissions do not bind root, so SQLite is made to give the errors of a read-only file and a full disk."""
    linear(budget=0)
    connect = sqlite3.connect

    def limited(*args, **options):
        database = connect(*args, **options)
        database.execute(f"PRAGMA {pragma}")
        return database

    monkeypatch.setattr(sqlite3, "connect", limited)
    with pytest.warns(RuntimeWarning, match=cause):
        assert satura.compile(lambda x: x + 1, X, budget=0)(X)[0, 0] == X[0, 0] + 1
    with warnings.catch_warnings(action="error"):
        linear(budget=0)


COMPILING = """
import sys, warnings, numpy as np, satura
warnings.simplefilter("error")
x = np.arange(5, dtype=np.float32)
for n in range(int(sys.argv[1]), int(sys.argv[2])):
    assert satura.compile(lambda x: x + n, x, budget=0)(x)[1] == n + 1
    print(n, flush=True)
"""


def compiling(first, last):
    return subprocess.Popen([sys.executable, "-c", COMPILING, str(first), str(last)], stdout=subprocess.PIPE, text=True)


def assert_remembered(numbers):
    x = np.arange(5, dtype=np.float32)
    with warnings.catch_warnings(action="error"):
        for n in numbers:
            assert satura.compile(lambda x, n=n: x + n, x, budget=0)(x)[1] == n + 1


def test_eight_processes_at_once_lose_nothing(no_search):
    processes = [compiling(first, first + 5) for first in range(1, 25, 3)]
    assert [process.communicate() and process.returncode for process in processes] == [0] * 8
    no_search()
    assert_remembered(range(1, 27))


@pytest.mark.slow
def test_a_killed_process_loses_no_finished_entry(no_search):
    moments, finished = random.Random(0), []
    for first in range(1, 8000, 1000):
        process = compiling(first, first + 1000)
        finished.append(process.stdout.readline())
        time.sleep(moments.uniform(0, 0.4))
        process.send_signal(signal.SIGKILL)
        finished += process.communicate()[0].split()
    no_search()
    assert_remembered(map(int, finished))


def test_what_was_used_least_recently_goes_first(monkeypatch, no_search):
    def use(n):
        return satura.compile(lambda x: x + n, X[0], budget=0)(X[0])

    for n in (1, 2, 3, 4, 5, 1):
        use(n)
    limit = store.location().stat().st_size
    monkeypatch.setenv("SATURA_CACHE_MB", str(limit / 1e6))
    use(6)
    assert store.location().stat().st_size <= limit
    no_search()
    assert [use(n)[0] for n in (1, 6)] == [X[0, 0] + 1, X[0, 0] + 6]
    with pytest.raises(NameError, match="ModelledSearch"):
        use(2)


@pytest.mark.parametrize("setting", ["0", "-5", "nan", "1 GB"])
def test_a_bad_limit_is_named(setting, monkeypatch):
    monkeypatch.setenv("SATURA_CACHE_MB", setting)
    with pytest.raises(OptionError, match=f"SATURA_CACHE_MB .* not '{setting}'"):
        linear(budget=0)


def test_a_winner_that_another_version_timed_is_built_again_with_no_search(monkeypatch):
    def loops(fast):
        return [line for line in fast.explain().splitlines() if line.startswith("    ")]

    # A poor program stands for the old winner, since no search would find it again.
    monkeypatch.setattr(tuner.Tuner, "_untried", lambda *_: [])
    with monkeypatch.context() as old:
        old.setattr(memo, "compiler_key", lambda _: "an older Satura")
        old.setattr(ModelledSearch, "run", lambda self, *_: self.evaluate(next(iter(self.moves.values())).plainest()))
        first = linear(budget=60)
    assert timed(first) == 1
    monkeypatch.delattr(ModelledSearch, "run")
    assert loops(linear(OTHER, budget=0)) == loops(first)


def test_a_seed_that_cannot_be_used_costs_only_time(monkeypatch):
    first = linear(budget=0)
    store.clear()
    monkeypatch.setattr(memo.Memo, "seed", lambda *_: ("choices in a form that this version cannot read", False))
    assert linear(budget=0).explain() == first.explain()
