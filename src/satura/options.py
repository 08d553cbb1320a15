"""The options of a compilation, checked. Each way in parses the user's, and hands them to `compiler.pipeline`."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from satura.errors import OptionError

# Targets that need no hardware, each with the name of the data file that describes it.
EMULATED = {"cuda:emulated": "h100", "metal:emulated": "m2"}
DESCRIBED = {
    "cuda:h100": "h100",
    "cuda:a100": "a100",
    "cuda:rtx4090": "rtx4090",
    "metal:m2": "m2",
    "webgpu:baseline": "webgpu",
}
TARGETS = ("cpu", "cuda", "webgpu", "metal", *EMULATED, *DESCRIBED)


def check_target(target: object) -> None:
    if not isinstance(target, str) or not (target in TARGETS or re.fullmatch(r"cuda:(0|[1-9][0-9]{0,3})", target)):
        raise OptionError(f"unknown device {target!r}; the devices are {', '.join(TARGETS)}, and cuda:N")


def check_seed(seed: object) -> None:
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= int(seed) < 2**64):
        raise OptionError(f"seed must be an integer from 0 up to 2^64, not {seed!r}")


@dataclass(frozen=True)
class Options:
    """See docs/usage.md for what each one means."""

    device: str | None = None  # None means the device that the inputs are on
    budget: float = 10.0
    freeze: bool = False
    strict: bool = False
    tolerance: float = 0.0
    cluster: str | None = None
    background: bool = False
    seed: int | None = None
    tf32: bool = False  # No user passes this. It says that the framework's own settings allow TF32.
    tf32_weights: frozenset[tuple[int, ...]] = frozenset()  # Or only for products with frozen tensors of these shapes.
    # Nor this. A tolerance is checked on these too. Each has arrays for some of a graph's inputs, by position.
    further: tuple[Mapping[int, Any], ...] = field(default=(), compare=False, repr=False)

    def __post_init__(self) -> None:
        check_seed(self.seed)
        if self.device is not None:
            check_target(self.device)
        if isinstance(self.budget, bool) or not isinstance(self.budget, Real) or not 0 <= self.budget < math.inf:
            raise OptionError(f"budget must be a finite number of seconds, 0 or more, not {self.budget!r}")
        if isinstance(self.tolerance, bool) or not isinstance(self.tolerance, Real) or not 0 <= self.tolerance < 1:
            raise OptionError(f"tolerance must be a relative error from 0 up to 1, not {self.tolerance!r}")
        if self.cluster is not None and not (isinstance(self.cluster, str) and self.cluster):
            raise OptionError(f"cluster must be the address of a Dask scheduler, not {self.cluster!r}")
        for name in ("freeze", "strict", "background"):
            if not isinstance(getattr(self, name), bool):
                raise OptionError(f"{name} must be True or False, not {getattr(self, name)!r}")

    @staticmethod
    def parse(given: Mapping[str, Any], under_torch_compile: bool = False) -> "Options":
        if given.get("background") and not under_torch_compile:
            raise OptionError("background is only for torch.compile, where PyTorch can run the graph meanwhile")
        if given.get("seed") is not None and under_torch_compile:
            raise OptionError("seed is for ONNX models; under torch.compile, torch.manual_seed decides random numbers")
        names = [x.name for x in fields(Options) if x.name not in ("tf32", "tf32_weights", "further")]
        for name in given:
            if name not in names:
                raise OptionError(f"unknown option {name!r}; the options are {', '.join(names)}")
        return Options(**given)
