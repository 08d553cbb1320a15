"""Tells the user how far a long compilation has come. `compiler.pipeline` names each phase, and the search counts.

On a terminal that is a bar. Elsewhere it is a few lines on standard error, through the logger `satura.progress`.
"""

import logging
import sys
import time
from contextlib import suppress
from typing import Any

from tqdm import tqdm

_BAR_DELAY = 2.0  # A compilation that takes fewer seconds shows nothing.
_LINE_DELAY = 10.0
_LINE_SPACING = 30.0  # seconds between two lines of one phase
_COUNTED, _OPEN = "{desc} |{bar}| {n:.0f} of {total:.0f} {unit}", "{desc}: {n:.0f} {unit}"


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The stream is looked up each time, since notebooks replace it. One that is closed must not end a compilation.
        with suppress(OSError, ValueError):
            print(self.format(record), file=sys.stderr)


logger = logging.getLogger("satura.progress")
logger.propagate = False  # What the logger `satura` gets is the text of `explain()`.
logger.addHandler(_StandardError())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def _is_terminal() -> bool:
    with suppress(AttributeError, ValueError):  # A program may have closed the stream, or put any writer in its place.
        return sys.stderr.isatty()
    return False


class Progress:
    def __init__(self) -> None:
        self._start = time.monotonic()
        self._is_wanted = sys.stderr is not None and logger.isEnabledFor(logging.INFO)
        self._bar: tqdm[Any] | None = None
        self._name, self._unit, self._done, self._total = "", "", 0.0, 0.0
        self._next_line, self._has_logged = _LINE_DELAY, False

    def phase(self, name: str, unit: str, total: float = 0) -> None:
        """Start a phase that counts `unit`s, up to `total` if that is known."""
        self._end_bar()
        self._name, self._unit, self._done, self._total = name, unit, 0, total
        self._next_line = _LINE_DELAY
        if self._is_wanted and _is_terminal():
            layout, delay = _COUNTED if total else _OPEN, max(0, _BAR_DELAY - self._seconds)
            self._bar = tqdm(
                desc=f"satura: {name}", total=total, unit=unit, bar_format=layout, leave=False, delay=delay, miniters=0
            )

    def advance(self, amount: float = 1) -> None:
        amount = min(amount, self._total - self._done) if self._total else amount
        self._done += amount
        if self._bar is not None:
            self._bar.update(amount)
        elif self._is_wanted and self._seconds >= self._next_line:
            count = f"{self._done:.0f} of {self._total:.0f}" if self._total else f"{self._done:.0f}"
            logger.info("satura: %s, %s %s (%.0f s so far)", self._name, count, self._unit, self._seconds)
            self._next_line, self._has_logged = self._seconds + _LINE_SPACING, True

    def close(self) -> None:
        self._end_bar()
        if self._has_logged:
            logger.info("satura: ended after %.0f s", self._seconds)

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._start

    def _end_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
