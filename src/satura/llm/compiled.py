"""A compiled model as plain data, which `building` makes, `model_cache` stores and `decoder` runs."""

from dataclasses import dataclass

from satura.ir.dtypes import Array
from satura.llm.formats import Stored
from satura.plan.plan import Plan

BLOCK = 32  # positions. Attention reads whole blocks, and keys are interleaved within one as a panel's rows are.
CHUNK = 256  # tokens of a prompt that a CPU reads at once
# The numbers of the plans' symbols. `ROWS` counts a chunk's tokens or a batch's sequences. The others count blocks:
# those that attention reads and those after them, first in layers that keep all positions, and then in windows.
ROWS, READ, SPARE, NEAR, NEAR_SPARE = range(5)


@dataclass(frozen=True)
class Kept:
    """A tensor that a sequence keeps: keys or values, with this shape for each position, or else a recurrent state."""

    shape: tuple[int, ...]
    window: int = 0  # how many positions its layer sees, if not all
    is_state: bool = False


@dataclass(frozen=True)
class Task:
    """What a plan is for."""

    name: str  # "prompt", "step" or "batch"
    cache: str  # the format of keys and values
    sizes: tuple[int, int] | None = None  # of the prompt and of the cache, if the plan serves only those


@dataclass(frozen=True)
class Phase:
    """A plan of the tokens, four numbers as in `tracing.Where`, and the kept tensors. It gives the logits."""

    plan: Plan
    kept: tuple[Kept, ...]
    weights: dict[int, tuple[int, int]]  # for an input, its start and its end among the model's bytes
    constants: dict[int, bytes]  # the inputs that the model's code computes, such as a table of frequencies
    explanation: str
    drivers: tuple[bytes, ...]  # builds of the CPU's launcher


@dataclass(frozen=True)
class Weights:
    table: dict[str, Stored]  # by the names in the model's `state_dict`
    data: Array  # bytes
