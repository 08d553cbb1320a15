"""Packs what Satura needs into a folder, for a Linux GPU machine that has PyTorch and no network.

    python tools/gpu_bundle.py build/bundle [--python 3.12] [--also NAME...]

Take the checkout along with that folder in it, and run there:

    make gpu-check

That machine must have PyTorch for CUDA 12 or 13, which brings Jinja, cuda-bindings and NVRTC, and also NumPy, SciPy,
pytest and transformers, which brings safetensors and tqdm. `--also` adds a package, without those that it depends on.
"""

import argparse
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

# Not all that these declare: egglog also asks for IPython and a notebook widget, which Satura never loads.
PACKAGES = (
    *("egglog", "ml_dtypes", "msgspec", "platformdirs", "psutil", "pyelftools"),
    *("black", "cloudpickle", "graphviz", "opentelemetry-api"),  # for egglog
    *("click", "mypy_extensions", "packaging", "pathspec", "pytokens"),  # for black
)
PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(17, 35)] + ["manylinux2014_x86_64"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="one that does not exist yet")
    parser.add_argument("--python", default="3.12", help="the version on that machine")
    parser.add_argument("--also", nargs="+", default=[], metavar="NAME")
    given = parser.parse_args()
    if given.folder.exists():
        parser.error(f"{given.folder} exists already")
    if not (strip := shutil.which("strip")):
        parser.error("`strip` is missing: install binutils")
    options = ["--quiet", "--no-deps", "--no-compile", "--only-binary=:all:", f"--python-version={given.python}"]
    options += [f"--target={given.folder}", *(f"--platform={name}" for name in PLATFORMS)]
    # The releases that are tested here. Satura itself goes along for its metadata and its entry point.
    wanted = [*(f"{name}=={version(name)}" for name in PACKAGES), str(Path(__file__).parents[1]), *given.also]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, "--", *wanted], check=True)
    subprocess.run([strip, "--", *given.folder.glob("egglog/*.so")], check=True)  # It is mostly debugging symbols.
    size = sum(path.stat().st_size for path in given.folder.rglob("*") if path.is_file())
    print(f"{given.folder} holds {size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
