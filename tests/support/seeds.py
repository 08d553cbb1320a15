"""Seeds for property tests."""

import pytest


def seeds(quick, every):
    """The first `quick` of them run in `make test`, and the rest in `make test-slow`."""
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, every))]
