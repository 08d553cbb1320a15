"""A user's predefined op as plain data. `register_op` makes it, and matching, costing and codegen read it."""

from dataclasses import dataclass

from satura.ir.dtypes import DType


@dataclass(frozen=True)
class OpSpec:
    """Its axes are letters, as in an einsum. Its tensors are its operands and then its result."""

    name: str
    source: str
    tensors: tuple[tuple[str, DType], ...]  # the letters of each, outermost first, and its type in memory
    reduced: str  # The letters that the op reduces over. One call covers all of such an axis.
    tile_limits: tuple[tuple[str, range], ...]  # the lengths that a call may be given, for letters with a limit
    cycles: float | None  # the cost of each combination of positions on its axes

    @property
    def letters(self) -> str:
        return "".join(dict.fromkeys("".join(letters for letters, _ in self.tensors)))

    def lengths(self, letter: str) -> range | None:
        return dict(self.tile_limits).get(letter)

    def __str__(self) -> str:
        """The name is quoted, so that one with spaces or line breaks cannot break up a report."""
        return f"op {self.name!r}"
