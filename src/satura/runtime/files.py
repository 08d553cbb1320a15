"""Temporary folders that are removed however the process ends, and files that are replaced atomically.
The toolchain builds in the former, and plans and caches are written as the latter."""

import atexit
import contextlib
import functools
import os
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

# A process that a signal kills runs no more Python, but its pipes close. This script waits in the background for that,
# and ignores signals sent to the whole service. It retries in case a compiler that outlived us was still adding files.
_JANITOR = """
trap '' HUP INT QUIT TERM
exec 3<&0
{ read -r line <&3; for try in 1 2 3; do command -p rm -rf -- "$1" 2>/dev/null && break; command -p sleep 1; done; } &
"""


@contextlib.contextmanager
def _temporary_folder(parent: Path) -> Iterator[Path]:
    """A private folder. It is removed on leaving the context, or else when this process and its forks have ended."""
    path, owner = parent.absolute() / f"satura-{secrets.token_hex(8)}", os.getpid()
    read_end, write_end = os.pipe()
    try:
        # The janitor starts first, so that at no moment is there a folder without one.
        with os.fdopen(read_end) as pipe:
            command = ["/bin/sh", "-c", _JANITOR, "satura-janitor", str(path)]
            subprocess.run(command, stdin=pipe, stdout=subprocess.DEVNULL, cwd="/", start_new_session=True, check=True)
        path.mkdir(mode=0o700)
        yield path
    finally:
        if os.getpid() == owner:  # A forked child must leave the folder to its parent.
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):  # A daemon may have closed all that it had open.
                os.close(write_end)


def process_folder() -> Path:
    """The temporary folder of this process, which its forks share."""
    path = _scratch()
    path.mkdir(mode=0o700, exist_ok=True)  # A fork may have outlived the parent that removed it.
    return path


@functools.cache
def _scratch() -> Path:
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(_temporary_folder(Path(tempfile.gettempdir())))


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """An empty file to write, which takes the place of `target` if all goes well. Its mode follows the umask."""
    with _temporary_folder(target.parent) as folder:
        draft = folder / "draft"
        draft.touch()
        mode = draft.stat().st_mode
        yield draft
        if draft.stat().st_mode != mode:  # Safetensors puts a private file of its own in the draft's place.
            draft.chmod(mode)
        draft.replace(target)
