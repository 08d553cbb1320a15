"""The text of `explain()`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from satura.cost.device import Device
from satura.ir.nodes import Graph, Node
from satura.rewrite.bands import bands
from satura.rewrite.naming import name_axes
from satura.rewrite.regions import Region
from satura.runtime.plan import Plan
from satura.schedule.printing import Names, describe_kernel
from satura.search.outcome import Outcome


def report(plan: Plan, device: Device, regions: Sequence[Region], outcomes: Mapping[Graph, Outcome]) -> str:
    caches = " / ".join(_bytes(size) for size in device.caches)
    calls = sum(not call.once for call in plan.calls)
    predicted = sum(x.uses * x.best.seconds for x in outcomes.values())
    lines = [
        f"{device.name}: {device.cores} cores, {device.lanes} lanes, {device.registers} registers, caches {caches}",
        f"{_count(len(regions), 'region')}, {len(outcomes)} distinct; {_count(calls, 'kernel')} in a call",
        f"arena {_bytes(plan.arena)}; predicted {_seconds(predicted)}",
    ]
    for number, (body, outcome) in enumerate(outcomes.items(), 1):
        lines += ["", *_describe_region(number, body, outcome)]
    return "\n".join(lines)


def _describe_region(number: int, body: Graph, outcome: Outcome) -> Iterator[str]:
    best, names = outcome.best, Names(outcome.best.program)
    runs = f"runs {_count(outcome.uses, 'time')} in a call" if outcome.uses else "runs once, on constants"
    yield f"region {number} ({runs})"
    yield f"  reads:    {_tensors(body.inputs, 0) or 'nothing'}"
    yield f"  writes:   {_tensors(body.outputs, len(body.inputs))}"
    axes = sorted((axis for band in bands(name_axes(body)) for axis in band), key=repr)
    yield f"  axes:     {', '.join(f'{axis} < {axis.size}' for axis in axes) or 'none'}"
    yield f"  e-graph:  {outcome.growth}"
    yield f"  algebra:  {', '.join(best.choices.form.rules) or 'as written'}"
    yield f"  loops:    {', '.join(rule for rule in best.rules if not rule.startswith('apply'))}"
    dropped = "".join(f", {count} {why}" for why, count in Counter(outcome.dropped).items())
    yield f"  search:   {_count(outcome.ranked, 'program')} ranked, {outcome.timed} timed{dropped}"
    measured = "not measured" if outcome.seconds is None else f"measured {_seconds(outcome.seconds)}"
    yield f"  time:     predicted {_seconds(best.seconds)}, {measured}"
    for at, (kernel, seconds) in enumerate(zip(best.program.kernels, best.kernel_seconds, strict=True)):
        yield f"  kernel {at} ({'once, when weights are bound' if kernel.once else f'predicted {_seconds(seconds)}'})"
        yield from (f"    {line}" for line in describe_kernel(kernel, best.program, names))


def _tensors(tensors: Sequence[Node], first: int) -> str:
    return ", ".join(
        f"arg{slot} {x.dtype.value}{list(x.shape)}{' frozen' * getattr(x, 'frozen', False)}"
        for slot, x in enumerate(tensors, first)
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _seconds(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def _bytes(size: int) -> str:
    return f"{size / 2**20:.3g} MiB" if size >= 1000 << 10 else f"{size / 2**10:.3g} KiB"
