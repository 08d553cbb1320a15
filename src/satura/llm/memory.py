"""What `decoder` keeps of its sequences: keys, values and recurrent states, and the tokens that they stand for."""

import mmap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate
from math import prod

import numpy as np

from satura.ir.dtypes import Array
from satura.llm.compiled import BLOCK, CHUNK, Kept
from satura.runtime.memory import ALIGNMENT

_MARGIN = BLOCK  # positions that a window keeps beyond its own, so that a sequence can go back a little
_SLACK = 2 * BLOCK  # and those that may gather on top of that before it is moved up


@dataclass
class Line:
    """One sequence."""

    tokens: list[int] = field(default_factory=list)  # those that have been read
    dropped: int = 0  # the positions that have left the windows
    stage: int | None = 0  # of the rotary frequencies that all its keys have, if they have the same
    # Recurrent states cannot go back, so an earlier length is kept with copies of them.
    mark: tuple[int, list[Array]] | None = None


class Memory:
    """Room for some sequences of up to `capacity` tokens. Each tensor has a row for each, laid out as `Graphs` says."""

    def __init__(self, kept: Sequence[Kept], itemsize: int, rows: int, capacity: int, slides: bool = True) -> None:
        """Unless it `slides`, a window keeps every position."""
        self._kept, self._itemsize = kept, itemsize
        self.lines = [Line() for _ in range(rows)]
        self.blocks = self.near_blocks = -(-capacity // BLOCK)
        self._window = max(x.window for x in kept) if slides else 0
        if self._window:
            self.near_blocks = min(self.blocks, -(-(self._window + _MARGIN + max(_SLACK, CHUNK) + BLOCK) // BLOCK))
        shapes = [(rows, *self._bytes(x)) for x in kept]
        starts = [0, *accumulate(-(-prod(shape) // ALIGNMENT) * ALIGNMENT for shape in shapes)]
        block = _zeros(starts[-1])
        self.tensors = [block[at : at + prod(shape)].reshape(shape) for at, shape in zip(starts, shapes, strict=False)]
        self.addresses = [[x[row].ctypes.data for x in self.tensors] for row in range(rows)]
        self._states = [x for x, each in zip(self.tensors, kept, strict=True) if each.is_state]
        self._windows = [x for x, each in zip(self.tensors, kept, strict=True) if each.window]

    def _bytes(self, kept: Kept) -> tuple[int, int, int]:
        """Heads, blocks, and the bytes of a block. A state is one block."""
        if kept.is_state:
            return 1, 1, 4 * prod(kept.shape)
        heads, features = kept.shape
        return heads, self.near_blocks if kept.window else self.blocks, BLOCK * features * self._itemsize

    @property
    def is_recurrent(self) -> bool:
        return bool(self._states)

    def take(self, row: int, other: "Memory", source: int) -> None:
        """Make a row a copy of one of `other`'s, which has no more positions than there is room for here."""
        line = other.lines[source]
        self.lines[row] = Line()
        for mine, theirs, kept in zip(self.tensors, other.tensors, self._kept, strict=True):
            blocks = 1 if kept.is_state else -(-(len(line.tokens) - line.dropped * bool(kept.window)) // BLOCK)
            mine[row, :, :blocks] = theirs[source, :, :blocks]
        self.lines[row] = replace(line, tokens=list(line.tokens))

    def reusable(self, row: int, tokens: Sequence[int]) -> int:
        """The length of the longest start of `tokens` that a row can go back to."""
        line = self.lines[row]
        pairs = enumerate(zip(line.tokens, tokens, strict=False))
        shared = next((at for at, (old, new) in pairs if old != new), min(len(line.tokens), len(tokens)))
        if self._states and shared < len(line.tokens):
            shared = line.mark[0] if line.mark and line.mark[0] <= shared else 0
        return shared if not line.dropped or shared - self._window + 1 >= line.dropped else 0

    def rewind(self, row: int, length: int) -> None:
        """Go back to a length that is `reusable`."""
        line, self.lines[row] = self.lines[row], Line()
        if not length:
            for state in self._states:
                state[row] = 0
            return
        if line.mark and length < len(line.tokens):
            for state, saved in zip(self._states, line.mark[1], strict=True):
                state[row] = saved
        self.lines[row] = replace(line, tokens=line.tokens[:length])

    def mark(self, row: int) -> None:
        if self._states:
            self.lines[row].mark = len(self.lines[row].tokens), [x[row].copy() for x in self._states]

    def slide(self, row: int, line: Line, new: int) -> None:
        """Drop whole blocks that no window reaches any more, if enough have gathered or `new` tokens need the room."""
        held = len(line.tokens) - line.dropped
        unused = held - self._window - _MARGIN
        if self._window and (unused >= _SLACK or held + new > self.near_blocks * BLOCK):
            first, end = unused // BLOCK, -(-held // BLOCK)
            for tensor in self._windows:
                tensor[row, :, : end - first] = tensor[row, :, first:end]
            line.dropped += first * BLOCK


def _zeros(nbytes: int) -> Array:
    """Fresh pages, which take no memory until the sequences grow into them."""
    try:
        pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {nbytes} bytes for keys and values") from error
    with suppress(OSError, AttributeError):  # Not every system has huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)
