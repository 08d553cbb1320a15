"""The modes of the files that Satura writes, and what it leaves behind when it is interrupted."""

import contextlib
import os
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import satura
from satura.cli import main
from satura.llm import model_cache
from satura.runtime.files import replacing

MODEL = """<ir_version: 10, opset_import: ["": 17]>
    product (float[300, 300] x) => (float[300, 300] y) { y = MatMul(x, x) }"""
SEARCH = "import satura; satura.compile('model.onnx', budget=600)"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="finds processes in /proc")


@pytest.mark.parametrize("umask", [0o022, 0o002, 0o077])
def test_what_is_written_follows_the_umask(tmp_path, monkeypatch, umask):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SATURA_CACHE", str(tmp_path / "cache"))
    x, usual = np.ones(4, np.float32), os.umask(umask)
    try:
        np.save("x.npy", x)
        satura.compile(lambda x: x + 1, x, budget=0).save("plan")
        satura.load("plan").save("copy")
        for command in ("run plan x.npy -o y.npz", "explain plan --html", "cache export exported"):
            assert main(command.split()) == 0
        model_cache.keep_weights(model_cache.Label("model", "f32", "cpu", "", None, "", 0), None, list)
    finally:
        os.umask(usual)
    written = list(tmp_path.rglob("*"))
    assert len(written) == 10
    for path in written:
        assert stat.S_IMODE(path.stat().st_mode) == (0o777 if path.is_dir() else 0o666) & ~umask, path


def test_a_failed_write_leaves_the_old_file(tmp_path):
    def write_half():
        with replacing(tmp_path / "file") as draft:
            draft.write_text("ne")
            raise KeyboardInterrupt

    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def wait_for(condition):
    end = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.02)
    return found


def test_a_killed_write_leaves_nothing(tmp_path):
    script = """if True:
        import os, pathlib
        from satura.runtime.files import replacing
        with replacing(pathlib.Path("file")) as draft:
            draft.write_text("half")
            os.kill(os.getpid(), 9)
    """
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=False).returncode == -9
    wait_for(lambda: not any(tmp_path.iterdir()))


@contextlib.contextmanager
def started(folder, *arguments):
    """Python in a session of its own, as under a terminal, and the folder for its temporary files."""
    onnx.save(onnx.parser.parse_model(MODEL), folder / "model.onnx")
    (temporary := folder / "tmp").mkdir()
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | {"TMPDIR": str(temporary)},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    ) as process:
        try:
            yield process, temporary
        finally:
            process.kill()


def proc(pid, name):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_text()
    return ""


def busy_worker(parent):
    """The worker of this process, once it has loaded a candidate."""
    children = proc(parent, f"task/{parent}/children").split()
    return next((int(x) for x in children if "worker" in proc(x, "cmdline") and "/satura-" in proc(x, "maps")), None)


@on_linux
@pytest.mark.parametrize(
    ("number", "status"), [pytest.param(signal.SIGINT, 0, marks=pytest.mark.slow), (signal.SIGTERM, 143)]
)
def test_an_interrupted_command_has_tidied_up_when_it_ends(tmp_path, number, status):
    """Ctrl-C only ends the search, so the command goes on to write the best plan so far."""
    with started(tmp_path, "-m", "satura", "compile", "model.onnx", "--budget", "600") as (process, temporary):
        wait_for(lambda: busy_worker(process.pid))
        os.killpg(process.pid, number)
        assert process.wait(120) == status
        assert not list(temporary.iterdir())


@on_linux
@pytest.mark.parametrize("number", [pytest.param(signal.SIGTERM, marks=pytest.mark.slow), signal.SIGKILL])
def test_a_killed_program_leaves_no_folder_and_no_worker(tmp_path, number):
    with started(tmp_path, "-c", SEARCH) as (process, temporary):
        worker = wait_for(lambda: busy_worker(process.pid))
        process.send_signal(number)
        wait_for(lambda: not any(temporary.iterdir()) and not proc(worker, "cmdline"))


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_hung_worker_leaves_nothing(tmp_path, number):
    with started(tmp_path, "-c", SEARCH.replace("600", "30")) as (process, temporary):
        os.kill(wait_for(lambda: busy_worker(process.pid)), number)
        assert process.wait(300) == 0
        assert not list(temporary.iterdir())


@on_linux
def test_a_hung_worker_ends_with_its_parent(tmp_path):
    script = """if True:
        import ctypes
        from satura.runtime.toolchain import build
        from satura.search.measured.worker import Worker

        class Hang:  # The worker calls this library as it unpickles the request.
            def __reduce__(self):
                return eval, (f"__import__('ctypes').CDLL({str(build('void spin(void) { for (;;); }'))!r}).spin()",)

        Worker().call("begin", Hang(), timeout=600)
    """
    with started(tmp_path, "-c", script) as (process, temporary):
        worker = wait_for(lambda: busy_worker(process.pid))
        process.kill()
        try:
            wait_for(lambda: not any(temporary.iterdir()) and not proc(worker, "cmdline"))
        except AssertionError:
            os.kill(worker, signal.SIGKILL)
            raise
