"""The names under which the memo files things. None depends on the values of weights."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

from satura.ir.graph.nodes import Node, walk
from satura.ir.graph.specialise import symbols
from satura.ir.values import nodes as values
from satura.partition.naming import name_axes
from satura.plan.plan import Plan
from satura.runtime.gpu.devices import compiler_release, is_emulated
from satura.runtime.toolchain import compiler_version
from satura.search.problem import Problem
from satura.targets.device import Device
from satura.targets.host import instruction_set

_STAGES = (
    "ir",
    "targets",
    "rewrites",
    "partition",
    "egraph",
    "cost",
    "schedule",
    "codegen",
    "plan",
    "runtime",
    "search",
)


def digest(text: str | bytes) -> str:
    return hashlib.sha256(text.encode() if isinstance(text, str) else text).hexdigest()[:32]


def region_key(problem: Problem) -> str:
    body = problem.body
    # Weights that come from main memory in each call favour other programs than those that stay in the cache.
    cold = problem.weights > problem.device.caches[-1] and any(x.frozen for x in body.inputs)
    order = walk([*body.inputs, *body.outputs])
    numbers = {node: at for at, node in enumerate(order)}

    def spell(field: Any) -> Any:
        if isinstance(field, Node):
            return [numbers[field]] if field in numbers else field.__reduce__()[1]  # A view's fill is no operand.
        return tuple(map(spell, field)) if isinstance(field, tuple) else field

    nodes = [(type(node).__name__, spell(node.__reduce__()[1])) for node in order]
    ranges = [(x.number, x.hint, x.lo, x.hi) for x in symbols(body)]
    return digest(repr((nodes, spell(body.outputs), ranges, cold, problem.lossy, *_calls(problem))))


def _calls(problem: Problem) -> list[object]:
    """Only the predefined ops that fit a region count, so registering one keeps what is known of the others."""
    order = values.walk(name_axes(problem.body)) if problem.calls else []
    return [
        (repr(call.site.op), call.site.dims, [order.index(x) for x in (*call.operands, call.site.covered[-1])])
        for call in problem.calls
    ]


def plan_key(plan: Plan) -> str:
    calls = [(call.library, call.name, call.args) for call in plan.calls]
    return digest(repr(([library.source for library in plan.libraries], calls, [x.hint for x in plan.symbols])))


def hardware_key(device: Device) -> str:
    """Readable, since `satura cache list` shows it. The clock is left out: it varies from one reading to the next."""
    on_host = device.gpu is None or is_emulated(device.target)
    traits = (device.caches, on_host and instruction_set(), device.gpu)
    return f"{device.name}, {device.cores} cores, {digest(repr(traits))[:8]}"


def compiler_key(device: Device) -> str:
    """Metal and WebGPU compile their source anew in each process, so there only Satura's version counts."""
    if device.gpu is None or is_emulated(device.target):
        return f"satura {_source_digest()}, {compiler_version()}"
    return f"satura {_source_digest()}, {device.gpu.dialect} {compiler_release(device)}".strip()


@cache
def _source_digest() -> str:
    """Any change to the stages may change their code, in a checkout as much as between releases."""
    package = Path(__file__).parents[2]
    files = (path for stage in _STAGES for path in (package / stage).rglob("*"))
    sources = sorted(path for path in files if path.is_file() and "__pycache__" not in path.parts)
    return digest(b"".join(path.read_bytes() for path in sources))[:8]
