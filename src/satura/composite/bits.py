"""`bitcast`, for the front ends: the bits of a tensor, read as another type. Bytes are in little-endian order."""

from satura.composite import pointwise as pw
from satura.composite import views
from satura.errors import ShapeError
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Binary, Cast, Iota, Node, Unary, View

_INTEGERS = {1: DType.int8, 2: DType.int16, 4: DType.int32, 8: DType.int64}
_REBIAS = (127 - 15) << 10  # The difference between the exponents of float32 and float16, in the bits of the latter.


def bitcast(x: Node, dtype: DType) -> Node:
    """A narrower type adds a last dim for the parts of each element, and a wider one takes the last dim away.

    Kernels hold 16-bit floats as float32, so a NaN of such a type stays a NaN but may not keep its bits.
    """
    if dtype is x.dtype:
        return x
    bits, word = _to_bits(x), _INTEGERS[dtype.itemsize]
    if dtype.itemsize < x.dtype.itemsize:
        shape = (*x.shape, x.dtype.itemsize // dtype.itemsize)
        shifts = pw.mul(pw.cast(Iota(shape, len(x.shape)), bits.dtype), 8 * dtype.itemsize)
        bits = pw.binary("shr", views.unsqueeze(bits, len(x.shape)), shifts)
    elif dtype.itemsize > x.dtype.itemsize:
        count, width = dtype.itemsize // x.dtype.itemsize, 8 * x.dtype.itemsize
        if not x.shape or x.shape[-1] != count:
            raise ShapeError(f"{x.dtype.name} of shape {x.shape} needs a last dim of {count} to be {dtype.name}")
        parts = [pw.cast(views.take_one(bits, len(x.shape) - 1, n), word) for n in range(count)]
        bits = parts.pop()
        for part in reversed(parts):
            bits = pw.either(pw.binary("shl", bits, width), pw.both(part, (1 << width) - 1))
    return _from_bits(pw.cast(bits, word), dtype)


def _to_bits(x: Node) -> Node:
    """The signed integers of the same width."""
    word = _INTEGERS[x.dtype.itemsize]
    match x:
        case _ if not x.dtype.is_float:
            return pw.cast(x, word)
        case View(source, valid=()):
            return x.with_operands((_to_bits(source),))
        # Integers that were only passed through a 16-bit float come back unchanged, even those that make a NaN.
        case Cast(
            Unary("reinterpret", Binary("shl", Cast(bits)) | Binary("or", Binary("shl", Binary("shr", Cast(bits)))))
        ) if bits.dtype is word and _from_bits(bits, x.dtype) is x:
            return bits
    bits = Unary("reinterpret", pw.widen(x))
    if x.dtype is DType.bfloat16:
        # The value may not have been rounded yet. This rounds it to even, and leaves one that has been as it is.
        odd = pw.both(pw.binary("shr", bits, 16), 1)
        bits = pw.binary("shr", pw.add(bits, pw.add(odd, 0x7FFF)), 16)
    elif x.dtype is DType.float16:
        rounded = pw.widen(Cast(pw.widen(x), x.dtype))
        size = pw.absolute(rounded)
        upper = pw.binary("shr", Unary("reinterpret", size), 13)
        large = pw.where(pw.lt(size, 2.0**16), pw.sub(upper, _REBIAS), pw.both(upper, 0x7FFF))
        magnitude = pw.where(pw.lt(size, 2.0**-14), pw.cast(pw.mul(size, 2.0**24), DType.int32), large)
        bits = pw.either(magnitude, pw.both(pw.binary("shr", bits, 16), 0x8000))
    return pw.cast(bits, word)


def _from_bits(bits: Node, dtype: DType) -> Node:
    if not dtype.is_float:
        return pw.cast(bits, dtype)
    if dtype.itemsize > 2:
        return Unary("reinterpret", bits)
    bits = pw.cast(bits, DType.int32)
    if dtype is DType.bfloat16:
        return pw.cast(Unary("reinterpret", pw.binary("shl", bits, 16)), dtype)
    size = pw.both(bits, 0x7FFF)
    large = pw.binary("shl", pw.add(size, pw.where(pw.lt(size, 0x7C00), pw.cast(_REBIAS, size.dtype), 2 * _REBIAS)), 13)
    small = Unary("reinterpret", pw.mul(pw.cast(size, DType.float32), 2.0**-24))
    sign = pw.binary("shl", pw.binary("shr", bits, 15), 31)
    return pw.cast(Unary("reinterpret", pw.either(sign, pw.where(pw.lt(size, 0x400), small, large))), dtype)
