"""The options of a compilation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from satura.errors import OptionError


@dataclass(frozen=True)
class Options:
    """See docs/usage.md for what each one means."""

    device: str = "cpu"
    budget: float = 10.0
    freeze: bool = False
    strict: bool = False
    tolerance: float = 0.0
    cluster: str | None = None

    def __post_init__(self) -> None:
        if self.device != "cpu":
            raise OptionError(f"device {self.device!r} is not available; the only device is 'cpu'")
        if isinstance(self.budget, bool) or not isinstance(self.budget, Real) or not 0 <= self.budget < math.inf:
            raise OptionError(f"budget must be a finite number of seconds, 0 or more, not {self.budget!r}")
        if isinstance(self.tolerance, bool) or not isinstance(self.tolerance, Real) or not 0 <= self.tolerance < 1:
            raise OptionError(f"tolerance must be a relative error from 0 up to 1, not {self.tolerance!r}")
        if self.cluster is not None and not (isinstance(self.cluster, str) and self.cluster):
            raise OptionError(f"cluster must be the address of a Dask scheduler, not {self.cluster!r}")
        for name in ("freeze", "strict"):
            if not isinstance(getattr(self, name), bool):
                raise OptionError(f"{name} must be True or False, not {getattr(self, name)!r}")

    @staticmethod
    def parse(given: Mapping[str, Any]) -> "Options":
        names = [field.name for field in fields(Options)]
        for name in given:
            if name not in names:
                raise OptionError(f"unknown option {name!r}; the options are {', '.join(names)}")
        return Options(**given)
