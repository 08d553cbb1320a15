import os

import ml_dtypes
import numpy as np
import pytest
import torch

from satura.runtime.memory import HUGE_PAGE, OutputPool, aligned


@pytest.mark.parametrize("nbytes", [0, 1, 1000, HUGE_PAGE, 2 * HUGE_PAGE + 1])
def test_aligned(nbytes):
    block = aligned(nbytes)
    block[:] = 7
    assert (block.shape, block.dtype) == ((nbytes,), np.uint8)
    assert block.ctypes.data % 64 == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_share_a_large_block():
    block = aligned(HUGE_PAGE)
    block[0] = 1
    if (child := os.fork()) == 0:
        block[0] = 2
        os._exit(0)
    os.waitpid(child, 0)
    assert block[0] == 1


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (5, 7), (HUGE_PAGE,)])
@pytest.mark.parametrize("dtype", [np.bool_, np.float32, ml_dtypes.bfloat16])
def test_an_output_is_an_ordinary_array(shape, dtype):
    array, address = OutputPool(shape, np.dtype(dtype)).take()
    array[...] = 1
    assert (array.shape, array.dtype, array.ctypes.data) == (shape, dtype, address)
    assert array.flags.c_contiguous
    assert address % 64 == 0


@pytest.mark.parametrize(
    "hold",
    [
        lambda array: array,
        lambda array: array[1:].T[::2].view(np.int32),
        lambda array: array.base,
        memoryview,
        lambda array: torch.from_numpy(array)[1:].t(),
        torch.from_dlpack,
        np.from_dlpack,
        lambda array: array.__dlpack__(),
    ],
    ids=["itself", "view of a view", "base", "memoryview", "from_numpy", "torch dlpack", "numpy dlpack", "capsule"],
)
def test_memory_is_recycled_only_once_nothing_refers_to_it(hold):
    pool = OutputPool((4, 4), np.dtype(np.float32))
    array, address = pool.take()
    array[...] = 42
    incumbent = hold(array)
    del array
    other, other_address = pool.take()
    other[...] = 0
    assert other_address != address
    del incumbent
    again, again_address = pool.take()
    assert again_address == address
    assert (again == 42).all()


def test_outputs_held_beyond_the_pool_stay_intact_and_do_not_clog_it():
    pool = OutputPool((100,), np.dtype(np.int64))
    held = []
    for number in range(20):
        held.append(pool.take()[0])
        held[-1][:] = number
    pool.take()[0][:] = -1
    assert (pool.take()[0] == -1).all()
    assert [set(array) for array in held] == [{number} for number in range(20)]
