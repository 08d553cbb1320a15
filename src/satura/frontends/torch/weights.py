"""Finds the tensors that are an exported module's weights now, however it has been loaded or converted since.
`exported.py` sets up the look-up, and `CompiledModule` does it in each call.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import getitem
from typing import Any

import torch
from torch import nn

from satura.errors import UnsupportedError


@contextmanager
def with_aliases(module: nn.Module) -> Iterator[None]:
    """Temporarily replace the module's weights by aliases of them, for export to see.

    Export leaves weak references to the tensors that it saw, and `swap_tensors` refuses a tensor that has one.
    """
    tables: list[Any] = [table for part in module.modules() for table in (part._parameters, part._buffers)]
    plain = (torch.Tensor, nn.Parameter)
    held = [(table, name, x) for table in tables for name, x in table.items() if type(x) in plain]
    held = [(table, name, x) for table, name, x in held if x.layout is torch.strided and not x.is_inference()]
    aliases = {id(x): torch.Tensor._make_subclass(type(x), x.data, x.requires_grad) for _, _, x in held}
    try:
        for table, name, x in held:
            vars(aliases[id(x)]).update(vars(x))
            table[name] = aliases[id(x)]
        yield
    finally:
        for table, name, x in held:
            table[name] = x


class Weights:
    """Looks up parameters and buffers by name. A source that is not a name is a constant, and stands for itself."""

    def __init__(self, module: nn.Module | None, sources: Sequence[Any]) -> None:
        self._module, self._sources = module, sources
        self._find()

    def __len__(self) -> int:
        return len(self._sources)

    def __call__(self) -> list[torch.Tensor]:
        """`getattr` on modules is slow, so this reads their dicts directly for as long as no submodule is replaced."""
        try:
            if list(map(getitem, self._parents, self._child_names)) == self._children:
                return list(map(getitem, self._tables, self._names))
        except KeyError:
            pass
        self._find()
        return list(map(getitem, self._tables, self._names))

    def _find(self) -> None:
        links: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        places: list[tuple[Any, Any]] = []
        for position, source in enumerate(self._sources):
            if not isinstance(source, str):
                places.append((self._sources, position))
                continue
            *path, name = source.split(".")
            part: Any = self._module
            try:
                for step in path:
                    links[id(part), step] = part._modules, step, part._modules[step]
                    part = part._modules[step]
                places.append((next(x for x in (part._parameters, part._buffers) if name in x), name))
            except (KeyError, StopIteration):
                raise UnsupportedError(f"the module no longer has the weight {source!r}; compile it again") from None
        self._tables, self._names = ([place[n] for place in places] for n in range(2))
        self._parents, self._child_names, self._children = ([link[n] for link in links.values()] for n in range(3))
