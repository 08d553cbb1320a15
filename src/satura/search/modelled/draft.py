"""What the modelled search knows of a region, as plain data. A later search of that region goes on from it, and so does
one of the same structure at other sizes."""

from collections.abc import Iterable, Mapping
from math import log

from msgspec import Struct

from satura.ir.values.bands import bands
from satura.partition.naming import name_axes
from satura.search.modelled.saved_choices import SavedChoices
from satura.search.problem import Problem


class Draft(Struct, frozen=True):
    sizes: dict[str, int]  # of the region's axes
    choices: tuple[SavedChoices, ...]  # the winner, and then the leaders of other families
    seconds: float  # predicted for the winner
    effort: float  # the share of a full search that it has been granted
    ranked: int  # candidates that the cost model priced
    operations: float = 0.0  # that the winner makes in a call

    def covers(self, effort: float) -> bool:
        """Whether it is too near that effort for a further search to be worth starting."""
        return 2 * self.effort > effort


def axis_sizes(problem: Problem) -> dict[str, int]:
    return {axis.name: axis.size for band in bands(name_axes(problem.body)) for axis in band}


def nearest(drafts: Iterable[Draft], sizes: Mapping[str, int]) -> Draft | None:
    """Of some drafts of one structure, the one whose axes differ from `sizes` by the smallest factors."""
    return min(drafts, key=lambda x: sum(abs(log(x.sizes[axis] / size)) for axis, size in sizes.items()), default=None)
