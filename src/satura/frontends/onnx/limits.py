"""The sizes past which a model is refused. docs/onnx.md states them."""

from satura.errors import UnsupportedError

OPS = 50_000  # in the file, and again after functions are expanded and loops unrolled
NESTING = 32  # of subgraphs and functions
RANK = 16
ELEMENTS = 1 << 32  # in a tensor
KNOWN_ELEMENTS = 1 << 24  # in a tensor that is computed while compiling
DECIDING_ELEMENTS = 64  # in an input whose values decide a shape or a branch


def check(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise UnsupportedError(f"the model needs {count:,} {things}, and the limit is {limit:,}")
