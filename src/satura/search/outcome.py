"""Turns the winner of a region's search into plain data, which the memo stores and plans are linked from."""

from collections.abc import Sequence

from msgspec import Struct, field

from satura.codegen.gpu.megakernel import device_functions
from satura.codegen.source import DeviceFunction
from satura.cost.common import compulsory_bytes, operation_count
from satura.cost.gpu.occupancy import resident
from satura.egraph.saturate import Limits
from satura.ir.graph.nodes import Node
from satura.ir.tiles.gpu.program import GpuProgram
from satura.ir.tiles.printing import Names, describe_kernel
from satura.ir.values.bands import bands
from satura.plan.plan import Binary
from satura.search.backends import register_counts
from satura.search.modelled.draft import Draft
from satura.search.modelled.evolution import Candidate, ModelledSearch
from satura.search.modelled.saved_choices import SavedChoices, save_choices
from satura.search.problem import Problem
from satura.search.reports import KernelReport, RegionReport, TimingHistory
from satura.targets.device import Device

_LEADERS = 8


class Outcome(Struct, frozen=True, rename={"saved_choices": "recipe"}):
    report: RegionReport
    binary: Binary
    saved_choices: SavedChoices  # A later search goes on from these, even in another version, so their keys stay.
    runners_up: tuple[SavedChoices, ...] = ()  # the leaders of other families, from which a measured search starts
    granted: float = 0.0  # the budget in seconds that its last completed measured search had
    settled: bool = False  # The measured search ran out of candidates before it ran out of time.
    # For a CUDA megakernel, by kernel name. They are printed here because the memo keeps no tile program.
    device_functions: dict[str, DeviceFunction] = field(default_factory=dict)
    effort: float = 1.0  # that of the draft which it was made from


def outcome_of(
    search: ModelledSearch, best: Candidate, binary: Binary, history: TimingHistory, effort: float = 1.0
) -> Outcome:
    body, program, names = search.region, best.program, Names(best.program.kernels)
    kernels = tuple(
        KernelReport(
            tuple(describe_kernel(x, program, names)),
            x.once,
            seconds,
            operation_count(x),
            sum(compulsory_bytes(x).values()),
            launch,
        )
        for x, seconds, launch in zip(
            program.kernels, best.kernel_seconds, _launches(best, binary, search.device), strict=True
        )
    )
    report = RegionReport(
        _tensors(body.inputs, 0),
        _tensors(body.outputs, len(body.inputs)),
        tuple(sorted((axis.name, axis.size) for band in bands(search.space.roots) for axis in band)),
        str(search.space.saturation),
        best.choices.form.rules,
        tuple(rule for rule in best.rules if not rule.startswith("apply")),
        search.ranked_before + len(search.seen),
        kernels,
        history,
    )
    on_cuda = search.device.gpu and search.device.gpu.dialect == "cuda"
    functions = device_functions(program) if on_cuda and isinstance(program, GpuProgram) else {}
    others = tuple(save_choices(x.choices) for x in runners_up(search))
    return Outcome(report, binary, save_choices(best.choices), others, device_functions=functions, effort=effort)


def runners_up(search: ModelledSearch) -> list[Candidate]:
    return [*search.leaders()[:_LEADERS], *search.best_per_op_set()]


def draft_behind(outcome: Outcome) -> Draft:
    report, choices = outcome.report, (outcome.saved_choices, *outcome.runners_up)
    operations = sum(kernel.operations for kernel in report.kernels if not kernel.once)
    return Draft(dict(report.axes), choices, report.predicted, outcome.effort, report.ranked, operations)


def resumed(problem: Problem, outcome: Outcome) -> ModelledSearch:
    """A search that knows the best candidates of the one behind `outcome`, without climbing to them again."""
    search = start_search(problem)
    search.resume((outcome.saved_choices, *outcome.runners_up), outcome.report.ranked)
    return search


def start_search(problem: Problem) -> ModelledSearch:
    return ModelledSearch(problem.body, problem.device, problem.weights, Limits(lossy=problem.lossy), problem.calls)


def _launches(best: Candidate, binary: Binary, device: Device) -> list[str]:
    """What `explain()` says of each kernel's launch on a GPU."""
    program, gpu = best.program, device.gpu
    if not (gpu and isinstance(program, GpuProgram)):
        return [""] * len(program.kernels)
    counts, threads, lines = register_counts(binary, device), program.config.threads, []
    for at, schedule in enumerate(program.schedules):
        groups, shared = schedule.resources.groups, schedule.shared_bytes
        registers = counts[at] if counts else schedule.resources.registers
        needs = f"{shared:,} shared bytes, {'' if counts else 'about '}{registers} registers"
        lines.append(f"{groups:,} groups of {threads}; {needs}; {resident(gpu, threads, registers, shared)} resident")
    return lines


def _tensors(tensors: Sequence[Node], first: int) -> tuple[str, ...]:
    return tuple(
        f"arg{slot} {x.dtype.value}{list(x.shape)}{' frozen' * getattr(x, 'frozen', False)}"
        for slot, x in enumerate(tensors, first)
    )
