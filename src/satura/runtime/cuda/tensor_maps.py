"""Has the driver encode the tensor maps that bulk copies read through. recording.py passes them to kernels."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver

from satura.ir.tiles.gpu.warpgroups import TensorMap
from satura.runtime.cuda.status import checked
from satura.runtime.memory import aligned

_BYTES, _ALIGNMENT = 128, 128
_SINCE = 12000  # the release of CUDA whose form of the functions is meant
_POINTER, _NUMBER = ctypes.c_void_p, ctypes.c_uint32


@functools.cache
def _function(name: str, *types: Any) -> Callable[..., int]:
    """The bindings would put a map in a Python object, which is not aligned as the driver needs. So they are bypassed."""
    address = checked(driver.cuGetProcAddress(name.encode(), _SINCE, 0)[:2])
    return ctypes.CFUNCTYPE(ctypes.c_int, *types)(int(address))


def _array(kind: Any, values: Sequence[int]) -> Any:
    return (kind * len(values))(*values)


class EncodedMap:
    """A map whose tensor may move. The context must be current."""

    def __init__(self, described: TensorMap) -> None:
        self._described, self._memory, self._is_encoded = described, aligned(_BYTES + _ALIGNMENT), False
        self.address = -(-self._memory.ctypes.data // _ALIGNMENT) * _ALIGNMENT

    def point_at(self, tensor: int) -> None:
        start = tensor + self._described.offset
        if self._is_encoded:
            status = _function("cuTensorMapReplaceAddress", _POINTER, _POINTER)(self.address, start)
        else:
            status = self._encode(start)
        if status:
            checked((driver.CUresult(status),))
        self._is_encoded = True

    def _encode(self, start: int) -> int:
        described = self._described
        kind = "TFLOAT32" if described.rounds else f"UINT{8 * described.stored.itemsize}"
        swizzle = described.box[0] * described.stored.itemsize
        return _function("cuTensorMapEncodeTiled", _POINTER, _NUMBER, _NUMBER, *[_POINTER] * 5, *[_NUMBER] * 4)(
            self.address,
            int(getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}")),
            len(described.sizes),
            start,
            _array(ctypes.c_uint64, described.sizes),
            _array(ctypes.c_uint64, described.strides),
            _array(_NUMBER, described.box),
            _array(_NUMBER, [1] * len(described.box)),  # No element is skipped.
            int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}B")),
            int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),  # which means zeros
        )
