"""Saving and loading plans, and the commands that work on them."""

import json
import os
import shutil
import subprocess
import sys
import zlib

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch

import satura
from satura.cli import main
from satura.errors import FileFormatError, ShapeError, UnsupportedError
from satura.runtime import plan_files

NUMBERS = np.random.default_rng(0)
X, W = NUMBERS.standard_normal((2, 70, 70), np.float32)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = torch.nn.Conv2d(3, 8, 3), torch.nn.Linear(8, 5)

    def forward(self, x, unused):
        features = self.conv(x).relu()
        return {"logits": self.head(features.mean((2, 3))), "maps": (features, features.mT[1:], None, 7)}


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    path = tmp_path_factory.mktemp("plans") / "linear.satura"
    satura.compile(lambda x: (x @ W).softmax(-1), X, budget=0).save(path)
    return path


def expected():
    return torch.from_numpy(X @ W).softmax(-1).numpy()


@pytest.mark.parametrize("freeze", [True, False])
def test_a_function_comes_back_whole(tmp_path, freeze):
    fast = satura.compile(lambda x: {"a": x @ W, "b": [x.sum(), None, x[:0]]}, X, budget=0, freeze=freeze)
    fast.save(tmp_path / "first")
    satura.load(tmp_path / "first").save(tmp_path / "second")
    loaded = satura.load(tmp_path / "second")
    np.testing.assert_equal(loaded(X.T), fast(X.T))
    assert loaded.explain() == fast.explain()
    with pytest.raises(ShapeError, match="compiled for"):
        loaded(X[1:])


@pytest.mark.parametrize("freeze", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_module_comes_back_whole(tmp_path, freeze, dtype):
    net, inputs = Net().eval().to(dtype), (torch.randn(2, 3, 9, 11, dtype=dtype), torch.zeros(3))
    fast = satura.compile(net, *inputs, budget=0, freeze=freeze)
    fast.save(tmp_path / "net")
    torch.testing.assert_close(satura.load(tmp_path / "net")(*inputs), fast(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: torch.special.airy_ai(x) + 1, "airy_ai"),
        (lambda x: x.add_(1) * 2, "writes to"),
        (lambda x: (x + 1, x.T), "view of an"),
    ],
)
@pytest.mark.filterwarnings("ignore:Satura cannot compile")
def test_what_needs_pytorch_is_refused_by_name(tmp_path, function, cause):
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()
    with pytest.raises(UnsupportedError, match=cause):
        satura.compile(module, torch.randn(3, 4), budget=0).save(tmp_path / "plan")
    assert not list(tmp_path.iterdir())


def test_loading_needs_no_compiler_and_no_pytorch(plan, tmp_path):
    np.save(tmp_path / "x.npy", X)
    script = "import sys; sys.modules.update(torch=None, egglog=None); from satura.cli import main; sys.exit(main())"
    command = [sys.executable, "-W", "error", "-c", script, "run", plan, tmp_path / "x.npy", "-o", tmp_path / "y.npz"]
    subprocess.run(command, env=os.environ | {"CC": "no-such-cc"}, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npz")["output"], expected(), atol=1e-5)


def test_a_plan_for_other_hardware_is_rebuilt_or_refused(plan, monkeypatch):
    monkeypatch.setattr(plan_files, "instruction_set", lambda: ("linux", "riscv64"))
    np.testing.assert_allclose(satura.load(plan)(X), expected(), atol=1e-5)
    monkeypatch.setenv("CC", "no-such-cc")
    with pytest.raises(FileFormatError, match=r"was built for .* this machine lacks"):
        satura.load(plan)


def test_damage_anywhere_is_an_error(plan, tmp_path):
    data = plan.read_bytes()
    flipped = [data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :] for at in NUMBERS.integers(len(data), size=60)]
    for damaged in (b"", b"plain text", data[:100], data[:-1], data + b"0", *flipped):
        (tmp_path / "plan").write_bytes(damaged)
        with pytest.raises(FileFormatError):
            satura.load(tmp_path / "plan")


def test_a_newer_format_and_other_safetensors_are_named(plan, tmp_path):
    with safetensors.safe_open(plan, "numpy") as file:
        metadata = file.metadata()
    for changed, cause in (({"version": "999"}, "format version 999"), ({"format": "pt"}, "not a Satura plan")):
        safetensors.numpy.save_file(safetensors.numpy.load_file(plan), tmp_path / "plan", metadata | changed)
        with pytest.raises(FileFormatError, match=cause):
            satura.load(tmp_path / "plan")


VERSION_1 = {  # the fields of each object in its header, by the key that the object is under
    "header": "processor instruction_set plan places interface",
    "plan": "inputs outputs libraries calls constants arena scratch",
    "libraries": "source code",
    "calls": "library name args tasks once",
    "interface": "arguments results structure summary",
    "arguments": "shape dtype position order",
    "results": "output shape strides offset",
    "summary": "device uses accounts sources kernels arena lossy error",
    "device": "name cores lanes registers caches gigahertz rates",
    "rates": "per_byte per_run exposed exposed_if_prefetched per_task per_barrier hand_over",
    "uses": "account after once",
    "accounts": "reads writes axes growth algebra loops ranked kernels history",
    "kernels": "lines once predicted operations far_bytes",
    "history": "timed dropped progress",
    "dropped": "",
}


def test_a_file_of_version_1_still_opens(plan, tmp_path):
    def older(value, key):
        if isinstance(value, dict):
            return {field: older(value[field], field) for field in VERSION_1[key].split()}
        return [older(x, key) for x in value] if isinstance(value, list) else value

    with safetensors.safe_open(plan, "numpy") as file:
        header = json.dumps(older(json.loads(file.metadata()["header"]), "header"))
    tensors = safetensors.numpy.load_file(plan)
    summed = b"".join(f"{name} {x.size}".encode() + x.tobytes() for name, x in sorted(tensors.items()))
    checksum = f"{zlib.crc32(header.encode() + summed):08x}"
    metadata = {"format": "satura-plan", "version": "1", "header": header, "checksum": checksum}
    safetensors.numpy.save_file(tensors, tmp_path / "old", metadata)
    loaded = satura.load(tmp_path / "old")
    np.testing.assert_allclose(loaded(X), expected(), atol=1e-5)
    assert "kernel 0" in loaded.explain()


def test_the_commands_from_an_exported_program_on(tmp_path, capsys, monkeypatch):
    def answer(*words):
        assert main([*words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    layer, x = torch.nn.Linear(70, 5), torch.from_numpy(X)
    torch.export.save(torch.export.export(layer, (x,)), "layer.pt2")
    np.save("x.npy", X)
    assert answer("compile", "layer.pt2", "--budget", "0")["plan"] == "layer.satura"
    assert answer("run", "layer.satura", "x.npy", "-o", "y.npz") == {"output": {"shape": [70, 5], "dtype": "float32"}}
    np.testing.assert_allclose(np.load("y.npz")["output"], layer(x).detach(), atol=1e-5)
    answer("run", "layer.satura", "x.npy", "-o", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), np.load("y.npz")["output"])
    assert main(["cache", "--json", "list"]) == 0
    assert json.loads(capsys.readouterr().out)["regions"]
    assert answer("explain", "layer.satura")["kernels"] >= 1
    assert answer("bench", "layer.satura", "--seconds", "0")["calls"] == 3
    assert answer("devices")["cpu"]["cores"] >= 1


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run missing", "No such file"),
        ("run plan", "compiled for 1 inputs"),
        ("run plan plan", "not a .npy array"),
        ("run plan x.npy -o plan", "would overwrite"),
        ("compile x.npy -o nowhere/plan", "nowhere/plan is in no folder"),
        ("cache export .", "is a folder"),
        ("explain x.npy", "not a Satura plan"),
        ("compile x.npy", "not a program that torch.export.save wrote"),
    ],
)
def test_a_command_names_what_is_wrong(plan, tmp_path, capsys, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    shutil.copy(plan, "plan")
    np.save("x.npy", X)
    assert main(words.split()) == 1
    assert cause in capsys.readouterr().err
    assert (tmp_path / "plan").read_bytes() == plan.read_bytes()


def test_a_reader_that_has_left_is_no_error():
    reading, writing = os.pipe()
    os.close(reading)
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with os.fdopen(writing, "wb") as pipe:
        command = [sys.executable, "-m", "satura", "cache", "list"]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, env=buffered, check=False)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_run_and_bench_read_narrow_inputs_as_they_are_saved(tmp_path, capsys, monkeypatch, dtype):
    def doubled(array):
        np.save("x.npy", array)
        assert main(["bench", "plan", "x.npy", "--seconds", "0"]) == 0
        assert main(["run", "plan", "x.npy", "-o", "y.npy"]) == 0
        return np.load("y.npy")

    monkeypatch.chdir(tmp_path)
    x = X.astype(dtype)
    x[0, :2] = np.nan, np.inf
    exact = x.astype(np.float32)
    satura.compile(lambda x: x + x, x, budget=0).save("plan")
    for saved in (x, np.asfortranarray(x), exact, exact.astype(">f4")):
        np.testing.assert_array_equal(doubled(saved), 2 * exact)
    np.testing.assert_array_equal(doubled(doubled(x)), 4 * exact)
    assert not capsys.readouterr().err
    np.testing.assert_array_equal(doubled(X), 2 * X.astype(dtype).astype(np.float32))
    assert f"x.npy are rounded to {np.dtype(dtype).name}" in capsys.readouterr().err
    for wrong, cause in ((x.view(np.uint16), "uint16"), (X.astype(ml_dtypes.float8_e4m3fn), "float8")):
        np.save("x.npy", wrong)
        assert main(["run", "plan", "x.npy"]) == 1
        assert cause in capsys.readouterr().err
