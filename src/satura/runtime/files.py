"""Temporary folders that go when the process does, however it ends, and files that are replaced whole."""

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

# A process that a signal kills runs no more Python, but its pipes close. This waits for that in the background, deaf
# to signals sent to the whole service. It tries again in case a compiler that outlived us was still adding files.
_JANITOR = """
trap '' HUP INT QUIT TERM
exec 3<&0
{ read -r line <&3; for try in 1 2 3; do command -p rm -rf -- "$1" 2>/dev/null && break; command -p sleep 1; done; } &
"""


class TemporaryFolder:
    """A private folder, which `remove` or else the end of this process and its forks takes away."""

    def __init__(self, parent: Path) -> None:
        self.path = parent.absolute() / f"satura-{secrets.token_hex(8)}"
        self._owner = os.getpid()
        heard, self._lifeline = os.pipe()
        try:
            # The janitor starts first, so that at no moment is there a folder without one.
            command = ["/bin/sh", "-c", _JANITOR, "satura-janitor", str(self.path)]
            subprocess.run(command, stdin=heard, stdout=subprocess.DEVNULL, cwd="/", start_new_session=True, check=True)
            self.path.mkdir(mode=0o700)
        except BaseException:
            os.close(self._lifeline)
            raise
        finally:
            os.close(heard)

    def remove(self) -> None:
        if self._owner == os.getpid():  # A forked child must leave the folder to its parent.
            self._owner = 0
            shutil.rmtree(self.path, ignore_errors=True)
            with contextlib.suppress(OSError):  # A daemon may have closed all that it had open.
                os.close(self._lifeline)


def scratch() -> Path:
    """The temporary folder of this process, which its forks share."""
    path = _scratch().path
    path.mkdir(mode=0o700, exist_ok=True)  # A fork may have outlived the parent that removed it.
    return path


@functools.cache
def _scratch() -> TemporaryFolder:
    folder = TemporaryFolder(Path(tempfile.gettempdir()))
    atexit.register(folder.remove)
    return folder


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """An empty file to write, which takes the place of `target` if all goes well. Its mode follows the umask."""
    folder = TemporaryFolder(target.parent)
    try:
        draft = folder.path / "draft"
        draft.touch()
        mode = draft.stat().st_mode
        yield draft
        if draft.stat().st_mode != mode:  # Safetensors puts a private file of its own in the draft's place.
            draft.chmod(mode)
        draft.replace(target)
    finally:
        folder.remove()
