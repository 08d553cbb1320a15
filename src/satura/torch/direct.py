"""The shortest ways to call a graph. Lists, loops and lookups on the way to a small kernel would take longer than the
whole of an eager op, so a graph of one piece gets a Python function that has none."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from operator import getitem
from types import CodeType
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.autograd.graph import increment_version

from satura.compiler import recording
from satura.torch.piece import CompiledPiece

Run = Callable[[Sequence[Any]], Sequence[Any]]
# They write nothing, though their schemas do not call them views.
_IDLE = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "sym_size", "sym_stride", "sym_storage_offset"}
_IDLE |= {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}


def direct_call(
    piece: CompiledPiece,
    arguments: Sequence[fx.Node],
    known: Mapping[fx.Node, Any],
    results: Sequence[fx.Node],
    watched: Run,
) -> Run:
    """Calls during a profile go to `watched`."""
    names = {node: f"known{at}" for at, node in enumerate(piece.reads) if node in known}
    scope = {name: known[node] for node, name in names.items()}
    scope |= {"piece": piece, "sizes": piece.sizes, "watched": watched, "recorder": recording.current.get}
    scope |= {"address": torch.Tensor.data_ptr, "increment_version": increment_version}
    given, made = [f"arg{at}" for at in range(len(arguments))], [f"out{at}" for at in range(len(piece.writes))]
    names = dict(zip(arguments, given, strict=True)) | names
    variable, frozen = ([names[node] for node in side] for side in (piece.variable, piece.frozen))

    lines = ["if recorder(): return watched(args)", f"{_tuple(given)} = args"]
    if piece.place.target == "cpu":
        if frozen:
            lines.append(f"executable = piece.bound({_tuple(frozen)})")
        else:
            scope["executable"] = piece.bound(())
        if piece.updated:
            lines.append(f"increment_version({_tuple(variable[at] for at in piece.updated)})")
        for name, pool, layout in zip(made, piece.pools, piece.layouts, strict=True):
            scope |= {f"{name}_take": pool.take, f"{name}_layout": layout}
            lines.append(f"{name} = {name}_take({name}_layout)")
        reads, writes = (_tuple(f"address({name})" for name in side) for side in (variable, made))
        lines.append(f"executable.run_into({reads}, {writes}, sizes)")
    else:
        lines.append(f"{_tuple(made)} = piece.run({_tuple(variable)}, {_tuple(frozen)})")
    outputs = dict(zip(piece.writes, made, strict=True))
    lines.append(f"return {_tuple(outputs[node] for node in results)}")
    exec(_compiled("\n    ".join(["def run(args):", *lines])), scope)
    run: Run = scope["run"]
    return run


def _tuple(names: Iterable[str]) -> str:
    return f"({''.join(f'{name}, ' for name in names)})"


@lru_cache(maxsize=256)  # The text is the same for all sizes of a graph.
def _compiled(text: str) -> CodeType:
    return compile(text, "<eval_satura>", "exec")


def computes_nothing(graph: fx.Graph) -> bool:
    """Whether a functional graph only takes views and allocates. Then nothing is quicker than the user's own ops."""

    def is_idle(op: Any) -> bool:
        return op.is_view or op.overloadpacket.__name__ in _IDLE if isinstance(op, OpOverload) else op is getitem

    return all(is_idle(node.target) for node in graph.nodes if node.op == "call_function")
