"""Files that released versions wrote. They must never be written again: they stand for what users have stored.

Each plan computes `wanted`, at `budget=0` on 24 rows.
One cache is that of the first plan, and the other that of a product.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import satura
from satura.cli import main
from satura.runtime import plan_files
from satura.search.modelled import evolution

FOLDER = Path(__file__).with_name("released")
WEIGHT = (np.arange(48 * 20, dtype=np.float32).reshape(48, 20) % 13 - 6) / 16


def wanted(x):
    scores = np.exp(x @ WEIGHT)
    return {"p": scores / scores.sum(-1, keepdims=True), "sums": x.cumsum(0) - x.max(0)}


def assert_right(program, rows):
    x = np.random.default_rng(0).standard_normal((rows, 48), np.float32)
    found = program(x)
    assert list(found) == ["p", "sums"]
    for name, array in wanted(x.astype(np.float64)).items():
        np.testing.assert_allclose(found[name], array, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "rows"), [("plan-1", 24), ("plan-2", 24), ("plan-2-symbolic", 301), ("plan-2-webgpu", 24)]
)
def test_a_plan_runs_explains_itself_and_can_be_saved_again(name, rows, tmp_path):
    program = satura.load(FOLDER / f"{name}.satura")
    assert_right(program, rows)
    assert "3 regions, 3 distinct" in program.explain()
    assert "arg1 f32[48, 20] frozen" in program.explain()
    program.save(tmp_path / "again")
    assert_right(satura.load(tmp_path / "again"), rows)
    assert main(["explain", str(FOLDER / f"{name}.satura"), "--html", str(tmp_path / "page.html")]) == 0


@pytest.mark.parametrize("name", ["plan-1", "plan-2", "plan-2-symbolic"])
def test_the_source_in_a_plan_builds_with_todays_headers(name, monkeypatch):
    monkeypatch.setattr(plan_files, "instruction_set", lambda: ())
    assert_right(satura.load(FOLDER / f"{name}.satura"), 24)


def test_the_megakernel_of_a_plan_keeps_its_footprints():
    calls = satura.load(FOLDER / "plan-2-symbolic.satura")._programs[0].runnable.plan.calls
    assert [bool(call.footprints) for call in calls] == [True] * 5


def test_an_exported_cache_is_imported_whole(capsys):
    assert main(["cache", "import", str(FOLDER / "cache-1.sqlite")]) == 0
    capsys.readouterr()
    assert main(["cache", "list", "--json"]) == 0
    assert json.dumps(json.loads(capsys.readouterr().out)).count("f32[24, 48]") >= 3


def test_the_entries_of_an_exported_cache_seed_the_search(monkeypatch):
    seeds, restore = [], evolution.restore_choices
    monkeypatch.setattr(evolution, "restore_choices", lambda *args: seeds.append(restore(*args)) or seeds[-1])
    assert main(["cache", "import", str(FOLDER / "cache-1-product.sqlite")]) == 0
    x, w = np.random.default_rng(0).standard_normal((2, 200, 200), np.float32)
    np.testing.assert_allclose(satura.compile(lambda x: x @ w, x, budget=0)(x), x @ w, atol=1e-3)
    choices = seeds[0]
    assert [sizes for _, sizes in choices.loops[None]] == [(50,)]
