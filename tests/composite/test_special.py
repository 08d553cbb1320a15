"""The special functions that are computed in their operand's own type, as native code against SciPy."""

from functools import partial

import numpy as np
import pytest
from scipy import special as scipy

from satura.compiler.pipeline import compile_graph
from satura.composite import reductions, special
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Graph, Input
from satura.options import Options

FUNCTIONS = {
    "erfinv": special.erfinv,
    "ndtri": special.ndtri,
    "i0e": partial(special.scaled_bessel, order=0),
    "i1e": partial(special.scaled_bessel, order=1),
}


@pytest.mark.parametrize("dtype", [DType.float32, DType.float64], ids=repr)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_close_over_the_whole_range(name, dtype):
    info = np.finfo(dtype.numpy)
    small = np.geomspace(4 * info.tiny, 1, 2000)
    sizes = np.concatenate([small, 1 - small, 1 / small, np.linspace(0, 1, 1001), np.linspace(0, 30, 1001), [np.nan]])
    x = np.concatenate([sizes, -sizes, [np.inf]]).astype(dtype.numpy)
    source = Input(0, x.shape, dtype, False)
    executable = compile_graph(Graph((source,), (FUNCTIONS[name](source),)), Options(budget=0)).bind({})
    [found] = executable.run([x.ctypes.data])
    np.testing.assert_allclose(found, getattr(scipy, name)(x.astype(np.float64)), rtol=12 * info.eps)


@pytest.mark.parametrize("dtype", [DType.float32, DType.float64], ids=repr)
def test_exp2_is_exact_at_whole_numbers_and_close_between(dtype):
    whole = np.concatenate([np.arange(-1100, 1100), [-np.inf, np.inf, np.nan, 1e30, -1e30]])
    x = np.stack([whole, whole + 0.37]).astype(dtype.numpy)
    source = Input(0, x.shape, dtype, False)
    [found] = compile_graph(Graph((source,), (special.exp2(source),)), Options(budget=0)).bind({}).run([x.ctypes.data])
    with np.errstate(over="ignore"):
        wanted, info = np.exp2(x.astype(np.float64)).astype(x.dtype), np.finfo(x.dtype)
    np.testing.assert_array_equal(found[0], wanted[0])
    np.testing.assert_allclose(found[1], wanted[1], rtol=3 * info.eps, atol=info.smallest_subnormal)


@pytest.mark.parametrize("device", ["cpu", "metal:emulated"])
def test_logcumsumexp_stays_accurate_while_its_maximum_keeps_rising(device):
    x = np.linspace(0, 3, 200_000 if device == "cpu" else 300, dtype=np.float32)
    source = Input(0, x.shape, DType.float32, False)
    compiled = compile_graph(Graph((source,), (reductions.logcumsumexp(source, 0),)), Options(device, budget=0))
    [found] = compiled.bind({}).run([x.ctypes.data])
    np.testing.assert_allclose(found, np.logaddexp.accumulate(x.astype(np.float64)), rtol=1e-6, atol=1e-6)
