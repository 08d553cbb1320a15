"""Random numbers, for the front ends. Each is a function of a key and its own position, so it needs no state, fuses
like any pointwise op, and is the same on every device and for any number of threads.

The function is Threefry-2x32 with 20 rounds (Salmon and others, 2011), which needs only adds, shifts and xor.
"""

import math

from satura.composite import pointwise as pw
from satura.composite import views
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Cast, Iota, Node, Shape

Words = tuple[Node, Node]  # of int32

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_PRECISIONS = {DType.bfloat16: 8, DType.float16: 11, DType.float32: 24, DType.float64: 53}


def threefry(key: Words, counter: Words) -> Words:
    keys = (*key, pw.binary("xor", pw.binary("xor", *key), _PARITY))
    x, y = pw.add(counter[0], keys[0]), pw.add(counter[1], keys[1])
    for turn in range(20):
        by, x = _ROTATIONS[turn % 8], pw.add(x, y)
        y = pw.binary("xor", pw.either(pw.binary("shl", y, by), _top(y, by)), x)
        if turn % 4 == 3:
            n = turn // 4 + 1
            x, y = pw.add(x, keys[n % 3]), pw.add(y, pw.add(keys[(n + 1) % 3], n))
    return x, y


def _top(word: Node, bits: int) -> Node:
    """The highest bits of a word, as a number that is not negative."""
    return pw.both(pw.binary("shr", word, 32 - bits), (1 << bits) - 1)


def words(x: Node) -> Words:
    """The halves of an int64."""
    return pw.cast(x, DType.int32), pw.cast(pw.binary("shr", x, 32), DType.int32)


def derived(key: Words, number: Node) -> Words:
    """A key of its own for each value of the int64 `number`. It is stored, so that no element computes it again."""
    first, second = threefry(key, words(number))
    return Cast(first, first.dtype), Cast(second, second.dtype)


def _drawn(key: Words, shape: Shape) -> Words:
    return threefry(key, words(Iota((math.prod(shape),), 0)))


def uniform(key: Words, shape: Shape, dtype: DType) -> Node:
    """From 0 up to but not including 1, with as many random bits as the type holds."""
    (first, second), bits = _drawn(key, shape), _PRECISIONS[dtype]
    whole = pw.cast(_top(first, min(bits, 26)), dtype.widened)
    if bits > 26:
        whole = pw.add(pw.mul(whole, 2.0 ** (bits - 26)), pw.cast(_top(second, bits - 26), dtype))
    return views.reshape(pw.cast(pw.mul(whole, 2.0**-bits), dtype), shape)


def normal(key: Words, shape: Shape, dtype: DType) -> Node:
    """With a mean of 0 and a deviation of 1, by Box and Muller's transform. It is in at least 32 bits."""
    first, second = (pw.cast(_top(x, 31), dtype.widened) for x in _drawn(key, shape))
    radius = pw.sqrt(pw.mul(pw.log(pw.mul(pw.add(first, 0.5), 2.0**-31)), -2))
    return views.reshape(pw.mul(radius, pw.unary("cos", pw.mul(second, 2 * math.pi * 2.0**-31))), shape)
