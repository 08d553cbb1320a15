"""Hash-consing, for the nodes of every IR: equal terms are one object, so they compare and hash by identity."""

from dataclasses import dataclass
from typing import Any, cast, dataclass_transform
from weakref import WeakValueDictionary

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
        """Set attributes that follow from the fields. Doing so on construction avoids recursion down deep DAGs."""
        self.__dict__.update(attributes)
