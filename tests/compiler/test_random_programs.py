"""The full pipeline against the reference, on random programs."""

from random import Random

import numpy as np
import pytest
from extraction import assert_matches_reference, random_program, random_term, run, trace
from programs import random_function
from seeds import seeds

from satura.compiler.pipeline import compile_graph
from satura.options import Options


@pytest.mark.parametrize("seed", seeds(40, 900))
def test_a_randomly_extracted_program_matches_the_reference(seed):
    random = Random(seed)
    function, arrays = random_function(random)
    graph, inputs = trace(function, *arrays)
    found = run(graph, inputs, lambda space: random_program(*random_term(space, random), random))
    assert_matches_reference(graph, inputs, found)


@pytest.mark.parametrize("seed", seeds(8, 100))
def test_a_searched_program_matches_the_reference(seed):
    function, arrays = random_function(Random(-1 - seed))
    graph, inputs = trace(function, *arrays)
    executable = compile_graph(graph, Options(budget=0)).bind(dict(enumerate(inputs[2:], 2)))
    assert_matches_reference(graph, inputs, executable.run([array.ctypes.data for array in arrays]))


def test_the_comparison_sees_an_error_in_small_results():
    x = np.random.default_rng(0).standard_normal((9, 30), np.float32)
    graph, inputs = trace(lambda x: x.softmax(-1) * 1e-6, x)
    right = (np.exp(x) / np.exp(x).sum(-1, keepdims=True) * 1e-6).astype(np.float32)
    assert_matches_reference(graph, inputs, [right])
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_matches_reference(graph, inputs, [right * np.float32(1.001)])
