"""Chooses the next token from a step's logits."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

import numpy as np

from satura.errors import ModelError, OptionError
from satura.ir.dtypes import Array

# For each number among the choices: its type, its test, and what that asks for.
_NUMBERS: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "tokens": (Integral, lambda x: x >= 1, "a whole number, 1 or more"),
    "temperature": (Real, lambda x: 0 <= x < math.inf, "a finite number, 0 or more"),
    "top_p": (Real, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "top_k": (Integral, lambda x: x >= 0, "a whole number, 0 or more"),
    "min_p": (Real, lambda x: 0 <= x <= 1, "from 0 to 1"),
    "repetition_penalty": (Real, lambda x: 0 < x < math.inf, "a finite number above 0"),
    "seed": (Integral, lambda x: x >= 0, "a whole number, 0 or more"),
}


@dataclass(frozen=True)
class Choices:
    """What a user may set for a generation, checked. See docs/generate.md for what each one means."""

    tokens: int | None = None
    system: str | None = None
    raw: bool = False
    stop: str | Sequence[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, (kind, holds, wanted) in _NUMBERS.items():
            value = getattr(self, name)
            if value is not None and (isinstance(value, bool) or not isinstance(value, kind) or not holds(value)):
                raise OptionError(f"{name} must be {wanted}, not {value!r}")
        if not isinstance(self.stop, str | Sequence | None) or not all(x and isinstance(x, str) for x in self.stops):
            raise OptionError(f"stop must be a text or a list of texts, and none empty, not {self.stop!r}")

    @staticmethod
    def parse(given: Mapping[str, Any]) -> "Choices":
        names = [field.name for field in fields(Choices)]
        for name in given.keys() - names:
            raise OptionError(f"unknown option {name!r}; the options are {', '.join(names)}")
        return Choices(**given)

    @property
    def stops(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or ()

    def sampler(self) -> "Sampler":
        """Whoever narrows the draws means to draw, so the temperature is then 1 unless it is given."""
        draws = any(x is not None for x in (self.top_p, self.top_k, self.min_p))
        temperature = float(draws) if self.temperature is None else self.temperature
        return Sampler(temperature, self.top_p or 1, self.seed, self.top_k or 0, self.min_p or 0)


class Sampler:
    """At temperature 0 the likeliest token. Otherwise a draw, narrowed in transformers' order: by k, by p, by min-p."""

    def __init__(
        self, temperature: float = 0, top_p: float = 1, seed: int | None = None, top_k: int = 0, min_p: float = 0
    ) -> None:
        self._temperature, self._top_p, self._top_k, self._min_p = temperature, top_p, top_k, min_p
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: Array) -> int:
        best = int(logits.argmax())  # It finds a NaN first, if there is one.
        if not math.isfinite(logits[best]):
            raise ModelError(f"the model gave a logit of {logits[best]}, so no token can be chosen")
        if not self._temperature:
            return best
        with np.errstate(over="ignore"):
            chances = np.exp((logits.astype(np.float64) - logits[best]) / self._temperature)
        if 0 < self._top_k < len(logits):
            chances[logits < np.partition(logits, -self._top_k)[-self._top_k]] = 0
        total = chances.sum()
        # Tokens below this bound cannot add up to what top_p leaves out, so only the others need sorting.
        tokens = np.flatnonzero(chances > total * (1 - self._top_p) / len(chances) / 2)
        tokens = tokens[chances[tokens] >= self._min_p]  # The likeliest has a chance of 1 here.
        if self._top_p < 1:
            tokens = tokens[np.argsort(-chances[tokens], kind="stable")]
        sums = np.cumsum(chances[tokens])
        sums = sums[: np.searchsorted(sums, self._top_p * total) + 1]
        return int(tokens[np.searchsorted(sums, self._random.random() * sums[-1])])
