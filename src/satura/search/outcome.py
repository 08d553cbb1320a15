"""What is kept of a region's search once it is over."""

from dataclasses import dataclass, field

from satura.rewrite.saturate import Growth
from satura.runtime.plan import Binary
from satura.search.modelled import Candidate


@dataclass
class Outcome:
    """A region's best known program, and how it was found."""

    best: Candidate
    binary: Binary
    uses: int  # how often a call of the graph runs it
    growth: Growth
    ranked: int  # programs that the cost model priced
    timed: int = 0
    seconds: float | None = None  # of the best, measured
    dropped: list[str] = field(default_factory=list)  # for each candidate that failed, how
