"""The interface between the GPU printer and a language, which cpp.py and wgsl.py implement.

Scalar functions are no part of it: each language's prelude defines them under the same names.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from math import isfinite
from typing import NamedTuple

import numpy as np

from satura.codegen.writer import Writer
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Constant
from satura.ir.sizes import Symbol

TRUE = "true"


class Pointer(NamedTuple):
    """An array that a kernel accesses, in global or in shared memory."""

    name: str
    stored: DType
    shared: bool = False
    written: bool = True
    length: int = 0  # in shared memory
    offset: int | None = None  # bytes into shared memory, or into the bundle
    fixed: bool = False  # whether no kernel of a call writes it


class LaunchShape(NamedTuple):
    groups: int
    threads: int  # in each group
    least_resident: int  # If set, the compiler need leave registers for only this many groups on a multiprocessor.
    maps: int | None = None  # how many tensor maps it takes, if its program uses warpgroups
    overlaps: bool = False  # whether it may start before the kernel before it has ended
    symbols: tuple[Symbol, ...] = ()  # whose values it is given


class Dialect(Writer):
    """Writes source code in one language."""

    wide = False  # whether positions take 64 bits in the kernel that is being written
    launches_alone = True  # whether that kernel is a launch of its own, and no part of a megakernel
    divides_quickly = False  # whether its prelude has `quick_div_f32`

    def type(self, dtype: DType) -> str:
        """The type of a register that holds `dtype`."""
        return "i32" if dtype.is_integer and dtype.itemsize < 4 else dtype.widened.value

    def declare(self, name: str, dtype: DType | None, expression: str, mutable: bool = False) -> None:
        """Declare a variable. With no `dtype` it is a position."""
        raise NotImplementedError

    def array(self, name: str, dtype: DType, length: int) -> None:
        raise NotImplementedError

    def loop(self, counter: str, condition: str) -> AbstractContextManager[None]:
        raise NotImplementedError

    def kernel(self, name: str, pointers: Sequence[Pointer], shape: LaunchShape) -> AbstractContextManager[None]:
        """Open a kernel, and declare its symbols and pointers, the group's number `task` and the thread's, `tid`."""
        raise NotImplementedError

    def load(self, pointer: Pointer, at: str, count: int, ok: str) -> list[str]:
        """Load `count` adjacent elements. Where `ok` is false no memory is accessed, and global memory gives zeros."""
        raise NotImplementedError

    def store(self, pointer: Pointer, at: str, values: Sequence[str], ok: str) -> None:
        raise NotImplementedError

    def barrier(self) -> None:
        raise NotImplementedError

    def fault(self, bit: int) -> None:
        raise NotImplementedError

    def long(self, value: int) -> str:
        """A 64-bit integer literal."""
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


def all_of(*conditions: str) -> str:
    return " && ".join(dict.fromkeys(x for x in conditions if x != TRUE)) or TRUE
