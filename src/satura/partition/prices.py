"""Rough prices for keeping a tensor in memory and for computing it again, which settle that choice before any search.
The unit is one float32 multiply-add. CPUs and GPUs do about as many of those in the time that a byte takes to move."""

PER_CACHED_BYTE, PER_BYTE = 2, 6
CACHED_BYTES = 4 << 20
TRANSCENDENTAL = 16
WIDE = 2  # A tensor is not worth computing again unless it is this many times as large as those around it.
# Room has a price beside the time. Each of these adds as much again: so many bytes, and so many times the largest
# tensor around it.
_DEAR_BYTES, _DEAR_RATIO = 256 << 20, 4
# A symbol that a size holds twice counts as at least this, since a plan must still fit when it grows.
GROWN = 4096


def moving(size: float) -> float:
    """The price of one pass over a tensor of `size` bytes."""
    return size * (PER_CACHED_BYTE if size <= CACHED_BYTES else PER_BYTE)


def keeping(size: float, passes: int, ratio: float) -> float:
    """The price of a tensor of `size` bytes, which is `ratio` times as large as any tensor around it."""
    return passes * moving(size) * (1 + size / _DEAR_BYTES + ratio / _DEAR_RATIO)
