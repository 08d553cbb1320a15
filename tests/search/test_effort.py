"""How much search a region gets: by its share of a call, by the budget, and by what is known of its relatives.

These count evaluations and batches, so nothing is built or timed.
"""

import itertools
import sqlite3
import statistics
from collections import Counter
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from extraction import trace

from satura.compiler import pipeline
from satura.composite import linalg
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Graph, Input
from satura.ir.sizes import symbol
from satura.options import Options
from satura.partition.regions import partition
from satura.search.cache import memo, store
from satura.search.graph import budget, comparing, end_to_end, job, regions, rewriting
from satura.search.measured import checker, tuner
from satura.search.modelled import evolution, moves
from satura.search.modelled.draft import Draft, nearest
from satura.search.modelled.evolution import ModelledSearch
from satura.search.modelled.saved_choices import SavedChoices, resized
from satura.targets.device import described

# The model's verdicts depend on the processor, so these tests name one.
DEVICE = replace(described("cpu"), lanes=8)
FIRST_PLAN = 10  # evaluations, at most, for one product


@pytest.fixture(autouse=True)
def counts(monkeypatch):
    """It counts the work of each kind. The clock stands still, and all candidates measure the same."""
    found = Counter()

    def count(owner, name, instead=None):
        function = instead or getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: found.update([name]) or function(*args))

    def equal_times(_, batches):
        return [checker.BatchResult(dict.fromkeys(range(-1, len(x.candidates)), 1e-3)) for x in batches]

    count(ModelledSearch, "evaluate")
    count(moves.Moves, "seed")
    count(regions, "build_binary", lambda binary, _: binary)
    count(checker.Checker, "run", equal_times)
    monkeypatch.setattr(pipeline, "describe", lambda _: DEVICE)
    monkeypatch.setattr(tuner, "_IDLE_CANDIDATES", 12)
    set_clock(monkeypatch, lambda: 0.0)
    return found


@pytest.fixture
def full_room(monkeypatch):
    """As if a product were far from the peak."""
    monkeypatch.setattr(regions, "room_for_gain", lambda *_: 1)


def set_clock(monkeypatch, clock):
    for module in (budget, regions, job, evolution):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=clock))


def products(*sizes):
    """A graph of independent products. They have one structure, unless a size is 1."""
    shapes = [shape for rows, depth, columns in sizes for shape in ((rows, depth), (depth, columns))]
    inputs = tuple(Input(at, shape, DType.float32, False) for at, shape in enumerate(shapes))
    return Graph(inputs, tuple(map(linalg.matmul, inputs[::2], inputs[1::2])))


def reports(graph, seconds=0, examples=None):
    """What is known of each region, slowest first."""
    summary = pipeline.compile_graph(graph, Options(budget=seconds), examples).summary
    return sorted(summary.reports, key=lambda report: -report.predicted)


def ones(*shape):
    return np.ones(shape, np.float32)


def test_a_first_plan_draws_nothing_and_is_near_the_full_search(counts):
    programs = [
        (lambda x: (x @ ones(384, 768)).gelu(), ones(100, 384)),
        (lambda x: x.softmax(-1), ones(700, 900)),
        (lambda x: x.sum(), ones(3_000_000)),
    ]
    bodies = [partition(trace(*program)[0])[0][0].body for program in programs]
    first = [ModelledSearch(body, DEVICE).run(0).seconds for body in bodies]
    assert counts["seed"] == 0
    assert counts["evaluate"] <= FIRST_PLAN * len(bodies)
    best = [ModelledSearch(body, DEVICE).run().seconds for body in bodies]
    assert statistics.geometric_mean(np.divide(first, best)) < 1.15


def test_a_region_with_no_axes_has_a_first_plan():
    [report] = reports(trace(lambda x: x + 1, ones())[0])
    assert (report.axes, report.ranked) == ((), 1)


@pytest.mark.parametrize("seconds", [0, 1000])
def test_a_region_with_a_thousandth_of_a_call_keeps_its_first_plan(seconds):
    large, small = reports(products((1500, 1500, 1500), (144, 144, 144)), seconds)
    assert 1e-5 < small.predicted < 0.002 * large.predicted
    assert small.ranked <= FIRST_PLAN < large.ranked / 3
    assert (small.history.timed, large.history.timed > 0) == (0, seconds > 0)


def test_many_regions_share_the_effort_of_a_few(counts):
    reports(products((300, 200, 400)))
    alone = counts.pop("evaluate")
    store.clear()
    reports(products(*((300 + n, 200, 400) for n in range(16))))
    assert counts["evaluate"] < 8 * alone


def test_without_a_budget_the_clock_changes_nothing(monkeypatch, counts):
    graph = products((300, 200, 400), (200, 300, 100))
    first = reports(graph)
    store.clear()
    set_clock(monkeypatch, itertools.count(step=1000).__next__)
    assert reports(graph) == first
    counts.clear()
    assert reports(graph) == first
    assert not counts


def test_a_budget_that_has_run_out_adds_nothing_now_or_later(monkeypatch, counts):
    graph = products((300, 200, 400), (200, 300, 100))
    unpaid = reports(graph)
    store.clear()
    set_clock(monkeypatch, itertools.count(step=1000).__next__)
    assert reports(graph, 10) == unpaid
    set_clock(monkeypatch, lambda: 0.0)
    counts.clear()
    reports(graph, 10)
    assert not counts


@pytest.mark.usefixtures("full_room")
def test_the_modelled_search_ends_at_half_of_the_budget(monkeypatch, counts):
    set_clock(monkeypatch, lambda: counts["evaluate"] / 30)
    monkeypatch.setattr(regions, "can_be_timed", lambda _: False)
    reports(products((300, 200, 400)), 10)
    assert 5 * 30 <= counts["evaluate"] < 6.5 * 30


def test_a_budget_goes_on_from_the_plan_that_had_none(monkeypatch):
    monkeypatch.setattr(regions, "can_be_timed", lambda _: False)
    graph = products((300, 200, 400))
    [before], [after] = reports(graph), reports(graph, 10)
    assert after.ranked > 2 * before.ranked
    assert after.predicted <= before.predicted
    assert reports(graph) == [after]


@pytest.mark.usefixtures("full_room")
def test_timing_ends_early_where_little_is_at_stake(monkeypatch, counts):
    set_clock(monkeypatch, lambda: 2.0 * counts["run"])
    reports(products((144, 144, 144)), 10)
    assert counts.pop("run") == 1
    reports(products((700, 700, 700)), 10)
    assert counts["run"] == 3


@pytest.mark.parametrize(
    ("sizes", "uses_most"),
    [
        ([(768, 768, 720 + 48 * n) for n in range(5)], False),
        ([(4000, 4000 + 48 * n, 2) for n in range(5)], True),
        ([(768, 768, 768)], True),
    ],
)
def test_only_many_regions_near_the_peak_use_little_of_their_budget(sizes, uses_most, monkeypatch, counts):
    monkeypatch.setattr(tuner, "_IDLE_CANDIDATES", 1000)
    set_clock(monkeypatch, lambda: 1.0 * counts["run"])
    reports(products(*sizes), 10)
    assert counts["run"] > 5 if uses_most else 1 <= counts["run"] <= 3


@pytest.mark.parametrize("rows", [500, symbol(0, 500, 2, 4096)])
def test_new_sizes_start_from_a_known_winner_even_in_an_imported_memo(rows, counts, tmp_path):
    graph = products((rows, 256, 384))
    [alone] = reports(graph)
    afresh = counts["evaluate"]
    store.clear()
    reports(products((300, 200, 480)))
    store.export_file(tmp_path / "memo")
    store.clear()
    store.import_file(tmp_path / "memo")
    counts.clear()
    [heir] = reports(graph)
    assert counts["seed"] == 0
    assert counts["evaluate"] < 0.6 * afresh
    assert heir.predicted < 1.05 * alone.predicted


def test_relatives_in_one_graph_explore_once(counts):
    reports(products((300, 200, 400)))
    alone = counts.pop("seed")
    store.clear()
    reports(products((300, 200, 400), (290, 210, 400), (280, 200, 390)))
    assert counts["seed"] == alone


def test_tiles_are_carried_over_by_size_and_by_count():
    saved = SavedChoices((), 5, {-1: (("i,j", (1, 56)), ("k", (96,)))}, {}, {}, {}, None)
    found = resized(saved, {"i": 56, "j": 56, "k": 192}, {"i": 112, "j": 112, "k": 500})
    assert [x.loops[-1] for x in found] == [(("i,j", (1, 112)), ("k", (size,))) for size in (96, 288)]
    drafts = [Draft({"i": size}, (), 1.0, 1.0, 0) for size in (10, 1000)]
    assert nearest(drafts, {"i": 200}) is drafts[1]


def two_products():
    a, b = np.random.default_rng(0).standard_normal((2, 160, 160), np.float32)
    return trace(lambda x: (x @ a, x @ b), ones(160, 160))


def search_and_reject_rewrites(monkeypatch):
    monkeypatch.setattr(rewriting, "LEAST_GAIN", 1e-3)
    monkeypatch.setattr(rewriting.Rewriter, "_is_hopeful", lambda *_: True)
    monkeypatch.setattr(rewriting.Rewriter, "_may_pay", lambda *_: True)


def test_the_regions_of_a_rejected_rewrite_are_remembered(monkeypatch, counts):
    search_and_reject_rewrites(monkeypatch)
    monkeypatch.setattr(memo.Memo, "seconds", lambda *_: None)  # as if the rewrite had come up in another graph
    built = len(reports(two_products()[0]))
    assert len(store.drafts(store.location())) > built
    counts.clear()
    reports(two_products()[0])
    assert not counts


def test_a_rewrite_is_not_raced_if_its_builds_would_outlast_the_budget(monkeypatch, counts):
    search_and_reject_rewrites(monkeypatch)
    monkeypatch.setattr(regions, "can_be_timed", lambda _: False)
    monkeypatch.setattr(comparing, "_CUTOFF", 100)
    monkeypatch.setattr(end_to_end, "_BUILD_SECONDS", 1.0)
    monkeypatch.setattr(end_to_end.EndToEndTimer, "seconds", lambda _, key, rivals: rivals and rivals() and None)
    graph, arrays = two_products()
    assert len(reports(graph, 2, lambda: arrays)) == counts.pop("build_binary")
    store.clear()
    assert len(reports(graph, 20, lambda: arrays)) < counts["build_binary"]


def test_a_later_start_races_nothing_unless_its_budget_is_larger(monkeypatch, counts):
    search_and_reject_rewrites(monkeypatch)
    monkeypatch.setattr(comparing, "_CUTOFF", 100)
    # No race leaves a time in the memo, as if the first start had run out of budget.
    monkeypatch.setattr(end_to_end.EndToEndTimer, "seconds", lambda _, key, rivals: counts.update(races=bool(rivals)))
    graph, arrays = two_products()
    raced = []
    for seconds in (20, 20, 25, 40):
        reports(graph, seconds, lambda: arrays)
        raced.append(counts.pop("races") > 0)
    assert raced == [True, False, False, True]


@pytest.mark.parametrize("loss", ["DROP TABLE drafts", "UPDATE drafts SET draft = x'00'"])
def test_lost_or_damaged_drafts_are_made_again_from_the_winners(loss, counts):
    graph = products((300, 200, 400))
    first = reports(graph)
    with closing(sqlite3.connect(store.location())) as database, database:
        database.execute(loss)
    counts.clear()
    assert reports(graph) == first
    assert not counts
    assert len(store.drafts(store.location())) == 1
