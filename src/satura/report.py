"""What `explain()` knows of a compiled graph, and its text."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from satura.cost.device import Device
from satura.ir.nodes import Graph
from satura.rewrite.regions import Region
from satura.runtime.plan import Plan
from satura.search.account import Account

if TYPE_CHECKING:
    from satura.search.outcome import Outcome


@dataclass(frozen=True)
class Use:
    """One region of the graph."""

    account: int
    after: tuple[int, ...]  # the uses whose results it reads
    once: bool


@dataclass(frozen=True)
class Summary:
    """Plain data, which a plan file keeps."""

    device: Device
    uses: tuple[Use, ...]
    accounts: tuple[Account, ...]  # for each distinct region
    sources: tuple[str, ...]  # likewise
    kernels: int  # in a call
    arena: int
    lossy: tuple[str, ...]  # the rules that a tolerance admitted
    error: float | None  # that they make on the example inputs

    def runs(self, account: int) -> int:
        return sum(use.account == account and not use.once for use in self.uses)

    @property
    def predicted(self) -> float:
        return sum(self.accounts[use.account].predicted for use in self.uses if not use.once)

    def headlines(self) -> list[str]:
        device, caches = self.device, " / ".join(map(in_bytes, self.device.caches))
        regions = f"{_count(len(self.uses), 'region')}, {len(self.accounts)} distinct"
        traits = f"{device.cores} cores, {device.lanes} lanes, {device.registers} registers, caches {caches}"
        if gpu := device.gpu:
            traits = f"{device.cores} multiprocessors, {in_bytes(gpu.group_shared)} shared by a group, in {gpu.dialect}"
        lines = [
            f"{device.name}: {traits}",
            f"{regions}; {_count(self.kernels, 'kernel')} in a call",
            f"arena {in_bytes(self.arena)}; predicted {in_seconds(self.predicted)}",
        ]
        if self.error is not None:
            lines.append(f"lossy forms: {', '.join(self.lossy)}; relative error {self.error:.1e} on the example inputs")
        return lines

    def title(self, number: int) -> str:
        runs = f"{_count(self.runs(number), 'time')} in a call" if self.runs(number) else "once, on constants"
        return f"region {number + 1} (runs {runs})"

    def __str__(self) -> str:
        lines = self.headlines()
        for number, account in enumerate(self.accounts):
            lines += ["", self.title(number), *(f"  {name + ':':9} {fact}" for name, fact in facts(account))]
            for title, kernel in zip(kernel_titles(account), account.kernels, strict=True):
                lines += [f"  {title}", *(f"    {line}" for line in kernel.lines)]
        return "\n".join(lines)


def summarise(
    device: Device, plan: Plan, regions: Sequence[Region], outcomes: Mapping[Graph, "Outcome"], error: float | None
) -> Summary:
    from satura.rewrite.saturate import lossy_rules  # Late, so that loading a plan does not import egglog.

    numbers = {body: number for number, body in enumerate(dict.fromkeys(region.body for region in regions))}
    makers = {x: at for at, region in enumerate(regions) for x in region.outputs}
    uses = tuple(
        Use(numbers[region.body], tuple(sorted({makers[x] for x in region.inputs if x in makers})), region.fixed)
        for region in regions
    )
    accounts = tuple(outcomes[body].account for body in numbers)
    sources = tuple(outcomes[body].binary.source.text for body in numbers)
    lossy = sorted({rule for x in accounts for rule in x.algebra} & lossy_rules()) if error is not None else []
    kernels = sum(not call.once for call in plan.calls)
    return Summary(device, uses, accounts, sources, kernels, plan.arena, tuple(lossy), error)


def facts(account: Account) -> list[tuple[str, str]]:
    history = account.history
    dropped = "".join(f", {count} {why}" for why, count in history.dropped.items())
    measured = "not measured" if history.seconds is None else f"measured {in_seconds(history.seconds)}"
    return [
        ("reads", ", ".join(account.reads) or "nothing"),
        ("writes", ", ".join(account.writes)),
        ("axes", ", ".join(f"{name} < {size}" for name, size in account.axes) or "none"),
        ("e-graph", account.growth),
        ("algebra", ", ".join(account.algebra) or "as written"),
        ("loops", ", ".join(account.loops)),
        ("search", f"{_count(account.ranked, 'program')} ranked, {history.timed} timed{dropped}"),
        ("time", f"predicted {in_seconds(account.predicted)}, {measured}"),
    ]


def kernel_titles(account: Account) -> Iterator[str]:
    for at, kernel in enumerate(account.kernels):
        when = "once, when weights are bound" if kernel.once else f"predicted {in_seconds(kernel.predicted)}"
        yield f"kernel {at} ({'; '.join(filter(None, (when, kernel.launch)))})"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def in_seconds(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def in_bytes(size: int) -> str:
    return f"{size / 2**20:.3g} MiB" if size >= 1000 << 10 else f"{size / 2**10:.3g} KiB"
