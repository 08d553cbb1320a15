import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from processes import in_new_process

from satura.errors import ToolchainError
from satura.runtime.toolchain import build, require_compiler


def answering(number):
    return f"int answer(void) {{ return {number}; }}"


def test_the_same_source_is_built_once():
    library = build(answering(1))
    inode = library.stat().st_ino
    assert build(answering(1)) == library != build(answering(2))
    assert library.stat().st_ino == inode
    assert ctypes.CDLL(str(library)).answer() == 1


def test_threads_may_build_at_once():
    numbers = [3, 4] * 3
    with ThreadPoolExecutor(len(numbers)) as pool:
        assert list(pool.map(lambda number: ctypes.CDLL(str(build(answering(number)))).answer(), numbers)) == numbers


def test_a_multiply_and_an_add_stay_apart():
    function = ctypes.CDLL(str(build("double f(double a, double b) { return a * b - 1; }"))).f
    function.restype = ctypes.c_double
    assert function(ctypes.c_double(1 + 2**-52), ctypes.c_double(1 - 2**-52)) == 0


def test_cc_may_carry_arguments(monkeypatch):
    monkeypatch.setenv("CC", f"{require_compiler()[0]} -DNUMBER=5")
    assert ctypes.CDLL(str(build(answering("NUMBER")))).answer() == 5


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({"CC": "no-such-compiler"}, "no-such-compiler.*not found.*Install gcc"),
        ({"CC": "", "PATH": ""}, "none of cc, gcc and clang.*Install gcc"),
        ({"CC": "'cc"}, "is not a command"),
    ],
)
def test_a_missing_compiler_is_named(monkeypatch, environment, cause):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ToolchainError, match=cause):
        require_compiler()
    with pytest.raises(ToolchainError, match=cause):
        build(answering(1))


def test_a_program_that_is_no_compiler(monkeypatch):
    monkeypatch.setenv("CC", "true")
    with pytest.raises(ToolchainError, match="not a C compiler"):
        build(answering(1))


def test_a_failed_compile_quotes_the_compiler():
    with pytest.raises(ToolchainError, match="never_declared"):
        build(answering("never_declared()"))


def test_a_timeout_kills_the_compilers_children(monkeypatch, tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    (tmp_path / "cc").write_text(f"(echo started; exec sleep 600) > {pipe} &\nwait\n")
    monkeypatch.setenv("CC", f"sh {tmp_path / 'cc'}")
    with ThreadPoolExecutor(1) as pool:
        heard = pool.submit(pipe.read_text)  # It returns once the child that holds the pipe is dead.
        with pytest.raises(ToolchainError, match="timed out"):
            build(answering(1), timeout=1)
        assert heard.result(timeout=60) == "started\n"


def test_the_folder_outlives_a_forked_child_but_not_its_process():
    script = """
        import os, sys
        from satura.runtime.toolchain import build
        library = build("int one;")
        if os.fork() == 0:
            sys.exit(not build("int two;").exists())
        assert os.wait()[1] == 0 and library.exists()
        print(library.parent)
    """
    folder = in_new_process(script).stdout.strip()
    assert "satura-" in folder
    assert not Path(folder).exists()
