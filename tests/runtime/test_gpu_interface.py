"""GPUs as a user meets them: absent devices, plan files, explanations and the list of devices."""

import ctypes.util
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import satura
from satura.cli import main
from satura.errors import DeviceError, DTypeError
from satura.options import TARGETS

X, W = np.random.default_rng(0).standard_normal((2, 24, 24), np.float32)
ABSENT = {"cuda": "install its driver"} if not ctypes.util.find_library("cuda") else {}
ABSENT |= {"metal": "pip install 'satura[metal]'"} if sys.platform != "darwin" else {}


def layer(x):
    return (x @ W).relu()


@pytest.mark.parametrize("device", ABSENT)
def test_an_absent_device_says_what_to_install(device):
    with pytest.raises(DeviceError, match=re.escape(ABSENT[device])):
        satura.compile(layer, X, device=device, budget=0)
    torch.compiler.reset()
    with pytest.raises(Exception, match=re.escape(ABSENT[device])):  # Dynamo may wrap it.
        torch.compile(lambda x: x + 1, backend="satura", options={"device": device})(torch.ones(3))


@pytest.mark.parametrize(("device", "language"), [("cuda:h100", "CUDA"), ("metal:m2", "Metal")])
def test_a_plan_for_an_absent_device_is_explained_and_saved_but_never_run(device, language, tmp_path):
    fast = satura.compile(layer, X, device=device)  # It has a budget, and nothing to time with.
    fast.save(tmp_path / "plan")
    loaded = satura.load(tmp_path / "plan")
    assert loaded.explain() == fast.explain()
    assert re.search(r"groups of \d+; .* resident", loaded.explain())
    assert "not measured" in loaded.explain()
    assert main(["explain", str(tmp_path / "plan"), "--html"]) == 0
    page = (tmp_path / "plan.html").read_text(encoding="utf-8")
    assert f"{language} source" in page
    roof = [tuple(map(float, x.split(","))) for x in re.search(r'class="curve" points="(.*?)"', page)[1].split()]
    points = [tuple(map(float, x)) for x in re.findall(r'<circle cx="(.*?)" cy="(.*?)"', page)]
    assert sorted(roof) == roof
    assert points
    assert all(y > np.interp(x, *zip(*roof, strict=True)) for x, y in points)  # Under the roof: y runs downwards.
    for program in (fast, loaded) if (kind := device.partition(":")[0]) in ABSENT else ():
        with pytest.raises(DeviceError, match=re.escape(ABSENT[kind])):
            program(X)


@pytest.mark.parametrize("device", ["webgpu", "webgpu:baseline", "cuda:emulated", "metal:emulated"])
def test_a_plan_comes_back_whole(device, tmp_path):
    satura.compile(lambda x: x * W.sum(0) + W, X, device=device, budget=0).save(tmp_path / "first")
    satura.load(tmp_path / "first").save(tmp_path / "second")
    np.testing.assert_allclose(satura.load(tmp_path / "second")(X), X * W.sum(0) + W, atol=1e-5)


@pytest.mark.parametrize("device", ["webgpu", "metal:emulated"])
def test_a_dtype_that_a_device_lacks_is_named(device):
    with pytest.raises(DTypeError, match=f"'{device}' has no float64; use float32"):
        satura.compile(lambda x: x + 1, X.astype(np.float64), device=device)


@pytest.mark.slow
def test_candidates_are_timed_on_webgpu():
    x = np.random.default_rng(0).standard_normal((200, 200), np.float32)
    fast = satura.compile(lambda x: x @ x, x, device="webgpu", budget=30)
    np.testing.assert_allclose(fast(x), x @ x, atol=1e-3)
    assert re.search(r"ranked, [1-9]\d* timed\n.*, measured", fast.explain())


def test_every_device_is_listed_without_noise():
    environment = {name: value for name, value in os.environ.items() if name != "XDG_RUNTIME_DIR"}
    command = [sys.executable, "-m", "satura", "devices", "--json"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    listed = json.loads(done.stdout)
    assert set(listed) >= set(TARGETS)
    assert listed["cuda:a100"]["gpu"]["architecture"] == "sm_80"
    assert all(advice in listed[device]["absent"] for device, advice in ABSENT.items())
    assert "XDG_RUNTIME_DIR" not in done.stderr
