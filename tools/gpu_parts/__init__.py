"""The parts of gpu_check.py.

Each has `cases(setting)`, functions by name that give a row or raise; the `COLUMNS` of those rows; `verdicts(rows)`;
and `TIMES`, which says that its cases are generators: they yield once when they are ready to be timed, and then have
the machine to themselves.
"""

import sys
from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path += [str(Path(__file__).parents[2] / "tests" / x) for x in ("support", "codegen")]  # for their programs

Row = dict[str, Any]
Timed = Generator[None, None, Row]
Case = Callable[[], Row | Timed]


@dataclass(frozen=True)
class Setting:
    device: str
    real: bool  # whether a GPU runs the kernels
    budget: float
    profiles: bool = False  # whether the race lists the time of each kernel

    @property
    def on_cuda(self) -> bool:
        return self.real and self.device.startswith("cuda")

    def size(self, full: int, small: int) -> int:
        return full if self.real else small


def verdict(what: str, found: float, goal: float) -> str:
    return f"{what}: {found:.2f}, which {'meets' if found >= goal else 'misses'} the goal of {goal}."
