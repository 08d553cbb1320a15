"""The sizes past which the ONNX front end refuses a model. docs/onnx.md states them."""

from functools import partial

from satura.errors import UnsupportedError

STATIC_ELEMENTS = 64  # in an input whose values are read while compiling
FLAGS = 2  # inputs of one bool, up to which a branch on them gets a plan for each side
EVALUATED = 1 << 24


class LimitError(UnsupportedError):
    """The model is refused as a whole, and no other runtime is tried for it."""


def _check(limit: int, count: int, things: str) -> None:
    if count > limit:
        raise LimitError(f"the model needs {count:,} {things}, and the limit is {limit:,}")


check_ops = partial(_check, 50_000, things="ops")
check_depth = partial(_check, 32, things="levels of functions and subgraphs")
check_rank = partial(_check, 16, things="dims in a tensor")
check_elements = partial(_check, 1 << 32, things="elements in a tensor")
check_evaluated = partial(_check, EVALUATED, things="elements computed while compiling")
