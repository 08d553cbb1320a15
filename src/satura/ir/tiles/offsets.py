"""What the offsets of a tile program's lookups are known to be like, for the CPU's model and its printer."""

from functools import lru_cache

from satura.ir.tiles.nests import Buffer
from satura.ir.values.nodes import Load, Value, walk


@lru_cache(maxsize=1 << 12)
def is_regular(offset: Value) -> bool:
    """Whether no data of a call goes into it, as in resizing and padding. Neighbours then tend to read neighbours."""
    values = walk([offset])
    stored = (x.value for x in values if isinstance(x, Buffer))
    return all(x.frozen for x in values if isinstance(x, Load)) and all(map(is_regular, stored))
