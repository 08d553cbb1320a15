"""Checks predefined ops, whatever the budget: alone when they are registered, and then in each region's program.
An op's code runs only in a worker process until it has passed.
"""

import warnings
from collections.abc import Sequence
from contextlib import closing

from satura.codegen.cpu.predefined import Ops
from satura.egraph.choices import Choices
from satura.egraph.extract import extract
from satura.egraph.saturate import Limits
from satura.egraph.space import SearchSpace
from satura.errors import ToolchainError
from satura.ir.tiles.gpu.program import GpuProgram
from satura.ir.tiles.program import CpuProgram
from satura.ir.values.predefined import OpSpec
from satura.partition.naming import name_axes
from satura.plan.linking import link_alone
from satura.runtime.binding import build_for
from satura.search.backends import build_binary, generate_source, schedule_term
from satura.search.measured.worker import Worker, WorkerError
from satura.search.modelled.evolution import Candidate
from satura.search.problem import Problem
from satura.targets.device import Device

_START_SECONDS = 60.0  # for a worker to start, and to compute the reference
_HANG_SECONDS = 10.0


def compile_together(ops: Sequence[OpSpec], device: Device) -> None:
    """Raise ToolchainError unless the sources can share a file, as they do where a region calls them all."""
    file = Ops(list(ops))
    head = [f"#define LANES {device.lanes}", '#include "vector.h"', *file.declarations()]
    build_for(device, "\n".join([*head, *file.definitions(), ""]))


def fault_alone(problem: Problem, staged: bool, worker: Worker) -> str:
    """What is wrong with an op on its own, or "". With `staged`, its tensors are buffers, which have other strides."""
    (call,) = problem.calls
    space = SearchSpace(name_axes(problem.body), Limits(depth=0), problem.calls)
    wide = [x for x, (_, dtype) in zip((*call.operands, call), call.site.op.tensors, strict=True) if dtype is x.dtype]
    choices = Choices(next(space.forms([call.site.op])), places=dict.fromkeys(wide * staged, 0))
    program, _ = schedule_term(extract(space, choices), choices, problem.device, 0)
    return _fault(problem, program, worker, guarded=True)


def fault_in_region(problem: Problem, candidate: Candidate) -> str:
    """What is wrong with a program that calls ops, or "". A fault is also reported as a warning."""
    with closing(Worker()) as worker:
        fault = _fault(problem, candidate.program, worker, candidate.seconds)
    if not fault:
        return ""
    names = " and ".join(sorted(map(str, candidate.choices.form.ops)))
    shapes = ", ".join(str(list(x.shape)) for x in problem.body.inputs)
    message = f"a program with {names} {fault} in its check on inputs of shapes {shapes}, so that region does without"
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return f"with {names} {fault}"


def _fault(
    problem: Problem, program: CpuProgram | GpuProgram, worker: Worker, seconds: float = 0, guarded: bool = False
) -> str:
    worker.start()
    try:
        binary = build_binary(generate_source(program, problem.arguments, problem.device), problem.device)
    except ToolchainError:
        return "did not compile"
    plan, patience = link_alone(problem.body, binary), _HANG_SECONDS + 1000 * seconds
    try:
        worker.call("begin", problem.body, problem.device, 0, timeout=_START_SECONDS)
        if guarded:
            worker.call("run_guarded", plan, timeout=patience)
        return "" if worker.call("check", "", plan, timeout=patience) else "gave a wrong answer"
    except WorkerError as error:
        return "crashed, or touched memory past a tensor's end," if guarded and str(error) == "crashed" else str(error)
