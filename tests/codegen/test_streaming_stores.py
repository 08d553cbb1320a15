"""Results that are stored past the caches."""

from dataclasses import replace

import numpy as np
import pytest
from extraction import trace

from satura.compiler import pipeline
from satura.options import Options
from satura.targets.host import host


@pytest.mark.parametrize("columns", [1024, 1001])
@pytest.mark.parametrize(("l3", "streams"), [(1 << 20, True), (64 << 20, False)])
def test_only_a_result_that_no_cache_would_hold_is_streamed(columns, l3, streams, monkeypatch):
    monkeypatch.setattr(pipeline, "describe", lambda _: replace(host(), caches=(32 << 10, 256 << 10, l3)))
    x = np.random.default_rng(0).standard_normal((700, columns), np.float32)
    compiled = pipeline.compile_graph(trace(lambda x: x - x.max(-1, keepdim=True), x)[0], Options(budget=0))
    assert ("past the caches" in compiled.explain()) == streams
    np.testing.assert_array_equal(compiled.bind({}).run([x.ctypes.data])[0], x - x.max(-1, keepdims=True))
