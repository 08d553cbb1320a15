"""`Profile`, which `satura.profile` returns: its numbers, and their text."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from satura.explain.summary import Summary, counted, in_seconds

_NAMES_SHOWN = 4
Table = tuple[list[str], list[list[str]]]  # the titles of the columns, and the rows


@dataclass(frozen=True)
class KernelTime:
    """One kernel. The numbers are totals over its `calls`, and None where they are not known at these sizes."""

    layers: tuple[str, ...]  # those with the most work first
    plan: int  # These three count as `explain()` does: from 1, from 1 and from 0.
    region: int
    kernel: int
    device: str  # the `target` of its `Hardware`
    calls: int  # in one call of the program
    seconds: float
    predicted_seconds: float | None
    operations: float | None
    bytes: float | None
    roofline_share: float | None


@dataclass(frozen=True)
class EagerTime:
    """An op that PyTorch runs."""

    op: str
    layer: str
    why: str
    calls: int
    seconds: float


@dataclass(frozen=True)
class Hardware:
    name: str
    target: str
    operations_per_second: float | None
    bytes_per_second: float | None
    note: str  # where the times and the roofs come from
    emulated: bool = False


@dataclass(frozen=True)
class Original:
    """The same call without Satura. The errors are None if it returns no numbers."""

    name: str
    seconds: float
    relative_error: float | None
    largest_error: float | None


@dataclass(frozen=True, repr=False)
class Profile:
    """Where the time of one call goes. Each time is a median over several calls, and the longest come first."""

    kernels: list[KernelTime]
    pytorch: list[EagerTime]
    graph_breaks: list[str]
    hardware: list[Hardware]
    seconds: float  # of the whole call
    busy: bool  # Other processes took a part of the cores meanwhile.
    megakernel: bool
    original: Original | None
    why_no_original: str
    plans: list[Summary]

    @property
    def emulated(self) -> bool:
        return any(x.emulated for x in self.hardware)

    def to_dict(self) -> dict[str, Any]:
        """The numbers as plain data, for JSON."""
        data: dict[str, Any] = msgspec.to_builtins(replace(self, plans=[]))
        del data["plans"]
        return data | {"emulated": self.emulated}

    def save_html(self, path: str | os.PathLike[str], title: str = "Profile") -> None:
        """Write one self-contained page, with the tables, the roofline, and each kernel's loops and source."""
        from satura.explain.html import render_profile  # Late, since that module imports this one.

        Path(path).write_text(render_profile(self, title), encoding="utf-8", errors="replace")

    def __repr__(self) -> str:
        breaks = [f"graph break at {x}" for x in self.graph_breaks]
        sections = [
            list(_aligned(self.kernel_table(_NAMES_SHOWN), 1)) if self.kernels else [],
            ["PyTorch still runs:", *_aligned(self.eager_table(), 3), *breaks] if self.pytorch else breaks,
            self.headlines(),
        ]
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    def kernel_table(self, names: int | None = None) -> Table:
        """With at most `names` layers in a row."""
        titles = ["emulated" if self.emulated else "time", "share", "calls", "predicted", "Gop/s", "GB/s", "roofline"]
        emulated, rows = {x.target for x in self.hardware if x.emulated}, []
        for x in self.kernels:
            amounts = (None, None) if x.device in emulated or not x.seconds else (x.operations, x.bytes)
            shown = x.layers[:names]
            rows.append(
                [
                    *self._time(x.seconds, x.calls),
                    "-" if x.predicted_seconds is None else in_seconds(x.predicted_seconds),
                    *("-" if amount is None else f"{amount / x.seconds / 1e9:,.1f}" for amount in amounts),
                    _share(x.roofline_share),
                    f"{f'{x.plan}:' * (len(self.plans) > 1)}{x.region}.{x.kernel}",
                    ", ".join(shown) + f" and {len(x.layers) - len(shown)} more" * (shown != x.layers),
                ]
            )
        return [*titles, "kernel", "layers"], rows

    def eager_table(self) -> Table:
        rows = [[*self._time(x.seconds, x.calls), x.op, x.layer or "-", x.why] for x in self.pytorch]
        return ["time", "share", "calls", "op", "layer", "why"], rows

    def share(self, seconds: float) -> float:
        """Of all the time that has a row."""
        total = sum(x.seconds for x in self.kernels) + sum(x.seconds for x in self.pytorch)
        return seconds / total if total else 0

    def _time(self, seconds: float, calls: int) -> list[str]:
        return [in_seconds(seconds), f"{self.share(seconds):.1%}", f"{calls:,}"]

    def headlines(self) -> list[str]:
        lines, in_emulator = [], " in the emulator" * self.emulated
        for x in self.hardware:
            peak, bandwidth = x.operations_per_second, x.bytes_per_second
            rates = f": at most {peak / 1e9:,.0f} Gop/s and {bandwidth / 1e9:,.0f} GB/s" if peak and bandwidth else ""
            lines += [f"{x.name}{rates}", f"  {x.note}"]
        total, shares = sum(x.seconds for x in self.kernels), [x.roofline_share for x in self.kernels]
        lines.append(f"{counted(sum(x.calls for x in self.kernels), 'kernel')}: {in_seconds(total)}{in_emulator}")
        if total and None not in shares:
            least = sum((x.roofline_share or 0) * x.seconds for x in self.kernels)
            lines[-1] += f", {_share(least / total)} of the roofline"
        if any(share and share > 1 for share in shares):
            lines.append("  A share above 100% means a busy machine, or arithmetic that is narrower than float32.")
        if self.megakernel:
            lines.append("  They were timed one after another. A call runs them as a megakernel, where they overlap.")
        if self.pytorch:
            eager = in_seconds(sum(x.seconds for x in self.pytorch))
            lines.append(f"{counted(sum(x.calls for x in self.pytorch), 'op')} in PyTorch: {eager}")
        lines.append(f"whole call: {in_seconds(self.seconds)}{in_emulator}")
        if self.busy:
            lines.append("  Other processes were using the cores, so all these times may be much too long.")
        if not (other := self.original):
            return [*lines, f"no comparison: {self.why_no_original}"]
        ratio = "" if self.emulated else f", {other.seconds / self.seconds:.2f} times as long"
        lines.append(f"{other.name}: {in_seconds(other.seconds)}{ratio}")
        if other.relative_error is not None:
            lines.append(f"error against it: {other.relative_error:.1e} relative, at most {other.largest_error:.1e}")
        return lines


def _share(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}" if share <= 1 else ">100%"


def _aligned(table: Table, words: int) -> Iterator[str]:
    """The last columns, as many as `words`, are text. The others are numbers."""
    rows: Sequence[list[str]] = [table[0], *table[1]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            x.rjust(width) if at < len(row) - words else x.ljust(width)
            for at, (x, width) in enumerate(zip(row, widths, strict=True))
        )
        yield "  ".join(cells).rstrip()
