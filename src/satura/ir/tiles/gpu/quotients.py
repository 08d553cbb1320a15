"""Finds the divisions that need not be exact to the last bit. Pricing and printing both ask here."""

from functools import lru_cache

from satura.ir.dtypes import DType
from satura.ir.tiles.program import Block
from satura.ir.values.nodes import Apply, Value


@lru_cache(maxsize=1 << 12)
def rounded_quotients(block: Block) -> frozenset[Value]:
    """The quotients of float32 that a block only rounds to 16 bits."""
    found = {x for x in block.values if isinstance(x, Apply) and x.fn == "div" and x.dtype is DType.float32}
    others = (x for x in block.values if not (isinstance(x, Apply) and x.fn in ("f16", "bf16")))
    return frozenset(found.difference([block.expression], *(x.operands for x in others)))
