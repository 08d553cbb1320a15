"""OpenMP through a script that stands in for Apple's clang, with GNU's runtime in the place of libomp."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from satura.runtime.toolchain import require_compiler

# It has no omp.h, takes -fopenmp only after -Xpreprocessor, and then links no runtime. So its linker must be told to
# leave symbols undefined.
CLANG = """
import pathlib, subprocess, sys
cc, words = {cc!r}, sys.argv[1:]
if "-fopenmp" not in words:
    sys.exit(subprocess.call(cc + words))
if words[words.index("-fopenmp") - 1] != "-Xpreprocessor":
    sys.exit("clang: error: unsupported option '-fopenmp'")
source, output = next(word for word in words if word.endswith(".c")), words[words.index("-o") + 1]
if "<omp.h>" in pathlib.Path(source).read_text():
    sys.exit("fatal error: 'omp.h' file not found")
if "-Wl,-undefined,dynamic_lookup" not in words:
    sys.exit("ld: symbol(s) not found")
subprocess.check_call(cc + ["-fopenmp", "-fPIC", "-march=native", "-c", source, "-o", output + ".o"])
subprocess.check_call(cc + ["-shared", output + ".o", "-o", output])
"""
SCRIPT = """
import ctypes, os, platform, sys
platform.system = lambda: "Darwin"
if sys.argv[1:]:
    ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
import test_launch
before = len(os.listdir("/proc/self/task"))
test_launch.check_all(2)
print(1 + len(os.listdir("/proc/self/task")) - before)
print(*{line.split()[-1] for line in open("/proc/self/maps") if "omp" in line.rpartition("/")[2]})
"""
PLACES = {"torch": "torch/lib", "brew": "brew/opt/libomp/lib", "other": "other"}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("installed", "loaded", "used"),
    [
        (["brew"], [], ["brew"]),
        (["torch", "brew"], [], ["torch"]),
        (["other", "brew"], ["other"], ["other"]),
        ([], [], []),
    ],
)
def test_apples_clang_gives_all_cores_with_just_one_runtime(tmp_path, installed, loaded, used):
    cc = require_compiler()
    gomp = Path(subprocess.check_output([*cc, "-print-file-name=libgomp.so"], text=True).strip())
    if not gomp.exists():
        pytest.skip("the compiler has no libgomp")
    (tmp_path / "clang.py").write_text(CLANG.format(cc=cc))
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise ImportError")
    runtimes = {name: tmp_path / place / "libomp.dylib" for name, place in PLACES.items()}
    for name in installed:
        runtimes[name].parent.mkdir(parents=True)
        runtimes[name].write_bytes(gomp.read_bytes())
    environment = {
        "CC": shlex.join([sys.executable, str(tmp_path / "clang.py")]),
        "HOMEBREW_PREFIX": str(tmp_path / "brew"),
        "OMP_NUM_THREADS": "2",
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
    }
    command = [sys.executable, "-c", SCRIPT, *(runtimes[name] for name in loaded)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["2" if used else "1", *(str(runtimes[name]) for name in used)], done.stderr
    assert ("brew install libomp" in done.stderr) == (not used)
