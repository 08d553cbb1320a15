"""tools/gpu_check.py uses internals, and must still work on the day that there is a GPU to run it on."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).parents[2] / "tools/gpu_check.py"


@pytest.mark.slow
@pytest.mark.parametrize(("part", "case"), [("agree", "gather"), ("race", "matmul, small"), ("model", "softmax")])
def test_a_rehearsal_passes_and_says_that_it_is_one(part, case, tmp_path):
    options = ["--device", "cuda:emulated", "--only", f"^{case}$", "--json", tmp_path / "results.json"]
    subprocess.run([sys.executable, TOOL, part, *options], check=True)
    results = json.loads((tmp_path / "results.json").read_text(encoding="utf-8"))
    assert results["rehearsal"]
    assert [(x["case"], x["failure"]) for x in results["parts"][part]] == [(case, "")]
