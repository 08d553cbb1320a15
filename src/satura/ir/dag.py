"""The one traversal and the one rewriter of DAGs, which every pass over graphs or over values uses."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar


class Rewritable(Protocol):
    """A node of any IR that `rewrite` can rebuild."""

    @property
    def operands(self) -> tuple[Any, ...]: ...
    def with_operands(self, operands: tuple[Any, ...]) -> Any: ...


T = TypeVar("T")
N = TypeVar("N", bound=Rewritable)


def postorder(roots: Iterable[T], children: Callable[[T], Iterable[T]]) -> list[T]:
    """Everything under `roots`, once, children first. Depth is not limited by Python's stack."""
    order: list[T] = []
    seen: set[T] = set()
    path: list[T] = []
    pending = [iter(roots)]  # the roots that are left, and then the children that are left of each item on the path
    while pending:
        for item in pending[-1]:
            if item not in seen:
                seen.add(item)
                path.append(item)
                pending.append(iter(children(item)))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def rewrite(
    roots: Sequence[N],
    rule: Callable[[N, N], N] = lambda _, new: new,
    done: dict[N, N] | None = None,
    is_leaf: Callable[[N], bool] = lambda _: False,
) -> list[N]:
    """`roots`, rebuilt from the leaves up.

    `rule(old, new)` gets the original node and its copy on the rewritten operands, and returns the replacement.
    `done` maps nodes to known replacements, and is filled with the rest. The walk stops at those nodes and at leaves.
    """
    done = {} if done is None else done
    for old in postorder(roots, lambda node: () if node in done or is_leaf(node) else node.operands):
        if old not in done:
            done[old] = rule(old, old if is_leaf(old) else old.with_operands(tuple(done[x] for x in old.operands)))
    return [done[root] for root in roots]
