"""Tells the results of this source code from those of another, which a resumed run must not keep."""

import hashlib
from pathlib import Path

import satura

EVERYTHING = ["**/*.*"]


def digest(script, patterns):
    """Of a suite's script, and of the package's files that match the patterns."""
    package = Path(satura.__file__).parent
    files = sorted(path for pattern in patterns for path in package.glob(pattern) if path.suffix != ".pyc")
    return hashlib.sha256(b"".join(path.read_bytes() for path in [Path(script), *files])).hexdigest()[:12]
