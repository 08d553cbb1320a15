"""What the lowering asks of a language. Scalar functions have the same names in all, from each one's prelude."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from math import isfinite
from typing import NamedTuple

import numpy as np

from satura.codegen.writer import Writer
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Constant

TRUE = "true"


class Pointer(NamedTuple):
    name: str
    stored: DType
    shared: bool = False
    written: bool = True
    length: int = 0  # in shared memory
    offset: int | None = None  # bytes into shared memory, or into the bundle


class Dialect(Writer):
    """Source code as it grows. Positions are `int`, or 64 bits wide in a kernel whose tensors need that."""

    wide = False
    resident = 0  # If set, the compiler is to leave registers for this many groups of the kernel, and no more.

    def type(self, dtype: DType) -> str:
        """Of a register."""
        return "i32" if dtype.is_integer and dtype.itemsize < 4 else dtype.widened.value

    def declare(self, name: str, dtype: DType | None, expression: str, mutable: bool = False) -> None:
        """With no `dtype`, a position."""
        raise NotImplementedError

    def array(self, name: str, dtype: DType, length: int) -> None:
        raise NotImplementedError

    def loop(self, counter: str, condition: str) -> AbstractContextManager[None]:
        raise NotImplementedError

    def kernel(self, name: str, pointers: Sequence[Pointer], threads: int, groups: int) -> AbstractContextManager[None]:
        """Declares the pointers, the group's number `task` and the thread's number `tid`."""
        raise NotImplementedError

    def load(self, pointer: Pointer, at: str, count: int, ok: str) -> list[str]:
        """Registers with `count` neighbours. Unless `ok`, no memory is touched, and global memory gives zeros."""
        raise NotImplementedError

    def store(self, pointer: Pointer, at: str, values: Sequence[str], ok: str) -> None:
        raise NotImplementedError

    def barrier(self) -> None:
        raise NotImplementedError

    def fault(self, bit: int) -> None:
        raise NotImplementedError

    def long(self, value: int) -> str:
        raise NotImplementedError

    def let(self, dtype: DType, expression: str, stem: str = "t", mutable: bool = False) -> str:
        name = self.name(stem)
        self.declare(name, dtype, expression, mutable)
        return name

    def number(self, number: Constant) -> str:
        value, dtype = number.value, number.dtype
        if dtype is DType.bool:
            return TRUE if value else "false"
        if dtype is DType.int64:
            return self.long(value)
        if dtype.is_integer:
            return "(-2147483647 - 1)" if value == -(2**31) else str(value)
        tiny, largest = np.finfo(dtype.numpy).tiny, np.finfo(dtype.numpy).max
        if isfinite(value) and (tiny <= abs(value) < largest or number.data == bytes(dtype.itemsize)):
            return f"{dtype.numpy.type(value)!s}{'f' * (dtype is DType.float32)}"
        bits = int.from_bytes(number.data, "little")
        return f"from_bits_{dtype.value}({bits:#x}{'u' if dtype is DType.float32 else 'ull'})"

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        if condition == TRUE:
            yield
        else:
            with self.braces(f"if ({condition})"):
                yield


def both(*conditions: str) -> str:
    return " && ".join(dict.fromkeys(x for x in conditions if x != TRUE)) or TRUE
