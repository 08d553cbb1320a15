"""Finds the ops that PyTorch runs outside all compiled graphs. Dynamo tells a back end nothing of them."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler_legacy

from satura.compiler.recording import EagerRun
from satura.torch.watcher import RANGE

_WHY = "it is outside the compiled graphs"


def noting_ops_outside(fast: Callable[..., Any], found: list[EagerRun], /, *inputs: Any, **named: Any) -> None:
    """Call `fast` under PyTorch's profiler. That cannot be nested, so under the user's own it finds nothing."""
    if torch._C._autograd._profiler_enabled():
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # The newer profiler writes its own log to standard error.
        with profiler_legacy.profile() as trace:  # type: ignore[no-untyped-call]
            fast(*inputs, **named)
    for event in trace.function_events:
        if _is_op(event) and not _is_inside(event) and _computes(event.name):
            found.append(EagerRun(event.name.replace("::", "."), "", _WHY, event.cpu_time_total / 1e6))


def _is_op(event: Any) -> bool:
    space, _, name = event.name.partition("::")
    return name.isidentifier() and hasattr(getattr(torch.ops, space), name)


def _is_inside(event: Any) -> bool:
    while (event := event.cpu_parent) is not None:
        if event.name == RANGE or _is_op(event):
            return True
    return False


def _computes(op: str) -> bool:
    """Views and allocations would only crowd the table. A component is an op too, but its kernels have rows."""
    space, _, name = op.partition("::")
    packet = getattr(getattr(torch.ops, space), name)
    overloads = [getattr(packet, overload) for overload in packet.overloads()]
    is_view = any(x.is_view or torch.Tag.inplace_view in x.tags for x in overloads)
    return not (is_view or space == "satura" or name.startswith(("empty", "new_empty")))
