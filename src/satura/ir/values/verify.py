"""The verifier of values. `egraph` checks a region's roots before it saturates; a fault is a bug in Satura."""

from collections.abc import Sequence

from satura.errors import ScheduleError
from satura.ir.values.nodes import Update, Value, Write


def verify(roots: Sequence[Value]) -> None:
    """Raise ScheduleError unless each root stores a value, at a place that tells all of that value's axes apart."""
    for root in roots:
        if not isinstance(root, Write | Update):
            raise ScheduleError(f"the root {root} stores nothing")
        bound = root.target.axes if isinstance(root, Write) else root.order
        if loose := root.axes.difference(bound):
            raise ScheduleError(f"nothing binds the axes {sorted(loose, key=repr)} of {root}")
