"""Runs a published model on a short text, to see what its matrices are multiplied by. `rounding` errs least there."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from satura.ir.dtypes import Array
from satura.llm.text import Language

_WINDOW, _TOKENS = 512, 2048
_aten = torch.ops.aten


def moments(model: Any, language: Language, wanted: Mapping[str, bool]) -> dict[str, Array]:
    """For the matrices of these names, sums over their other factors: of `x * x`, or where asked, of `outer(x, x)`."""
    text = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8")
    tokens = [x for x in language.encode(text, special=False)[:_TOKENS] if x < language.vocabulary]
    # The first position often holds far larger numbers than the others, so each window starts as a prompt does.
    first, length = language.encode("")[:1], min(_WINDOW, language.context - 1)
    tensors = model.state_dict()
    watch = _Watch({tensors[name].data_ptr(): is_full for name, is_full in wanted.items()})
    with torch.no_grad(), watch:
        for start in range(0, len(tokens), length):
            model(input_ids=torch.tensor([first + tokens[start : start + length]]), use_cache=False)
    found = {name: watch.sums.get(tensors[name].data_ptr()) for name in wanted}
    return {name: x.numpy() for name, x in found.items() if x is not None and x.isfinite().all() and x.any()}


class _Watch(TorchDispatchMode):
    """It also widens each operand as it is used, so the arithmetic is float32 and the model stays narrow."""

    def __init__(self, wanted: Mapping[int, bool]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._wanted, self.sums = wanted, dict[int, torch.Tensor]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view:
            return func(*args, **kwargs or {})
        if func in (_aten.mm.default, _aten.addmm.default) and (address := args[-1].data_ptr()) in self._wanted:
            x = args[-2].float()
            self.sums[address] = self.sums.get(address, 0) + (x.T @ x if self._wanted[address] else x.square().sum(0))
        return _widened(func(*args if func is _aten.embedding.default else _widened(args), **kwargs or {}))


def _widened(tree: Any) -> Any:
    return pytree.tree_map_only(
        torch.Tensor, lambda x: x.float() if x.is_floating_point() and x.itemsize < 4 else x, tree
    )
