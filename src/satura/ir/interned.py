"""Hash-consing: equal terms are one object, so comparing and hashing them costs nothing."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar, cast, dataclass_transform
from weakref import WeakValueDictionary

T = TypeVar("T")

_instances: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


@dataclass_transform(frozen_default=True, eq_default=False)
class _Interning(type):
    def __init__(cls, *args: Any) -> None:
        super().__init__(*args)
        dataclass(frozen=True, eq=False, repr=False)(cast(type, cls))

    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        found = _instances.get(key)
        if found is None:
            found = _instances.setdefault(key, super().__call__(*fields))
        return found


class Interned(metaclass=_Interning):
    """A frozen dataclass with one instance for each tuple of fields. Pass every field, by position."""

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        names: tuple[str, ...] = self.__match_args__
        return type(self), tuple(getattr(self, name) for name in names)

    def derive(self, **attributes: Any) -> None:
        """Record what follows from the fields. Done on construction, it needs no recursion."""
        self.__dict__.update(attributes)


def postorder(roots: Iterable[T], children: Callable[[T], Iterable[T]]) -> list[T]:
    """Everything under `roots`, once, children first. Depth is not limited by Python's stack."""
    order: list[T] = []
    seen: set[T] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        item, expanded = stack.pop()
        if expanded:
            order.append(item)
        elif item not in seen:
            seen.add(item)
            stack.append((item, True))
            stack.extend((child, False) for child in reversed(list(children(item))))
    return order
