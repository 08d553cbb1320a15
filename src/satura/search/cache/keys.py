"""The keys under which the memo and the model cache file a region, a plan, the hardware and the compiler. None depends
on the values of weights."""

import hashlib
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from satura.ir.graph.nodes import Node, walk
from satura.ir.graph.specialise import symbols
from satura.ir.values import nodes as values
from satura.partition.naming import name_axes
from satura.plan.plan import Binary, Plan
from satura.runtime.gpu.devices import compiler_release, is_emulated
from satura.runtime.toolchain import compiler_version
from satura.search.problem import Problem
from satura.targets.device import Device, has_lossy_matrices
from satura.targets.host import instruction_set

# The folders whose code decides what a graph compiles to.
_OPTIMISER = ("ir", "targets", "rewrites", "partition", "egraph", "cost", "schedule", "search")
_BACK_END = ("codegen", "plan", "runtime")


def digest(text: str | bytes) -> str:
    return hashlib.sha256(text.encode() if isinstance(text, str) else text).hexdigest()[:32]


@lru_cache(maxsize=1024)
def region_key(problem: Problem) -> str:
    body = problem.body
    # Weights that come from main memory in each call favour other programs than those that stay in the cache.
    cold = problem.weights > problem.device.caches[-1] and any(x.frozen for x in body.inputs)
    order = walk([*body.inputs, *body.outputs])
    numbers = {node: at for at, node in enumerate(order)}

    def canonical(field: Any) -> Any:
        if isinstance(field, Node):
            return [numbers[field]] if field in numbers else field.__reduce__()[1]  # A view's fill has no number.
        return tuple(map(canonical, field)) if isinstance(field, tuple) else field

    nodes = [(type(node).__name__, canonical(node.__reduce__()[1])) for node in order]
    ranges = [(x.number, x.hint, x.lo, x.hi) for x in symbols(body)]
    return digest(repr((nodes, canonical(body.outputs), ranges, cold, *_liberties(problem))))


@lru_cache(maxsize=1024)
def structure_key(problem: Problem) -> str:
    """It is the same for regions that differ only in their sizes and numbers, so that one's choices fit the other."""
    order = values.walk(name_axes(problem.body))
    numbers = {value: at for at, value in enumerate(order)}

    def outline(value: values.Value) -> object:
        load = getattr(value, "target", value)
        # Which axis is contiguous, and which tensors can be packed, decide the vector axis.
        inner = [x.name for x in load.axes if load.address.stride(x) == 1] if isinstance(load, values.Load) else []
        what = (type(value).__name__, getattr(value, "fn", ""), getattr(load, "stored", value.dtype).value)
        axes = sorted(axis.name for axis in value.axes)
        return what, [numbers[x] for x in value.operands], axes, sorted(inner), getattr(value, "frozen", False)

    return digest(repr((list(map(outline, order)), *_liberties(problem))))


def _liberties(problem: Problem) -> list[object]:
    """A program that rounds to TF32 must never be found for a region that may not."""
    return [problem.lossy, *_calls(problem), *["tf32"] * (has_lossy_matrices(problem.device) and not problem.lossy)]


def _calls(problem: Problem) -> list[object]:
    """Only the predefined ops that fit a region count, so registering an op leaves the other regions' keys alone."""
    order = values.walk(name_axes(problem.body)) if problem.calls else []
    return [
        (repr(call.site.op), call.site.dims, [order.index(x) for x in (*call.operands, call.site.covered[-1])])
        for call in problem.calls
    ]


def program_key(binary: Binary) -> str:
    return digest(binary.source.text)


def plan_key(plan: Plan) -> str:
    calls = [(call.library, call.name, call.args) for call in plan.calls]
    return digest(repr(([library.source for library in plan.libraries], calls, [x.hint for x in plan.symbols])))


def hardware_key(device: Device) -> str:
    """It is readable, since `satura cache list` shows it. The frequency is left out, as it varies between readings."""
    on_host = device.gpu is None or is_emulated(device.target)
    traits = (device.caches, on_host and instruction_set(), device.gpu)
    return f"{device.name}, {device.cores} cores, {digest(repr(traits))[:8]}"


def compiler_key(device: Device) -> str:
    """Metal and WebGPU compile their source anew in each process, so there only Satura's version counts."""
    version = source_digest(*_OPTIMISER, *_BACK_END)
    if device.gpu is None or is_emulated(device.target):
        return f"satura {version}, {compiler_version()}"
    return f"satura {version}, {device.gpu.dialect} {compiler_release(device)}".strip()


@cache
def source_digest(*folders: str) -> str:
    """A digest of some of Satura's own folders. Unlike a version number, it follows the edits in a checkout."""
    files = (path for folder in folders for path in (Path(__file__).parents[2] / folder).rglob("*"))
    sources = sorted(path for path in files if path.is_file() and "__pycache__" not in path.parts)
    return digest(b"".join(path.read_bytes() for path in sources))[:8]
