"""`satura.profile` of functions, ONNX models and plan files, and `satura bench --profile`."""

import ctypes
import json
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import satura
from satura.cli import main
from satura.compiler.gpu_kernel_times import _by_kernel
from satura.errors import OptionError, ShapeError, UnsupportedError
from satura.profiling.comparison import errors
from satura.runtime.cpu import kernel_times, roofs
from satura.runtime.cpu.launch import Launcher, Step
from satura.runtime.gpu.queue import Copy, Dispatch, Range
from satura.runtime.toolchain import build

RELEASED = Path(__file__).parents[1] / "plan/released"
WEIGHT = np.random.default_rng(0).standard_normal((128, 128), np.float32)
X = np.random.default_rng(1).standard_normal((64, 128), np.float32)
SLEEPERS = "#include <unistd.h>\nint quick(void) { return 0; }\nint slow(void) { usleep(30000); return 0; }"


def onnx_model(rows="rows"):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["product"], "heavy"),
        helper.make_node("CumSum", ["product", "one"], ["sums"], "middle"),
        helper.make_node("Slice", ["sums", "zero", "two", "one"], ["corner"], "corner"),
        helper.make_node("CumSum", ["corner", "axis"], ["y"], "light"),
    ]
    arrays = {"w": WEIGHT, "zero": np.array([0]), "one": np.array([1]), "two": np.array([2]), "axis": np.array(0)}
    ends = [[helper.make_tensor_value_info(x, TensorProto.FLOAT, [rows, n])] for x, n in (("x", 128), ("y", 2))]
    graph = helper.make_graph(nodes, "model", *ends, [numpy_helper.from_array(x, name) for name, x in arrays.items()])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)


@pytest.fixture(scope="module")
def model():
    return satura.compile(onnx_model(), X, budget=0)


@pytest.fixture(scope="module")
def plan(model, tmp_path_factory):
    model.save(path := tmp_path_factory.mktemp("plans") / "model.satura")
    return path


def row(profile, name):
    return max((x for x in profile.kernels if name in x.layers), key=lambda x: x.operations)


def test_kernels_come_largest_first_under_their_nodes_names(model):
    profile = satura.profile(model, x=X, seconds=0.05)
    times = [x.seconds for x in profile.kernels]
    assert times == sorted(times, reverse=True)
    assert min(times) > 0
    assert {name for x in profile.kernels for name in x.layers} == {"heavy", "middle", "light"}
    heavy, [cpu] = row(profile, "heavy"), profile.hardware
    assert heavy.operations == pytest.approx(2 * 64 * 128 * 128, rel=0.1)
    assert heavy.roofline_share >= heavy.operations / cpu.operations_per_second / heavy.seconds * 0.999
    assert (profile.original.name, profile.pytorch) == ("ONNX Runtime", [])
    assert profile.original.relative_error < 1e-5
    lines = str(profile).splitlines()
    assert lines[0].split()[-3:] == ["roofline", "kernel", "layers"]
    assert lines[1].endswith(", ".join(profile.kernels[0].layers))
    assert any(line.startswith("ONNX Runtime: ") for line in lines)


def test_each_step_gets_its_own_time():
    library = ctypes.CDLL(str(build(SLEEPERS)))
    steps = [Step(ctypes.cast(library[name], ctypes.c_void_p).value, (), 2) for name in ("quick", "slow", "quick")]
    launcher = Launcher(steps, 0, 2)
    before, slow, after = np.min([kernel_times.launch(launcher, []) for _ in range(3)], 0)
    assert max(before, after) < 0.03 <= slow


def test_the_work_of_a_symbolic_plan_is_counted_at_the_sizes_given(plan):
    loaded = satura.load(plan)
    for rows in (7, 640):
        heavy = row(satura.profile(loaded, np.ones((rows, 128), np.float32), seconds=0), "heavy")
        assert heavy.operations == pytest.approx(2 * rows * 128 * 128, rel=0.1)
        assert 1 <= heavy.bytes / (4 * 128 * (2 * rows + 128)) < 2  # The scan reads the product as float64.
        assert heavy.predicted_seconds is None


def test_a_function_that_calls_a_program_twice_counts_both(model):
    once, twice = (satura.profile(x, X, seconds=0) for x in (model, lambda x: [model(x), model(x)]))
    assert {x.calls for x in twice.kernels} == {2}
    assert row(twice, "heavy").operations == 2 * row(once, "heavy").operations
    assert twice.original is None


def test_a_megakernel_is_timed_kernel_by_kernel_and_still_runs_afterwards(monkeypatch):
    monkeypatch.setattr("satura.search.reports.Timeline.wins", True)

    def scans(x):
        first = x.cumsum(1)
        return first[:, ::2].cumsum(0)

    fast, line = satura.compile(scans, X, budget=0), scans.__code__.co_firstlineno
    before, profile = fast(X), satura.profile(fast, X, seconds=0)
    assert profile.megakernel == ("a megakernel of" in fast.explain())
    assert {x.layers[0] for x in profile.kernels} == {f"scans:{line + 1}", f"scans:{line + 2}"}
    assert "no comparison: this program has no original" in str(profile)
    np.testing.assert_array_equal(fast(X), before)


@pytest.mark.parametrize(("name", "rows"), [("plan-1", 24), ("plan-2-symbolic", 301)])
def test_an_old_plan_file_is_profiled_without_names(name, rows):
    profile = satura.profile(satura.load(RELEASED / f"{name}.satura"), np.ones((rows, 48), np.float32), seconds=0)
    assert {(x.region, x.layers) for x in profile.kernels} == {(1, ()), (2, ()), (3, ())}
    # Its file does not say how the work grows with the sizes.
    assert {x.roofline_share is None for x in profile.kernels} == {rows != 24}


def test_without_a_compiler_a_plan_has_times_but_no_roofs(plan, monkeypatch):
    loaded = satura.load(plan)
    monkeypatch.setenv("CC", "no-such-compiler")
    profile = satura.profile(loaded, X, seconds=0)
    assert all(x.seconds > 0 and x.roofline_share is None for x in profile.kernels)
    assert "needs a C compiler" in str(profile)


def test_without_onnx_runtime_the_profile_says_so(model, monkeypatch):
    monkeypatch.setattr("satura.onnx.original.find_spec", lambda _: None)
    assert "onnxruntime is not installed" in str(satura.profile(model, X, seconds=0))


def test_bad_arguments_name_their_cause(model):
    with pytest.raises(UnsupportedError, match="not str"):
        satura.profile("model.satura", X)
    with pytest.raises(UnsupportedError, match="ran nothing that Satura compiled"):
        satura.profile(np.exp, X)
    with pytest.raises(OptionError, match="seconds must be"):
        satura.profile(model, X, seconds=-1)
    with pytest.raises(ShapeError, match="input 'x' has shape"):
        satura.profile(model, X[:, :3])


def test_the_error_is_the_worst_of_any_result_and_sees_a_lost_nan():
    wanted = [np.array([3.0, 4.0, np.nan, -np.inf]), np.array([100.0])]
    assert errors([np.array([3.0, 4.5, np.nan, -np.inf]), np.array([101.0])], wanted) == (0.1, 1)
    assert errors([np.array([3.0, 4.0, 0, -np.inf]), wanted[1]], wanted) == (np.inf, np.inf)
    assert errors([], []) == (None, None)


def test_the_command_prints_a_profile_and_writes_its_page(plan, capsys):
    assert main(["bench", str(plan), "--seconds", "0", "--profile"]) == 0
    assert "heavy" in capsys.readouterr().out
    assert main(["bench", str(plan), "--seconds", "0", "--html", "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert data["median_seconds"] > 0
    assert "heavy" in [x["layers"][0] for x in data["profile"]["kernels"]]
    assert "heavy" in plan.with_suffix(".profile.html").read_text(encoding="utf-8")
    assert main(["bench", str(plan), "--html", str(plan)]) == 1
    assert "would overwrite it" in capsys.readouterr().err


def test_the_copies_of_a_bundle_are_timed_with_their_kernel():
    tensor, bundle = Range(object(), 0, 4), Range(object(), 0, 4)
    inward, outward = Copy(tensor, bundle), Copy(bundle, tensor)
    a, b, c = (Dispatch(None, name, (), 1, 1, 0) for name in "abc")
    assert _by_kernel([a, inward, b, outward, inward, c, outward]) == [[a], [inward, b, outward], [inward, c, outward]]


@pytest.mark.slow
def test_the_real_roofs_hold_a_product(model):
    profile = satura.profile(model, np.ones((4096, 128), np.float32), seconds=1)
    assert 1e9 < roofs.operations_per_second() < 1e15
    assert profile.busy or 0.05 < row(profile, "heavy").roofline_share < 1.2


@pytest.mark.slow
def test_webgpu_is_timed_by_its_queue():
    fast = satura.compile(onnx_model(64), X, budget=0, device="webgpu")
    before, profile = fast(X), satura.profile(fast, X, seconds=0)
    assert not profile.emulated
    assert all(x.seconds > 0 and x.device == "webgpu" for x in profile.kernels)
    assert row(profile, "heavy").roofline_share > 0
    assert "roofs are assumed" in str(profile)
    assert profile.original.relative_error < 1e-5
    np.testing.assert_array_equal(fast(X), before)


@pytest.mark.slow
def test_an_emulators_times_are_not_shown_as_a_gpus(tmp_path, capsys):
    fast = satura.compile(onnx_model(64), X, budget=0, device="cuda:emulated")
    profile = satura.profile(fast, X, seconds=0)
    assert profile.megakernel
    assert {name for x in profile.kernels for name in x.layers} == {"heavy", "middle", "light"}
    assert {x.roofline_share for x in profile.kernels} == {None}
    assert str(profile).split()[0] == "emulated"
    assert "times as long" not in str(profile)
    fast.save(tmp_path / "plan")
    assert main(["bench", str(tmp_path / "plan"), "--seconds", "0", "--profile", "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert (data["emulated"], data["profile"]["emulated"]) == (True, True)
