"""The element types that all three IRs use, and their NumPy equivalents."""

from __future__ import annotations

from enum import Enum
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from satura.errors import DTypeError


class DType(Enum):
    """An element type. Its value is the short name used in printed and generated code."""

    bool = "bool"
    uint8 = "u8"
    int8 = "i8"
    int16 = "i16"
    int32 = "i32"
    int64 = "i64"
    float16 = "f16"
    bfloat16 = "bf16"
    float32 = "f32"
    float64 = "f64"

    def __init__(self, _: str) -> None:
        self.itemsize: int = 2 if self.name == "bfloat16" else np.dtype(self.name).itemsize
        self.is_float = "float" in self.name
        self.is_integer = "int" in self.name

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return numpy_dtype(self.name)

    @property
    def widened(self) -> DType:
        """The type that arithmetic is done in: 16-bit floats are only a way to store float32."""
        return DType.float32 if self.is_float and self.itemsize == 2 else self

    @staticmethod
    def of(dtype: Any) -> DType:
        """The type that stands for a NumPy dtype."""
        if isinstance(dtype, str) and dtype == "bfloat16":  # NumPy knows this name only once ml_dtypes is imported.
            return DType.bfloat16
        found = DType.__members__.get(np.dtype(dtype).name)
        if found is None:
            raise DTypeError(f"dtype {np.dtype(dtype)} is not supported; use one of {', '.join(DType.__members__)}")
        return found

    def __repr__(self) -> str:
        return self.name


Array = NDArray[Any]


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name not in np.sctypeDict:
        # This teaches NumPy the name. It is late, because release 0.7 takes over a second to import.
        import ml_dtypes  # noqa: F401
    return np.dtype(name)
