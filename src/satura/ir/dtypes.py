"""Element types."""

from __future__ import annotations

from enum import Enum
from typing import Any

import ml_dtypes
import numpy as np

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
        self.numpy: np.dtype[Any] = np.dtype(getattr(ml_dtypes if self.name == "bfloat16" else np, self.name))
        self.itemsize: int = self.numpy.itemsize
        self.is_float = "float" in self.name
        self.is_integer = "int" in self.name

    @property
    def widened(self) -> DType:
        """The type that arithmetic is done in: 16-bit floats are only a way to store float32."""
        return DType.float32 if self.is_float and self.itemsize == 2 else self

    @staticmethod
    def of(dtype: Any) -> DType:
        """The type that stands for a NumPy dtype."""
        found = DType.__members__.get(np.dtype(dtype).name)
        if found is None:
            raise DTypeError(f"dtype {np.dtype(dtype)} is not supported; use one of {', '.join(DType.__members__)}")
        return found

    def __repr__(self) -> str:
        return self.name
