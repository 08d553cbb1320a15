"""Chooses the next token from a step's logits, for `satura generate`."""

import math

import numpy as np

from satura.errors import ModelError, OptionError
from satura.ir.dtypes import Array


class Sampler:
    """At temperature 0 the likeliest token. Otherwise a draw from the fewest tokens whose chances sum to `top_p`."""

    def __init__(self, temperature: float = 0, top_p: float = 1, seed: int | None = None) -> None:
        if not 0 <= temperature < math.inf:
            raise OptionError(f"--temperature must be a finite number, 0 or more, not {temperature}")
        if not 0 < top_p <= 1:
            raise OptionError(f"--top-p must be above 0 and at most 1, not {top_p}")
        if seed is not None and seed < 0:
            raise OptionError(f"--seed must be 0 or more, not {seed}")
        self._temperature, self._top_p, self._random = temperature, top_p, np.random.default_rng(seed)

    def __call__(self, logits: Array) -> int:
        best = int(logits.argmax())  # It finds a NaN first, if there is one.
        if not math.isfinite(logits[best]):
            raise ModelError(f"the model gave a logit of {logits[best]}, so no token can be chosen")
        if not self._temperature:
            return best
        with np.errstate(over="ignore"):
            chances = np.exp((logits.astype(np.float64) - logits[best]) / self._temperature)
        total = chances.sum()
        # Tokens below this bound cannot add up to what top_p leaves out, so only the others need sorting.
        tokens = np.flatnonzero(chances > total * (1 - self._top_p) / len(chances) / 2)
        if self._top_p < 1:
            tokens = tokens[np.argsort(-chances[tokens], kind="stable")]
        sums = np.cumsum(chances[tokens])
        sums = sums[: np.searchsorted(sums, self._top_p * total) + 1]
        return int(tokens[np.searchsorted(sums, self._random.random() * sums[-1])])
