"""Takes the blocks of GGUF's quantised types apart into codes, scales and offsets, with nothing rounded again."""

from collections.abc import Callable

import numpy as np

from satura.ir.dtypes import Array
from satura.llm.formats import Coded

# From a row of bytes for each block: the codes, their bits, their zero, the scales and the offsets.
_Fields = tuple[Array, int, int, list[Array], list[Array]]


def coded(kind: str, rows: Array, block_bytes: int) -> Coded:
    """`kind` is one of `KINDS`, and `rows` has the bytes of each row."""
    codes, bits, zero, scales, offsets = KINDS[kind](rows.reshape(-1, block_bytes))
    by_row = [x.reshape(len(rows), -1) for x in (codes, *scales, *offsets)]
    return Coded(by_row[0], bits, zero, tuple(by_row[1 : 1 + len(scales)]), tuple(by_row[1 + len(scales) :]))


def _half(blocks: Array, at: int) -> Array:
    return np.ascontiguousarray(blocks[:, at : at + 2]).view("<f2")


def _fields(data: Array, bits: int, run: int) -> Array:
    """A run of bytes holds `run` numbers in its lowest `bits` bits, the next `run` in the bits above, and so on."""
    runs = data.reshape(len(data), -1, 1, run)
    fields = np.concatenate([runs >> low & 2**bits - 1 for low in range(0, 8, bits)], 2)
    return fields.reshape(len(data), -1)


def _five_bits(data: Array) -> Array:
    codes: Array = _fields(data[:, 4:], 4, 16) | _fields(data[:, :4], 1, 1) << 4
    return codes


def _with_six_bit_factors(blocks: Array, codes: Array, bits: int) -> _Fields:
    """Eight bytes hold the first four scales and offsets, and in their top bits those of the other eight numbers."""
    early, late = blocks[:, 4:12], blocks[:, 12:16]
    later = _fields(late, 4, 4) | early >> 6 << 4
    scales, offsets = (np.hstack([early[:, at : at + 4] & 63, later[:, at : at + 4]]) for at in (0, 4))
    return codes, bits, 0, [scales, _half(blocks, 0)], [offsets, _half(blocks, 2)]


def _q2_k(x: Array) -> _Fields:
    return _fields(x[:, 16:80], 2, 32), 2, 0, [x[:, :16] & 15, _half(x, 80)], [x[:, :16] >> 4, _half(x, 82)]


def _q3_k(x: Array) -> _Fields:
    scales = (_fields(x[:, 96:104], 4, 8) | _fields(x[:, 104:108], 2, 4) << 4).view(np.int8) - 32
    return _fields(x[:, 32:96], 2, 32) | _fields(x[:, :32], 1, 32) << 2, 3, 4, [scales, _half(x, 108)], []


def _q6_k(x: Array) -> _Fields:
    codes = _fields(x[:, :128], 4, 64) | _fields(x[:, 128:192], 2, 32) << 4
    return codes, 6, 32, [x[:, 192:208].view(np.int8), _half(x, 208)], []


KINDS: dict[str, Callable[[Array], _Fields]] = {
    "Q4_0": lambda x: (_fields(x[:, 2:], 4, 16), 4, 8, [_half(x, 0)], []),
    "Q4_1": lambda x: (_fields(x[:, 4:], 4, 16), 4, 0, [_half(x, 0)], [-_half(x, 2)]),
    "Q5_0": lambda x: (_five_bits(x[:, 2:]), 5, 16, [_half(x, 0)], []),
    "Q5_1": lambda x: (_five_bits(x[:, 4:]), 5, 0, [_half(x, 0)], [-_half(x, 2)]),
    "Q8_0": lambda x: (x[:, 2:] ^ 128, 8, 128, [_half(x, 0)], []),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda x: _with_six_bit_factors(x, _fields(x[:, 16:], 4, 32), 4),
    "Q5_K": lambda x: _with_six_bit_factors(x, _fields(x[:, 48:], 4, 32) | _fields(x[:, 16:48], 1, 32) << 4, 5),
    "Q6_K": _q6_k,
}
